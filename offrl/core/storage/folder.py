"""A folder on any file system that PyArrow knows, with writes that are whole or absent."""

import hashlib
import json
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import fs

from offrl.core.errors import UserError
from offrl.core.storage.node_cache import shared_copy

WEB = ("http://", "https://")
"""Such an address can be read, but is no folder."""


@cache
def _remote(root: str) -> tuple[fs.FileSystem, str]:
    """The store at `scheme://authority`, and what starts every path in it: a bucket, a container, or no more than /."""
    try:
        system, path = fs.FileSystem.from_uri(f"{root}/x")
    except pa.ArrowInvalid as error:
        raise UserError(f"Cannot open {root}: {error}") from error
    if isinstance(system, fs.S3FileSystem):  # or making a folder writes to each of its parents, which may be barred
        system = fs.S3FileSystem(**system.__reduce__()[1][0] | {"check_directory_existence_before_creation": True})
    return system, path.removesuffix("x")


def locate(uri: str) -> tuple[fs.FileSystem, str]:
    """The file system of a path or URI, and the path within it."""
    scheme, separator, rest = uri.partition("://")
    if not separator or scheme == "file":
        return fs.LocalFileSystem(), os.path.abspath(os.path.expanduser(rest or uri))
    authority, _, inner = rest.partition("/")
    system, prefix = _remote(f"{scheme}://{authority}")
    return system, f"{prefix}{inner}".rstrip("/")


@contextmanager
def _naming_a_full_disk(path: str) -> Iterator[None]:
    """torch and safetensors report a failed write in words of their own."""
    try:
        yield
    except Exception as error:
        if not isinstance(error, UserError) and shutil.disk_usage(path).free < 1 << 16:
            raise UserError(f"No space left on the disk that holds {path}. Finished work is kept.") from error
        raise


_LARGEST_MOVED = 4 << 30
"""A move is one copy, which S3 limits to 5 GiB. Only weights are larger, and their stage is not yet published."""


@contextmanager
def _uploading(system: fs.FileSystem, path: str) -> Iterator[Any]:
    """An upload cannot be called off, only ended and removed. So one that replaces an object goes beside it first."""
    existing = system.get_file_info(path)
    replaces = existing.is_file and existing.size < _LARGEST_MOVED
    written = f"{path.rpartition('/')[0]}/.{uuid.uuid4().hex}.partial" if replaces else path
    stream = system.open_output_stream(written, compression=None)
    try:
        yield stream
        stream.close()
        if replaces:
            system.move(written, path)
    except BaseException:
        with suppress(OSError):
            stream.close()
            system.delete_file(written)
        raise


def _link(source: Path, target: Path) -> bool:
    """Makes a hard link. Returns False across disks, or on one without them."""
    if target.exists() and target.samefile(source):
        return True
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        partial.hardlink_to(source)
    except OSError:
        return False
    partial.replace(target)
    return True


def sync_path(path: Path) -> None:
    """Puts a file's content, or a folder's names, on the disk."""
    file = os.open(path, os.O_RDONLY)
    try:
        os.fsync(file)
    finally:
        os.close(file)


@dataclass(frozen=True)
class Folder:
    """A folder on a disk or in object storage."""

    uri: str

    @classmethod
    def at(cls, place: str | os.PathLike[str]) -> "Folder":
        """Local paths become absolute, since workers have another working directory."""
        uri = os.fspath(place)
        if "://" in uri and not uri.startswith("file://"):  # not opened yet: a client may have no way to reach it
            return cls(uri.rstrip("/"))
        return cls(locate(uri)[1])

    def __truediv__(self, name: str) -> "Folder":
        return Folder(f"{self.uri}/{name}")

    def __str__(self) -> str:
        return self.uri

    @property
    def is_local(self) -> bool:
        return "://" not in self.uri

    def _locate(self, name: str = "") -> tuple[fs.FileSystem, str]:
        return locate(f"{self.uri}/{name}" if name else self.uri)

    def has(self, name: str) -> bool:
        system, path = self._locate(name)
        return bool(system.get_file_info(path).type != fs.FileType.NotFound)

    def is_folder(self) -> bool:
        system, path = self._locate()
        return bool(system.get_file_info(path).type == fs.FileType.Directory)

    def sizes(self) -> dict[str, int]:
        """The size of every file below this folder, by its relative path."""
        return {name: size for name, (size, _) in self.stamps().items()}

    def stamps(self) -> dict[str, tuple[int, int]]:
        """The size of each, and when it was last written."""
        system, path = self._locate()
        found = system.get_file_info(fs.FileSelector(path, allow_not_found=True, recursive=True))
        return {info.path[len(path) + 1 :]: (info.size, info.mtime_ns) for info in found if info.is_file}

    def children(self) -> list[str]:
        system, path = self._locate()
        return sorted(info.base_name for info in system.get_file_info(fs.FileSelector(path, allow_not_found=True)))

    def reading(self, name: str) -> Any:
        system, path = self._locate(name)
        return system.open_input_stream(path, compression=None)

    def read(self, name: str) -> bytes:
        with self.reading(name) as stream:
            return bytes(stream.read())

    @contextmanager
    def probe(self, content: str | bytes = "") -> Iterator[str]:
        """Writes a file, and yields its name. It then removes the file, and any local folders that it had to make."""
        name = f".probe-{uuid.uuid4().hex}"
        made = [path for path in (Path(self.uri), *Path(self.uri).parents) if self.is_local and not path.exists()]
        self.write(name, content)
        try:
            yield name
        finally:
            self.remove(name)
            with suppress(OSError):  # something else has been put there since
                for path in made:
                    path.rmdir()

    @contextmanager
    def writing(self, name: str) -> Iterator[Any]:
        system, path = self._locate(name)
        if not self.is_local:
            with _uploading(system, path) as stream:
                yield stream
            return
        target = Path(path)
        target.parent.mkdir(parents=True, exist_ok=True)
        partial = target.with_name(f".{uuid.uuid4().hex}.partial")
        try:
            with partial.open("wb") as stream:
                yield stream
                stream.flush()
                os.fsync(stream.fileno())
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)

    def write(self, name: str, content: bytes | str) -> None:
        with self.writing(name) as stream:
            stream.write(content.encode() if isinstance(content, str) else content)

    def read_json(self, name: str) -> Any:
        try:
            return json.loads(self.read(name))
        except ValueError as error:
            raise UserError(f"{self}/{name} is damaged: {error}") from error

    def write_json(self, name: str, value: Any) -> None:
        self.write(name, json.dumps(value, indent=1, allow_nan=False))

    def read_table(self, name: str, columns: list[str] | None = None) -> pa.Table:
        content = self.read(name)
        try:
            return pq.ParquetFile(pa.BufferReader(content)).read(columns, use_threads=False)
        except (pa.ArrowInvalid, OSError) as error:  # PyArrow calls a broken page an I/O error
            raise UserError(f"{self}/{name} is damaged. Delete it, and the next run makes it again.") from error

    def write_table(self, name: str, table: pa.Table) -> None:
        buffer = pa.BufferOutputStream()
        pq.write_table(table, buffer, compression="zstd")
        self.write(name, buffer.getvalue().to_pybytes())

    def copy_to(self, other: "Folder", names: list[str] | None = None) -> None:
        for name in self.sizes() if names is None else names:
            with self.reading(name) as source, other.writing(name) as target:
                shutil.copyfileobj(source, target, 1 << 24)

    def link_to(self, other: "Folder", names: list[str]) -> None:
        """Copies files, but on one disk lets the two names share each file."""
        for name in names:
            is_linked = self.is_local and other.is_local and _link(Path(self.uri, name), Path(other.uri, name))
            if not is_linked and not other.has(name):
                self.copy_to(other, [name])

    def sync(self, names: Iterable[str]) -> None:
        """A manifest must not reach the disk before the files that it names."""
        if self.is_local:
            files = [Path(self.uri, name) for name in names]
            for path in [*files, *{file.parent for file in files}, Path(self.uri)]:
                sync_path(path)

    def remove(self, name: str) -> None:
        system, path = self._locate(name)
        with suppress(FileNotFoundError):
            kind = system.get_file_info(path).type
            if kind == fs.FileType.File:
                system.delete_file(path)
            elif kind == fs.FileType.Directory:
                system.delete_dir(path)

    @contextmanager
    def on_disk(self) -> Iterator[Path]:
        """This folder as a local path, for libraries that read nothing else. It must not be written to."""
        if self.is_local:
            yield Path(self.uri)
            return

        stamps = self.stamps()
        key = hashlib.sha256(json.dumps([self.uri, stamps], sort_keys=True).encode()).hexdigest()[:32]
        with shared_copy(key, lambda path: self.copy_to(Folder(str(path)), list(stamps))) as path:
            yield path

    @contextmanager
    def filling(self) -> Iterator[Path]:
        """A local path whose files end up in this folder. They count only once a manifest names them."""
        if self.is_local:
            Path(self.uri).mkdir(parents=True, exist_ok=True)
            with _naming_a_full_disk(self.uri):
                yield Path(self.uri)
            return
        with tempfile.TemporaryDirectory(prefix="offrl-") as scratch:
            with _naming_a_full_disk(scratch):
                yield Path(scratch)
            Folder(scratch).copy_to(self)
