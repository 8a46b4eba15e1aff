"""Fetches the real models, and Zendesk's SDK, that some tests use."""

import subprocess
from pathlib import Path

from huggingface_hub import snapshot_download

ENCODERS = ("FacebookAI/roberta-base", "FacebookAI/roberta-large")
for name in ("distilbert/distilgpt2", "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct", *ENCODERS):
    snapshot_download(name, allow_patterns=["*.json", "merges.txt", "model.safetensors"], ignore_patterns="*/*")

folder = Path(__file__).parents[2] / ".venv-zendesk"
if not any(folder.glob("*.tgz")):
    folder.mkdir(exist_ok=True)
    subprocess.run(["npm", "pack", "--silent", "zendesk_app_framework_sdk@2.0.11"], cwd=folder, check=True)
