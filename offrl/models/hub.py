"""The names of a hub's models, and its errors."""

import re
from pathlib import Path


def name_and_revision(source: str | Path) -> tuple[str, str | None]:
    """From NAME@REVISION. A folder may have an @ in its name."""
    pinned = re.fullmatch(r"([\w.-]+(?:/[\w.-]+)?)@(.+)", str(source))
    return (pinned[1], pinned[2]) if pinned and not Path(source).exists() else (str(source), None)


def reason_of(error: Exception) -> str:
    """The hub gives a status first, and only then says that a model is gated."""
    return " ".join(str(error).split())[:500]
