"""How each conversation ended: from one of its fields, or from a second table joined by id."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from offrl.core.errors import UserError
from offrl.data.dialogue import OUTCOME, Dialogue
from offrl.data.formats.names import Reader, plain
from offrl.data.formats.rows import exact_id
from offrl.data.formats.scores import outcome_number, unclear_point
from offrl.data.formats.side_tables import side_rows

if TYPE_CHECKING:
    from offrl.core.config.parts import Outcome

_IDS = ("conversation id", "conversation", "ticket id", "chat id", "dialogue id", "ticket", "id")
FEWEST_OUTCOMES = 10


class Outcomes:
    """Finds each dialogue's outcome."""

    def __init__(self, settings: "Outcome", reader: Reader, other_names: Sequence[str] = ()) -> None:
        """`other_names` are tried for the table's column, after the field's own."""
        self._settings = settings
        self._names = (settings.field, *other_names)
        self._kinds: set[str] = set()
        self._unclear: UserError | None = None
        self._has_decimal_points = False
        self.table = self._read(settings.table, reader) if settings.table else None

    def _number(self, value: Any, where: str) -> float | None:
        score = outcome_number(value, where, self._settings.scale)
        if score is None:
            return None
        if score.kind != "number" or score.number not in (0, 1):
            self._kinds.add(score.kind)
        if score.may_be_thousands:
            self._unclear = self._unclear or unclear_point(value, where)
        elif str(value).count(".") == 1:
            self._has_decimal_points = True
        return score.number

    def _check_points(self) -> None:
        """1.200 is 1.2 only beside an outcome such as 4.5."""
        if self._unclear and not self._has_decimal_points:
            raise self._unclear

    def _read(self, place: str, reader: Reader) -> dict[str, float]:
        columns = {"id": (self._settings.id,) if self._settings.id else _IDS, "outcome": self._names}
        table: dict[str, float] = {}
        for where, row in side_rows(place, columns, {}, reader):
            number = self._number(row["outcome"], where)
            name = exact_id(row["id"], where)
            if number is not None and not name:
                raise UserError(f"{where}: this outcome has no conversation's id.")
            if number is not None and table.setdefault(name, number) != number:
                raise UserError(f"{where}: conversation {name} has two different outcomes. Keep only the last.")
        self._check_points()
        return table

    def of(self, dialogue: Dialogue) -> float | None:
        if self.table is not None:
            return self.table.get(dialogue.id)
        if OUTCOME in dialogue.fields:  # as an earlier run stored it
            return float(dialogue.fields[OUTCOME])
        given = (value for name, value in dialogue.fields.items() if plain(name) == plain(self._settings.field))
        return self._number(next(given, None), f"Dialogue {dialogue.id}")

    def scale(self, train: Iterable[Dialogue]) -> "OutcomeScale":
        """Unless the job gives one, from the lowest outcome in training to the highest."""
        settings = self._settings
        rated = {each.id: each.fields[OUTCOME] for each in train if OUTCOME in each.fields}
        self._check_points()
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
        if "word" in self._kinds and len(self._kinds) > 1:
            raise UserError(f"reward.outcome: `{settings.field}` mixes words such as yes with numbers. Use one kind.")
        if self._kinds == {"number", "share"} and not settings.scale:
            raise UserError(
                f"reward.outcome: `{settings.field}` mixes shares such as 4/5 with plain numbers. Give the numbers' "
                "range, such as reward.outcome.scale=[1,5]."
            )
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
