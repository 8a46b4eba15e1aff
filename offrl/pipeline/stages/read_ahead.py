"""A training job's chats, parsed and cleaned by parallel readers, and then replayed in the order of their files."""

import pickle
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import count, groupby

from offrl.core.batching import batches
from offrl.core.config.data import Data
from offrl.data.files import Source, sources
from offrl.data.formats.names import Reader
from offrl.data.reading import read_source, require_named_agents
from offrl.data.splits import Cleaned, with_cleaned
from offrl.data.text.cleaning import Cleaning
from offrl.pipeline.resources import Role
from offrl.pipeline.runner import Lost, Runner, with_retries

_BLOCK_DIALOGUES = 1024


@dataclass(frozen=True)
class _Block:
    """Some consecutive dialogues, pickled, which the driver stores without opening."""

    order: tuple[int, int, int]
    content: bytes


def _read_part(data: Data, cleaning: Cleaning, numbered: tuple[int, Source]) -> Iterator[_Block | Reader]:
    file, part = numbered
    reader = Reader(data)
    sent = count()
    for lines, found in groupby(with_cleaned(read_source(part, reader), cleaning), lambda _: reader.block):
        for block in batches(found, _BLOCK_DIALOGUES):
            yield _Block((file, lines, next(sent)), pickle.dumps(block))
    yield reader


class ReadAhead:
    """It gives a `Splitter` what one reader would have, as often as it is asked."""

    def __init__(self, data: Data, cleaning: Cleaning, parts: Sequence[Source], role: Role, runner: Runner) -> None:
        self._data = data
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        with_retries(partial(self._read, cleaning, parts, role, runner), lambda: None)

    def _read(self, cleaning: Cleaning, parts: Sequence[Source], role: Role, runner: Runner) -> None:
        self._places: list[tuple[tuple[int, int, int], int]] = []
        self._readers: list[Reader] = []
        files = {uri: number for number, uri in enumerate(dict.fromkeys(part.uri for part in parts))}
        pool = role, partial(partial, _read_part, self._data, cleaning)
        for found in runner.pipe([pool], [(files[part.uri], part) for part in parts]):
            if isinstance(found, Reader):
                self._readers.append(found)
            else:
                self._places.append((found.order, self._file.tell()))
                self._file.write(found.content)
        if len(self._readers) != len(parts):  # Ray Data replaces an actor that died while idle, and says nothing
            raise Lost("A reader", "the reading did not end")

    def __call__(self, reader: Reader) -> Iterator[Cleaned]:
        sources(self._data.paths, reader.counts)
        for other in self._readers:
            reader.add(other)
        for _, offset in sorted(self._places):
            self._file.seek(offset)
            yield from pickle.load(self._file)
        require_named_agents(self._data.place, reader)


def readers_of(parts: Sequence[Source], readers: Role) -> Role:
    """A path, unlike a URI, may be one that only the driver's node has."""
    return replace(readers, workers=min(readers.workers, len(parts)), beside_driver="://" not in parts[0].uri)
