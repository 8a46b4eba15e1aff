"""Finding the files of a corpus, and opening them."""

import codecs
import gzip
import io
import re
import urllib.request
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from http.client import HTTPException
from itertools import groupby
from pathlib import PurePosixPath
from typing import Any, TextIO
from urllib.parse import urlsplit

from pyarrow import fs

from offrl.core.errors import UserError
from offrl.core.storage.feedback_store import EVENT_SUFFIX
from offrl.core.storage.folder import WEB, Folder, locate
from offrl.core.storage.stage import RUN
from offrl.data import limits
from offrl.data.dataset import StoredCandidates
from offrl.data.dialogue import Dialogue
from offrl.data.run_chats import learnt_shards, run_dialogues

SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".xlsx", ".parquet")
SPLIT_NAMES = {"train": "train", "dev": "dev", "validation": "dev", "valid": "dev", "val": "dev", "test": "test"}
_COMPANIONS = ("schema.json", "dialog_acts.json", "ontology.json")
"""Public corpora keep these beside their dialogues."""
_TIMEOUT_SECONDS = 60


class _Unzipping(gzip.GzipFile):
    """Refuses a file that expands out of all proportion, before it fills memory."""

    def __init__(self, stream: Any, uri: str) -> None:
        super().__init__(fileobj=stream, mode="rb")
        self._stream = stream
        self._uri = uri
        # Reading a file line by line would take minutes to reach the limit, so one that nears it is skimmed first.
        while self.read(limits.RECORD) and self.tell() > limits.EXPANSION // 4 * stream.tell():
            pass
        self.rewind()

    def read(self, size: int | None = -1) -> bytes:
        content = super().read(size)
        if self.tell() > max(4 * limits.RECORD, limits.EXPANSION * self._stream.tell()):
            raise limits.expands_too_far(self._uri)
        return content


@dataclass(frozen=True)
class Source:
    """One file of chats."""

    uri: str
    name: str
    """Its path within the corpus."""
    dialogues: Callable[[], Iterator[Dialogue]] | None = None
    """For a shard that offrl wrote, which needs no recognising."""
    continued: tuple["Source", ...] = ()
    """Files whose records follow its own. A Slack thread can span the files of several days."""
    part: tuple[int, int] = (0, 1)
    """Of a JSONL file that several readers share: which of how many. They take its lines a block each in turn."""
    directories: tuple["Source", ...] = ()
    """The files of a Slack export that list its users and channels."""
    is_run: bool = False
    """It is one split of a finished run."""

    @property
    def files(self) -> tuple["Source", ...]:
        return self, *self.continued

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.name.lower().removesuffix(".gz")).suffix

    @property
    def split(self) -> str | None:
        """The split that its name gives, as in train.jsonl, Train-0001.jsonl or train/day1.jsonl."""
        for part in PurePosixPath(self.name).parts:
            match = re.fullmatch(r"([a-z]+)(?:[-_ ]?\d[^.]*)?(?:\..*)?", part.lower())
            if match and match[1] in SPLIT_NAMES:
                return SPLIT_NAMES[match[1]]
        return None

    def size(self) -> int:
        """Its stored bytes, or 0 if that cannot be known before it is read."""
        if self.dialogues or self.uri.startswith(WEB):
            return 0
        return sum(system.get_file_info(path).size for system, path in (locate(file.uri) for file in self.files))

    @contextmanager
    def raw(self) -> Iterator[Any]:
        """The bytes as stored."""
        try:
            if self.uri.startswith(WEB):
                opened = urllib.request.urlopen(self.uri, timeout=_TIMEOUT_SECONDS)
            else:
                system, path = locate(self.uri)
                opened = system.open_input_file(path)
            with opened as stream:
                yield stream
        except (OSError, EOFError, zlib.error, HTTPException) as error:
            raise UserError(f"Cannot read {self.uri}: {error}") from error

    @contextmanager
    def binary(self, seekable: bool = False) -> Iterator[Any]:
        with ExitStack() as stack:
            stream = stack.enter_context(self.raw())
            is_zipped = self.name.lower().endswith(".gz")
            if (seekable or is_zipped) and self.uri.startswith(WEB):
                stream = io.BytesIO(stream.read())
            yield stack.enter_context(_Unzipping(stream, self.uri)) if is_zipped else stream

    @contextmanager
    def text(self, encoding: str = "utf-8", errors: str = "strict") -> Iterator[TextIO]:
        with self.binary() as binary:
            stream = io.BufferedReader(binary)
            if stream.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) and encoding != "utf-32":
                encoding = "utf-16"
            try:
                yield io.TextIOWrapper(stream, "utf-8-sig" if encoding == "utf-8" else encoding, errors, newline="")
            except UnicodeError as error:
                raise UserError(
                    f"{self.uri} is not {encoding.upper()} text. Save it as UTF-8, or name its encoding, such as "
                    "data.encoding=cp1252 or data.encoding=utf-16-le."
                ) from error


def _glob(pattern: str) -> re.Pattern[str]:
    pieces = {"**/": "(?:.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}
    parts = re.split(r"(\*\*/?|\*|\?|\[[\w-]+\])", pattern)
    joined = "".join(pieces.get(part, part) if index % 2 else re.escape(part) for index, part in enumerate(parts))
    return re.compile(f"{joined}(?:/.*)?")


def _slack_channels(files: list[Source]) -> list[Source]:
    """One source for each folder of days. The export's other files list its users and channels."""
    channels: dict[str, list[Source]] = {}
    for file in files:
        if re.fullmatch(r"(.*/)?\d{4}-\d\d-\d\d\.json", file.name):
            channels.setdefault(file.name.rpartition("/")[0], []).append(file)
    directories = tuple(file for file in files if PurePosixPath(file.name).name in ("users.json", "channels.json"))
    return [replace(days[0], continued=tuple(days[1:]), directories=directories) for days in channels.values()]


def _is_slack_export(files: list[Source]) -> bool:
    for channel in _slack_channels(files)[:1]:
        with channel.binary() as stream:
            start = stream.read(1 << 16)
        return b'"ts":' in start and bool(re.search(rb'"type": *"message"', start)) and b'"role":' not in start
    return False


def sources(places: str | Sequence[str], counts: Counter[str] | None = None) -> list[Source]:
    """The files of each file, folder, glob, URI or run, in order of name."""
    found: dict[str, Source] = {}
    for number, place in enumerate([places] if isinstance(places, str) else places, 1):
        for source in _sources_at(place, counts):
            # A chat with no id is known by its file's name.
            name = f"{number}/{source.name}" if source.name in found else source.name
            found[name] = replace(source, name=name)
    return list(found.values())


def _sources_at(place: str, counts: Counter[str] | None) -> list[Source]:
    if place.startswith(WEB):
        return [Source(place, PurePosixPath(urlsplit(place).path).name)]
    if dataset := StoredCandidates.at(place):
        shards = dataset.finished_shards().items()
        return [Source(f"{place}/{n}", n, partial(dataset.dialogues, n, entry["files"])) for n, entry in shards]
    system, path = locate(place)
    kind = system.get_file_info(path).type
    if kind == fs.FileType.Directory and (run := Folder.at(place)).has(RUN) and run.has("dialogues"):
        splits = learnt_shards(run).items()
        return [
            Source(place, split, partial(run_dialogues, run, names), is_run=True) for split, names in splits if names
        ]
    root = place.rstrip("/")
    pattern = "**"
    if kind == fs.FileType.NotFound:
        match = re.fullmatch(r"(?:([^*?\[]*)/)?([^/]*[*?\[].*)", root)
        if not match:
            raise UserError(f"{place} does not exist.")
        root = "." if match[1] is None else match[1] or "/"
        pattern = match[2]
    elif kind != fs.FileType.Directory:
        return [Source(place, PurePosixPath(path).name)]
    names = sorted(filter(_glob(pattern).fullmatch, Folder.at(root).sizes()))
    listed = [Source(f"{root}/{name}", name) for name in names if not re.search(r"(^|/)(\.|~\$|__MACOSX)", name)]
    found = [
        s for s in listed if s.suffix in SUFFIXES or (s.suffix == ".txt" and Source("", s.name.split("/")[-1]).split)
    ]
    found = [s for s in found if not s.name.lower().removesuffix(".gz").endswith(_COMPANIONS)]
    if not found:
        raise UserError(f"{place} holds no data files ({', '.join(SUFFIXES)}; plain or .gz).")
    events = [source for source in found if source.name.endswith(EVENT_SUFFIX)]
    if events:  # a store of feedback is one log
        found = [source for source in found if not source.name.endswith(EVENT_SUFFIX)]
        for _, (first, *rest) in groupby(events, lambda source: source.name.rpartition("/")[0]):
            found.append(replace(first, continued=tuple(rest)))
    elif _is_slack_export(found):
        found = _slack_channels(found)
    skipped = len(listed) - sum(1 + len(source.continued) for source in found)
    if counts is not None and skipped:
        counts["other files skipped"] += skipped
    return found
