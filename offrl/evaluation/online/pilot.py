"""A pilot: a random share of conversations gets no suggestions, or another model, and the two groups are compared."""

import warnings
from collections import defaultdict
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
_FEWEST = 10


def _measured(turn: ServedTurn) -> dict[str, float | None]:
    sent = turn.row.get("sent_reply")
    logged = {name: turn.row.get(name) for name in ("seconds", "keystrokes", "satisfaction")}
    return logged | {"clicks": turn.used is not None, "characters": None if sent is None else len(sent)}


def _conversations(place: str) -> dict[str, list[dict[str, float]]]:
    """For each group, each conversation's mean of whatever was logged for its turns."""
    turns: dict[tuple[str, str], list[dict[str, Any]]] = defaultdict(list)
    for turn in served_turns(place):
        if turn.row["group"]:
            turns[str(turn.row["group"]), str(turn.row["conversation"])].append(_measured(turn))
    groups: dict[str, list[dict[str, float]]] = defaultdict(list)
    for (group, _), found in sorted(turns.items()):
        given = {name: [t[name] for t in found if t.get(name) is not None] for name in _MEASURES}
        groups[group].append({name: fmean(values) for name, values in given.items() if values} | {"turns": len(found)})
    return groups


def compare_groups(place: str) -> dict[str, Any]:
    """Compares the two groups by Welch's interval. Each conversation counts once, as those were randomised."""
    groups = _conversations(place)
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
            if min(map(len, values)) >= _FEWEST and max(len(set(each)) for each in values) > 1:
                with warnings.catch_warnings(action="ignore"):  # one group's clicks are all zero
                    interval = stats.ttest_ind(*values, equal_var=False).confidence_interval()
                entry["low"], entry["high"] = map(float, interval)
            measures[name] = entry | {"difference": entry[first] - entry[second]}
    return {"conversations": {group: len(found) for group, found in groups.items()}, "measures": measures}


def pilot_table(found: dict[str, Any]) -> Table:
    groups = list(found["conversations"])

    def row(name: str, entry: dict[str, Any]) -> list[Cell]:
        low = entry["low"]
        high = entry["high"]
        verdict = "too few or all equal" if low is None else "no clear difference" if low <= 0 <= high else "clear"
        interval = "" if low is None else f" [{low:+.2f}, {high:+.2f}]"
        return [_MEASURES[name], *(f"{entry[g]:.2f}" for g in groups), f"{entry['difference']:+.2f}{interval}", verdict]

    sizes = [f"{group} ({count:,})" for group, count in found["conversations"].items()]
    header = ["", *sizes, "First less second, 95% interval", ""]
    return Table("pilot", "Means over conversations", header, [row(*each) for each in found["measures"].items()])
