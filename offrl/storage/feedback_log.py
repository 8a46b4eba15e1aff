"""An append-only log of what was shown, used and sent. `offrl run` reads it as logged feedback."""

import fcntl
import json
import mmap
import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from offrl.errors import UserError
from offrl.storage.folder import Folder, sync_path
from offrl.storage.stage import FORMAT

_START = f'{{"format": {FORMAT}, "event": '.encode()


@contextmanager
def _locked(path: Path) -> Iterator[int]:
    """The file that has this name now. It is opened for each write, since it may be rotated or replaced."""
    while True:
        file = os.open(path, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o600)
        try:
            fcntl.flock(file, fcntl.LOCK_EX)
            if path.exists() and os.path.samestat(os.fstat(file), path.stat()):
                yield file
                return
        finally:
            os.close(file)


def _is_json(line: bytes) -> bool:
    try:
        json.loads(line)
    except ValueError:
        return False
    return True


def _mend(file: int, path: Path) -> None:
    """A crash may have cut the last write short, which was then never acknowledged. A whole record stays."""
    if not os.fstat(file).st_size:
        return sync_path(path.parent)  # or a power cut could lose the new file's name
    with mmap.mmap(file, 0, access=mmap.ACCESS_READ) as content:
        if not _START.startswith(content[: len(_START)]):
            raise UserError(f"{path} is not a feedback log of this offrl. Choose another file.")
        whole = content.rfind(b"\n") + 1
        last = content[whole:]
    if last and _is_json(last):
        os.write(file, b"\n")
    elif last:
        os.ftruncate(file, whole)
    return None


class FeedbackLog:
    """Appends feedback to a file that a later job can train on. Servers on one machine may share it."""

    def __init__(self, path: Path) -> None:
        if path.suffix != ".jsonl":
            raise UserError(f"--log: {path} must end in .jsonl, so that `offrl run` can read it.")
        path.parent.mkdir(parents=True, exist_ok=True)
        self._path = path
        with _locked(path) as file:
            _mend(file, path)

    def append(self, shown: list[str], used: int | None, turn: dict[str, Any]) -> None:
        """A line for each suggestion, or one without. It is on disk when this returns."""
        event = {"format": FORMAT, "event": os.urandom(8).hex(), "time": datetime.now(UTC).isoformat()}
        sent = turn["sent_reply"]
        rows = [
            {
                "suggestion": text,
                "rank": rank,
                "used": rank == used,
                "edited": rank == used and sent not in (None, text),
            }
            for rank, text in enumerate(shown)
        ] or [{"suggestion": "", "rank": None, "used": False, "edited": False}]
        content = memoryview("".join(json.dumps(event | turn | row) + "\n" for row in rows).encode())
        with _locked(self._path) as file:
            _mend(file, self._path)
            size = os.fstat(file).st_size
            try:
                while content:
                    content = content[os.write(file, content) :]
            except OSError:
                os.ftruncate(file, size)
                raise
            os.fsync(file)


def remove_conversations(path: Path, names: Collection[str]) -> set[str]:
    """Returns those that were there. A running server waits, and then writes to the new file."""
    found: set[str] = set()
    with _locked(path) as file:
        _mend(file, path)
        with path.open("rb") as lines, Folder.at(path.resolve().parent).writing(path.resolve().name) as kept:
            os.fchmod(kept.fileno(), os.fstat(file).st_mode)
            for number, line in enumerate(lines, 1):
                if line.strip() and not _is_json(line):
                    raise UserError(f"{path}, line {number} is not JSON, so its conversation is unknown.")
                name = json.loads(line).get("conversation") if line.strip() else None
                if name in names:
                    found.add(str(name))
                else:
                    kept.write(line)
    return found
