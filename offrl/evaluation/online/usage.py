"""`offrl usage`: what suggestions did for a team, from its log."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from statistics import fmean
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from offrl.core.errors import UserError
from offrl.data.dialogue import CUSTOMER
from offrl.data.formats.names import identifier, plain
from offrl.data.formats.times import parse_time
from offrl.data.text.edits import kept_words
from offrl.evaluation.online.served_log import ServedTurn
from offrl.evaluation.table import Cell, Table, number

_NOT_GIVEN = "(not given)"
_REFUSED = 20
_FEWEST_REFUSALS = 2
_HEADER = ["Replies", "With suggestions", "Taken", "Edited", "Keystrokes saved", "Minutes saved", "Satisfaction"]


def keystrokes_saved(turn: ServedTurn) -> float:
    """The reply's characters less the keys pressed. Without those, what it kept of a suggestion, less the click."""
    if turn.row.get("keystrokes") is not None and turn.characters is not None:
        return float(max(0, turn.characters - turn.row["keystrokes"]))
    if turn.used is None:
        return 0.0
    taken = turn.shown[turn.used]
    kept = " ".join(kept_words(taken, turn.row["sent_reply"])) if turn.is_edited else taken
    return float(max(0, len(kept) - 1))


def _figures(turns: Sequence[ServedTurn], speed: float) -> dict[str, Any]:
    saved = sum(map(keystrokes_saved, turns))
    rated = {turn.row["conversation"]: turn.satisfaction for turn in turns if turn.satisfaction is not None}
    return {
        "conversations": len({turn.row["conversation"] for turn in turns}),
        "turns": len(turns),
        "shown": sum(bool(turn.shown) for turn in turns),
        "taken": sum(turn.used is not None for turn in turns),
        "edited": sum(turn.is_edited for turn in turns),
        "characters": sum(turn.characters or 0 for turn in turns),
        "keystrokes_saved": saved,
        "minutes_saved": saved / speed,
        "rated": len(rated),
        "satisfaction": fmean(rated.values()) if rated else None,
    }


def _week(turn: ServedTurn) -> str:
    return f"{parse_time(turn.row['time']):%G-W%V}"


def _field(name: str, turns: Sequence[ServedTurn]) -> Callable[[ServedTurn], Any]:
    def values(turn: ServedTurn) -> dict[str, Any]:
        own = {"model": turn.row.get("model"), "group": turn.row["group"]}
        return own | {key: value for key, value in turn.row.get("fields", {}).items() if key != CUSTOMER}

    known = sorted({key for turn in turns for key, value in values(turn).items() if value is not None})
    if plain(name) not in map(plain, known):
        raise UserError(f"--by: no turn has the field `{name}`. The log has {', '.join(known)}.")
    return lambda turn: next((value for key, value in values(turn).items() if plain(key) == plain(name)), None)


def _refused(turns: Sequence[ServedTurn]) -> list[dict[str, Any]]:
    """An agent reads from the top, so a reply below the one that was taken was not refused."""
    refused = Counter(text for turn in turns for text in turn.shown[: turn.used])
    taken = Counter(turn.shown[turn.used] for turn in turns if turn.used is not None)
    return [
        {"text": text, "refused": count, "taken": taken[text]}
        for text, count in refused.most_common(_REFUSED)
        if count >= _FEWEST_REFUSALS
    ]


def usage(turns: Sequence[ServedTurn], fields: Sequence[str], speed: float) -> dict[str, Any]:
    """`speed` is agents' typing, in characters a minute."""
    keys = {"week": _week, "agent": lambda turn: turn.row.get("agent")}
    keys |= {name: _field(name, turns) for name in fields if plain(name) not in keys}
    by = {}
    for name, key in keys.items():
        groups = defaultdict[str, list[ServedTurn]](list)
        for turn in turns:
            groups[identifier(key(turn)) or _NOT_GIVEN].append(turn)
        by[name] = {value: _figures(groups[value], speed) for value in sorted(groups)}
    return {"speed": speed, "total": _figures(turns, speed), "by": by, "refused": _refused(turns)}


def _with_share(part: float, whole: float) -> str:
    return f"{part:,.0f} ({part / whole:.0%})" if whole else f"{part:,.0f}"


def _row(label: str, found: dict[str, Any]) -> list[Cell]:
    return [
        " ".join(label.split()),
        f"{found['turns']:,}",
        _with_share(found["shown"], found["turns"]),
        _with_share(found["taken"], found["shown"]),
        _with_share(found["edited"], found["taken"]),
        _with_share(found["keystrokes_saved"], found["characters"]),
        f"{found['minutes_saved']:,.1f}",
        number(found["satisfaction"], ".2f"),
    ]


def usage_tables(found: dict[str, Any]) -> list[Table]:
    tables = [Table("total", "In all", ["", *_HEADER], [_row("All", found["total"])])]
    for name, groups in found["by"].items():
        if list(groups) != [_NOT_GIVEN]:
            tables.append(Table(name, f"By {name}", ["", *_HEADER], [_row(*each) for each in groups.items()]))
    rows: list[list[Cell]] = [
        [f"{each['refused']:,}", f"{each['taken']:,}", " ".join(each["text"].split())] for each in found["refused"]
    ]
    refused = Table("refused", "The replies most often refused", ["Refused", "Taken", "Reply"], rows)
    return [*tables, refused] if rows else tables


def usage_page(found: dict[str, Any]) -> str:
    pages = Environment(
        loader=PackageLoader("offrl.evaluation.report", "."), autoescape=True, undefined=StrictUndefined
    )
    return pages.get_template("usage.html").render(tables=usage_tables(found), **found)
