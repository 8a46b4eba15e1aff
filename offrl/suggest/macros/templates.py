"""Which macros suit a conversation, what fills their placeholders, and which one a sent reply was."""

import json
import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

from offrl.core.config.macros import Macro
from offrl.data.dialogue import ASSISTANT, BLANK, Message
from offrl.data.formats.fields import flattened
from offrl.data.formats.names import identifier, plain
from offrl.data.text.cleaning import Cleaning

Fields = Mapping[str, Any]
_LONGEST_VALUE = 500
_PLACEHOLDER = re.compile(r"\{\{?\s*([\w.]+)\s*\}\}?")


def _spellings(value: Any) -> set[str]:
    return {identifier(each).casefold() for each in (value if isinstance(value, list) else [value])} - {""}


def conditions(macro: Macro) -> dict[str, Any]:
    return flattened(macro.model_extra or {})


def as_cleaned(macro: Macro, cleaning: Cleaning) -> Macro:
    """The macro as it appears in chats that have been cleaned."""
    return macro.model_copy(update={"text": cleaning.text(macro.text, ASSISTANT)}) if cleaning else macro


def applicable(macros: Sequence[Macro], fields: Fields) -> list[Macro]:
    """A list matches by any of its values. A field that either side lacks rules nothing out."""
    known = {plain(name): _spellings(value) for name, value in flattened(fields).items()}

    def suits(macro: Macro) -> bool:
        pairs = ((_spellings(value), known.get(plain(name))) for name, value in conditions(macro).items())
        return all(not wanted or not given or wanted & given for wanted, given in pairs)

    return list(filter(suits, macros))


def placeholders(macro: Macro) -> list[str]:
    """A plain approved reply, which has no id, is shown as it is written."""
    return _PLACEHOLDER.findall(macro.text) if macro.id else []


def fields_used_by(macros: Sequence[Macro]) -> set[str]:
    """The plain names of the fields that the macros read."""
    return {plain(name) for macro in macros for name in (*conditions(macro), *placeholders(macro))}


def looked_up(message: Message) -> dict[str, Any]:
    """The values in a tool's result, if that is a JSON object."""
    try:
        found = json.loads(message.content) if message.role == "tool" else None
        json.dumps(found, ensure_ascii=False).encode()  # an escape can spell half of a surrogate pair
        return flattened(found) if isinstance(found, dict) else {}
    except (ValueError, RecursionError):
        return {}


def known_values(messages: Sequence[Message], fields: Fields) -> dict[str, str]:
    """The values for placeholders, by plain name. A later look-up replaces an earlier one, or a field."""
    values = {}
    for found in (flattened(fields), *map(looked_up, messages)):
        for name, value in found.items():
            items = value if isinstance(value, list) else [value]
            text = ", ".join(map(str, items)).strip()
            if text and len(text) <= _LONGEST_VALUE and all(isinstance(item, str | int | float) for item in items):
                values[plain(name)] = text
    return values


def filled(macro: Macro, values: Mapping[str, str], sources: Mapping[str, str]) -> tuple[str, int]:
    """Fills a macro in, and counts the blanks left. `sources` names the value for a placeholder of another name."""
    found = {
        name: values.get(sources.get(name, plain(name))) or values.get(plain(name)) for name in placeholders(macro)
    }
    text = _PLACEHOLDER.sub(lambda match: found[match[1]] or BLANK, macro.text) if found else macro.text
    return text, sum(not found[name] for name in placeholders(macro))


@lru_cache(8192)
def _literals(text: str, macro_id: str | None) -> list[str]:
    spaced = _respaced(text)
    return _PLACEHOLDER.split(spaced)[::2] if macro_id else [spaced]


@lru_cache(64)
def _respaced(text: str) -> str:
    return " ".join(text.split())


def values_in(text: str, macro: Macro) -> list[str] | None:
    """What stands at each placeholder of `macro` in a reply. None if the reply is not that macro."""
    first, *rest = _literals(macro.text, macro.id)
    text = _respaced(text)
    if not rest:
        return [] if text == first else None
    if not (text.startswith(first) and text.endswith(rest[-1]) and (first + "".join(rest)).strip()):
        return None
    left = text[len(first) : len(text) - len(rest[-1])]
    values = []
    for literal in rest[:-1]:
        value, found, left = left.partition(literal) if literal else ("", " ", left)
        if not found:
            return None
        values.append(value)
    return [*values, left]


def recognised(text: str, macros: Sequence[Macro]) -> Macro | None:
    """The macro that a reply was made from. Of several, the one with the most text of its own."""
    fitting = (macro for macro in macros if values_in(text, macro) is not None)
    return max(fitting, key=lambda macro: len("".join(_literals(macro.text, macro.id))), default=None)
