"""Replies that were written elsewhere, and come with the chats."""

import math
from contextlib import suppress
from dataclasses import replace
from typing import Any

from offrl.core.errors import UserError
from offrl.data import limits
from offrl.data.dialogue import CONTEXT_ONLY, CUSTOMER, STORED, USER, Dialogue, Message
from offrl.data.formats.own_words import without_thoughts

_KEY = "candidates"
_RECORD_KEYS = (_KEY, "generations")
"""The second is distilabel's."""


def given_scores(value: Any) -> dict[str, Any]:
    """The entry `scores` of a reply, if the value holds any."""
    scores = {}
    for name, given in value.items() if isinstance(value, dict) else ():
        with suppress(TypeError, ValueError, OverflowError):  # a reply that was not rated has a blank, or a word
            if math.isfinite(float(given)):
                scores[str(name)] = float(given)
    return {"scores": scores} if scores else {}


def _stored(given: list[Any], where: str) -> list[dict[str, Any]]:
    stored = []
    for each in filter(None, given):
        entry = each if isinstance(each, dict) else {"text": each}
        text = entry.get("text", entry.get("content"))
        if not isinstance(text, str):
            raise UserError(f'{where}: each of its candidates is text, or an object with "text".')
        text = without_thoughts(limits.checked_text(text, f"{where}: a candidate")).strip()
        stored.append({"text": text, **given_scores(entry.get("scores"))})
    return stored


def _is_replies(value: Any) -> bool:
    return isinstance(value, list) and any(isinstance(each, str | dict) for each in value)


def with_candidates(dialogue: Dialogue) -> Dialogue:
    """Takes a list from each agent message that has one. One beside the messages is for the last agent turn."""
    key = next((key for key in _RECORD_KEYS if _is_replies(dialogue.fields.get(key))), None)
    if not (key or any(_KEY in message.extra for message in dialogue.messages)):
        return dialogue
    turns = dialogue.agent_turns
    messages = list(dialogue.messages)
    if key and turns and any(message.role == USER for message in messages[turns[-1] :]):
        raise UserError(f"Dialogue {dialogue.id} has `{key}`, but ends with the customer. Add the agent's own reply.")
    for turn in turns:
        extra = dict(messages[turn].extra)
        given = extra.pop(_KEY, dialogue.fields[key] if key and turn == turns[-1] else None)
        if _is_replies(given):
            messages[turn] = replace(messages[turn], extra=extra | {STORED: _stored(given, f"Dialogue {dialogue.id}")})
    fields = {name: value for name, value in dialogue.fields.items() if name != key}
    return replace(dialogue, messages=tuple(messages), fields=fields)


def is_exported(row: dict[str, Any]) -> bool:
    """Whether a row is from `offrl export`, in which each earlier reply of its prompt has had a row of its own."""
    return row.keys() >= {CUSTOMER, "split"}


def as_context(messages: tuple[Message, ...]) -> tuple[Message, ...]:
    return tuple(replace(message, extra=message.extra | {CONTEXT_ONLY: True}) for message in messages)
