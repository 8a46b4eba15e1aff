"""The turns of a log from `offrl serve --log`."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from offrl.core.config.data import Reading
from offrl.core.errors import UserError
from offrl.core.storage.stage import FORMAT
from offrl.data.files import sources
from offrl.data.formats.json_files import json_lines
from offrl.data.formats.names import Reader

_KEYS = {"event", "group", "conversation", "used", "suggestion", "rank"}


@dataclass
class ServedTurn:
    """One event, gathered from its lines."""

    where: str
    row: dict[str, Any]
    """Its first line."""
    shown: list[str]
    used: int | None = None


def served_turns(place: str) -> Iterator[ServedTurn]:
    """Reads each turn once, even if two files hold it."""
    turns: dict[str, ServedTurn] = {}
    for file in (file for source in sources(place) for file in source.files):
        for where, _, row, *_ in json_lines(file, Reader(Reading())):
            if not (isinstance(row, dict) and row.keys() >= _KEYS and isinstance(row["event"], str)):
                raise UserError(f"{where}: not a line of a log from `offrl serve --log`.")
            if row.get("format") != FORMAT:
                raise UserError(f"{where} has format {row.get('format')}; this offrl reads {FORMAT}. Upgrade offrl.")
            turn = turns.setdefault(row["event"], ServedTurn(where, row, []))
            if row["rank"] == len(turn.shown):
                turn.shown.append(row["suggestion"])
                turn.used = row["rank"] if row["used"] else turn.used
    return iter(turns.values())
