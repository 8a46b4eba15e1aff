"""The options of `offrl.load`, `offrl suggest` and `offrl serve`."""

import os
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, field_validator

from offrl.config.section import Fraction, Section

_MOST_LINES = 10_000
_MOST_APPROVED = 2000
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
        return list(dict.fromkeys(filter(None, (" ".join(line.split()) for line in given))))
    return given


_Listed = Annotated[tuple[str, ...], Field(max_length=_MOST_LINES), BeforeValidator(_lines)]


class Showing(Section):
    """Which suggestions an agent may be shown."""

    min_confidence: Fraction = 0.0
    facts: Literal["blank", "withhold", "keep"] = "blank"
    allow: _Listed | None = None
    block: _Listed = ()
    approved: _Listed | None = None
    ranker: Annotated[str, BeforeValidator(lambda given: str(given) if isinstance(given, Path) else given)] | None = (
        None
    )
    precision: Literal["fp32", "bf16", "auto"] = "fp32"
    """In bf16, a reply could depend on which other requests share its batch."""
    cache_mb: Annotated[int, Field(ge=0, strict=True)] = 1024

    @field_validator("approved")
    @classmethod
    def _can_be_ranked(cls, replies: tuple[str, ...] | None) -> tuple[str, ...] | None:
        if replies is not None and not 1 <= len(replies) <= _MOST_APPROVED:
            raise ValueError(f"the list has {len(replies):,} replies; it needs from 1 to {_MOST_APPROVED:,}.")
        return replies
