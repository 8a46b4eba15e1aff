"""Compares the two groups of a pilot or a split, which were drawn from conversations or from agents."""

import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from scipy import stats

from offrl.core.errors import UserError
from offrl.evaluation.online.served_log import ServedTurn, served_turns
from offrl.evaluation.table import Cell, Table

_MEASURES = {
    "seconds": "Seconds to reply",
    "keystrokes": "Keystrokes for a reply",
    "satisfaction": "Satisfaction",
    "characters": "Characters in a reply",
    "turns": "Agent turns in a conversation",
    "clicks": "Share of turns with a click",
}
_FEWEST = {"conversation": 10, "agent": 3}
Means = dict[str, float]


def _measured(turn: ServedTurn) -> dict[str, float | None]:
    logged = {name: turn.row.get(name) for name in ("seconds", "keystrokes")}
    return logged | {"clicks": turn.used is not None, "characters": turn.characters, "satisfaction": turn.satisfaction}


def _means(rows: Sequence[Mapping[str, Any]]) -> Means:
    given = {name: [row[name] for row in rows if row.get(name) is not None] for name in _MEASURES}
    return {name: fmean(values) for name, values in given.items() if values}


def _units(turns: Sequence[ServedTurn], unit: str) -> dict[str, list[Means]]:
    """For each group, the means of each conversation; or of each agent, over their conversations."""
    conversations = defaultdict[tuple[str, str, str], list[dict[str, Any]]](list)
    for turn in turns:
        conversations[str(turn.row["group"]), str(turn.row[unit]), str(turn.row["conversation"])].append(
            _measured(turn)
        )
    units = defaultdict[tuple[str, str], list[Means]](list)
    for (group, name, _), found in sorted(conversations.items()):
        units[group, name].append(_means(found) | {"turns": len(found)})
    groups = defaultdict[str, list[Means]](list)
    for (group, _), means in units.items():
        groups[group].append(_means(means))
    return groups


def compare_groups(place: str, ratings: str | None = None) -> dict[str, Any]:
    """Compares the two groups by Welch's interval. What was randomised, a conversation or an agent, counts once."""
    turns = [turn for turn in served_turns(place, ratings) if turn.row["group"]]
    unit, *others = {turn.row.get("grouped_by", "conversation") for turn in turns} or {"conversation"}
    if others:
        raise UserError(f"{place} holds a trial by agent and one by conversation. Give each a log of its own.")
    groups = _units(turns, unit)
    if len(groups) < 2:
        raise UserError(
            f"{place} lacks one of a pilot's groups. Serve with --pilot or --split, and send feedback for every turn."
        )
    if len(groups) > 2:
        raise UserError(f"{place} holds several trials ({', '.join(groups)}). Give each a log of its own.")
    first, second = groups
    measures = {}
    for name in _MEASURES:
        values = [[each[name] for each in groups[group] if name in each] for group in groups]
        if all(values):
            entry: dict[str, Any] = dict(zip(groups, map(fmean, values), strict=True)) | {"low": None, "high": None}
            if min(map(len, values)) >= _FEWEST[unit] and max(len(set(each)) for each in values) > 1:
                with warnings.catch_warnings(action="ignore"):  # one group's clicks are all zero
                    interval = stats.ttest_ind(*values, equal_var=False).confidence_interval()
                entry["low"], entry["high"] = map(float, interval)
            measures[name] = entry | {"difference": entry[first] - entry[second]}
    counts = {
        f"{each}s": {group: len(found) for group, found in _units(turns, each).items()}
        for each in ("conversation", unit)
    }
    return {**counts, "measures": measures}


def pilot_table(found: dict[str, Any]) -> Table:
    units = "agents" if "agents" in found else "conversations"
    groups = list(found[units])

    def row(name: str, entry: dict[str, Any]) -> list[Cell]:
        low = entry["low"]
        high = entry["high"]
        verdict = "too few or all equal" if low is None else "no clear difference" if low <= 0 <= high else "clear"
        interval = "" if low is None else f" [{low:+.2f}, {high:+.2f}]"
        return [_MEASURES[name], *(f"{entry[g]:.2f}" for g in groups), f"{entry['difference']:+.2f}{interval}", verdict]

    sizes = [f"{group} ({count:,})" for group, count in found[units].items()]
    header = ["", *sizes, "First less second, 95% interval", ""]
    return Table("pilot", f"Means over {units}", header, [row(*each) for each in found["measures"].items()])
