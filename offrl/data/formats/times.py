"""A table's times, however they are spelt. A time with no zone, or with one that is not known, is taken as UTC."""

import re
import warnings
from collections.abc import Iterable, Sequence
from datetime import UTC, date, datetime, timedelta
from typing import Any

from dateutil import parser

from offrl.core.errors import UserError

_NUMERIC = re.compile(r"(?<![\d:./-])(\d{1,2})([./-])(\d{1,2})\2(\d{2,4})(?!\d)")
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


def lacks_hour(value: Any) -> bool:
    """Excel saves a time that has fractions of a second as 19:30.0, which is its minutes and seconds."""
    return isinstance(value, str) and bool(re.fullmatch(r"\s*\d{1,2}:\d\d[.,]\d+\s*", value))


def _from_number(number: float, days: bool) -> datetime:
    if days:
        return _SPREADSHEET_EPOCH + timedelta(seconds=round(number * 86_400))
    while number > 1e11:  # milli-, micro- or nanoseconds
        number /= 1000
    return _EPOCH + timedelta(seconds=number)


def parse_time(value: Any, order: str = "month-first", days: bool = False) -> datetime:
    """Raises ValueError or OverflowError."""
    if isinstance(value, date):
        return aware(value)
    if lacks_hour(value):
        raise ValueError(f"{value} has no hour")
    number = _number(value)
    if number is not None:
        return _from_number(number, days)
    # dateutil reads GMT+0200 with the sign reversed, as POSIX does.
    text = re.sub(r"(?:GMT|UTC) ?(?=[+-]\d)| \([\w ]+\)$", "", str(value).strip()[:100])
    try:
        return aware(datetime.fromisoformat(text))
    except ValueError:
        with warnings.catch_warnings(action="ignore"):  # about zone names that it does not know
            dayfirst = order == "day-first" and bool(_NUMERIC.search(text))
            yearfirst = order == "year-first"
            default = _EPOCH.replace(tzinfo=None)
            moment = aware(parser.parse(text, default=default, dayfirst=dayfirst, yearfirst=yearfirst, tzinfos=_ZONES))
        moment.utcoffset()  # raises for an impossible zone
        return moment


def _fits_year_first(date: re.Match[str]) -> bool:
    return len(date[1]) == len(date[4]) == 2 and 1 <= int(date[3]) <= 12 and 1 <= int(date[4]) <= 31


def _may_be_year_first(dates: Sequence[re.Match[str]]) -> bool:
    """As 25/03/14 may be. Years vary less than days do, and a date with dots starts with its day."""
    fits = bool(dates) and all(_fits_year_first(date) and date[2] != "." for date in dates)
    is_symmetric = all(date[1] == date[4] for date in dates)
    return fits and not is_symmetric and len({date[1] for date in dates}) <= len({date[4] for date in dates})


def day_first_readings(cells: Sequence[tuple[str, Any]], option: str | None) -> tuple[list[str], str]:
    """The values of data.dates that fit (where, value) cells: one, or several and a cell that allows them."""
    evidence: dict[str | None, str] = {}
    dates = []
    example = ""
    for where, value in cells:
        if isinstance(value, str) and (match := _NUMERIC.search(value)):
            if option == "year-first" and not _fits_year_first(match):
                raise UserError(f"{where}: {value!r} is not {option}, as data.dates says.")
            dates.append(match)
            example = example or f"{where}: {value!r}"
            first = int(match[1])
            second = int(match[3])
            if second > 12:
                evidence.setdefault("month-first", f"{where}: {value!r}")
            elif first != second:
                is_sure = first > 12 or (match[2] == "." and not option)
                evidence.setdefault("day-first" if is_sure else None, f"{where}: {value!r}")
    if option:
        contrary = evidence.get("month-first" if option == "day-first" else "day-first")
        if contrary and option != "year-first":
            raise UserError(f"{contrary} is not {option}, as data.dates says.")
        return [option], ""
    if "day-first" in evidence and "month-first" in evidence:
        raise UserError(
            f"{evidence['day-first']} has the day first, but {evidence['month-first']} has the month first. "
            "Use one order."
        )
    orders = ["day-first" if "day-first" in evidence else "month-first"]
    if evidence.keys() == {None}:
        orders = ["day-first", "month-first"]
    if _may_be_year_first(dates):
        orders.append("year-first")
    return orders, evidence.get(None, example)
