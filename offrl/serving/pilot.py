"""A pilot: suggestions are withheld from a random share of conversations, and the two groups are compared."""

import warnings
from collections import defaultdict
from statistics import fmean
from typing import Any

from scipy import stats

from offrl.config.data import Reading
from offrl.corpus.files import sources
from offrl.corpus.formats.json_files import json_lines
from offrl.corpus.formats.names import Reader
from offrl.errors import UserError
from offrl.evaluation.table import Cell, Table
from offrl.storage.stage import FORMAT, stable_seed

GROUPS = SUGGESTED, WITHHELD = "suggested", "withheld"
_MEASURES = {
    "seconds": "Seconds to reply",
    "keystrokes": "Keystrokes for a reply",
    "satisfaction": "Satisfaction",
    "characters": "Characters in a reply",
    "turns": "Agent turns in a conversation",
    "clicks": "Share of turns with a click",
}
_FEWEST = 10


def group_of(conversation: str, share: float) -> str:
    """By a hash of its name, so every server and every restart agrees."""
    return WITHHELD if stable_seed("pilot", conversation) < share * 16**15 else SUGGESTED


def _conversations(place: str) -> dict[str, list[dict[str, float]]]:
    """For each group, each conversation's mean of whatever was logged for its turns."""
    turns: dict[tuple[str, str], dict[str, dict[str, Any]]] = defaultdict(dict)
    for source in sources(place):
        for where, _, row, *_ in json_lines(source, Reader(Reading())):
            if not isinstance(row, dict) or not {"event", "group", "conversation", "used"} <= row.keys():
                raise UserError(f"{where}: not a line of a log from `offrl serve --log`.")
            if row.get("format") != FORMAT:
                raise UserError(f"{where} has format {row.get('format')}; this offrl reads {FORMAT}. Upgrade offrl.")
            if row["group"] in GROUPS:
                known = {name: row.get(name) for name in list(_MEASURES)[:3]} | {"clicks": 0}
                turn = turns[row["group"], row["conversation"]].setdefault(row["event"], known)
                turn["clicks"] += row["used"]
                turn["characters"] = None if row.get("sent_reply") is None else len(row["sent_reply"])
    groups: dict[str, list[dict[str, float]]] = {group: [] for group in GROUPS}
    for (group, _), found in turns.items():
        given = {name: [t[name] for t in found.values() if t.get(name) is not None] for name in _MEASURES}
        groups[group].append({name: fmean(values) for name, values in given.items() if values} | {"turns": len(found)})
    return groups


def compare_groups(place: str) -> dict[str, Any]:
    """Conversations were what was randomised, so each counts once, in Welch's interval for suggested minus withheld."""
    groups = _conversations(place)
    if not all(groups.values()):
        raise UserError(f"{place} lacks one of a pilot's groups. Serve with --pilot, and send feedback for every turn.")
    measures = {}
    for name in _MEASURES:
        values = [[each[name] for each in groups[group] if name in each] for group in GROUPS]
        if all(values):
            entry: dict[str, Any] = dict(zip(GROUPS, map(fmean, values), strict=True)) | {"low": None, "high": None}
            if min(map(len, values)) >= _FEWEST and max(len(set(each)) for each in values) > 1:
                with warnings.catch_warnings(action="ignore"):  # one group's clicks are all zero
                    interval = stats.ttest_ind(*values, equal_var=False).confidence_interval()
                entry["low"], entry["high"] = map(float, interval)
            measures[name] = entry | {"difference": entry[SUGGESTED] - entry[WITHHELD]}
    return {"conversations": {group: len(found) for group, found in groups.items()}, "measures": measures}


def pilot_table(found: dict[str, Any]) -> Table:
    def row(name: str, entry: dict[str, Any]) -> list[Cell]:
        low = entry["low"]
        high = entry["high"]
        verdict = "too few or all equal" if low is None else "no clear difference" if low <= 0 <= high else "clear"
        interval = "" if low is None else f" [{low:+.2f}, {high:+.2f}]"
        return [_MEASURES[name], *(f"{entry[g]:.2f}" for g in GROUPS), f"{entry['difference']:+.2f}{interval}", verdict]

    header = ["", *(f"{group} ({found['conversations'][group]:,})" for group in GROUPS), "Difference, 95% interval", ""]
    return Table("pilot", "Means over conversations", header, [row(*each) for each in found["measures"].items()])
