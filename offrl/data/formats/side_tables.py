"""Tables that come beside the chats, such as help-centre articles and outcomes."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

from offrl.core.errors import UserError
from offrl.data.files import Source, sources
from offrl.data.formats.json_files import Record, json_lines, json_records
from offrl.data.formats.names import Reader, plain
from offrl.data.formats.table_files import NoHeader, table_records

Wanted = Mapping[str, Sequence[str]]
"""For each purpose, the names that its column may have, in falling order of preference."""


def _column(header: Sequence[Any], names: Sequence[str], where: str = "") -> str | None:
    for name in names:
        found = [each for each in header if isinstance(each, str) and plain(each) == plain(name)]
        if len(found) > 1 and where:
            raise UserError(f"{where}: two columns are called {name!r}. Remove one.")
        if found:
            return found[0]
    return None


def _records(source: Source, needed: Wanted, reader: Reader) -> Iterator[Record]:
    def is_header(names: Sequence[Any]) -> bool:
        return all(_column(names, choices) for choices in needed.values())

    def is_row(value: Any) -> bool:
        return isinstance(value, dict) and is_header(list(value))

    table = table_records(source, is_header, reader)
    if table is not None:
        return table
    if source.suffix == ".json":
        return json_records(source, reader, is_row, lambda _: False, lambda *_: False)
    return chain.from_iterable(json_lines(file, reader) for file in source.files)


def side_rows(place: str, needed: Wanted, optional: Wanted, reader: Reader) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yields each row's place in its file, and its cells by purpose. A missing cell is None."""
    expected = " and ".join(f"`{names[0]}`" for names in needed.values())
    for source in sources(place):
        unseen = set(needed)
        try:
            for record in _records(source, needed, reader):
                if not isinstance(record.value, dict):
                    raise UserError(f"{record.where}: expected an object with {expected}.")
                header = list(record.value)
                columns = {key: _column(header, names, record.where) for key, names in {**needed, **optional}.items()}
                unseen -= {key for key, name in columns.items() if name}
                yield record.where, {key: record.value.get(name) for key, name in columns.items()}
        except NoHeader:
            unseen = set(needed)
        if unseen:
            raise UserError(f"{source.uri} needs rows under the columns {expected}.")
