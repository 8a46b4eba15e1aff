"""One local copy of a remote folder for all of a node's processes. The last to use it removes it."""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from offrl.core.errors import UserError


def _home() -> Path:
    home = Path(tempfile.gettempdir(), f"offrl-cache-{os.getuid()}")
    home.mkdir(mode=0o700, exist_ok=True)
    if home.lstat().st_uid != os.getuid():  # what it holds is loaded as a model
        raise UserError(f"{home} belongs to another user. Remove it, or set TMPDIR.")
    return home


def _remove_unused(home: Path) -> None:
    """Removes the copies that nobody has locked, those of killed processes too."""
    for copy in {path.with_suffix("") for path in home.iterdir() if path.is_dir()}:
        partial = copy.with_suffix(".partial")
        with copy.with_suffix(".users").open("w") as users, suppress(BlockingIOError):
            fcntl.flock(users, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(partial, ignore_errors=True)
            if copy.exists():  # renamed first, so that a crash leaves no part of it under its own name
                shutil.rmtree(copy.rename(partial))


@contextmanager
def shared_copy(key: str, download: Callable[[Path], None]) -> Iterator[Path]:
    """`key` must change with the content."""
    copy = _home() / key
    partial = copy.with_suffix(".partial")
    try:
        with copy.with_suffix(".users").open("w") as users:
            fcntl.flock(users, fcntl.LOCK_SH)
            _remove_unused(copy.parent)
            with copy.with_suffix(".download").open("w") as downloading:
                fcntl.flock(downloading, fcntl.LOCK_EX)
                if not copy.exists():
                    shutil.rmtree(partial, ignore_errors=True)
                    partial.mkdir()
                    download(partial)
                    partial.rename(copy)
            yield copy
    finally:
        _remove_unused(copy.parent)
