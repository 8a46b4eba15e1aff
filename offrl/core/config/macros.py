"""A team's approved replies, from a list or a file."""

import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from offrl.core.config.section import Section

MOST_MACROS = 2000
MOST_BYTES = 4 << 20
_LONGEST = 10_000
_Id = Annotated[str, BeforeValidator(lambda given: str(given) if type(given) is int else given)]


def _not_blank(text: str) -> str:
    if not text.strip():
        raise ValueError("a macro needs some text.")
    return text


class Macro(BaseModel):
    """An approved reply. Any other key is a field that a conversation must match."""

    model_config = ConfigDict(extra="allow", frozen=True)
    id: Annotated[_Id, Field(min_length=1, max_length=200)] | None = None
    text: Annotated[str, Field(max_length=_LONGEST), AfterValidator(_not_blank)]

    @property
    def name(self) -> str:
        return self.id or self.text


def text_of(path: Path) -> str:
    """Raises ValueError, as a validator must."""
    try:
        if path.stat().st_size > MOST_BYTES:
            raise ValueError(f"{path} is larger than the limit of 4 MB.")
        return path.read_text("utf-8-sig")
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}.") from error
    except UnicodeError as error:
        raise ValueError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error


def _entries(path: Path) -> list[Any]:
    if path.suffix.lower() in (".csv", ".tsv", ".xlsx", ".json"):
        raise ValueError(f"{path} must be plain text with one entry on each line, or .jsonl with `id` and `text`.")
    if path.suffix.lower() != ".jsonl":
        return text_of(path).splitlines()
    entries = []
    for number, line in enumerate(text_of(path).split("\n"), 1):
        try:
            entries += [json.loads(line)] if line.strip() else []
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{path}, line {number} is not JSON.") from error
    return entries


def _listed(given: Any) -> Any:
    """A line of plain text is a macro with no id."""
    entries = _entries(Path(given)) if isinstance(given, str | os.PathLike) else given
    if not isinstance(entries, Iterable) or isinstance(entries, Mapping):
        return entries
    entries = list(entries)
    lines = dict.fromkeys(" ".join(each.split()) for each in entries if isinstance(each, str))
    return [*({"text": line} for line in lines if line), *(each for each in entries if not isinstance(each, str))]


def _checked(macros: tuple[Macro, ...]) -> tuple[Macro, ...]:
    if not 1 <= len(macros) <= MOST_MACROS:
        raise ValueError(f"the list has {len(macros):,} replies; it needs from 1 to {MOST_MACROS:,}.")
    ids: set[str] = set()
    for name in filter(None, (macro.id for macro in macros)):
        if name in ids:
            raise ValueError(f"two macros have the id {name!r}.")
        ids.add(name)
    return macros


Macros = Annotated[tuple[Macro, ...], BeforeValidator(_listed), AfterValidator(_checked)]


class MacroList(Section):
    """Macros that a job or a request names."""

    macros: Macros
