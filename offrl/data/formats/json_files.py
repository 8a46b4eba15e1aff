"""Records from JSONL and JSON, one at a time."""

import json
import re
from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any, NamedTuple, TextIO

import ijson

from offrl.core.errors import UserError
from offrl.data import limits
from offrl.data.files import SPLIT_NAMES, Source
from offrl.data.formats.names import Reader

_CHUNK = 1 << 20
_BLOCK_LINES = 64
_ESCAPE = re.compile(r"\\.", re.DOTALL)
_STRING_OR_NAN = re.compile(r'("(?:[^"\\]|\\.)*+"?)|NaN|-?Infinity')
Events = Iterator[tuple[str, Any]]
Test = Callable[[Any], bool]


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
        yield line.removeprefix("\ufeff")  # where files that each had a byte-order mark were joined


def json_lines(source: Source, reader: Reader) -> Iterator[Record]:
    own_part, parts = source.part
    with source.text(reader.options.encoding, "surrogateescape" if reader.skips_bad_rows else "strict") as text:
        for number, line in enumerate(bounded_lines(text, source.uri), 1):
            if number // _BLOCK_LINES % parts != own_part:
                continue
            if parts > 1:
                reader.block = number // _BLOCK_LINES
            if line.strip() in ("[", "{") and not (reader.skips_bad_rows and number > 1):
                raise UserError(f"{source.uri}, line {number}: JSONL has a record on each line. Name this file .json.")
            if line.strip():
                where = f"{source.uri}, line {number}"
                try:
                    if reader.skips_bad_rows and not line.isascii() and re.search("[\udc80-\udcff]", line):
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
        self._in_string = False
        self.taken = 0

    @property
    def where(self) -> str:
        return f"{self._uri}, line {self._line}"

    def read(self, size: int) -> bytes:
        chunk = self._text.readline(size)
        if chunk and len(chunk) == size:
            chunk += self._rest_of_token(chunk)
        if chunk:
            self._line = self._line + self._ended
            self._ended = chunk.endswith(("\n", "\r"))
        self.taken += len(chunk)
        if self.taken > limits.RECORD + _CHUNK:
            raise limits.too_long(self.where)
        return self._without_nan(chunk).encode()

    def _rest_of_token(self, chunk: str) -> str:
        """Reads on, so that no chunk ends inside an escape, NaN or Infinity."""
        rest = ""
        while len(rest) < 9 and (chunk[-1] + rest)[-1] in "-NaInfity":
            rest += self._text.read(1) or " "
        text = chunk + rest
        is_escaping = (len(text) - len(text.rstrip("\\"))) % 2
        return rest + self._text.read(1) if is_escaping else rest

    def _without_nan(self, chunk: str) -> str:
        """Python and pandas write NaN for a missing number, which is not JSON."""
        opened = '"' if self._in_string else ""
        self._in_string = not self._ended and (opened + _ESCAPE.sub("", chunk)).count('"') % 2 == 1
        if "NaN" not in chunk and "Infinity" not in chunk:
            return chunk
        return _STRING_OR_NAN.sub(lambda match: match[1] or "null", opened + chunk)[len(opened) :]


class _Walk:
    """Finds records in an array, in arrays under keys, or under their ids, without holding more than one."""

    def __init__(self, feed: _Feed, is_record: Test, is_messages: Test) -> None:
        self._feed = feed
        self._is_record = is_record
        self._is_messages = is_messages
        self._count = 0
        self.skipped: list[str] = []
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

    def _are_chats_by_id(self, fields: dict[str, Any]) -> bool:
        """Two lists of messages may be versions of one chat, unless their keys look like ids."""
        is_enough = len(fields) == 3 or (len(fields) == 2 and all(re.search(r"\d", key) for key in fields))
        return is_enough and all(isinstance(each, list) and self._is_messages(each) for each in fields.values())

    def _within_map(self) -> Iterator[Record]:
        fields: dict[str, Any] = {}
        before = self._count
        keyed = False
        keyed_lists = False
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
                if key in fields and (keyed_lists or self._are_chats_by_id(fields)):
                    keyed_lists = True
                    yield from (self._record(fields.pop(name), name=name) for name in list(fields))
            elif self._is_record(found := self._value(event, value, 2)) or (keyed and isinstance(found, dict)):
                keyed = True
                yield self._record(found, name=key)
            else:
                fields[key] = found
        if self._count == before:
            yield self._record(fields)
        else:
            self.skipped += [key for key, value in fields.items() if isinstance(value, dict | list) and value]

    def records(self, whole: bool) -> Iterator[Record]:
        """Yields the file's records. With `whole`, an object at the top is one."""
        for event, value in self._events:
            if event == "start_array":
                yield from (self._record(self._value(*item)) for item in self._until("end_array"))
            elif event == "start_map" and not whole:
                yield from self._within_map()
            else:
                yield self._record(self._value(event, value))


def _first_object(source: Source, reader: Reader) -> Any:
    """The object that starts the file, if it is small enough to be one record."""
    with source.text(reader.options.encoding) as text:
        start = text.read(_CHUNK).lstrip()
        if not start.startswith("{"):
            return None
        start += text.read(limits.RECORD - _CHUNK)
    try:
        return json.JSONDecoder().raw_decode(start)[0]
    except (ValueError, RecursionError):
        return None


def json_records(
    source: Source, reader: Reader, is_record: Test, is_compound: Test, is_chat: Callable[[Any, Reader], bool]
) -> Iterator[Record]:
    whole = is_compound(_first_object(source, reader))
    with source.text(reader.options.encoding) as text:
        feed = _Feed(text, source.uri)
        walk = _Walk(feed, is_record, lambda value: not reader.options.key and is_chat(value, reader))
        try:
            yield from walk.records(whole)
            reader.counts["keys with no dialogue skipped"] += len(walk.skipped)
            reader.note_unused(walk.skipped)
        except ijson.JSONError as error:
            reason = error.args[0].decode(errors="replace") if isinstance(error.args[0], bytes) else str(error)
            raise UserError(f"{feed.where}: not valid JSON ({reason.splitlines()[0].strip('. ')}).") from error
