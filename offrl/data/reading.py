"""Dialogues from any file: its name says how to get records, and its first record says what they are."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, groupby, islice
from typing import TYPE_CHECKING, Any

from offrl.core.errors import UserError
from offrl.data import limits
from offrl.data.dialogue import Dialogue
from offrl.data.files import SPLIT_NAMES, SUFFIXES, Source, sources
from offrl.data.formats.candidates import with_candidates
from offrl.data.formats.chats import chat_of, check_one_conversation, is_chat, message_keys
from offrl.data.formats.examples import (
    QuestionTable,
    as_feedback,
    has_label,
    is_pair,
    is_question_table,
    label_key,
    pair_of,
)
from offrl.data.formats.feedback import Feedback, is_feedback, is_our_line
from offrl.data.formats.fields import flattened
from offrl.data.formats.json_files import Record, json_lines, json_records
from offrl.data.formats.labelled import grouped, is_tabbed, is_ubuntu_table, tabbed_rows, ubuntu_dialogues
from offrl.data.formats.messages import is_message, parse_messages
from offrl.data.formats.names import Reader, desk_of, plain
from offrl.data.formats.rows import PURPOSES, MessageTable, is_message_table
from offrl.data.formats.table_files import no_header, table_records
from offrl.data.formats.tickets import page_items, ticket_desk, ticket_of, unpaged

if TYPE_CHECKING:
    from offrl.core.config.data import Reading

_HEADER_RECORDS = 1000
_FEEDBACK_PURPOSES = ("context", "suggestion", "reward", "sent")
Found = Iterator[tuple[str | None, Dialogue]]


def _records(source: Source, reader: Reader) -> Iterator[Record]:
    def is_header(names: Sequence[Any]) -> bool:
        holds_chats = plain(reader.options.key or "messages") in (plain(str(name)) for name in names)
        holds_pairs = all(reader.matches(names, purpose) for purpose in ("chosen", "rejected"))
        tables = (is_message_table, is_feedback, is_question_table)
        is_table = any(fits(names, reader) for fits in tables) or is_ubuntu_table(names)
        return is_table or holds_pairs or (holds_chats and len(names) > 1)

    def is_compound(value: Any) -> bool:
        """A record that has parts which could pass for records themselves."""
        return bool(ticket_desk(value) or page_items(value)) or is_pair(value, reader)

    def is_record(value: Any) -> bool:
        """Whether part of a JSON value is a record. A lone dialogue's message must not pass for a row."""
        names = list(value) if isinstance(value, dict) else []
        if desk_of(tuple(names)).name:
            names = list(flattened(value))
        is_grouped = desk_of(tuple(names)).thread or any(reader.matches(names, k) for k in ("conversation", "parent"))
        if (is_grouped and is_message_table(names, reader)) or is_feedback(names, reader) or is_compound(value):
            return True
        return not is_message(value, reader) and (is_chat(value, reader) or is_question_table(names, reader))

    if source.suffix == ".json":
        return chain.from_iterable(json_records(file, reader, is_record, is_compound, is_chat) for file in source.files)
    table = table_records(source, is_header, reader)
    if table is not None:
        return table
    if source.suffix in (".jsonl", ".ndjson", ""):
        return chain.from_iterable(json_lines(file, reader) for file in source.files)
    raise UserError(
        f"{source.uri}: offrl does not read {source.suffix} files. Save it as one of {', '.join(SUFFIXES)}."
    )


def _keys(record: Record) -> list[str]:
    return list(record.value) if isinstance(record.value, dict) else []


def _header(records: Sequence[Record]) -> list[str]:
    return list(dict.fromkeys(key for record in records for key in _keys(record)))


def _flat(record: Record) -> Record:
    return record._replace(value=flattened(record.value)) if isinstance(record.value, dict) else record


def _under(header: list[str], records: Iterator[Record], reader: Reader) -> Iterator[Record]:
    known = set(header)
    for record in records:
        if isinstance(record.value, dict) and not known.issuperset(record.value) and not is_our_line(record.value):
            late = [key for key in record.value if key not in known]
            needed = [key for purpose in (*PURPOSES, *_FEEDBACK_PURPOSES) for key in reader.matches(late, purpose)]
            if needed and not desk_of(tuple(header)).name:
                raise UserError(
                    f"{record.where}: the key {needed[0]!r} first appears here. Give it in the first record too."
                )
            reader.note_unused(late)
        yield record


def _with_splits(records: Iterator[Record], source: Source) -> Iterator[Record]:
    """A record may name its own split, unless its file does."""
    is_named = bool(source.split)
    for record in records:
        named = record.value.get("split") if isinstance(record.value, dict) else None
        split = SPLIT_NAMES.get(named.strip().lower()) if isinstance(named, str) and not is_named else None
        yield record._replace(split=record.split or split) if split else record


def _table(table: MessageTable | Feedback | QuestionTable, records: Iterator[Record], file: str) -> Found:
    for split, part in groupby(records, lambda record: record.split):
        yield from ((split, dialogue) for dialogue in table.dialogues(part, file))


def _whole_dialogues(records: Iterator[Record], file: str, reader: Reader) -> Found:
    layouts = set()

    def read(record: Record) -> tuple[str | None, Dialogue]:
        value = record.value
        # Most records of a large log are in our own form, and skip the other tests.
        is_own = isinstance(value, dict) and value.keys() <= {"id", "messages"} and _has_roles(value.get("messages"))
        desk = None if is_own or reader.options.key else ticket_desk(value)
        if desk:
            layout, dialogue = f"{desk.name} tickets", ticket_of(record, desk, file, reader)
        elif not is_own and is_pair(value, reader):
            layout, dialogue = "chosen and rejected replies", pair_of(record, file, reader)
        else:
            layout, dialogue = chat_of(record, file, reader)
        layouts.add(layout)
        return record.split, dialogue

    yield from reader.each(records, read)
    reader.layouts.update(layouts)


def _has_roles(messages: Any) -> bool:
    return isinstance(messages, list) and bool(messages) and isinstance(messages[0], dict) and "role" in messages[0]


def _is_exchange(value: Any, header: list[str], reader: Reader) -> bool:
    """A question and its answer. Either may be a list of messages, but no other key may hold the chat."""
    if reader.options.key or not isinstance(value, dict) or not is_question_table(header, reader):
        return False
    own = reader.matches(header, "question") + reader.matches(header, "answer")
    return set(message_keys(value, reader)) <= set(own)


def in_parts(source: Source, parts: int, options: "Reading") -> list[Source]:
    """Shares a file among readers, if it is JSONL whose every line is a whole chat."""
    if parts == 1 or source.suffix not in (".jsonl", ".ndjson") or source.continued or options.key:
        return [source]
    reader = Reader(options, reject=lambda error, row: None)
    top = list(islice(_records(source, reader), _HEADER_RECORDS))
    header = _header(top)
    is_more = has_label(header) or is_feedback(header, reader) or is_question_table(header, reader)
    if not top or is_more or page_items(top[0].value) or not is_chat(top[0].value, reader):
        return [source]
    return [replace(source, part=(index, parts)) for index in range(parts)]


def _from_records(source: Source, reader: Reader) -> Found:
    records = _records(source, reader)
    if source.part[1] > 1:
        return (yield from _whole_dialogues(_with_splits(records, source), source.name, reader))
    top = list(islice(records, 1))
    if not top:
        return
    if not reader.options.key and page_items(top[0].value):
        records = unpaged(chain(top, records), reader)
        top = list(islice(records, 1))
    first = top[0].value
    is_compound = bool(ticket_desk(first)) or is_pair(first, reader)
    is_whole = is_compound or is_chat(first, reader)
    if (
        not is_whole or has_label(_header(top)) or reader.matches(_header(top), "suggestion")
    ):  # JSON leaves empty cells out
        top += islice(records, _HEADER_RECORDS)
    header = _header(top)
    records = chain(top, records)
    if is_whole or not is_message_table(header, reader):  # whose conversations need not stand together
        records = _with_splits(records, source)
    speakers = [first.get(key) for key in reader.matches(header, "speaker")] if isinstance(first, dict) else []
    if not is_whole and (desk_of(tuple(header)).name or any(isinstance(each, dict) for each in speakers)):
        header = _header(list(map(_flat, top)))
        records = map(_flat, records)
    names_columns = reader.options.columns.model_dump(exclude_none=True)

    table: MessageTable | Feedback | QuestionTable
    if is_ubuntu_table(header) and not names_columns and not is_message_table(header, reader):
        reader.layouts["labelled responses, in Ubuntu V2's layout"] += 1
        return (yield from ((None, dialogue) for dialogue in ubuntu_dialogues(header, records, source, reader)))
    if is_feedback(header, reader):
        table = Feedback(header, source.uri, reader)
    elif not is_whole and is_message_table(header, reader):
        table = MessageTable(header, source.uri, reader)
    elif not is_compound and _is_exchange(first, header, reader):
        table = questions = QuestionTable(header, source.uri, reader)
        label = label_key(top, reader)
        if label:
            records = as_feedback(records, label, lambda record: questions.exchange(record, source.name), reader)
            table, header = _labelled(label, source, reader)
    elif is_whole and not is_compound and (label := label_key(top, reader)):
        records = as_feedback(records, label, lambda record: chat_of(record, source.name, reader)[1], reader)
        table, header = _labelled(label, source, reader)
    elif not is_whole and is_message(first, reader):
        return (yield None, _lone_dialogue(source, header, records, reader))
    elif not is_whole and source.suffix == ".parquet":
        raise no_header(source.uri, header)
    else:
        return (yield from _whole_dialogues(records, source.name, reader))
    reader.layouts[table.layout] += 1 + len(source.continued)
    yield from _table(
        table, records if isinstance(table, QuestionTable) else _under(header, records, reader), source.name
    )


def _labelled(label: str, source: Source, reader: Reader) -> tuple[Feedback, list[str]]:
    header = ["context", "suggestion", label]
    return Feedback(header, source.uri, reader, good_is_gold=True), header


def _lone_dialogue(source: Source, header: list[str], records: Iterator[Record], reader: Reader) -> Dialogue:
    if source.suffix != ".json":
        raise no_header(source.uri, header)
    listed = [record.value for record in islice(records, limits.MESSAGES + 1)]
    check_one_conversation(listed, source.uri)
    reader.layouts["one dialogue as a list of messages"] += 1
    return Dialogue(source.name, parse_messages(listed, source.uri, reader))


def _slack_handles(directory: Source, reader: Reader) -> Iterator[tuple[str, str]]:
    """The id and the name of each user or channel."""
    for record in json_records(directory, reader, lambda _: False, lambda _: False, lambda *_: False):
        entry = flattened(record.value) if isinstance(record.value, dict) else {}
        name = entry.get("profile.display_name") or entry.get("name")
        if name:
            yield str(entry.get("id")), str(name)


def _dialogues(source: Source, reader: Reader) -> Found:
    if source.dialogues:
        reader.layouts["the chats of a run" if source.is_run else "a dataset from `offrl generate`"] += 1
        return ((None, dialogue) for dialogue in source.dialogues())
    if source.suffix not in (".xlsx", ".parquet"):
        reader.applied.add("encoding")
    if not reader.handles:
        reader.handles.update(each for file in source.directories for each in _slack_handles(file, reader))
    if is_tabbed(source, reader):
        reader.layouts["labelled responses, in Ubuntu V1's layout"] += 1
        return ((None, dialogue) for dialogue in grouped(tabbed_rows(source, reader), source, reader))
    found = ((split, with_candidates(dialogue)) for split, dialogue in _from_records(source, reader))
    return ((split, reader.with_opener(dialogue)) for split, dialogue in found) if reader.options.opener else found


def counted(found: Found, counts: Counter[str], keep_empty: bool = False) -> Found:
    for split, dialogue in found:
        if not dialogue.messages and not keep_empty:
            counts["empty dialogues dropped"] += 1
            continue
        counts["dialogues"] += 1
        counts["messages"] += sum(not message.repeated for message in dialogue.messages)
        counts["agent turns"] += len(dialogue.agent_turns)
        counts["logged suggestions"] += len(dialogue.logged)
        yield split, dialogue


def read_source(source: Source, reader: Reader, keep_empty: bool = False) -> Found:
    named = source.split
    return ((split or named, each) for split, each in counted(_dialogues(source, reader), reader.counts, keep_empty))


def read_corpus(place: str | Sequence[str], reader: Reader, keep_empty: bool = False) -> Found:
    """Yields each dialogue with any split that its file gives. `reader` counts what is read and dropped."""
    learnt: set[tuple[str, str]] = set()
    for source in sources(place, reader.counts):
        for split, dialogue in read_source(source, reader, keep_empty):
            if learnt and (dialogue.id, dialogue.key) in learnt:  # a log that has grown since that run read it
                reader.counts["dialogues that a listed run already holds dropped"] += 1
                continue
            if source.is_run:
                learnt.add((dialogue.id, dialogue.key))
            yield split, dialogue
    require_named_agents(place if isinstance(place, str) else ", ".join(place), reader)


def require_named_agents(place: str, reader: Reader) -> None:
    if reader.options.agent and not reader.agent_seen:
        raise UserError(f"No speaker in {place} is called {' or '.join(reader.options.agent)}, as data.agent says.")


def describe(counts: Counter[str]) -> str:
    order = ("dialogues", "messages", "agent turns")
    names = [*order, *(name for name in counts if name not in order and counts[name])]
    return ", ".join(f"{counts[name]:,} {name}" for name in names)
