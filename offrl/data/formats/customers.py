"""Who a conversation's customer is, where an export says."""

import re
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any

from offrl.data.dialogue import CUSTOMER
from offrl.data.formats.names import Reader, identifier, plain, truth, usual_role

_PEOPLE = ("customer", "requester", "contact", "visitor", "enduser", "client", "kunde", "cliente", "客户")
_NAMES = (
    *(f"{person}{kind}" for kind in ("id", "number", "email", "emailaddress") for person in _PEOPLE),
    "suppliedemail",
    "kundennummer",
    *_PEOPLE,
    *(f"{person}name" for person in _PEOPLE),
)
"""In falling order of preference."""
_WITHIN = re.compile(r"^(?:metadata|meta|fields|ticket|case|parent)")
_NOBODY = ("", "0", "na", "nan", "none", "null", "unknown", "anonymous")
_LONGEST = 254


@lru_cache(256)
def customer_keys(keys: tuple[Any, ...], given: str | None, others: tuple[str, ...] = ()) -> list[str]:
    """The keys that may name the customer, the surest first. `given` is data.columns.customer."""
    if given == "none":
        return []
    named = {_WITHIN.sub("", plain(key)): key for key in keys if isinstance(key, str)}
    chosen = [key for key in keys if given and plain(str(key)) == plain(given)]
    usual = (plain(CUSTOMER),) if given else (plain(CUSTOMER), *_NAMES, *others)
    return chosen + [named[name] for name in usual if name in named]


def first_customer(values: Iterable[Any]) -> str:
    """The first value that could tell one customer from another, unlike "guest" or "yes". Empty if none does."""
    for value in values:
        name = "" if isinstance(value, dict | list) else identifier(value)
        is_flag = truth(name) is not None and name != "1"
        if len(name) <= _LONGEST and plain(name) not in _NOBODY and not is_flag and not usual_role(name):
            return name.lower() if "@" in name else name
    return ""


def customer_field(row: Mapping[str, Any], reader: Reader, others: tuple[str, ...] = ()) -> dict[str, str]:
    """The field that names the customer, if the row does. `others` are further keys to try last."""
    given = reader.options.columns.customer
    keys = customer_keys(tuple(row), given, others)
    if keys or given == "none":
        reader.applied.add("columns.customer")
    name = first_customer(row[key] for key in keys)
    return {CUSTOMER: name} if name else {}
