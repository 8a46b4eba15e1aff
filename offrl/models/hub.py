"""The names of a hub's models, their own code, and the hub's errors."""

import os
import re
from pathlib import Path

REMOTE_CODE = "OFFRL_REMOTE_CODE"


def trusts_remote_code() -> bool:
    """Whether a model may run the code in its own repository. `compute.remote_code` sets the variable for a job."""
    return os.environ.get(REMOTE_CODE) == "1"


def name_and_revision(source: str | Path) -> tuple[str, str | None]:
    """From NAME@REVISION. A folder may have an @ in its name."""
    pinned = re.fullmatch(r"([\w.-]+(?:/[\w.-]+)?)@(.+)", str(source))
    return (pinned[1], pinned[2]) if pinned and not Path(source).exists() else (str(source), None)


def reason_of(error: Exception) -> str:
    """The hub gives a status first, and only then says that a model is gated."""
    return " ".join(str(error).split())[:500]
