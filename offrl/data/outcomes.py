"""How each conversation ended: from one of its fields, or from a second table joined by id."""

import math
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from offrl.core.errors import UserError
from offrl.data.dialogue import OUTCOME, Dialogue
from offrl.data.formats.names import Reader, identifier, plain, truth
from offrl.data.formats.rows import exact_id
from offrl.data.formats.side_tables import side_rows

if TYPE_CHECKING:
    from offrl.core.config.parts import Outcome

_IDS = ("conversation id", "conversation", "ticket id", "chat id", "dialogue id", "ticket", "id")
_WORDS = dict.fromkeys(("good", "positive", "satisfied", "happy", "thumbsup", "success"), 1.0) | dict.fromkeys(
    ("bad", "negative", "unsatisfied", "dissatisfied", "unhappy", "thumbsdown", "failure"), 0.0
)
_NOT_YET = frozenset(("", "na", "nan", "none", "null", "offered", "unoffered", "pending", "unrated", "notrated"))
_NUMBER = re.compile(r"([+-]?\d+(?:[.,]\d+)?(?:e[+-]?\d+)?) ?(?:stars?|%|(?:/|of|out of) ?\d+)?")
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")
FEWEST_OUTCOMES = 10


def outcome_number(value: Any, where: str) -> tuple[float, bool] | None:
    """With whether it was a word, such as yes. None if the outcome has not come."""
    text = identifier(value).casefold()
    if _GROUPED.fullmatch(text):
        raise UserError(f"{where}: the outcome {text} could be a thousand times larger. Write it without the comma.")
    number = _NUMBER.fullmatch(text)
    if number and math.isfinite(float(number[1].replace(",", "."))):
        return float(number[1].replace(",", ".")), False
    if truth(text) is not None:
        return float(bool(truth(text))), True
    if plain(text) in _WORDS:
        return _WORDS[plain(text)], True
    if plain(text) in _NOT_YET and len(text) < 12 and text.isascii():
        return None
    raise UserError(f"{where}: the outcome {value!r:.40} is not a number, yes or no, good or bad, or empty.")


class Outcomes:
    """Finds each dialogue's outcome."""

    def __init__(self, settings: "Outcome", reader: Reader) -> None:
        self._settings = settings
        self._has_words = False
        self._table = self._read(settings.table, reader) if settings.table else None

    def _number(self, value: Any, where: str) -> float | None:
        found = outcome_number(value, where)
        if found is None:
            return None
        self._has_words |= found[1]
        return found[0]

    def _read(self, place: str, reader: Reader) -> dict[str, float]:
        columns = {"id": (self._settings.id,) if self._settings.id else _IDS, "outcome": (self._settings.field,)}
        table: dict[str, float] = {}
        for where, row in side_rows(place, columns, {}, reader):
            number = self._number(row["outcome"], where)
            name = exact_id(row["id"], where)
            if number is not None and not name:
                raise UserError(f"{where}: this outcome has no conversation's id.")
            if number is not None and table.setdefault(name, number) != number:
                raise UserError(f"{where}: conversation {name} has two different outcomes. Keep only the last.")
        return table

    def of(self, dialogue: Dialogue) -> float | None:
        if self._table is not None:
            return self._table.get(dialogue.id)
        given = (value for name, value in dialogue.fields.items() if plain(name) == plain(self._settings.field))
        return self._number(next(given, None), f"Dialogue {dialogue.id}")

    def scale(self, train: Iterable[Dialogue]) -> "OutcomeScale":
        """Unless the job gives one, from the lowest outcome in training to the highest."""
        settings = self._settings
        rated = {each.id: each.fields[OUTCOME] for each in train if OUTCOME in each.fields}
        counts = Counter(rated.values())
        if len(rated) < FEWEST_OUTCOMES:
            cause = (
                "Check that its ids are those of the chats" if settings.table else "`offrl inspect` lists the fields"
            )
            raise UserError(
                f"reward.outcome: {len(rated)} training conversation(s) have `{settings.field}`, and at least "
                f"{FEWEST_OUTCOMES} are needed. {cause}."
            )
        if len(counts) == 1:
            raise UserError(f"reward.outcome: every training conversation's `{settings.field}` is {min(counts):g}.")
        if self._has_words and counts.keys() - {0, 1}:
            raise UserError(f"reward.outcome: `{settings.field}` mixes words such as yes with numbers. Use one kind.")
        scale = OutcomeScale(*(settings.scale or (min(counts), max(counts))))
        if len(set(map(scale, counts))) == 1:
            raise UserError(
                f"reward.outcome.scale: the outcomes run from {min(counts):g} to {max(counts):g}, past one end."
            )
        return scale


@dataclass(frozen=True)
class OutcomeScale:
    """Puts outcomes between 0, the worst, and 1, the best. Those past an end count as that end."""

    worst: float
    best: float

    def __call__(self, outcome: float) -> float:
        return min(1.0, max(0.0, (outcome - self.worst) / (self.best - self.worst)))

    def of(self, dialogue: Dialogue) -> float | None:
        return self(dialogue.fields[OUTCOME]) if OUTCOME in dialogue.fields else None
