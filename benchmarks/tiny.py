"""Synthetic chats and a tiny encoder, for benchmarks of scale rather than of arithmetic."""

import json
from pathlib import Path
from typing import Any

from offrl.data.synthetic import synthetic_dialogues
from tests.support import tiny


def write_chats(path: Path, count: int) -> Path:
    """Four agent turns each. A first message with the chat's number makes every context distinct."""
    with path.open("w") as stream:
        for number, dialogue in enumerate(synthetic_dialogues(count)):
            messages = [{"role": "user", "content": str(number)}, *dialogue.as_dict()["messages"]]
            stream.write(json.dumps({"id": dialogue.id, "messages": messages}) + "\n")
    return path


def tiny_reward(folder: Path) -> dict[str, Any]:
    return {"encoder": str(tiny.encoder(folder / "encoder")), "layer": 1, "baseline": 0.5, "threshold": 0.6}
