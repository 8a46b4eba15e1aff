"""A list of messages, as OpenAI, ShareGPT and their like write it."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from offrl.core.errors import UserError
from offrl.data import limits
from offrl.data.dialogue import ASSISTANT, CONTEXT_ONLY, MARKS, ROLES, USER, Message
from offrl.data.formats.customers import customer_field
from offrl.data.formats.fields import flattened
from offrl.data.formats.markup import as_text
from offrl.data.formats.names import AUTOMATIC, EVENTS, Reader, identifier, plain, truth, usual_role
from offrl.data.formats.notes import NOTES, is_note
from offrl.data.formats.own_words import THOUGHTS, may_hold_more, own_words

_SPEAKER_KEYS = ("role", "from", "speaker", "sender", "author")
_TEXT_KEYS = ("content", "value", "text", "utterance", "message", "body", "parts")
_CALL_KEYS = ("tool_calls", "function_call", "api", "response")
_AS_WRITTEN = ("content", "value", "parts")
"""Under OpenAI's, ShareGPT's and Gemini's keys, HTML is what someone typed."""
_TRAINED_KEYS = ("weight", "loss", "train", "training")
"""Where one of these is 0 or false, the message is only context."""
_READ_LATER = ("time", "author", "addressee", "state", "macro", "candidates", *_TRAINED_KEYS)
_CALL_PARTS = {"functioncall", "functionresponse", "tooluse", "toolresult"}
_THOUGHT_TYPES = ("thinking", "redacted_thinking", "thought", "reasoning", "reasoning_text", "summary_text")
_OPENING_MESSAGES = 5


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


def _is_thought(item: dict[str, Any]) -> bool:
    return item.get("thought") is True or item.get("type") in _THOUGHT_TYPES or item.get("channel") == "analysis"


def _is_call(item: dict[str, Any]) -> bool:
    """A content part or a Responses item that holds a tool's call or its result."""
    kind = str(item.get("type"))
    has_call = any(plain(key) in _CALL_PARTS and value for key, value in item.items())
    return has_call or kind.startswith("tool") or kind.endswith(("_call", "_call_output", "tool_use", "tool_result"))


def _parts(content: Any, what: str, reader: Reader) -> tuple[str, list[Any]]:
    """A message's text, and the tool calls and results among its content parts."""
    if not isinstance(content, list):
        number = isinstance(content, int | float) and not isinstance(content, bool)
        return "" if content is None or content != content else str(content) if number else content, []
    texts = []
    calls = []
    for part in content:
        if isinstance(part, dict) and _is_thought(part):
            reader.counts[THOUGHTS] += 1
        elif isinstance(text := (part.get("text") or part.get("refusal")) if isinstance(part, dict) else part, str):
            texts.append(text)
        elif not isinstance(part, dict):
            raise UserError(f"{what} has a content part that is neither text nor an object.")
        elif _is_call(part):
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


def _speaker_of(message: dict[str, Any], reader: Reader) -> str:
    return identifier(_speaker(message.get(_key(message, _SPEAKER_KEYS, reader.options.columns.speaker) or "")))


def customer_of(messages: Any, reader: Reader) -> dict[str, str]:
    """The field that names the customer, if one of their first messages has its author's id."""
    for message in messages[:_OPENING_MESSAGES]:
        is_bare = not isinstance(message, dict) or message.keys() == {"role", "content"}
        if not is_bare and usual_role(_speaker_of(message, reader)) == USER:
            return customer_field(flattened(message), reader, ("authorid", "senderid", "userid", "fromid"))
    return {}


def _messages(given: dict[str, Any], what: str, reader: Reader, has_agents: bool) -> Iterator[Message]:
    """In a chat that `has_agents`, a bot's messages are only context."""
    columns = reader.options.columns
    speaker = _key(given, _SPEAKER_KEYS, columns.speaker)
    text = _key(given, _TEXT_KEYS, columns.text)
    if _is_thought(given):
        reader.counts[THOUGHTS] += 1
        return
    if speaker is None and _is_call(given):
        yield Message("tool", limits.checked_text(as_json(given), f"{what}'s tool call"))
        return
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
    content, written_calls = own_words(role, content, reader)
    extra = {}
    if len(given) > 2 or text is None:
        calls += [given[key] for key in _CALL_KEYS if given.get(key)]
        left_out = (speaker, text, "role", "content", *_CALL_KEYS)
        extra = {key: value for key, value in given.items() if key not in left_out and value is not None}
        if any(truth(extra.get(key)) is False for key in _TRAINED_KEYS):
            extra[CONTEXT_ONLY] = True
        _check_marks(extra, what)
        reader.note_unused(key for key in extra if key not in MARKS and key not in _READ_LATER)
    if has_agents and reader.is_bot(_speaker(given[speaker])):
        reader.remarks[AUTOMATIC] += 1
        extra[CONTEXT_ONLY] = True
    if content.strip():
        yield Message(role, content, extra)
    elif not calls and not written_calls:
        reader.counts["blank messages dropped"] += 1
    yield from (Message("tool", call) for call in written_calls)
    yield from (Message("tool", limits.checked_text(as_json(call), f"{what}'s tool call")) for call in calls)


def _is_plain(message: Any) -> bool:
    """Whether a message is in our own form. Most are, and skipping the checks halves the reading time."""
    if type(message) is not dict or len(message) != 2 or message.get("role") not in ROLES:
        return False
    text = message.get("content")
    is_text = type(text) is str and 0 < len(text) <= limits.MESSAGE and text.isascii() and not text.isspace()
    return is_text and not may_hold_more(message["content"])


def _has_agents(messages: Sequence[Any], reader: Reader) -> bool:
    """Whether anyone but a bot speaks for the company."""
    names = {_speaker_of(message, reader) for message in messages if isinstance(message, dict)}
    agents = (name for name in names if usual_role(name) == ASSISTANT and not reader.is_bot(name))
    return bool(reader.options.agent) or any(agents)


def _events(messages: Sequence[Any], reader: Reader) -> set[int]:
    """The numbers of a log's entries, such as Rasa's actions, that lack the text which data.columns.text names."""
    text = reader.options.columns.text
    if not text:
        return set()
    entries = {number: each for number, each in enumerate(messages, 1) if isinstance(each, dict)}
    textless = {number for number, each in entries.items() if not _key(each, (text,), text)}
    if len(textless) == len(entries):
        return set()
    return {n for n in textless if not entries[n].keys() & {"content", *_CALL_KEYS} and not _is_call(entries[n])}


def parse_messages(given: Any, where: str, reader: Reader) -> tuple[Message, ...]:
    """A tool call becomes a `tool` message, so that it is never taken for a reply."""
    if not isinstance(given, list | tuple):
        raise UserError(f'{where}: expected "messages": a list of {{"role": …, "content": …}}.')
    limits.check_messages(len(given), where)
    found: list[Message] = []
    options = reader.options
    untouched = not (options.agent or options.roles or options.html or options.columns.speaker or options.columns.text)
    events = _events(given, reader)
    has_agents = None
    for number, message in enumerate(given, 1):
        if untouched and _is_plain(message):
            found.append(Message(message["role"], message["content"]))
        elif number in events:
            reader.counts[EVENTS] += 1
        else:
            if has_agents is None:
                has_agents = _has_agents(given, reader)
            entry = message if isinstance(message, dict) else {}
            found += _messages(entry, f"{where}: message {number}", reader, has_agents)
    return tuple(found)
