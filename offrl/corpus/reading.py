"""Dialogues from `messages` JSONL."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from offrl.corpus.dialogue import ASSISTANT, ROLES, USER, Dialogue, Message
from offrl.corpus.files import json_lines, sources
from offrl.errors import UserError

MAX_MESSAGE = 1_000_000
MAX_MESSAGES = 10_000
_ROLES = {role: role for role in ROLES} | {"customer": USER, "agent": ASSISTANT}


def checked_text(value: Any, what: str) -> str:
    if not isinstance(value, str):
        raise UserError(f"{what} must be text, not {value!r:.40}.")
    if len(value) > MAX_MESSAGE:
        raise UserError(f"{what} is longer than the limit of {MAX_MESSAGE:,} characters.")
    try:
        value.encode()
    except UnicodeError as error:
        raise UserError(f"{what} holds half of a surrogate pair, which is not text.") from error
    return value


def parse_messages(given: Any, where: str, counts: Counter[str] | None = None) -> tuple[Message, ...]:
    """Blank messages are dropped, and counted."""
    if not isinstance(given, list | tuple):
        raise UserError(f'{where}: expected "messages": a list of {{"role": …, "content": …}}.')
    if len(given) > MAX_MESSAGES:
        raise UserError(f"{where}: more than the limit of {MAX_MESSAGES:,} messages.")
    messages = []
    for number, message in enumerate(given, 1):
        what = f"{where}: message {number}"
        if not isinstance(message, dict) or not {"role", "content"} <= message.keys():
            raise UserError(f'{what} needs "role" and "content".')
        role = _ROLES.get(str(message["role"]).strip().lower())
        if role is None:
            raise UserError(f"{what} has the role {message['role']!r:.40}. The roles are {', '.join(_ROLES)}.")
        content = "" if message["content"] is None else checked_text(message["content"], f"{what}'s content")
        if content.strip():
            messages.append(Message(role, content, {k: v for k, v in message.items() if k not in ("role", "content")}))
        elif counts is not None:
            counts["blank messages dropped"] += 1
    return tuple(messages)


def read_corpus(place: str, counts: Counter[str], keep_empty: bool = False) -> Iterator[tuple[str | None, Dialogue]]:
    """Each dialogue, with the split that its file's name gives. `counts` gathers what was read and dropped."""
    for source in sources(place):
        for number, record in json_lines(source):
            where = f"{source.uri}, line {number}"
            messages = parse_messages(record.get("messages") if isinstance(record, dict) else None, where, counts)
            if not messages and not keep_empty:
                counts["empty dialogues dropped"] += 1
                continue
            name = f"{source.name}:{number}" if record.get("id") is None else str(record["id"])
            dialogue = Dialogue(checked_text(name, f"{where}: the id"), messages)
            counts.update({"dialogues": 1, "messages": len(messages), "agent turns": len(dialogue.agent_turns)})
            yield source.split, dialogue


def describe(counts: Counter[str]) -> str:
    return ", ".join(f"{count:,} {name}" for name, count in sorted(counts.items(), key=lambda c: "dropped" in c[0]))
