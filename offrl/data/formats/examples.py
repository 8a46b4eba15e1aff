"""Fine-tuning sets: a question with its answer, a chosen and a rejected reply, or a reply with a label."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from offrl.core.errors import UserError
from offrl.core.storage.stage import fingerprint
from offrl.data.dialogue import ASSISTANT, CONTEXT_ONLY, CUSTOMER, GROUP, PAIR, SHOWN, USER, Dialogue, Message
from offrl.data.formats.candidates import as_context, given_scores, is_exported
from offrl.data.formats.chats import message_keys, record_id, unpacked
from offrl.data.formats.fields import record_fields
from offrl.data.formats.json_files import Record
from offrl.data.formats.markup import as_text
from offrl.data.formats.messages import parse_messages
from offrl.data.formats.names import LABEL_COLUMNS, Reader, identifier, plain, truth
from offrl.data.formats.own_words import own_words
from offrl.data.formats.rows import MessageTable, cell_text, exact_id

_SPEAKER_LINE = re.compile(r"\n\n(Human|Assistant): ?")


def messages_in(value: Any, role: str, where: str, reader: Reader) -> tuple[Message, ...]:
    """Reads a list of messages, one message, a transcript with Human: and Assistant:, or what `role` said."""
    value = unpacked(value, where)
    if isinstance(value, dict):
        value = value.get("messages", [value])
    if isinstance(value, list):
        return parse_messages(value, where, reader)
    text = as_text(cell_text(value, where), None, reader)
    if _SPEAKER_LINE.match(text):
        parts = _SPEAKER_LINE.split(text)[1:]
        spoken = zip(parts[::2], parts[1::2], strict=True)
        return tuple(m for name, said in spoken for m in _said(USER if name == "Human" else ASSISTANT, said, reader))
    return _said(role, text, reader)


def _said(role: str, text: str, reader: Reader) -> tuple[Message, ...]:
    text, calls = own_words(role, text, reader)
    spoken = [Message(role, text)] if text.strip() else []
    return *spoken, *(Message("tool", call) for call in calls)


def _prompt(row: dict[str, Any], key: str | None, where: str, reader: Reader) -> tuple[tuple[Message, ...], set[str]]:
    """Its messages, and the keys that they came from. Alpaca splits a question over `instruction` and `input`."""
    if key is None:
        return (), set()
    named = {plain(name): name for name in row}
    value = row.get(key)
    taken = {key}
    detail = row[named["input"]] if "input" in named else None
    if plain(key) == "instruction" and isinstance(value, str) and isinstance(detail, str):
        value = f"{value}\n\n{detail}" if detail.strip() else value
        taken.add(named["input"])
    messages = messages_in(value, USER, where, reader)
    history = row[named["history"]] if "history" in named else None
    if isinstance(history, list) and all(isinstance(each, list) and len(each) == 2 for each in history):
        taken.add(named["history"])
        earlier = [{"role": r, "content": t} for each in history for r, t in zip((USER, ASSISTANT), each, strict=True)]
        messages = (*parse_messages(earlier, where, reader), *messages)
    if "system" in named:
        taken.add(named["system"])
        messages = (*messages_in(row[named["system"]], "system", where, reader), *messages)
    return messages, taken


def is_pair(record: Any, reader: Reader) -> bool:
    if reader.options.key or not isinstance(record, dict):
        return False
    sides = [reader.matches(record, purpose) for purpose in ("chosen", "rejected")]
    if sides[1] and not sides[0]:  # in ms-swift's layout, the chat ends with the chosen reply
        rejected = record[sides[1][0]]
        may_be_status = plain(sides[1][0]) == "rejected" and not reader.options.columns.rejected
        is_reply = isinstance(rejected, list | dict) or (isinstance(rejected, str) and not may_be_status)
        return bool(is_reply and rejected and message_keys(record, reader))
    return all(sides) and any(isinstance(record[keys[0]], str | list | dict) for keys in sides)


def pair_of(record: Record, file: str, reader: Reader) -> Dialogue:
    """The chosen reply stands as the gold one, and holds both as logged suggestions."""
    row, where = record.value, record.where
    rejected_key = str(reader.column(row, "rejected", where))
    chat_keys = (key for key in message_keys(row, reader) if key != rejected_key)
    keys = [reader.column(row, "chosen", where) or next(chat_keys, ""), rejected_key]
    chosen, rejected = (messages_in(row.get(key), ASSISTANT, where, reader) for key in keys)
    if chosen[:-1] != rejected[:-1] and chosen and len(rejected) > 1:
        raise UserError(f"{where}: the chosen and rejected chats differ before their last message.")
    chats = [key for key in message_keys(row, reader) if key not in keys]
    prompt, taken = _prompt(row, chats[0] if chats else reader.column(row, "question", where), where, reader)
    repeats_prompt = any(message.role == USER for message in chosen)
    context = chosen[:-1] if repeats_prompt else (*prompt, *chosen[:-1])
    replies = [side[-1].content for side in (chosen, rejected) if side and side[-1].role == ASSISTANT]
    name, id_key = record_id(record, file)
    if len(set(replies)) < 2:
        reader.counts["pairs without two different replies dropped"] += 1
        return Dialogue(name, ())
    if not context:
        raise UserError(f"{where}: the pair has no prompt. Name its column with data.columns.question=NAME.")
    messages = [replace(m, extra=m.extra | ({CONTEXT_ONLY: True} if m.role == ASSISTANT else {})) for m in context]
    messages[0].extra[GROUP] = fingerprint([(message.role, message.content) for message in context])
    shown: list[dict[str, Any]] = [
        {"text": text, "reward": reward} for text, reward in zip(replies, (1.0, 0.0), strict=True)
    ]
    for reply, key in zip(shown, keys, strict=True):
        reply |= given_scores(row.get(f"{key}_scores"))
    messages.append(Message(ASSISTANT, replies[0], {SHOWN: shown, PAIR: True}))
    return Dialogue(name, tuple(messages), record_fields(row, {*keys, *taken, id_key}, reader))


def has_label(header: Sequence[str]) -> bool:
    return any(plain(key) in LABEL_COLUMNS for key in header)


def label_key(records: Sequence[Record], reader: Reader) -> str | None:
    """The key that says whether each record's last reply is a good one."""
    rows = [record.value for record in records if isinstance(record.value, dict)]
    if reader.options.columns.reward:
        return next((key for row in rows for key in reader.matches(row, "reward")), None)
    for key in dict.fromkeys(key for row in rows for key in row if plain(key) in LABEL_COLUMNS):
        values = {identifier(row.get(key)).lower() for row in rows} - {""}
        if values and all(truth(value) is not None for value in values):
            if values <= {"true", "false"} or plain(key) == "ktotag":
                return key
            advice = f"If it says whether the last reply is a good one, set data.columns.reward={key}"
            reader.doubts[f"Replies are trained on whatever their {key!r}. {advice}"] = None
    return None


def as_feedback(
    records: Iterable[Record], label: str, read: Callable[[Record], Dialogue], reader: Reader
) -> Iterator[Record]:
    """Labelled chats or answers, as the rows of a feedback log."""

    def row_of(record: Record) -> Record:
        dialogue = read(record)
        if not dialogue.messages or dialogue.messages[-1].role != ASSISTANT:
            raise UserError(
                f"{record.where}: {label!r} should judge a last reply by the agent, and there is none. If it is "
                "about the whole chat, set data.columns.reward=none."
            )
        reader.note_unused(name for name in dialogue.fields if name not in (label, CUSTOMER))
        *context, reply = (message.as_dict() for message in dialogue.messages)
        value = {"context": context, "suggestion": reply, label: dialogue.fields.get(label)}
        value |= given_scores(record.value.get("scores"))
        if CUSTOMER in dialogue.fields:
            value[CUSTOMER] = dialogue.fields[CUSTOMER]
        return record._replace(value=value, name=dialogue.id)

    return reader.each(records, row_of)


def is_question_table(header: Sequence[Any], reader: Reader) -> bool:
    return all(reader.matches(header, purpose) for purpose in ("question", "answer"))


class QuestionTable:
    """Reads a table with a question and its answer in each row. Rows that name one conversation are joined."""

    def __init__(self, header: Sequence[str], where: str, reader: Reader) -> None:
        self._reader = reader
        self._where = where
        self._ordering = [name for key in ("time", "order") for name in reader.matches(header, key)]
        self._columns = {key: reader.column(header, key, where) for key in ("question", "answer", "conversation")}
        chosen = ", ".join(f"{purpose}: {name!r}" for purpose, name in self._columns.items() if name)
        self.layout = f"questions and answers ({chosen})"

    def exchange(self, record: Record, file: str) -> Dialogue:
        row, where = record.value, record.where
        if not isinstance(row, dict):
            raise UserError(f"{where}: expected an object with a question and its answer.")
        question, taken = _prompt(row, self._columns["question"], where, self._reader)
        if is_exported(row):
            question = as_context(question)
        answer = messages_in(row.get(self._columns["answer"]), ASSISTANT, where, self._reader)
        self._reader.counts["blank messages dropped"] += (not question) + (not answer)
        name, id_key = record_id(record, file)
        fields = record_fields(row, {*taken, *filter(None, self._columns.values()), id_key}, self._reader)
        return Dialogue(exact_id(row.get(self._columns["conversation"]), where) or name, question + answer, fields)

    def dialogues(self, records: Iterable[Record], file: str) -> Iterator[Dialogue]:
        conversation = self._columns["conversation"]
        if not conversation:
            return self._reader.each(records, lambda record: self.exchange(record, file))
        exchanges: dict[str, Dialogue] = {}

        def as_one_row(record: Record) -> Record:
            """An exchange is ordered, and found to be a repeat, as a table's message is."""
            exchange = self.exchange(record, file)
            exchanges[exchange.key] = exchange
            others = {name: record.value.get(name) for name in self._ordering} | exchange.fields
            return record._replace(value=others | {conversation: exchange.id, "role": USER, "text": exchange.key})

        rows = list(self._reader.each(records, as_one_row))
        header = list(dict.fromkeys(name for row in rows for name in row.value))
        ordered = MessageTable(header, self._where, self._reader).dialogues(rows, file) if rows else ()
        return (
            replace(
                each, messages=tuple(message for row in each.messages for message in exchanges[row.content].messages)
            )
            for each in ordered
        )
