"""A table's times, however they are spelt. A time with no zone is taken as UTC."""

import re
import warnings
from collections.abc import Sequence
from datetime import UTC, date, datetime, timedelta
from typing import Any

from dateutil import parser

from offrl.errors import UserError

_NUMERIC = re.compile(r"(?<![\d:./-])(\d{1,2})([./-])(\d{1,2})\2\d{2,4}(?!\d)")
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_SPREADSHEET_EPOCH = datetime(1899, 12, 30, tzinfo=UTC)


def aware(moment: date) -> datetime:
    moment = moment if isinstance(moment, datetime) else datetime(moment.year, moment.month, moment.day)
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)


def _from_number(number: float) -> datetime:
    if 20_000 < number < 80_000:  # a spreadsheet's count of days, from 1954 to 2119
        return _SPREADSHEET_EPOCH + timedelta(seconds=round(number * 86_400))
    while number > 1e11:  # milli-, micro- or nanoseconds
        number /= 1000
    return _EPOCH + timedelta(seconds=number)


def parse_time(value: Any, day_first: bool = False) -> datetime:
    """Raises ValueError or OverflowError."""
    if isinstance(value, date):
        return aware(value)
    text = str(value).strip()
    if re.fullmatch(r"\d{1,20}([.,]\d+)?", text) and not re.fullmatch(r"(19|20)\d\d[01]\d[0-3]\d(\d{4}|\d{6})?", text):
        return _from_number(float(text.replace(",", ".")))
    try:
        return aware(datetime.fromisoformat(text))
    except ValueError:
        with warnings.catch_warnings(action="ignore"):  # about zone names that it does not know
            dayfirst = day_first and bool(_NUMERIC.search(text))
            return aware(parser.parse(text[:100], default=_EPOCH.replace(tzinfo=None), dayfirst=dayfirst))


def day_first_readings(cells: Sequence[tuple[str, Any]], option: str | None) -> tuple[list[bool], str]:
    """Whether the day comes first, from (where, value) cells: one answer, or both and a cell that allows either."""
    evidence: dict[bool | None, str] = {}
    for where, value in cells:
        if isinstance(value, str) and (match := _NUMERIC.search(value)):
            first, second = int(match[1]), int(match[3])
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
