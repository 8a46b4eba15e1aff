"""A conversation's own fields, such as its brand, language, status or CSAT."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from offrl.data.dialogue import FIELDS
from offrl.data.formats.customers import customer_field
from offrl.data.formats.names import Reader


def flattened(record: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Flattens nested objects, with `a.b` for the key b under a."""
    flat = {}
    for key, value in record.items():
        if isinstance(value, dict):
            flat.update(flattened(value, f"{prefix}{key}."))
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def _is_blank(value: Any) -> bool:
    return value is None or value != value or value in ("", [])


def record_fields(record: Mapping[str, Any], taken: Collection[str], reader: Reader) -> dict[str, Any]:
    """A record's plain values, apart from the keys that are `taken`. What is nested in lists is noted as unused."""
    rest = {key: value for key, value in record.items() if key not in taken}
    own = rest.pop(FIELDS) if isinstance(rest.get(FIELDS), dict) else {}  # as `offrl convert` writes them
    fields = {}
    for name, value in flattened(rest | own).items():
        if name != "candidates" and isinstance(value, list) and any(isinstance(item, dict | list) for item in value):
            reader.note_unused([name])
        elif not _is_blank(value):
            fields[name] = value
    return fields | customer_field(fields, reader, ("userid", "useremail"))


class ColumnFields:
    """Finds the columns of a table that have one value in each conversation."""

    def __init__(self, names: Iterable[str]) -> None:
        self._names = list(names)
        self._values: dict[str, dict[str, Any]] = defaultdict(dict)
        self.varying: list[str] = []

    def add(self, conversation: str, row: Mapping[str, Any]) -> None:
        for name in self._names:
            value = row.get(name)
            if not _is_blank(value) and self._values[name].setdefault(conversation, value) != value:
                self._names = [other for other in self._names if other != name]
                self.varying.append(name)
                del self._values[name]

    def of(self, conversation: str) -> dict[str, Any]:
        return {name: values[conversation] for name, values in self._values.items() if conversation in values}
