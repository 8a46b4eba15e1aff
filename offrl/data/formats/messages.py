"""A list of messages, as OpenAI, ShareGPT and their like write it."""

import json
from collections.abc import Iterator
from typing import Any

from offrl.core.errors import UserError
from offrl.data import limits
from offrl.data.dialogue import CONTEXT_ONLY, MARKS, ROLES, Message
from offrl.data.formats.markup import as_text
from offrl.data.formats.names import Reader, identifier, plain
from offrl.data.formats.notes import NOTES, is_note

_SPEAKER_KEYS = ("role", "from", "speaker", "sender", "author")
_TEXT_KEYS = ("content", "value", "text", "utterance", "message", "body")
_CALL_KEYS = ("tool_calls", "function_call", "api", "response")
_AS_WRITTEN = ("content", "value")
"""Under OpenAI's and ShareGPT's keys, HTML is what someone typed."""
_READ_LATER = ("time", "author", "addressee", "state", "weight", "macro")


def _key(message: dict[str, Any], usual: tuple[str, ...], given: str | None) -> str | None:
    if given is None and usual[0] in message:
        return usual[0]
    keys = {plain(key): key for key in message}
    return next((keys[name] for name in (plain(given or ""), *usual) if name and name in keys), None)


def is_message(value: Any, reader: Reader) -> bool:
    if not isinstance(value, dict):
        return False
    columns = reader.options.columns
    return bool(_key(value, _SPEAKER_KEYS, columns.speaker)) and bool(
        _key(value, _TEXT_KEYS, columns.text) or value.keys() & set(_CALL_KEYS)
    )


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def _parts(content: Any, what: str, reader: Reader) -> tuple[str, list[Any]]:
    """A message's text, and the tool calls and results among its content parts."""
    if not isinstance(content, list):
        number = isinstance(content, int | float) and not isinstance(content, bool)
        return "" if content is None or content != content else str(content) if number else content, []
    texts = []
    calls = []
    for part in content:
        if isinstance(text := (part.get("text") or part.get("refusal")) if isinstance(part, dict) else part, str):
            texts.append(text)
        elif not isinstance(part, dict):
            raise UserError(f"{what} has a content part that is neither text nor an object.")
        elif str(part.get("type")).startswith("tool"):
            calls.append(part)
        elif part.get("type") != "text":
            reader.counts["images and other content parts dropped"] += 1
    return "\n".join(texts), calls


def _check_marks(extra: dict[str, Any], what: str) -> None:
    """Keys that offrl itself writes must mean what it means by them."""
    for name in extra.keys() & MARKS.keys():
        if not MARKS[name](extra[name]):
            raise UserError(f"{what}: offrl reserves the key {name!r}, and {extra[name]!r:.40} is not a value of it.")


def _speaker(value: Any) -> Any:
    """Some exports describe the speaker with an object."""
    if not isinstance(value, dict):
        return value
    return next((value[key] for key in ("role", "type", "name", "id") if value.get(key) is not None), None)


def _messages(given: dict[str, Any], what: str, reader: Reader) -> Iterator[Message]:
    columns = reader.options.columns
    speaker = _key(given, _SPEAKER_KEYS, columns.speaker)
    text = _key(given, _TEXT_KEYS, columns.text)
    if speaker is None or (text is None and not given.keys() & set(_CALL_KEYS)):
        raise UserError(
            f'{what} needs "role" and "content". Other keys can be named with data.columns.speaker and '
            "data.columns.text."
        )
    if columns.speaker and plain(columns.speaker) == plain(speaker):
        reader.applied.add("columns.speaker")
    if columns.text and plain(columns.text) == plain(text or ""):
        reader.applied.add("columns.text")
    if not is_note(given, what, reader):
        role = reader.role(_speaker(given[speaker]), what, speaker)
    elif reader.options.notes:
        role = "system"
    else:
        reader.counts[NOTES] += 1
        return
    content, calls = _parts(given[text] if text else None, what, reader)
    limits.checked_text(content, f"{what}'s content")
    if text not in _AS_WRITTEN or reader.options.html:
        content = as_text(content, None, reader)
    extra = {}
    if len(given) > 2 or text is None:
        calls += [given[key] for key in _CALL_KEYS if given.get(key)]
        left_out = (speaker, text, "role", "content", *_CALL_KEYS)
        extra = {key: value for key, value in given.items() if key not in left_out and value is not None}
        if identifier(extra.get("weight")) == "0":
            extra[CONTEXT_ONLY] = True
        _check_marks(extra, what)
        reader.note_unused(key for key in extra if key not in MARKS and key not in _READ_LATER)
    if content.strip():
        yield Message(role, content, extra)
    elif not calls:
        reader.counts["blank messages dropped"] += 1
    yield from (Message("tool", limits.checked_text(as_json(call), f"{what}'s tool call")) for call in calls)


def _is_plain(message: Any) -> bool:
    """Already in our own form. Most messages of a large log are, and skipping the checks halves its reading time."""
    if type(message) is not dict or len(message) != 2 or message.get("role") not in ROLES:
        return False
    text = message.get("content")
    return type(text) is str and 0 < len(text) <= limits.MESSAGE and text.isascii() and not text.isspace()


def parse_messages(given: Any, where: str, reader: Reader) -> tuple[Message, ...]:
    """A tool call becomes a `tool` message, so that it is never taken for a reply."""
    if not isinstance(given, list | tuple):
        raise UserError(f'{where}: expected "messages": a list of {{"role": …, "content": …}}.')
    limits.check_messages(len(given), where)
    found: list[Message] = []
    options = reader.options
    untouched = not (options.agent or options.roles or options.html or options.columns.speaker or options.columns.text)
    for number, message in enumerate(given, 1):
        if untouched and _is_plain(message):
            found.append(Message(message["role"], message["content"]))
        else:
            found += _messages(message if isinstance(message, dict) else {}, f"{where}: message {number}", reader)
    return tuple(found)
