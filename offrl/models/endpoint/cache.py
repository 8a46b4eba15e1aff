"""What servers have answered, on this machine's disk, so that no call is paid for twice."""

import os
import sqlite3
from collections.abc import Collection
from contextlib import closing
from pathlib import Path

from offrl.core.errors import UserError

RATINGS = "ratings (key text primary key, rating real) without rowid"
_REPLIES = "replies (key text primary key, dialogue text, conversation text, replies text) without rowid"
_SPENT = "spent (account text primary key, tokens integer) without rowid"


def open_cache(path: Path, *tables: str) -> sqlite3.Connection:
    """Each row is stored as it comes, so it outlives a killed process."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch(0o600)
        cache = sqlite3.connect(path, timeout=60, isolation_level=None)
        cache.execute("pragma synchronous = off")
        cache.execute("pragma secure_delete = on")
        for table in tables:
            cache.execute(f"create table if not exists {table}")
    except (sqlite3.Error, OSError) as error:
        raise UserError(f"Cannot use the cache {path}: {error}.") from error
    return cache


def _replies_path() -> Path:
    return Path(os.environ.get("OFFRL_CACHE") or "~/.cache/offrl", "replies.sqlite").expanduser()


def open_replies() -> sqlite3.Connection:
    return open_cache(_replies_path(), _REPLIES, _SPENT)


def forget_replies(digests: Collection[str]) -> None:
    """Removes the replies that were written for those conversations, since they may quote them."""
    if _replies_path().exists():
        marks = ", ".join("?" * len(digests))
        with closing(open_replies()) as cache:
            cache.execute(
                f"delete from replies where dialogue in ({marks}) or conversation in ({marks})", [*digests] * 2
            )
