"""Fetches the real models that some tests use."""

from huggingface_hub import snapshot_download

ENCODERS = ("FacebookAI/roberta-base", "FacebookAI/roberta-large")
for name in ("distilbert/distilgpt2", "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct", *ENCODERS):
    snapshot_download(name, allow_patterns=["*.json", "merges.txt", "model.safetensors"], ignore_patterns="*/*")
