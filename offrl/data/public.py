"""Public corpora by name: downloaded once from their publishers at a fixed commit, with the paper's splits."""

import gzip
import json
import logging
import os
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from offrl.core.errors import UserError
from offrl.core.storage.checksums import checksums, damaged_files
from offrl.core.storage.folder import Folder
from offrl.data.dialogue import Dialogue
from offrl.data.files import Source
from offrl.data.formats.names import Reader
from offrl.data.reading import counted, read_corpus
from offrl.data.synthetic import synthetic_dialogues

if TYPE_CHECKING:
    from offrl.core.config.data import Data

log = logging.getLogger(__name__)
_SYNTHETIC = 140
_CHECKED = ".checksums.json"
_HOST = "https://raw.githubusercontent.com"


@dataclass(frozen=True)
class Corpus:
    """A public corpus, pinned to a commit."""

    repository: str
    commit: str
    folder: str
    files: tuple[str, ...]
    credit: str
    shuffled: bool = False
    """Its official splits overlap, so it is split as in the paper."""


CORPORA = {
    "abcd": Corpus(
        "asappresearch/abcd",
        "6b8700ce67c6b37b062dd7a60abc76d7ef832a97",
        "data",
        ("abcd_v1.1.json.gz",),
        "Chen et al. 2021, MIT licence",
    ),
    "multiwoz": Corpus(
        "budzianowski/multiwoz",
        "fe0c8e65cfcd8462bd33c86e35f21addc84ca82b",
        "data/MultiWOZ_2.2",
        (
            "schema.json",
            *(
                f"{split}/dialogues_{n + 1:03}.json"
                for split, count in (("train", 17), ("dev", 2), ("test", 2))
                for n in range(count)
            ),
        ),
        "Budzianowski et al. 2018 and Zang et al. 2020, MIT licence",
    ),
    "taskmaster3": Corpus(
        "google-research-datasets/Taskmaster",
        "d92cb6af3005f1dc09c39e75e7daf4a04905e00b",
        "TM-3-2020/data",
        tuple(f"data_{n:02}.json" for n in range(20)),
        "Google, CC BY 4.0",
        shuffled=True,
    ),
}


def _is_corpus_file(file: str, content: bytes) -> bool:
    """A proxy may answer with a page of its own and status 200."""
    try:
        value = json.loads(gzip.decompress(content) if file.endswith(".gz") else content)
    except (ValueError, OSError, EOFError, zlib.error):
        return False
    lists = list(value.values()) if isinstance(value, dict) else [value]
    return bool(lists) and all(isinstance(each, list) and each and isinstance(each[0], dict) for each in lists)


def _fetched(url: str, file: str) -> bytes:
    advice = "Try again, or fetch the corpus yourself and give it as data.path."
    try:
        with Source(url, file).raw() as stream:
            content: bytes = stream.read()  # whole, since only then is a short download an error
    except UserError as error:
        raise UserError(f"{error}. {advice}") from error
    if not _is_corpus_file(file, content):
        raise UserError(f"{url} gave something other than the corpus, which begins {content[:60]!r}. {advice}")
    return content


def _download(name: str, mirror: str | None) -> str:
    corpus = CORPORA[name]
    cache = Folder.at(
        Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "offrl", f"{name}-{corpus.commit}")
    )
    checked: dict[str, str] = cache.read_json(_CHECKED) if cache.has(_CHECKED) else {}
    damaged = damaged_files(cache, {}, checked)
    for file in (file for file in corpus.files if file not in checked or file in damaged):
        if file in damaged or not cache.has(file) or not _is_corpus_file(file, cache.read(file)):
            log.info("Downloading %s of %s (%s) to %s", file, name, corpus.credit, cache)
            url = f"{(mirror or _HOST).rstrip('/')}/{corpus.repository}/{corpus.commit}/{corpus.folder}/{file}"
            cache.write(file, _fetched(url, file))
        checked |= checksums(cache, [file])
        cache.write_json(_CHECKED, checked)
    return cache.uri


def read_public(name: str, mirror: str | None, reader: Reader) -> Iterator[tuple[str | None, Dialogue]]:
    place = _download(name, mirror)
    if not CORPORA[name].shuffled:
        return read_corpus(place, reader)
    total = sum(1 for _ in read_corpus(place, Reader(reader.options), keep_empty=True))
    ranks = np.argsort(np.random.RandomState(42).permutation(total))
    splits = ("train" if rank < int(0.8 * total) else "dev" if rank < int(0.9 * total) else "test" for rank in ranks)
    return ((split, found) for split, (_, found) in zip(splits, read_corpus(place, reader, True), strict=True))


def schema_of(data: "Data") -> str:
    """Where a corpus keeps the slots of its dialogue states."""
    folder = next(iter(data.paths), "") or (
        _download(data.name, data.mirror) if data.name in CORPORA and data.name else ""
    )
    if not folder or not Folder.at(folder).is_folder() or not Folder.at(folder).has("schema.json"):
        raise UserError(f"tracker.slots: {data.place} has no schema.json beside its chats. Name one.")
    return f"{folder}/schema.json"


def read_named(data: "Data", reader: Reader) -> Iterator[tuple[str | None, Dialogue]]:
    """Reads the files or the public corpus that a job's `data` section names."""
    if data.path:
        return read_corpus(data.path, reader)
    if data.name == "synthetic":
        made = synthetic_dialogues(data.dialogues or _SYNTHETIC)
        return counted(((None, dialogue) for dialogue in made), reader.counts)
    return read_public(str(data.name), data.mirror, reader)
