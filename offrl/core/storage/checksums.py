"""Checksums of stored files, so that damage which keeps a file's size is still found."""

import hashlib
from collections.abc import Iterable
from functools import lru_cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from offrl.core.storage.folder import Folder


@lru_cache(1 << 20)
def _sha256(folder: "Folder", name: str, stamp: tuple[int, int]) -> str:
    """`stamp` is in the cache's key, so a process reads a file once unless it changes."""
    with folder.reading(name) as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def checksums(folder: "Folder", names: Iterable[str]) -> dict[str, str]:
    stamps = folder.stamps()
    return {name: _sha256(folder, name, stamps[name]) for name in names}


def damaged_files(folder: "Folder", sizes: dict[str, int], known: dict[str, str]) -> list[str]:
    """The files that have gone or changed. Format 1 allows sizes without checksums."""
    stamps = folder.stamps()

    def is_whole(name: str) -> bool:
        if name not in stamps or stamps[name][0] != sizes.get(name, stamps[name][0]):
            return False
        return name not in known or _sha256(folder, name, stamps[name]) == known[name]

    return [name for name in {**sizes, **known} if not is_whole(name)]
