"""Temporary folders that hold chats. One that a killed process leaves is removed by the next run, or by `forget`."""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_PREFIX = "offrl-chats-"


@contextmanager
def _locked(folder: str | Path, wait: bool) -> Iterator[None]:
    """The system frees the lock when its process ends, however it ends."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_NOFOLLOW)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        yield
    finally:
        os.close(descriptor)


def remove_abandoned_scratch() -> None:
    for folder in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
        with suppress(OSError):  # it is in use, or another user's
            if any(folder.iterdir()):  # an empty one may be about to be locked
                with _locked(folder, wait=False):
                    shutil.rmtree(folder)


@contextmanager
def chat_scratch() -> Iterator[str]:
    remove_abandoned_scratch()
    with tempfile.TemporaryDirectory(prefix=_PREFIX) as folder, _locked(folder, wait=True):
        yield folder
