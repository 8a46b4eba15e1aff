"""Records from CSV, TSV, xlsx and Parquet. Cells stay as they were written."""

import csv
import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from offrl.corpus import limits
from offrl.corpus.files import Source
from offrl.corpus.formats.json_files import Record, bounded_lines
from offrl.corpus.formats.names import Reader
from offrl.errors import UserError

_TITLE_ROWS = 30
_SEPARATORS = ",;\t|"
_XLSX_EXPANSION = 200
IsHeader = Callable[[Sequence[Any]], bool]
Rows = Iterable[tuple[int, Sequence[Any]]]


def _blank(cell: Any) -> bool:
    return cell is None or not str(cell).strip()


class NoHeader(UserError):
    """No row near the top of a table names the columns that were looked for."""


def no_header(where: str, first: Sequence[Any]) -> UserError:
    found = ", ".join(f"{name!r:.30}" for name in first[:12])
    return NoHeader(
        f"{where}: cannot tell which columns hold the chats; found {found}. "
        "Name them with data.columns.conversation=NAME, data.columns.speaker=NAME and data.columns.text=NAME."
    )


def _records(rows: Rows, place: str, is_header: IsHeader, reader: Reader) -> Iterator[Record]:
    filled = ((number, cells) for number, cells in rows if not all(map(_blank, cells)))
    top = []
    for _, cells in islice(filled, _TITLE_ROWS):
        if is_header(cells):
            break
        top.append(cells)
    else:
        if top:
            raise no_header(place.rsplit(", ", 1)[0], max(top, key=len))
        return
    reader.counts.update({"title rows skipped": len(top)} if top else {})
    original = list(cells)
    header = [("" if _blank(name) else str(name).strip()) for name in cells]
    # A second column of the same name stays visible, so that choosing between them is reported.
    header = [name + " " * header[:index].count(name) for index, name in enumerate(header)]
    for number, cells in filled:
        if not all(map(_blank, cells[len(header) :])):
            raise UserError(
                f"{place} {number}: more cells than the header has. Text with a separator in it needs quotes."
            )
        if list(cells) == original:
            reader.counts["repeated headers skipped"] += 1
        else:
            yield Record(
                f"{place} {number}", number, dict(zip(header, chain(cells, [None] * len(header)), strict=False))
            )


def delimited_records(source: Source, is_header: IsHeader, reader: Reader) -> Iterator[Record]:
    csv.field_size_limit(limits.RECORD)
    quoting: Any = csv.QUOTE_MINIMAL if reader.options.quotes else csv.QUOTE_NONE
    with source.text(reader.options.encoding) as text:
        lines = bounded_lines(text, source.uri)
        top: list[str] = []
        separator = None
        while not separator and len(top) < 2 * _TITLE_ROWS and (line := next(lines, None)):
            top.append(line)
            separator = next(
                (s for s in _SEPARATORS if is_header(next(csv.reader([line[:65536]], delimiter=s), []))), None
            )
        separator = separator or max(_SEPARATORS, key="".join(top[:3]).count)
        # A space after every separator of the header is layout. Otherwise a leading space is part of the text.
        spaced = bool(top) and top[-1].count(f"{separator} ") == top[-1].count(separator)
        rows = csv.reader(chain(top, lines), delimiter=separator, quoting=quoting, skipinitialspace=spaced, strict=True)
        start = 1

        def numbered() -> Rows:
            nonlocal start
            for cells in rows:
                yield start, cells
                start = rows.line_num + 1

        try:
            yield from _records(numbered(), f"{source.uri}, line", is_header, reader)
        except csv.Error as error:
            if "field limit" in str(error):
                raise limits.too_long(f"{source.uri}, line {start}") from error
            raise UserError(
                f"{source.uri}, line {start}: a quoted cell does not close properly ({error}). If this file does not "
                "quote its cells, set data.quotes=false."
            ) from error


def _sheet(book: Any, source: Source, is_header: IsHeader, wanted: str | None) -> Any:
    for sheet in book.worksheets:
        sheet.reset_dimensions()  # some programs store a wrong size
    if wanted:
        fitting = [sheet for sheet in book.worksheets if sheet.title.casefold() == wanted.casefold()]
    else:
        fitting = [s for s in book.worksheets if any(map(is_header, islice(s.values, 2 * _TITLE_ROWS)))]
        fitting = fitting or book.worksheets[:1]
    if len(fitting) != 1:
        titles = ", ".join(repr(sheet.title) for sheet in fitting or book.worksheets)
        raise UserError(f"{source.uri} has the sheets {titles}. Choose one with data.sheet=NAME.")
    return fitting[0]


def xlsx_records(source: Source, is_header: IsHeader, reader: Reader) -> Iterator[Record]:
    import openpyxl
    from openpyxl.utils.escape import unescape

    with source.binary(seekable=True) as stream:
        try:
            parts = zipfile.ZipFile(stream).infolist()
            if any(part.file_size > max(limits.RECORD, _XLSX_EXPANSION * part.compress_size) for part in parts):
                raise UserError(f"{source.uri} expands past the limit of {_XLSX_EXPANSION} times its size.")
            book = openpyxl.load_workbook(stream, read_only=True, data_only=True)
            sheet = _sheet(book, source, is_header, reader.options.sheet)
            # A workbook stores a carriage return as _x000D_.
            rows = ([unescape(cell) if isinstance(cell, str) else cell for cell in row] for row in sheet.values)
            yield from _records(enumerate(rows, 1), f"{source.uri}, row", is_header, reader)
        except (zipfile.BadZipFile, KeyError, SyntaxError, ValueError) as error:
            raise UserError(f"{source.uri} is not a readable xlsx workbook ({error}).") from error


def parquet_records(source: Source) -> Iterator[Record]:
    with source.binary(seekable=True) as stream:
        try:
            rows = (row for batch in pq.ParquetFile(stream).iter_batches(256) for row in batch.to_pylist())
            yield from (Record(f"{source.uri}, row {number}", number, row) for number, row in enumerate(rows, 1))
        except pa.ArrowException as error:
            raise UserError(f"{source.uri} is not a readable Parquet file ({error}).") from error
