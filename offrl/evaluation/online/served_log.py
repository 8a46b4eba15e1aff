"""The turns of a log from `offrl serve --log`."""

from dataclasses import dataclass
from typing import Any

from offrl.core.config.data import Reading
from offrl.core.config.parts import Outcome
from offrl.core.errors import UserError
from offrl.core.storage.feedback_log import RATING
from offrl.core.storage.stage import FORMAT
from offrl.data.files import sources
from offrl.data.formats.json_files import json_lines
from offrl.data.formats.names import Reader
from offrl.data.outcomes import Outcomes

_RATINGS = ("satisfaction", "csat", "satisfaction score", "satisfaction rating", "csat score", "rating", "score")
_KEYS = {"event", "group", "conversation", "used", "suggestion", "rank"}


@dataclass
class ServedTurn:
    """One event, gathered from its lines."""

    where: str
    row: dict[str, Any]
    """Its first line."""
    shown: list[str]
    used: int | None = None
    satisfaction: float | None = None
    """Of its conversation if that was rated later, and otherwise its own."""

    @property
    def is_edited(self) -> bool:
        return self.used is not None and self.row.get("sent_reply") not in (None, self.shown[self.used])

    @property
    def characters(self) -> int | None:
        """Of the reply before it was masked. Older lines have only the masked one."""
        sent = self.row.get("sent_reply")
        return None if sent is None else self.row.get("characters") or len(sent)


def served_turns(place: str, ratings: str | None = None) -> list[ServedTurn]:
    """Reads each turn once, even if two files hold it. `ratings` is a table of conversations' satisfaction."""
    later = []
    turns: dict[str, ServedTurn] = {}
    for file in (file for source in sources(place) for file in source.files):
        for where, _, row, *_ in json_lines(file, Reader(Reading())):
            if not (isinstance(row, dict) and row.keys() >= _KEYS and isinstance(row["event"], str)):
                raise UserError(f"{where}: not a line of a log from `offrl serve --log`.")
            if row.get("format") != FORMAT:
                raise UserError(f"{where} has format {row.get('format')}; this offrl reads {FORMAT}. Upgrade offrl.")
            if row.get(RATING):
                later.append((row["time"], row["conversation"], row["satisfaction"]))
                continue
            turn = turns.setdefault(row["event"], ServedTurn(where, row, []))
            if row["rank"] == len(turn.shown):
                turn.shown.append(row["suggestion"])
                turn.used = row["rank"] if row["used"] else turn.used
    rated = {conversation: value for _, conversation, value in sorted(later)}
    if ratings:
        rated |= _rated_in(ratings, {turn.row["conversation"] for turn in turns.values()})
    for turn in turns.values():
        turn.satisfaction = rated.get(turn.row["conversation"], turn.row.get("satisfaction"))
    return list(turns.values())


def _rated_in(table: str, conversations: set[str]) -> dict[str, float]:
    settings = Outcome(field=_RATINGS[0], table=table)
    found = Outcomes(settings, Reader(Reading()), _RATINGS[1:]).table or {}
    if conversations.isdisjoint(found):
        raise UserError(f"{table} rates none of the log's conversations. Check that its ids are theirs.")
    return found
