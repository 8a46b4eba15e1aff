"""Records from JSONL and JSON, one at a time."""

import json
import re
from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any, NamedTuple, TextIO

import ijson

from offrl.corpus import limits
from offrl.corpus.files import SPLIT_NAMES, Source
from offrl.corpus.formats.names import Reader
from offrl.errors import UserError

_CHUNK = 1 << 20
Events = Iterator[tuple[str, Any]]


class Record(NamedTuple):
    """One JSON value, with its place in the file."""

    where: str
    number: int
    value: Any
    split: str | None = None
    name: str | None = None
    """Its key, in a file that maps ids to records."""


def parse_json(text: str, where: str) -> Any:
    try:
        value = json.loads(text)
    except RecursionError as error:
        raise limits.too_deep(where) from error
    except ValueError as error:
        reason = f"{error.msg} at column {error.pos + 1}" if isinstance(error, json.JSONDecodeError) else error
        raise UserError(f"{where}: not one whole JSON value ({reason}).") from error
    if text.count("[") + text.count("{") > limits.DEPTH:
        limits.check_depth(value, where)
    return value


def bounded_lines(text: TextIO, uri: str) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: text.readline(limits.RECORD + 1), ""), 1):
        if len(line) > limits.RECORD:
            raise limits.too_long(f"{uri}, line {number}")
        if "\0" in line[:8]:  # UTF-16 with no byte-order mark decodes without an error
            raise UnicodeError
        yield line


def json_lines(source: Source, reader: Reader) -> Iterator[Record]:
    with source.text(reader.options.encoding, "surrogateescape" if reader.reject else "strict") as text:
        for number, line in enumerate(bounded_lines(text, source.uri), 1):
            if line.strip() in ("[", "{") and not (reader.reject and number > 1):
                raise UserError(f"{source.uri}, line {number}: JSONL has a record on each line. Name this file .json.")
            if line.strip():
                where = f"{source.uri}, line {number}"
                try:
                    if reader.reject and not line.isascii() and re.search("[\udc80-\udcff]", line):
                        raise UserError(f"{where}: not {reader.options.encoding.upper()} text.")
                    yield Record(where, number, parse_json(line, where))
                except UserError as error:
                    reader.bad_record(error, line.rstrip("\r\n"))


class _Feed:
    """Gives the parser a line at a time, so that a fault has a line number, and bounds a record's size."""

    def __init__(self, text: TextIO, uri: str) -> None:
        self._text = text
        self._uri = uri
        self._line = 0
        self._ended = True
        self.taken = 0

    @property
    def where(self) -> str:
        return f"{self._uri}, line {self._line}"

    def read(self, size: int) -> bytes:
        chunk = self._text.readline(size)
        if chunk:
            self._line = self._line + self._ended
            self._ended = chunk.endswith(("\n", "\r"))
        self.taken += len(chunk)
        if self.taken > limits.RECORD + _CHUNK:
            raise limits.too_long(self.where)
        return chunk.encode()


class _Walk:
    """Finds records in an array, in arrays under keys, or under their ids, without holding more than one."""

    def __init__(self, feed: _Feed, is_record: Callable[[Any], bool]) -> None:
        self._feed = feed
        self._is_record = is_record
        self._count = 0
        self.skipped = 0
        self._events: Events = ijson.basic_parse(feed, multiple_values=True, use_float=True, buf_size=_CHUNK)

    def _value(self, event: str, value: Any, depth: int = 1) -> Any:
        if event not in ("start_map", "start_array"):
            return value
        if depth > limits.DEPTH:
            raise limits.too_deep(self._feed.where)
        if event == "start_array":
            return [self._value(*item, depth + 1) for item in self._until("end_array")]
        return {key: self._value(*next(self._events), depth + 1) for _, key in self._until("end_map")}

    def _until(self, end: str) -> Events:
        return iter(self._events.__next__, (end, None))

    def _record(self, value: Any, split: str | None = None, name: str | None = None) -> Record:
        self._count = self._count + 1
        self._feed.taken = 0
        return Record(f"{self._feed.where}, record {self._count}", self._count, value, split, name)

    def _within_map(self) -> Iterator[Record]:
        fields: dict[str, Any] = {}
        before = self._count
        keyed = False
        for _, key in self._until("end_map"):
            event, value = next(self._events)
            if event == "start_array":
                items = (self._value(*item, 2) for item in self._until("end_array"))
                fields[key] = []
                for item in items:  # the first few may be empty, and so unrecognisable
                    fields[key].append(item)
                    if self._is_record(item):
                        split = SPLIT_NAMES.get(key.lower())
                        yield from (self._record(each, split) for each in chain(fields.pop(key), items))
            elif self._is_record(found := self._value(event, value, 2)) or (keyed and isinstance(found, dict)):
                keyed = True
                yield self._record(found, name=key)
            else:
                fields[key] = found
        if self._count == before:
            yield self._record(fields)
        else:
            self.skipped += sum(isinstance(value, dict | list) and bool(value) for value in fields.values())

    def records(self) -> Iterator[Record]:
        for event, value in self._events:
            if event == "start_array":
                yield from (self._record(self._value(*item)) for item in self._until("end_array"))
            else:
                yield from self._within_map() if event == "start_map" else [self._record(value)]


def json_records(source: Source, reader: Reader, is_record: Callable[[Any], bool]) -> Iterator[Record]:
    with source.text(reader.options.encoding) as text:
        feed = _Feed(text, source.uri)
        walk = _Walk(feed, is_record)
        try:
            yield from walk.records()
            reader.counts["keys with no dialogue skipped"] += walk.skipped
        except ijson.JSONError as error:
            reason = error.args[0].decode(errors="replace") if isinstance(error.args[0], bytes) else str(error)
            raise UserError(f"{feed.where}: not valid JSON ({reason.splitlines()[0].strip('. ')}).") from error
