"""An append-only log of what was shown, used and sent. `offrl run` reads it as logged feedback."""

import fcntl
import json
import mmap
import os
import threading
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from offrl.errors import UserError
from offrl.storage.stage import FORMAT


class FeedbackLog:
    """Appends feedback to a file that a later job can train on."""

    def __init__(self, path: Path) -> None:
        if path.suffix != ".jsonl":
            raise UserError(f"--log: {path} must end in .jsonl, so that `offrl run` can read it.")
        path.parent.mkdir(parents=True, exist_ok=True)
        self._path = path
        self._lock = threading.Lock()
        self._file = os.open(path, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o600)
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError as error:
            os.close(self._file)
            raise UserError(f"--log: another server writes to {path}. Give each its own file.") from error
        self._drop_torn_line()
        folder = os.open(path.parent, os.O_RDONLY)
        os.fsync(folder)  # or a power cut could lose the new file's name
        os.close(folder)

    def _drop_torn_line(self) -> None:
        """A crash may have cut the last write short, which was then never acknowledged."""
        if not os.fstat(self._file).st_size:
            return
        with mmap.mmap(self._file, 0, access=mmap.ACCESS_READ) as content:
            start = f'{{"format": {FORMAT}, "event": '.encode()
            ours = start.startswith(content[: len(start)])
            whole = content.rfind(b"\n") + 1
        if not ours:
            os.close(self._file)
            raise UserError(f"--log: {self._path} is not a feedback log of this offrl. Choose another file.")
        os.ftruncate(self._file, whole)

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
        with self._lock:
            size = os.fstat(self._file).st_size
            try:
                while content:
                    content = content[os.write(self._file, content) :]
            except OSError:
                os.ftruncate(self._file, size)
                raise
        os.fsync(self._file)

    def close(self) -> None:
        os.close(self._file)
