"""Limits on input, far above real logs. Input past them is refused before it fills memory."""

from typing import Any

from offrl.core.errors import UserError

MESSAGE = 1_000_000
"""Characters."""
MESSAGES = 10_000
RECORD = 16_000_000
"""Characters in a line, a row or a JSON record."""
DEPTH = 100
COLUMNS = 20_000
XLSX_COLUMNS = 1000
EXPANSION = 200
"""How many times its stored size a compressed file may be, once it is larger than a record."""


def too_long(where: str) -> UserError:
    return UserError(f"{where}: a record is longer than the limit of {RECORD:,} characters.")


def expands_too_far(where: str) -> UserError:
    return UserError(f"{where} expands past the limit of {EXPANSION} times its size.")


def too_deep(where: str) -> UserError:
    return UserError(f"{where}: nested more deeply than the limit of {DEPTH} levels.")


def check_depth(value: Any, where: str) -> None:
    level = [value]
    for _ in range(DEPTH + 1):
        nested = [item for item in level if isinstance(item, dict | list)]
        if not nested:
            return
        level = [child for item in nested for child in (item.values() if isinstance(item, dict) else item)]
    raise too_deep(where)


def check_messages(count: int, where: str) -> None:
    if count > MESSAGES:
        raise UserError(f"{where}: a dialogue has more than the limit of {MESSAGES:,} messages.")


def check_columns(count: int, where: str, limit: int) -> None:
    if count > limit:
        raise UserError(f"{where}: a row has more than the limit of {limit:,} cells.")


def checked_text(value: Any, what: str) -> str:
    if not isinstance(value, str):
        raise UserError(f"{what} must be text, not {value!r:.40}.")
    if len(value) > MESSAGE:
        raise UserError(f"{what} is longer than the limit of {MESSAGE:,} characters.")
    try:
        value.encode()
    except UnicodeError as error:
        raise UserError(f"{what} holds half of a surrogate pair, which is not text.") from error
    return value
