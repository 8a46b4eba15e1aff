"""The native layouts of public corpora, each turned into a plain list of messages."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

Messages = list[dict[str, Any]]
_UNSET = ("", "not mentioned", "none")


def _abcd(turns: list[Any]) -> Messages:
    return [{"role": speaker, "content": text} for speaker, text in turns]


def _state_21(metadata: dict[str, Any]) -> dict[str, list[str]]:
    """Reads a MultiWOZ 2.1 state under the slot names of version 2.2."""
    return {
        f"{domain}-{prefix}{slot.lower()}": value.split("|")
        for domain, parts in metadata.items()
        for part, prefix in (("semi", ""), ("book", "book"))
        for slot, value in parts.get(part, {}).items()
        if isinstance(value, str) and value not in _UNSET
    }


def _multiwoz_21(log: list[Any]) -> Messages:
    """Speakers alternate, and the state after a customer's turn is stored on the next turn."""
    messages = [{"role": ("user", "assistant")[index % 2], "content": turn["text"]} for index, turn in enumerate(log)]
    for message, reply in zip(messages[::2], log[1::2], strict=False):
        message["state"] = _state_21(reply["metadata"])
    return messages


def _schema_guided(turns: list[Any]) -> Messages:
    """MultiWOZ 2.2 and Schema-Guided Dialogue. A service that a turn leaves out keeps its slots."""
    messages: Messages = []
    services: dict[str, dict[str, Any]] = {}
    for turn in turns:
        agent = str(turn["speaker"]).upper() in ("SYSTEM", "1")
        messages.append(
            {
                "role": "assistant" if agent else "user" if turn["speaker"] == 0 else turn["speaker"],
                "content": turn["utterance"],
            }
        )
        frames = [frame for frame in turn.get("frames") or () if frame.get("state")]
        services |= {frame["service"]: frame["state"]["slot_values"] for frame in frames}
        if not agent and "frames" in turn:
            messages[-1]["state"] = {
                slot if slot.startswith(f"{service}-") else f"{service}-{slot}": values
                for service, slots in services.items()
                for slot, values in slots.items()
            }
    return messages


def _api_calls(turn: dict[str, Any]) -> list[Any]:
    """Taskmaster-3 lists them. Taskmaster-4 spreads each over four annotations, which a number ties together."""
    calls: dict[str, dict[str, Any]] = {}
    for note in turn.get("annotations") or ():
        kind, _, number = str(note.get("context")).rpartition("_")
        if kind in ("api_call", "api_response"):
            calls.setdefault(number, {})["name" if note["name"] == kind else note["name"]] = note.get("value")
    return [*(turn.get("apis") or ()), *calls.values()]


def _taskmaster(utterances: list[Any]) -> Messages:
    """A call comes after the customer's message that led to it, and before the agent's that reports it."""
    messages: Messages = []
    for turn in utterances:
        said = {"role": turn["speaker"], "content": turn["text"]}
        calls = [{"role": "tool", "content": json.dumps(call, ensure_ascii=False)} for call in _api_calls(turn)]
        messages += [said, *calls] if str(turn["speaker"]).lower() == "user" else [*calls, said]
    return messages


@dataclass(frozen=True)
class Native:
    """A public corpus's own JSON layout."""

    name: str
    key: str
    marks: frozenset[str]
    """Keys that each turn has. ABCD's turns are pairs, and have none."""
    messages: Callable[[list[Any]], Messages]
    adds_calls: bool = False

    def fits(self, record: dict[str, Any]) -> bool:
        turns = record.get(self.key)
        if not isinstance(turns, list) or not turns:
            return False
        return (
            isinstance(turns[0], dict) and self.marks <= turns[0].keys() if self.marks else isinstance(turns[0], list)
        )


NATIVE = (
    Native("ABCD", "original", frozenset(), _abcd),
    Native("MultiWOZ 2.1", "log", frozenset({"text", "metadata"}), _multiwoz_21),
    Native("MultiWOZ 2.2 or Schema-Guided Dialogue", "turns", frozenset({"speaker", "utterance"}), _schema_guided),
    Native("Taskmaster", "utterances", frozenset({"speaker", "text"}), _taskmaster, adds_calls=True),
)
