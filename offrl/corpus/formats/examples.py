"""Fine-tuning sets: a question with its answer, a chosen and a rejected reply, or a reply with a label."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from offrl.corpus import limits
from offrl.corpus.dialogue import ASSISTANT, CONTEXT_ONLY, GROUP, PAIR, SHOWN, USER, Dialogue, Message
from offrl.corpus.formats.chats import message_keys, record_id, unpacked
from offrl.corpus.formats.fields import record_fields
from offrl.corpus.formats.json_files import Record
from offrl.corpus.formats.markup import as_text
from offrl.corpus.formats.messages import parse_messages
from offrl.corpus.formats.names import Reader, identifier, plain
from offrl.corpus.formats.rows import cell_text
from offrl.errors import UserError
from offrl.storage.stage import fingerprint

_SPEAKER_LINE = re.compile(r"\n\n(Human|Assistant): ?")
_LABELS = ("label", "ktotag")


def messages_in(value: Any, role: str, where: str, reader: Reader) -> tuple[Message, ...]:
    """From a list of messages, one message, a transcript with Human: and Assistant:, or what `role` said."""
    value = unpacked(value, where)
    if isinstance(value, dict):
        value = value.get("messages", [value])
    if isinstance(value, list):
        return parse_messages(value, where, reader)
    text = as_text(cell_text(value, where), None, reader)
    if _SPEAKER_LINE.match(text):
        parts = _SPEAKER_LINE.split(text)[1:]
        spoken = zip(parts[::2], parts[1::2], strict=True)
        return tuple(Message(USER if name == "Human" else ASSISTANT, said) for name, said in spoken if said.strip())
    return (Message(role, text),) if text.strip() else ()


def _prompt(row: dict[str, Any], key: str | None, where: str, reader: Reader) -> tuple[tuple[Message, ...], set[str]]:
    """Its messages, and the keys that they came from. Alpaca splits a question over `instruction` and `input`."""
    if key is None:
        return (), set()
    named = {plain(name): name for name in row}
    value = row.get(key)
    taken = {key}
    detail = row.get(named.get("input", ""))
    if plain(key) == "instruction" and isinstance(value, str) and isinstance(detail, str):
        value = f"{value}\n\n{detail}" if detail.strip() else value
        taken.add(named["input"])
    messages = messages_in(value, USER, where, reader)
    if "system" in named:
        taken.add(named["system"])
        messages = (*messages_in(row[named["system"]], "system", where, reader), *messages)
    return messages, taken


def is_pair(record: Any, reader: Reader) -> bool:
    if reader.options.key or not isinstance(record, dict):
        return False
    sides = [reader.matches(record, purpose) for purpose in ("chosen", "rejected")]
    return all(keys and isinstance(record[keys[0]], str | list | dict) for keys in sides)


def pair_of(record: Record, file: str, reader: Reader) -> Dialogue:
    """The chosen reply stands as the gold one, and holds both as logged suggestions."""
    row, where = record.value, record.where
    keys = [str(reader.column(row, purpose, where)) for purpose in ("chosen", "rejected")]
    chosen, rejected = (messages_in(row[key], ASSISTANT, where, reader) for key in keys)
    if chosen[:-1] != rejected[:-1] and chosen and rejected:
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
    shown = [{"text": text, "reward": reward} for text, reward in zip(replies, (1.0, 0.0), strict=True)]
    messages.append(Message(ASSISTANT, replies[0], {SHOWN: shown, PAIR: True}))
    return Dialogue(name, tuple(messages), record_fields(row, {*keys, *taken, id_key}, reader))


def label_key(record: Any, reader: Reader) -> str | None:
    """The key that says whether a chat's last reply is a good one."""
    if not isinstance(record, dict):
        return None
    given = reader.options.columns.reward
    if given:
        return next(iter(reader.matches(record, "reward")), None)
    is_flag = {key: str(value).lower() in ("true", "false") for key, value in record.items() if plain(key) in _LABELS}
    return next((key for key in is_flag if is_flag[key]), None)


def as_feedback(records: Iterable[Record], label: str, file: str, reader: Reader) -> Iterator[Record]:
    """Labelled chats, as the rows of a feedback log."""
    for record in records:
        row = record.value if isinstance(record.value, dict) else {}
        keys = message_keys(row, reader)
        try:
            messages = messages_in(row[keys[0]], USER, record.where, reader) if keys else ()
            if not messages or messages[-1].role != ASSISTANT:
                raise UserError(
                    f"{record.where}: {label!r} should judge a last reply by the agent, and there is none. If it is "
                    "about the whole chat, set data.columns.reward=none."
                )
        except UserError as error:
            reader.bad_record(error, record.value)
            continue
        name, id_key = record_id(record, file)
        reader.note_unused(key for key in row if key not in (keys[0], label, id_key))
        context = [message.as_dict() for message in messages[:-1]]
        value = {"context": context, "suggestion": messages[-1].content, label: row.get(label)}
        yield record._replace(value=value, name=name)


def is_question_table(header: Sequence[Any], reader: Reader) -> bool:
    return all(reader.matches(header, purpose) for purpose in ("question", "answer"))


class QuestionTable:
    """Reads a table with a question and its answer in each row. Rows that name one conversation are joined."""

    def __init__(self, header: Sequence[str], where: str, reader: Reader) -> None:
        self._reader = reader
        self._columns = {key: reader.column(header, key, where) for key in ("question", "answer", "conversation")}
        chosen = ", ".join(f"{purpose}: {name!r}" for purpose, name in self._columns.items() if name)
        self.layout = f"questions and answers ({chosen})"

    def _exchange(self, record: Record, file: str) -> Dialogue:
        row, where = record.value, record.where
        if not isinstance(row, dict):
            raise UserError(f"{where}: expected an object with a question and its answer.")
        question, taken = _prompt(row, self._columns["question"], where, self._reader)
        answer = messages_in(row.get(self._columns["answer"]), ASSISTANT, where, self._reader)
        self._reader.counts["blank messages dropped"] += (not question) + (not answer)
        name, id_key = record_id(record, file)
        fields = record_fields(row, {*taken, *filter(None, self._columns.values()), id_key}, self._reader)
        return Dialogue(identifier(row.get(self._columns["conversation"])) or name, question + answer, fields)

    def dialogues(self, records: Iterable[Record], file: str) -> Iterator[Dialogue]:
        exchanges = self._reader.each(records, lambda record: self._exchange(record, file))
        if not self._columns["conversation"]:
            yield from exchanges
            return
        joined: dict[str, list[Dialogue]] = {}
        for exchange in exchanges:
            joined.setdefault(exchange.id, []).append(exchange)
            limits.check_messages(2 * len(joined[exchange.id]), f"{file}, conversation {exchange.id}")
        for name, parts in joined.items():
            yield Dialogue(name, tuple(message for part in parts for message in part.messages), parts[0].fields)
