"""Fetches the real models that some tests use."""

from huggingface_hub import snapshot_download

for name in ("distilbert/distilgpt2", "FacebookAI/roberta-base", "FacebookAI/roberta-large", "openai-community/gpt2"):
    snapshot_download(name, allow_patterns=["*.json", "merges.txt", "model.safetensors"], ignore_patterns="*/*")
