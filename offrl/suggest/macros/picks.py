"""The turns of a log, each with the macro that the agent picked."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from offrl.core.config.macros import Macro
from offrl.data.dialogue import MACRO, Dialogue, Message
from offrl.data.formats.names import identifier
from offrl.suggest.macros.templates import applicable, known_values, placeholders, recognised, values_in

_MOSTLY = 0.5
_FEWEST = 3
_MASK = re.compile(r"\[\w+\]")
"""Two masked values are equal, whatever they were."""


@dataclass(frozen=True)
class Pick:
    """One agent turn."""

    dialogue: Dialogue
    turn: int
    offered: list[Macro]
    macro: Macro | None
    """None if the agent wrote something else."""

    @property
    def before(self) -> Sequence[Message]:
        return self.dialogue.messages[: self.turn]

    @property
    def sent(self) -> Message:
        return self.dialogue.messages[self.turn]


def picks_of(dialogue: Dialogue, macros: Sequence[Macro]) -> Iterator[Pick]:
    """A reply is a pick if its `macro` key says so, or if it is a macro's very text."""
    offered = applicable(macros, dialogue.fields)
    by_id = {macro.id: macro for macro in offered}
    for turn in dialogue.agent_turns if offered else []:
        sent = dialogue.messages[turn]
        yield Pick(
            dialogue, turn, offered, by_id.get(identifier(sent.extra.get(MACRO))) or recognised(sent.content, offered)
        )


def as_logged(picks: list[Pick]) -> list[Pick]:
    """Drops the picks that were only recognised by their text, if the log names its picks."""
    if not any(MACRO in pick.sent.extra for pick in picks):
        return picks
    return [pick if MACRO in pick.sent.extra else replace(pick, macro=None) for pick in picks]


def placeholder_sources(picks: Iterable[Pick]) -> dict[str, dict[str, str]]:
    """A field or look-up counts if it held what was sent on most of the turns that had it."""
    agreed: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    present: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    for pick in picks:
        sent = values_in(pick.sent.content, pick.macro) if pick.macro else None
        if pick.macro and sent:
            known = known_values(pick.before, pick.dialogue.fields)
            for placeholder, value in zip(placeholders(pick.macro), sent, strict=True):
                key = pick.macro.name, placeholder
                present[key].update(known.keys())
                agreed[key].update(
                    name for name, own in known.items() if own.casefold() == value.casefold() and not _MASK.search(own)
                )
    sources: dict[str, dict[str, str]] = defaultdict(dict)
    for (macro, placeholder), counts in agreed.items():
        for name, count in counts.most_common(1):
            is_clear = list(counts.values()).count(count) == 1
            if is_clear and count >= _FEWEST and count > _MOSTLY * present[macro, placeholder][name]:
                sources[macro][placeholder] = name
    return dict(sources)
