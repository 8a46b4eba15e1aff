"""The options of `offrl.load`, `offrl suggest` and `offrl serve`."""

import os
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from offrl.core.config.macros import Macros, text_of
from offrl.core.config.section import Fraction, FunctionName, Section
from offrl.core.config.training import Aim

_MOST_LINES = 10_000


def _lines(given: Any) -> Any:
    """A list, or a text file with an entry on each line."""
    if isinstance(given, str | os.PathLike):
        if Path(given).suffix.lower() in (".csv", ".tsv", ".xlsx", ".json", ".jsonl"):
            raise ValueError(f"{given} must be plain text with one entry on each line.")
        given = text_of(Path(given)).splitlines()
    if isinstance(given, list | tuple) and all(isinstance(line, str) for line in given):
        return list(dict.fromkeys(filter(None, (" ".join(line.split()) for line in given))))
    return given


_Listed = Annotated[tuple[str, ...], Field(max_length=_MOST_LINES), BeforeValidator(_lines)]


class SuggestOptions(Section):
    """Which suggestions an agent may be shown."""

    min_confidence: Fraction = 0.0
    facts: Literal["blank", "withhold", "keep"] = "blank"
    allow: _Listed | None = None
    block: _Listed = ()
    approved: Macros | None = None
    ranker: Annotated[str, BeforeValidator(lambda given: str(given) if isinstance(given, Path) else given)] | None = (
        None
    )
    aim: Aim | None = None
    retriever: FunctionName | None = None
    device: Annotated[str, Field(pattern=r"^(auto|cpu|cuda(:\d{1,3})?)$")] = "auto"
    precision: Literal["mixed", "fp32", "bf16", "auto"] = "mixed"
    """`mixed` is fp32, with weights in fp16 on an x86 CPU.

    In bf16, a reply could depend on which other requests share its batch."""
    cache_mb: Annotated[int, Field(ge=0, strict=True)] = 1024
