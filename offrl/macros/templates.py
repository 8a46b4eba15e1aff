"""Which macros suit a conversation, what fills their placeholders, and which one a sent reply was."""

import json
import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

from offrl.config.macros import Macro
from offrl.corpus.dialogue import BLANK, Message
from offrl.corpus.formats.fields import flattened
from offrl.corpus.formats.names import identifier, plain

Fields = Mapping[str, Any]
_PLACEHOLDER = re.compile(r"\{\{? ?([\w.]+) ?\}\}?")


def _spellings(value: Any) -> set[str]:
    return {identifier(each).casefold() for each in (value if isinstance(value, list) else [value])} - {""}


def suiting(macros: Sequence[Macro], fields: Fields) -> list[Macro]:
    """A list matches by any of its values. A field that either side lacks rules nothing out."""
    known = {plain(name): _spellings(value) for name, value in flattened(fields).items()}

    def suits(macro: Macro) -> bool:
        pairs = ((_spellings(value), known.get(plain(name))) for name, value in macro.conditions.items())
        return all(not wanted or not given or wanted & given for wanted, given in pairs)

    return list(filter(suits, macros))


def placeholders(macro: Macro) -> list[str]:
    """A plain approved reply, which has no id, is shown as it is written."""
    return _PLACEHOLDER.findall(macro.text) if macro.id else []


def fields_used_by(macros: Sequence[Macro]) -> set[str]:
    """By plain name."""
    return {plain(name) for macro in macros for name in (*macro.conditions, *placeholders(macro))}


def looked_up(message: Message) -> dict[str, Any]:
    """The values in a tool's result, if that is a JSON object."""
    try:
        found = json.loads(message.content) if message.role == "tool" else None
        return flattened(found) if isinstance(found, dict) else {}
    except (ValueError, RecursionError):
        return {}


def known_values(messages: Sequence[Message], fields: Fields) -> dict[str, str]:
    """By plain name. A later look-up replaces an earlier one, and any look-up a field."""
    values = {}
    for found in (flattened(fields), *map(looked_up, messages)):
        for name, value in found.items():
            text = ", ".join(map(identifier, value)) if isinstance(value, list) else identifier(value)
            if text:
                values[plain(name)] = text
    return values


def filled(macro: Macro, values: Mapping[str, str], sources: Mapping[str, str]) -> tuple[str, int]:
    """Its text, and the number of blanks left. `sources` names the value for a placeholder of another name."""
    found = {name: values.get(sources.get(name, "")) or values.get(plain(name)) for name in placeholders(macro)}
    text = _PLACEHOLDER.sub(lambda match: found[match[1]] or BLANK, macro.text) if found else macro.text
    return text, sum(not found[name] for name in placeholders(macro))


@lru_cache(8192)
def _literals(text: str, macro_id: str | None) -> list[str]:
    spaced = " ".join(text.split())
    return _PLACEHOLDER.split(spaced)[::2] if macro_id else [spaced]


def values_in(text: str, macro: Macro) -> list[str] | None:
    """What stands at each placeholder of `macro` in a reply. None if the reply is not that macro."""
    first, *rest = _literals(macro.text, macro.id)
    text = " ".join(text.split())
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
    """Of several that fit, the one with the most text of its own."""
    fitting = (macro for macro in macros if values_in(text, macro) is not None)
    return max(fitting, key=lambda macro: len("".join(_literals(macro.text, macro.id))), default=None)
