"""Dialogues from any file: its name says how to get records, and its first record says what they are."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain, groupby, islice
from typing import Any

from offrl.corpus import limits
from offrl.corpus.dialogue import Dialogue
from offrl.corpus.files import SUFFIXES, Source, sources
from offrl.corpus.formats.chats import chat_of, check_one_conversation, is_chat
from offrl.corpus.formats.feedback import Feedback, is_feedback
from offrl.corpus.formats.json_files import Record, json_lines, json_records
from offrl.corpus.formats.labelled import grouped, is_tabbed, is_ubuntu_table, tabbed_rows, ubuntu_dialogues
from offrl.corpus.formats.messages import is_message, parse_messages
from offrl.corpus.formats.names import COLUMNS, Reader, plain
from offrl.corpus.formats.rows import MessageTable, is_message_table
from offrl.corpus.formats.table_files import delimited_records, no_header, parquet_records, xlsx_records
from offrl.errors import UserError

_HEADER_RECORDS = 1000
Found = Iterator[tuple[str | None, Dialogue]]


def _records(source: Source, reader: Reader) -> Iterator[Record]:
    def is_header(names: Sequence[Any]) -> bool:
        holds_chats = plain(reader.options.key or "messages") in (plain(str(name)) for name in names)
        tables = is_message_table(names, reader) or is_feedback(names, reader) or is_ubuntu_table(names)
        return tables or (holds_chats and len(names) > 1)

    def is_record(value: Any) -> bool:
        """Within a larger JSON value, where a message of a lone dialogue must not pass for a table's row."""
        names = list(value) if isinstance(value, dict) else []
        linked = any(reader.matches(names, key) for key in ("conversation", "parent")) and is_message_table(
            names, reader
        )
        return bool(linked) or is_feedback(names, reader) or (not is_message(value, reader) and is_chat(value, reader))

    if source.suffix == ".json":
        return json_records(source, reader, is_record)
    if source.suffix in (".csv", ".tsv", ".txt"):
        return delimited_records(source, is_header, reader)
    if source.suffix == ".xlsx":
        return xlsx_records(source, is_header, reader)
    if source.suffix == ".parquet":
        return parquet_records(source)
    if source.suffix in (".jsonl", ".ndjson", ""):
        return json_lines(source, reader)
    raise UserError(
        f"{source.uri}: offrl does not read {source.suffix} files. Save it as one of {', '.join(SUFFIXES)}."
    )


def _keys(record: Record) -> list[str]:
    return list(record.value) if isinstance(record.value, dict) else []


def _under(header: list[str], records: Iterator[Record], reader: Reader) -> Iterator[Record]:
    known = set(header)
    for record in records:
        late = [key for key in _keys(record) if key not in known]
        if late and (found := [key for purpose in COLUMNS for key in reader.matches(late, purpose)]):
            raise UserError(
                f"{record.where}: the key {found[0]!r} first appears here. Give it in the first record too."
            )
        yield record


def _dialogues(source: Source, reader: Reader) -> Found:
    if source.dialogues:
        reader.layouts["a dataset from `offrl generate`"] += 1
        yield from ((None, dialogue) for dialogue in source.dialogues())
        return
    if is_tabbed(source, reader):
        reader.layouts["labelled responses, in Ubuntu V1's layout"] += 1
        yield from ((None, dialogue) for dialogue in grouped(tabbed_rows(source, reader), source, reader))
        return
    records = _records(source, reader)
    layouts = set()
    first = next(records, None)
    if first is None:
        return
    top = [first]
    header = _keys(first)
    if not is_chat(first.value, reader) or reader.matches(header, "suggestion"):  # JSON leaves empty cells out
        top += islice(records, _HEADER_RECORDS)
        header = list(dict.fromkeys(key for record in top for key in _keys(record)))
    records = chain(top, records)
    logged = is_feedback(header, reader)
    if is_ubuntu_table(header) and not (
        reader.options.columns.model_dump(exclude_none=True) or is_message_table(header, reader)
    ):
        layouts.add("labelled responses, in Ubuntu V2's layout")
        yield from ((None, dialogue) for dialogue in ubuntu_dialogues(header, records, source, reader))
    elif logged or (not is_chat(first.value, reader) and is_message_table(header, reader)):
        table = (Feedback if logged else MessageTable)(header, source.uri, reader)
        layouts.add(table.layout)
        for split, part in groupby(_under(header, records, reader), lambda record: record.split):
            yield from ((split, dialogue) for dialogue in table.dialogues(part, source.name))
    elif not is_chat(first.value, reader) and is_message(first.value, reader):
        if source.suffix != ".json":
            raise no_header(source.uri, header)
        listed = [record.value for record in islice(records, limits.MESSAGES + 1)]
        check_one_conversation(listed, source.uri)
        layouts.add("one dialogue as a list of messages")
        yield None, Dialogue(source.name, parse_messages(listed, source.uri, reader))
    elif not is_chat(first.value, reader) and source.suffix == ".parquet":
        raise no_header(source.uri, header)
    else:
        for record in records:
            try:
                layout, dialogue = chat_of(record, source.name, reader)
            except UserError as error:
                reader.bad_record(error, record.value)
                continue
            layouts.add(layout)
            yield record.split, dialogue
    reader.layouts.update(layouts)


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


def read_corpus(place: str, reader: Reader, keep_empty: bool = False) -> Found:
    """Each dialogue, with the split that its file's name or its key gives. `reader` counts what is read and dropped."""
    for source in sources(place, reader.counts):
        named = source.split
        yield from ((split or named, d) for split, d in counted(_dialogues(source, reader), reader.counts, keep_empty))
    if reader.options.agent and not reader.agent_seen:
        raise UserError(f"No speaker in {place} is called {' or '.join(reader.options.agent)}, as data.agent says.")


def describe(counts: Counter[str]) -> str:
    order = ("dialogues", "messages", "agent turns")
    names = [*order, *(name for name in counts if name not in order and counts[name])]
    return ", ".join(f"{counts[name]:,} {name}" for name in names)
