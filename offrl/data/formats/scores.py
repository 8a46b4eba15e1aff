"""An outcome or a rating, as people write it."""

import math
import re
from typing import Any, Literal, NamedTuple

from offrl.core.errors import UserError
from offrl.data.formats.names import identifier, plain, truth

_DEGREE = re.compile(r"^(?:very|extremely|highly|completely|somewhat|fairly)")
_WORDS = {
    1.0: "good positive satisfied happy thumbsup success great excellent",
    0.5: "neutral neithersatisfiednordissatisfied neithersatisfiednorunsatisfied",
    0.0: "bad negative unsatisfied dissatisfied notsatisfied unhappy thumbsdown failure poor terrible",
}
_FACES = {1.0: ":) :-) :d 👍 🙂 😀 😃 😊", 0.5: ":| :-| 😐", 0.0: ":( :-( 👎 🙁 ☹ 😞 😠 😡"}
_VALUES = {name: value for names in (_WORDS, _FACES) for value in names for name in names[value].split()}
_NOT_YET = ("na", "nan", "none", "null", "offered", "unoffered", "pending", "unrated", "notrated")
_EMPTY = re.compile(r"[-\u2013\u2014?. ]*")
_NUMBER = re.compile(r"([+-]?\d+(?:[.,]\d+)?(?:e[+-]?\d+)?)\s?(?:(%)|(?:/|of|out of) ?(\d{1,9}))? ?(?:stars?)?")
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}([.,])\d{3}")


class Score(NamedTuple):
    """A number, and how it was written."""

    number: float
    kind: Literal["word", "number", "share"]
    may_be_thousands: bool = False
    """It was written like 1.200."""


def is_empty(text: str) -> bool:
    """Nothing, or a dash or the like in its place."""
    return bool(_EMPTY.fullmatch(text))


def outcome_number(value: Any, where: str, scale: tuple[float, float] | None = None) -> Score | None:
    """None if the outcome has not come. 4/5 and 80% are 0.8, or that share of the top of `scale`."""
    text = identifier(value).casefold()
    grouped = _GROUPED.fullmatch(text) if isinstance(value, str) else None
    if grouped and grouped[1] == ",":
        raise UserError(f"{where}: the outcome {text} could be a thousand times larger. Write it without the comma.")
    written = _NUMBER.fullmatch(text)
    number = float(written[1].replace(",", ".")) if written else math.nan
    if written and math.isfinite(number):
        if not written[2] and not written[3]:
            is_past_scale = scale is not None and abs(number) * 1000 > max(map(abs, scale))
            return Score(number, "number", bool(grouped) and not is_past_scale)
        whole = 100 if written[2] else int(written[3])
        if written[2] or (whole and 0 <= number <= whole):
            return Score(number * max(scale or (1,)) / whole, "share")
    if truth(text) is not None:
        return Score(float(bool(truth(text))), "word")
    for name in (text.rstrip("\ufe0f"), _DEGREE.sub("", plain(text))):
        if name in _VALUES:
            return Score(_VALUES[name], "word")
    if is_empty(text) or plain(text) in _NOT_YET:
        return None
    raise UserError(f"{where}: the outcome {value!r:.40} is not a number, yes or no, good or bad, or empty.")


def unclear_point(value: Any, where: str) -> UserError:
    return UserError(
        f"{where}: the outcome {value} could be a thousand times larger. Write it without the point, or with "
        "other than three decimals."
    )
