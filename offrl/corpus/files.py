"""Finding the files of a corpus, and reading them as lines of JSON."""

import io
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any, TextIO

from pyarrow import fs

from offrl.errors import UserError
from offrl.storage.folder import Folder, locate

MAX_LINE = 16_000_000
_SUFFIXES = (".jsonl", ".ndjson", ".json")
_SPLITS = {"train": "train", "dev": "dev", "validation": "dev", "valid": "dev", "val": "dev", "test": "test"}


@dataclass(frozen=True)
class Source:
    uri: str
    name: str
    """Its path within the corpus."""

    @property
    def split(self) -> str | None:
        """From names such as train.jsonl, Train-0001.jsonl or train/day1.jsonl."""
        for part in PurePosixPath(self.name).parts:
            match = re.fullmatch(r"([a-z]+)(?:[-_ ]?\d[^.]*)?(?:\..*)?", part.lower())
            if match and match[1] in _SPLITS:
                return _SPLITS[match[1]]
        return None

    @contextmanager
    def text(self) -> Iterator[TextIO]:
        system, path = locate(self.uri)
        try:
            with system.open_input_stream(path, compression="gzip" if path.lower().endswith(".gz") else None) as raw:
                yield io.TextIOWrapper(raw, encoding="utf-8-sig", newline="")
        except UnicodeError as error:
            raise UserError(f"{self.uri} is not UTF-8 text. Save it as UTF-8.") from error
        except OSError as error:
            raise UserError(f"Cannot read {self.uri}: {error}") from error


def sources(place: str) -> list[Source]:
    system, path = locate(place)
    kind = system.get_file_info(path).type
    if kind == fs.FileType.NotFound:
        raise UserError(f"{place} does not exist.")
    if kind != fs.FileType.Directory:
        return [Source(place, PurePosixPath(path).name)]
    names = [name for name in sorted(Folder.at(place).sizes()) if not re.search(r"(^|/)(\.|__MACOSX)", name)]
    found = [name for name in names if name.lower().removesuffix(".gz").endswith(_SUFFIXES)]
    if not found:
        raise UserError(f"{place} holds no data files ({', '.join(_SUFFIXES)}, plain or .gz).")
    return [Source(f"{place.rstrip('/')}/{name}", name) for name in found]


def json_lines(source: Source) -> Iterator[tuple[int, Any]]:
    """Each line that is not blank, with its number."""
    with source.text() as text:
        for number, line in enumerate(iter(lambda: text.readline(MAX_LINE + 1), ""), 1):
            where = f"{source.uri}, line {number}"
            if len(line) > MAX_LINE:
                raise UserError(f"{where}: longer than the limit of {MAX_LINE:,} characters.")
            if not line.strip():
                continue
            try:
                record = json.loads(line)
            except RecursionError as error:
                raise UserError(f"{where}: nested too deeply.") from error
            except ValueError as error:
                reason = f"{error.msg} at column {error.pos + 1}" if isinstance(error, json.JSONDecodeError) else error
                raise UserError(f"{where}: not one JSON object on a line ({reason}).") from error
            yield number, record
