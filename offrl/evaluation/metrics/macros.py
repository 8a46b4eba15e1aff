"""How often the agent's own macro is among the first that a ranker shows."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from offrl.core.config.macros import Macro
from offrl.data.dialogue import Example, by_conversation
from offrl.data.text.words import folded
from offrl.evaluation.statistics import Bootstrap, MetricColumns
from offrl.suggest.macros.picks import Pick, as_logged, picks_of
from offrl.suggest.macros.ranker import MacroRanker
from offrl.suggest.macros.templates import filled, known_values, placeholders

LEARNT = "learnt"
BASELINE = "commonest next"


def _with_previous(examples: Iterable[Example], macros: Sequence[Macro]) -> Iterator[tuple[int, Pick, tuple[str, ...]]]:
    """Each pick with its conversation, and what the baseline knows: the last reply, the macros, and who spoke last."""
    turns = [(number, pick) for number, e in by_conversation(examples) for pick in picks_of(e.dialogue, macros)]
    picks = as_logged([pick for _, pick in turns])
    for (number, _), pick, last in zip(turns, picks, [None, *picks], strict=False):
        previous = "start"
        if last and last.dialogue is pick.dialogue:
            previous = last.macro.name if last.macro else "typed"
        if pick.macro:
            yield number, pick, (previous, pick.offered[0].name, *(message.role for message in pick.before[-1:]))


def _hits(picks: Sequence[Pick], scores: Sequence[Sequence[float]]) -> MetricColumns:
    orders = (
        [pick.offered[index] for index in np.argsort(np.negative(own), kind="stable")]
        for pick, own in zip(picks, scores, strict=True)
    )
    ranks = np.array([order.index(pick.macro) for pick, order in zip(picks, orders, strict=True) if pick.macro])
    return {"first": (ranks < 1).astype(float), "among_three": (ranks < 3).astype(float)}


def _filling(picks: Sequence[Pick], ranker: MacroRanker) -> dict[str, int]:
    """Counts the picks with placeholders that come out as they were sent, with a blank, or otherwise."""
    counts = dict.fromkeys(("as_sent", "with_blanks", "otherwise"), 0)
    for pick in picks:
        if pick.macro and placeholders(pick.macro):
            values = known_values(pick.before, pick.dialogue.fields)
            text, blanks = filled(pick.macro, values, ranker.sources.get(pick.macro.name, {}))
            is_as_sent = folded(text) == folded(pick.sent.content)
            counts["with_blanks" if blanks else "as_sent" if is_as_sent else "otherwise"] += 1
    return counts


def macro_results(
    ranker: MacroRanker,
    macros: Sequence[Macro],
    train: Iterable[Example],
    held_out: Iterable[Example],
    resampling: tuple[int, int],
) -> dict[str, Any]:
    """Compares the ranker with the baseline, on the turns where the agent picked a macro."""
    following: dict[tuple[str, ...], Counter[str]] = defaultdict(Counter)
    overall: Counter[str] = Counter()
    for _, pick, previous in _with_previous(train, macros):
        assert pick.macro
        following[previous][pick.macro.name] += 1
        overall[pick.macro.name] += 1
    turns = list(_with_previous(held_out, macros))
    if not turns:
        return {"turns": 0, "rankers": {}, "difference": {}, "placeholders": {}}
    picks = [pick for _, pick, _ in turns]
    counted = [
        [following[previous][macro.name] + overall[macro.name] / (1 + overall.total()) for macro in pick.offered]
        for _, pick, previous in turns
    ]
    chances = [ranker.chances(pick.before, pick.dialogue.fields, pick.offered) for pick in picks]
    columns = {LEARNT: _hits(picks, chances), BASELINE: _hits(picks, counted)}
    bootstrap = Bootstrap([number for number, _, _ in turns], *resampling)
    return {
        "turns": len(turns),
        "rankers": {name: bootstrap.intervals(each) for name, each in columns.items()},
        "difference": bootstrap.differences(columns[LEARNT], columns[BASELINE]),
        "placeholders": _filling(picks, ranker),
    }
