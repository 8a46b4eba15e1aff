"""Records that each hold one whole dialogue."""

from typing import Any

from offrl.corpus import limits
from offrl.corpus.dialogue import Dialogue, Message
from offrl.corpus.formats.corpora import NATIVE
from offrl.corpus.formats.json_files import Record, parse_json
from offrl.corpus.formats.messages import is_message, parse_messages
from offrl.corpus.formats.names import COLUMNS, Reader, plain
from offrl.errors import UserError

_ID_KEYS = ("id", "conversationid", "dialogueid", "convoid", "chatid", "ticketid", "sessionid")
_MESSAGE_IDS = {"toolcallid", *(name for key in ("id", "author", "order") for rank in COLUMNS[key] for name in rank)}
_USUAL_KEYS = ("messages", "conversations")


def unpacked(value: Any, where: str) -> Any:
    """Exports often store JSON inside a string."""
    return (
        parse_json(value, where)
        if isinstance(value, str) and value.lstrip().startswith(("[{", "[]", "[ ", "[\n"))
        else value
    )


def _holds_messages(value: Any, reader: Reader) -> bool:
    try:
        value = unpacked(value, "")
    except UserError:
        return False
    return isinstance(value, list) and any(is_message(item, reader) for item in value[:3])


def _keys(record: dict[str, Any], reader: Reader) -> list[str]:
    """The keys that could hold the messages."""
    if reader.options.key:
        return [key for key in record if plain(key) == plain(reader.options.key)]
    usual = [key for key, value in record.items() if plain(key) in _USUAL_KEYS and isinstance(value, list)]
    return usual or [key for key, value in record.items() if _holds_messages(value, reader)]


def is_chat(value: Any, reader: Reader) -> bool:
    if not isinstance(value, dict):
        return _holds_messages(value, reader)
    return any(native.fits(value) for native in NATIVE) or bool(_keys(value, reader))


def check_one_conversation(messages: Any, where: str) -> None:
    """A bare list whose messages differ in an id of unknown purpose may be a table of many conversations."""
    rows = [message for message in messages if isinstance(message, dict)] if isinstance(messages, list) else []
    if rows:
        for key in rows[0]:
            if (
                plain(key).endswith("id")
                and plain(key) not in _MESSAGE_IDS
                and len({str(row.get(key)) for row in rows}) > 1
            ):
                raise UserError(
                    f"{where}: the messages differ in {key!r}, so they may be several conversations. If so, set "
                    f'data.columns.conversation={key}; if not, put them under "messages".'
                )


def _messages(record: dict[str, Any], where: str, reader: Reader) -> tuple[str, tuple[Message, ...]]:
    for native in NATIVE:
        if reader.options.key in (None, native.key) and native.fits(record):
            try:
                return native.name, parse_messages(native.messages(record[native.key]), where, reader)
            except (KeyError, TypeError, ValueError, AttributeError) as error:
                raise UserError(f"{where}: not in the layout of {native.name} ({error!r}).") from error
    keys = _keys(record, reader)
    if len(keys) > 1:
        raise UserError(f"{where}: {' and '.join(map(repr, keys))} each hold messages. Choose with data.key=NAME.")
    if not keys and not reader.options.key and [] in record.values():
        return "empty records", ()
    if keys and plain(keys[0]) not in _USUAL_KEYS and not reader.options.key:
        check_one_conversation(record[keys[0]], where)
    messages = parse_messages(unpacked(record[keys[0]], where) if keys else None, where, reader)
    if isinstance(prompt := record.get("system"), str) and prompt.strip():
        messages = (Message("system", limits.checked_text(prompt, f"{where}: the system prompt")), *messages)
    return f"messages under {keys[0]!r}", messages


def chat_of(record: Record, file: str, reader: Reader) -> tuple[str, Dialogue]:
    """The layout's name, and the dialogue."""
    value = record.value if isinstance(record.value, dict) else {"messages": record.value}
    layout, messages = _messages(value, record.where, reader)
    ids = {plain(key): found for key, found in value.items() if isinstance(found, str | int | float) and found != ""}
    given = next((ids[key] for key in _ID_KEYS if key in ids), record.name or f"{file}:{record.number}")
    return layout, Dialogue(limits.checked_text(str(given), f"{record.where}: the id"), messages)
