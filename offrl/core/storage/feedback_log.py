"""An append-only log of what was shown, used and sent. `offrl run` reads it as logged feedback."""

import fcntl
import json
import mmap
import os
import re
import uuid
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from offrl.core.errors import UserError
from offrl.core.storage.folder import Folder, sync_path
from offrl.core.storage.stage import FORMAT, fingerprint

Row = dict[str, Any]
RATING = "rating_only"
"""Marks a line that is no turn."""
_REMEMBERED = 100_000
"""Events whose retries are recognised."""
_READ_BACK_BYTES = 64 << 20
_START = f'{{"format": {FORMAT}, "event": '.encode()
_EVENT = re.compile(re.escape(_START) + rb'"(\w+)"')


@dataclass(frozen=True)
class Event:
    """What happened at one agent turn, as it is stored."""

    name: str
    conversation: str
    lines: bytes

    @classmethod
    def of(
        cls,
        shown: list[str],
        used: int | None,
        turn: dict[str, Any],
        given_id: Any = None,
        lists: Sequence[dict[str, Any]] = (),
    ) -> "Event":
        """A line for each suggestion, or one without. The first also holds every list that the turn was served."""
        # Without an id, a retry is known by saying the same of the same turn.
        name = fingerprint(turn["conversation"], given_id or [shown, used, turn | {"fingerprint": "", "fields": ""}])
        event = {"format": FORMAT, "event": name, "time": datetime.now(UTC).isoformat()}
        rows: list[dict[str, Any]] = [
            {
                "suggestion": text,
                "rank": rank,
                "list_length": len(shown),
                "used": rank == used,
                "edited": rank == used and turn["sent_reply"] not in (None, text),
            }
            for rank, text in enumerate(shown)
        ] or [{"suggestion": "", "rank": None, "used": False, "edited": False}]
        if lists:
            rows[0]["lists"] = list(lists)
        return cls(name, turn["conversation"], "".join(json.dumps(event | turn | row) + "\n" for row in rows).encode())

    @classmethod
    def of_rating(cls, conversation: str, satisfaction: float) -> "Event":
        """A conversation's satisfaction, which came after its turns. The latest counts, so a repeat is stored again."""
        turn: Row = {"conversation": conversation, "group": None, "context": [], "sent_reply": None}
        return cls.of([], None, turn | {"satisfaction": satisfaction, RATING: True}, uuid.uuid4().hex)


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


def _end_of_whole_events(content: mmap.mmap) -> int:
    """An event has a line for each suggestion, and counts only if all are there."""
    end = len(content)
    start = content.rfind(b"\n", 0, end - 1) + 1
    if content[end - 1 :] != b"\n" and not _is_json(content[start:end]):
        end = start
        start = content.rfind(b"\n", 0, max(0, end - 1)) + 1
    last = json.loads(content[start:end]) if _is_json(content[start:end]) else None
    if isinstance(last, dict) and (last.get("rank") or 0) + 1 < last.get("list_length", 0):
        first = content.find(_START + json.dumps(last["event"]).encode())
        return first if first >= 0 else end
    return end


def _mend(file: int, path: Path) -> None:
    """A crash may have cut the last write short, which was then never acknowledged."""
    size = os.fstat(file).st_size
    if not size:
        sync_path(path.parent)  # or a power cut could lose the new file's name
        return
    with mmap.mmap(file, 0, access=mmap.ACCESS_READ) as content:
        if not _START.startswith(content[: len(_START)]):
            raise UserError(f"{path} is not a feedback log of this offrl. Choose another file.")
        end = _end_of_whole_events(content)
        lacks_newline = end and content[end - 1 : end] != b"\n"
    if end < size:
        os.ftruncate(file, end)
    if lacks_newline:
        os.write(file, b"\n")


class FeedbackLog:
    """Appends feedback to a file that a later job can train on. Servers on one machine may share it."""

    def __init__(self, path: Path) -> None:
        if path.suffix != ".jsonl":
            raise UserError(f"--log: {path} must end in .jsonl, or in / for a folder, so that `offrl run` can read it.")
        path.parent.mkdir(parents=True, exist_ok=True)
        self._path = path
        self._events: OrderedDict[bytes, None] = OrderedDict()
        self._read_up_to = (0, 0)
        with _locked(path) as file:
            _mend(file, path)

    def _catch_up(self, file: int) -> None:
        """Notes the events that any server has written since this one last looked."""
        status = os.fstat(file)
        inode, offset = self._read_up_to
        if inode != status.st_ino or offset > status.st_size:
            offset = 0
        offset = max(offset, status.st_size - _READ_BACK_BYTES)
        self._events.update(dict.fromkeys(_EVENT.findall(os.pread(file, status.st_size - offset, offset))))
        while len(self._events) > _REMEMBERED:
            self._events.popitem(last=False)
        self._read_up_to = status.st_ino, status.st_size

    def append(self, event: Event) -> None:
        """Writes an event once, and returns when it is on disk."""
        name = event.name
        content = memoryview(event.lines)
        with _locked(self._path) as file:
            _mend(file, self._path)
            self._catch_up(file)
            if name.encode() in self._events:
                return os.fsync(file)  # the first attempt may have stopped short of this
            size = os.fstat(file).st_size
            try:
                while content:
                    content = content[os.write(file, content) :]
            except OSError:
                os.ftruncate(file, size)
                raise
            os.fsync(file)
            return self._catch_up(file)

    def rows(self) -> Iterator[Row]:
        with _locked(self._path) as file, self._path.open("rb") as lines:
            _mend(file, self._path)
            yield from rows_of(lines, self._path)

    def rewrite(self, change: Callable[[Row], Row | None], forgotten: Collection[str]) -> None:
        """Replaces each row, or drops it for None. A running server waits, and then writes to the new file."""
        path = self._path.resolve()
        with _locked(self._path) as file:
            _mend(file, path)
            remove_unfinished(Folder.at(path.parent), forgotten)
            with path.open("rb") as lines, Folder.at(path.parent).writing(path.name) as kept:
                os.fchmod(kept.fileno(), os.fstat(file).st_mode)
                kept.writelines(changed_lines(rows_of(lines, path), change))


def rows_of(lines: Iterable[bytes], place: object) -> Iterator[Row]:
    for number, line in enumerate(lines, 1):
        if line.strip():
            try:
                row = json.loads(line)
            except ValueError:
                raise UserError(f"{place}, line {number} is not JSON, so its conversation is unknown.") from None
            yield row


def changed_lines(rows: Iterable[Row], change: Callable[[Row], Row | None]) -> Iterator[bytes]:
    return (f"{json.dumps(row)}\n".encode() for row in map(change, rows) if row is not None)


def remove_unfinished(folder: Folder, names: Collection[str]) -> None:
    """Removes the half-written files of killed processes that hold one of these conversations."""
    marks = [f'"conversation": {json.dumps(name)}'.encode() for name in names]
    for file in folder.children():
        if file.startswith(".") and file.endswith(".partial"):
            with suppress(OSError, UserError):  # a running server has just finished it
                content = folder.read(file)
                if any(mark in content for mark in marks):
                    folder.remove(file)
