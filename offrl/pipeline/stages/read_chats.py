"""A reader of `offrl generate`: it parses and cleans its part of the chats, and hands them on as tables."""

import json
import tempfile
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

import pyarrow as pa

from offrl.core.errors import UserError
from offrl.core.redaction import redacted
from offrl.core.storage.folder import Folder
from offrl.data.dialogue import STORED, Dialogue
from offrl.data.files import Source, sources
from offrl.data.forgotten import LEFT_OUT, is_forgotten
from offrl.data.formats.names import Reader, plain
from offrl.data.grounding.grounder import Grounder
from offrl.data.public import read_named
from offrl.data.reading import Found, in_parts, read_source
from offrl.data.shards import dialogue_table
from offrl.data.splits import Splitter, cleaned
from offrl.data.text.cleaning import Cleaning
from offrl.pipeline.job import AnyJob, Regeneration

_CHUNK_DIALOGUES = 1024
_CHUNK_CHARACTERS = 1 << 22
_LARGE_BYTES = 16 << 20
"""Less than this is read sooner than Ray starts."""


@dataclass(frozen=True)
class Chunk:
    """Dialogues of one split, with the key and the agent turns of each."""

    split: str | None
    table: pa.Table
    contents: list[tuple[str, Any]]


@dataclass(frozen=True)
class BadRows:
    """Some of the quarantine file."""

    text: str


@dataclass(frozen=True)
class PartRead:
    """What a reader says last of each part."""

    reader: Reader
    sent: int
    """The chunks and bad rows that came before it."""


def parts_to_stream(job: AnyJob, readers: Callable[[], int]) -> list[Source]:
    """Empty if the driver should read everything first. A limit takes the first dialogues, so it needs one reader."""
    if not job.data.path or job.data.limit.identity():
        return []
    files = sources([place if "://" in place else Folder.at(place).uri for place in job.data.paths])
    if any(file.is_run for file in files):  # one reader must see which of the later chats it holds
        return []
    is_large = any(total > _LARGE_BYTES for total in accumulate(file.size() for file in files))
    if not is_large and not job.compute.readers:
        return []
    return [part for file in files for part in in_parts(file, -(-readers() // len(files)), job.data)]


@dataclass(frozen=True)
class Preparation:
    """What is done to each chat before a model sees it."""

    cleaning: Cleaning
    grounder: Grounder
    named_splits: set[str | None] | None
    """Those that the input gives, if every chat's split must be fixed now. Otherwise a training job cuts them."""


class ChatReader:
    """Reads one part at each call, or with None all that the job names."""

    def __init__(self, job: Regeneration, preparation: Preparation, forgotten: Collection[str]) -> None:
        self._data = job.data
        self._imports = job.imports
        self._forgotten = forgotten
        self._cleaning = preparation.cleaning
        self._grounder = preparation.grounder
        self._named_splits = preparation.named_splits
        self._splitter = Splitter(job.data, preparation.cleaning)

    def __call__(self, part: Source | None) -> Iterator[Chunk | BadRows | PartRead]:
        sent = 0
        with tempfile.TemporaryFile("w+") as quarantine:

            def reject(error: UserError, row: Any) -> None:
                record = {"reason": redacted(str(error)), "row": self._cleaning.masked(row)}
                print(json.dumps(record, default=str), file=quarantine)

            reader = Reader(self._data, reject=reject)
            found = read_source(part, reader) if part else read_named(self._data, reader)
            for chunk in self._chunks(self._wanted(found, reader.counts)):
                sent += 1
                yield chunk
            quarantine.seek(0)
            while lines := quarantine.readlines(_CHUNK_CHARACTERS):
                sent += 1
                yield BadRows("".join(lines))
        yield PartRead(replace(reader, reject=None), sent)

    def _wanted(self, found: Found, counts: Counter[str]) -> Found:
        limits = self._data.limit.identity()
        taken = Counter[str | None]()
        for split, read in found:
            if is_forgotten(read.id, self._forgotten):
                counts[LEFT_OUT] += 1
                continue
            dialogue = cleaned(read, self._cleaning, counts)
            if self._named_splits is not None and dialogue.messages:
                split = self._splitter.split_of(dialogue, split, self._named_splits)
            if self._imports and not any(map(dialogue.stored, dialogue.agent_turns)):
                counts["dialogues with no `candidates` dropped"] += 1
            elif dialogue.agent_turns and taken[split] != limits.get(split or "train"):
                taken[split] += 1
                yield split, dialogue

    def _chunks(self, found: Found) -> Iterator[Chunk]:
        waiting = defaultdict[str | None, list[Dialogue]](list)
        for split, dialogue in found:
            waiting[split].append(dialogue)
            if len(waiting[split]) == _CHUNK_DIALOGUES:
                yield self._chunk(split, waiting.pop(split))
        yield from (self._chunk(split, dialogues) for split, dialogues in waiting.items())

    def _chunk(self, split: str | None, dialogues: list[Dialogue]) -> Chunk:
        grounded = [self._grounder.grounded(each, set(map(plain, each.fields))) for each in dialogues]
        return Chunk(split, dialogue_table(grounded), [(each.key, self._turns(each)) for each in dialogues])

    def _turns(self, dialogue: Dialogue) -> list[Any]:
        """What is to be answered. Other imported replies make another dialogue of the same chat."""
        turns = dialogue.agent_turns
        return [[turn, dialogue.messages[turn].extra.get(STORED)] for turn in turns] if self._imports else [*turns]
