"""The options of `offrl.load`, `offrl suggest` and `offrl serve`."""

import os
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from offrl.config.section import Fraction, Section

_MOST_LINES = 10_000
_MOST_BYTES = 4 << 20


def _lines(given: Any) -> Any:
    """A list, or a text file with an entry on each line."""
    if isinstance(given, str | os.PathLike):
        path = Path(given)
        try:
            if path.suffix.lower() in (".csv", ".tsv", ".xlsx", ".json", ".jsonl") or path.stat().st_size > _MOST_BYTES:
                raise ValueError(f"{path} must be plain text with one entry on each line, of at most 4 MB.")
            given = path.read_text("utf-8-sig").splitlines()
        except OSError as error:
            raise ValueError(f"cannot read {path}: {error.strerror}.") from error
        except UnicodeError as error:
            raise ValueError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    if isinstance(given, list | tuple) and all(isinstance(line, str) for line in given):
        return list(dict.fromkeys(filter(None, map(str.strip, given))))
    return given


_Listed = Annotated[tuple[str, ...], Field(max_length=_MOST_LINES), BeforeValidator(_lines)]


class Showing(Section):
    min_confidence: Fraction = 0.0
    facts: Literal["blank", "withhold", "keep"] = "blank"
    allow: _Listed | None = None
    block: _Listed = ()
    approved: Annotated[_Listed, Field(min_length=1, max_length=2000)] | None = None
    precision: Literal["fp32", "bf16", "auto"] = "fp32"
    """In bf16, a reply could depend on which other requests share its batch."""
    cache_mb: Annotated[int, Field(ge=0, strict=True)] = 1024
