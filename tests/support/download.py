"""Fetches the real encoders that some tests use."""

from huggingface_hub import snapshot_download

for name in ("FacebookAI/roberta-base", "FacebookAI/roberta-large"):
    snapshot_download(name, allow_patterns=["*.json", "merges.txt", "model.safetensors"])
