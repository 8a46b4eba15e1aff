"""A table's times, however they are spelt. A time with no zone, or with one that is not known, is taken as UTC."""

import re
import warnings
from collections.abc import Iterable, Sequence
from datetime import UTC, date, datetime, timedelta
from typing import Any

from dateutil import parser

from offrl.core.errors import UserError

_NUMERIC = re.compile(r"(?<![\d:./-])(\d{1,2})([./-])(\d{1,2})\2\d{2,4}(?!\d)")
_ZONE_HOURS = {"EST": -5, "EDT": -4, "CST": -6, "CDT": -5, "MST": -7, "MDT": -6, "PST": -8, "PDT": -7, "BST": 1}
_ZONE_HOURS |= {"WET": 0, "WEST": 1, "CET": 1, "CEST": 2, "EET": 2, "EEST": 3, "AEST": 10, "AEDT": 11}
_ZONES = {name: hours * 3600 for name, hours in _ZONE_HOURS.items()}
"""Those that change with the season, and so can change the order of a chat."""
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_SPREADSHEET_EPOCH = datetime(1899, 12, 30, tzinfo=UTC)


def aware(moment: date) -> datetime:
    moment = moment if isinstance(moment, datetime) else datetime(moment.year, moment.month, moment.day)
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)


def _number(value: Any) -> float | None:
    text = str(value).strip()
    is_date = re.fullmatch(r"(19|20)\d\d[01]\d[0-3]\d(\d{4}|\d{6})?", text)
    return float(text.replace(",", ".")) if re.fullmatch(r"\d{1,20}([.,]\d+)?", text) and not is_date else None


def counts_days(column: Iterable[Any]) -> bool:
    """Whether a column's numbers are a spreadsheet's days, from 1954 to 2119, rather than seconds."""
    return all(20_000 < number < 80_000 for number in map(_number, column) if number is not None)


def has_numeric_date(value: Any) -> bool:
    return isinstance(value, str) and bool(_NUMERIC.search(value))


def is_clock(value: Any) -> bool:
    return bool(re.match(r"\s*\d{1,2}:\d\d", str(value)))


def _from_number(number: float, days: bool) -> datetime:
    if days:
        return _SPREADSHEET_EPOCH + timedelta(seconds=round(number * 86_400))
    while number > 1e11:  # milli-, micro- or nanoseconds
        number /= 1000
    return _EPOCH + timedelta(seconds=number)


def parse_time(value: Any, day_first: bool = False, days: bool = False) -> datetime:
    """Raises ValueError or OverflowError."""
    if isinstance(value, date):
        return aware(value)
    number = _number(value)
    if number is not None:
        return _from_number(number, days)
    # dateutil reads GMT+0200 with the sign reversed, as POSIX does.
    text = re.sub(r"(?:GMT|UTC) ?(?=[+-]\d)| \([\w ]+\)$", "", str(value).strip()[:100])
    try:
        return aware(datetime.fromisoformat(text))
    except ValueError:
        with warnings.catch_warnings(action="ignore"):  # about zone names that it does not know
            dayfirst = day_first and bool(_NUMERIC.search(text))
            moment = aware(parser.parse(text, default=_EPOCH.replace(tzinfo=None), dayfirst=dayfirst, tzinfos=_ZONES))
        moment.utcoffset()  # raises for an impossible zone
        return moment


def day_first_readings(cells: Sequence[tuple[str, Any]], option: str | None) -> tuple[list[bool], str]:
    """Whether the day comes first, from (where, value) cells: one answer, or both and a cell that allows either."""
    evidence: dict[bool | None, str] = {}
    for where, value in cells:
        if isinstance(value, str) and (match := _NUMERIC.search(value)):
            first = int(match[1])
            second = int(match[3])
            if first != second:
                proof = False if second > 12 else True if first > 12 or (match[2] == "." and not option) else None
                evidence.setdefault(proof, f"{where}: {value!r}")
    if option:
        if contrary := evidence.get(option != "day-first"):
            raise UserError(f"{contrary} is not {option}, as data.dates says.")
        return [option == "day-first"], ""
    if True in evidence and False in evidence:
        raise UserError(
            f"{evidence[True]} has the day first, but {evidence[False]} has the month first. Use one order."
        )
    if evidence.keys() == {None}:
        return [True, False], evidence[None]
    return [True in evidence], ""
