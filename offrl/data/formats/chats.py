"""Records that each hold one whole dialogue."""

import ast
import re
from typing import Any

from offrl.core.errors import UserError
from offrl.data import limits
from offrl.data.dialogue import CUSTOMER, GROUP, Dialogue, Message
from offrl.data.formats.corpora import NATIVE
from offrl.data.formats.fields import record_fields
from offrl.data.formats.json_files import Record, parse_json
from offrl.data.formats.messages import customer_of, is_message, parse_messages
from offrl.data.formats.names import COLUMNS, Reader, plain

_ID_KEYS = ("id", "conversationid", "dialogueid", "convoid", "chatid", "ticketid", "sessionid")
_MESSAGE_IDS = {"toolcallid", *(name for key in ("id", "author", "order") for rank in COLUMNS[key] for name in rank)}
_USUAL_KEYS = ("messages", "conversations")
_PROMPT_KEYS = ("system", "systemInstruction", "system_instruction", "system_prompt", "instructions")
_PACKED = re.compile(r"""\s*\[\s*(?:\{\s*(["'])|\]\s*$)""")


def unpacked(value: Any, where: str) -> Any:
    """Exports often store a list inside a string: as JSON, or as pandas prints it."""
    start = _PACKED.match(value) if isinstance(value, str) else None
    if not start:
        return value
    if start[1] != "'":
        return parse_json(value, where)
    try:
        found = ast.literal_eval(re.sub(r"\}\n \{", "}, {", value.strip()))  # NumPy puts no comma between items
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError) as error:
        raise UserError(f"{where}: the messages are neither JSON nor a Python list.") from error
    limits.check_depth(found, where)
    return found


def _holds_messages(value: Any, reader: Reader) -> bool:
    try:
        value = unpacked(value, "")
    except UserError:
        return False
    searched = limits.MESSAGES if reader.options.columns.text else 3  # a log of events may open with many others
    return isinstance(value, list) and any(is_message(item, reader) for item in value[:searched])


def message_keys(record: dict[str, Any], reader: Reader) -> list[str]:
    """The keys that could hold the messages."""
    if reader.options.key:
        return [key for key in record if plain(key) == plain(reader.options.key)]
    usual = [key for key, value in record.items() if plain(key) in _USUAL_KEYS and isinstance(value, list)]
    return usual or [key for key, value in record.items() if _holds_messages(value, reader)]


def is_chat(value: Any, reader: Reader) -> bool:
    if not isinstance(value, dict):
        return _holds_messages(value, reader)
    return any(native.fits(value) for native in NATIVE) or bool(message_keys(value, reader))


def check_one_conversation(messages: Any, where: str, speaker: str | None = None) -> None:
    """A bare list whose messages differ in an id of unknown purpose may be a table of many conversations."""
    rows = [message for message in messages if isinstance(message, dict)] if isinstance(messages, list) else []
    if rows:
        for key in rows[0]:
            if (
                plain(key).endswith("id")
                and plain(key) not in (*_MESSAGE_IDS, plain(speaker or ""))
                and len({str(row.get(key)) for row in rows}) > 1
            ):
                raise UserError(
                    f"{where}: the messages differ in {key!r}, so they may be several conversations. If so, set "
                    f'data.columns.conversation={key}; if not, put them under "messages".'
                )


def _messages(record: dict[str, Any], where: str, reader: Reader) -> tuple[str, tuple[Message, ...], list[str]]:
    """The layout's name, the messages, and the keys that they came from."""
    for native in NATIVE:
        if reader.options.key in (None, native.key) and native.fits(record):
            reader.applied.add("key")
            try:
                messages = parse_messages(native.messages(record[native.key]), where, reader)
                return native.name, _grouped_by_speech(messages) if native.adds_calls else messages, [native.key]
            except (KeyError, TypeError, ValueError, AttributeError) as error:
                raise UserError(f"{where}: not in the layout of {native.name} ({error!r}).") from error
    keys = message_keys(record, reader)
    if len(keys) > 1:
        raise UserError(f"{where}: {' and '.join(map(repr, keys[:3]))} each hold messages. Choose with data.key=NAME.")
    if not keys:
        nested = [key for key, value in record.items() if isinstance(value, list) and _holds_objects(value)]
        if not reader.options.key and not nested and [] in record.values():
            return "empty records", (), list(record)
        if not reader.options.key and nested:
            raise UserError(
                f"{where}: {nested[0]!r} may hold the messages, with the keys {', '.join(record[nested[0]][0])[:200]}. "
                "If so, name two of them with data.columns.speaker=NAME and data.columns.text=NAME."
            )
    if keys and plain(keys[0]) not in _USUAL_KEYS and not reader.options.key:
        check_one_conversation(record[keys[0]], where, reader.options.columns.speaker)
    messages = parse_messages(unpacked(record[keys[0]], where) if keys else None, where, reader)
    reader.applied.add("key")
    prompt_key = next((key for key in _PROMPT_KEYS if record.get(key)), "system")
    prompt = _system_prompt(record.get(prompt_key), where, reader)
    return f"messages under {keys[0]!r}", (*prompt, *messages), [keys[0], prompt_key]


def _system_prompt(given: Any, where: str, reader: Reader) -> tuple[Message, ...]:
    """From text, Anthropic's list of parts, or Gemini's object that holds them."""
    content = given.get("parts") if isinstance(given, dict) else given
    if isinstance(content, list) or (isinstance(content, str) and content.strip()):
        return parse_messages([{"role": "system", "content": content}], f"{where}: the system prompt", reader)
    return ()


def _grouped_by_speech(messages: tuple[Message, ...]) -> tuple[Message, ...]:
    """Chats that differ only in their API calls, such as in an order's number, must share a split."""
    spoken = tuple(message for message in messages if message.role != "tool")
    if len(spoken) < len(messages):
        messages[0].extra[GROUP] = Dialogue("", spoken).key
    return messages


def _holds_objects(items: list[Any]) -> bool:
    return bool(items) and isinstance(items[0], dict)


def record_id(record: Record, file: str) -> tuple[str, str]:
    """Returns a record's id, and the key that gave it, if one did."""
    value = record.value if isinstance(record.value, dict) else {}
    keys = {plain(key): key for key, found in value.items() if isinstance(found, str | int | float) and found != ""}
    key = next((keys[name] for name in _ID_KEYS if name in keys), "")
    given = str(value[key]) if key else record.name or f"{file}:{record.number}"
    return limits.checked_text(given, f"{record.where}: the id"), key


def chat_of(record: Record, file: str, reader: Reader) -> tuple[str, Dialogue]:
    """The layout's name, and the dialogue."""
    value = record.value if isinstance(record.value, dict) else {"messages": record.value}
    layout, messages, taken = _messages(value, record.where, reader)
    name, id_key = record_id(record, file)
    has_more = len(value) > 1 + bool(id_key)
    fields = record_fields(value, (*taken, id_key, ""), reader) if has_more else {}
    if any(layout == native.name for native in NATIVE):
        fields.pop(CUSTOMER, None)
    elif isinstance(value.get(taken[0]), list):
        fields = customer_of(value[taken[0]], reader) | fields
    return layout, Dialogue(name, messages, fields)
