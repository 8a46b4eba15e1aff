"""Records from CSV, TSV, xlsx and Parquet. Cells stay as they were written."""

import csv
import zipfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from offrl.core.errors import UserError
from offrl.data import limits
from offrl.data.files import Source
from offrl.data.formats.json_files import Record, bounded_lines
from offrl.data.formats.names import Reader

_TITLE_ROWS = 30
_XLSX_TOP_ROWS = 200
_SPARE_COLUMNS = 16
_SEPARATORS = ",;\t|"
_RETURN = "\ud800"
"""Stands for a carriage return while the CSV parser runs. No decoded text can hold it."""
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
        "For one message a row, name them with data.columns.conversation=NAME, data.columns.speaker=NAME and "
        "data.columns.text=NAME. For a question and its answer, use data.columns.question and data.columns.answer."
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
    seen: Counter[str] = Counter()
    for index, name in enumerate(header):
        header[index] = name + " " * seen[name]
        seen[name] += 1
    for number, cells in filled:
        if not all(map(_blank, cells[len(header) :])):
            fault = "more cells than the header has. Text with a separator in it needs quotes."
            reader.bad_record(UserError(f"{place} {number}: {fault}"), list(cells))
        elif cells[0] in original and Counter(cells) == Counter(original):  # a joined file may order them otherwise
            if list(cells) != original:
                header = [header[original.index(name)] for name in cells]
                original = list(cells)
            reader.counts["repeated headers skipped"] += 1
        else:
            yield Record(
                f"{place} {number}", number, dict(zip(header, chain(cells, [None] * len(header)), strict=False))
            )


def _joined_at_returns(lines: Iterator[str], uri: str) -> Iterator[str]:
    """Rejoins cells that hold a lone carriage return, in a file whose rows end with a line feed."""
    pieces: list[str] = []
    size = 0
    for line in lines:
        if line.endswith("\r"):
            pieces.append(line[:-1] + _RETURN)
            size += len(line)
            if size > limits.RECORD:
                raise limits.too_long(uri)
        elif pieces:
            yield "".join(pieces) + line
            pieces = []
            size = 0
        else:
            yield line
    if pieces:
        yield "".join(pieces).removesuffix(_RETURN)


def delimited_records(source: Source, is_header: IsHeader, reader: Reader) -> Iterator[Record]:
    csv.field_size_limit(limits.RECORD)
    reader.applied.add("quotes")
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
        if top and top[-1].endswith("\n"):
            lines = _joined_at_returns(lines, source.uri)
        start = 1
        size = 0
        has_returns = False

        def bounded() -> Iterator[str]:
            """Quotes let one row span any number of lines."""
            nonlocal size, has_returns
            for line in chain(top, lines):
                size += len(line)
                has_returns = has_returns or _RETURN in line
                if size > limits.RECORD:
                    raise limits.too_long(f"{source.uri}, line {start}")
                yield line

        rows = csv.reader(bounded(), delimiter=separator, quoting=quoting, skipinitialspace=spaced, strict=True)

        def numbered() -> Rows:
            nonlocal start, size, has_returns
            for cells in rows:
                limits.check_columns(len(cells), source.uri, limits.COLUMNS)
                yield start, [cell.replace(_RETURN, "\r") for cell in cells] if has_returns else cells
                start = rows.line_num + 1
                size = 0
                has_returns = False

        try:
            yield from _records(numbered(), f"{source.uri}, line", is_header, reader)
        except csv.Error as error:
            if "field limit" in str(error):
                raise limits.too_long(f"{source.uri}, line {start}") from error
            raise UserError(
                f"{source.uri}, line {start}: a quoted cell does not close properly ({error}). If this file does not "
                "quote its cells, set data.quotes=false."
            ) from error


def _top_rows(sheet: Any) -> list[Sequence[Any]]:
    """Each up to its last value. A cell that is only formatted, far to the right, would otherwise pad it."""
    rows = []
    for row in islice(sheet.iter_rows(values_only=True), _XLSX_TOP_ROWS):
        rows.append(row[: max((index + 1 for index, cell in enumerate(row) if cell is not None), default=0)])
    return rows


def _sheet(book: Any, source: Source, is_header: IsHeader, wanted: str | None) -> Any:
    for sheet in book.worksheets:
        sheet.reset_dimensions()  # some programs store a wrong size
    if wanted:
        fitting = [sheet for sheet in book.worksheets if sheet.title.casefold() == wanted.casefold()]
    else:
        fitting = [s for s in book.worksheets if any(map(is_header, _top_rows(s)[: 2 * _TITLE_ROWS]))]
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
            if any(part.file_size > max(limits.RECORD, limits.EXPANSION * part.compress_size) for part in parts):
                raise limits.expands_too_far(source.uri)
            book = openpyxl.load_workbook(stream, read_only=True, data_only=True)
            sheet = _sheet(book, source, is_header, reader.options.sheet)
            reader.applied.add("sheet")
            width = max(map(len, _top_rows(sheet)), default=0)
            limits.check_columns(width, source.uri, limits.XLSX_COLUMNS)
            cells = sheet.iter_rows(max_col=width + _SPARE_COLUMNS, values_only=True)
            # A workbook stores a carriage return as _x000D_.
            rows = ([unescape(cell) if isinstance(cell, str) else cell for cell in row] for row in cells)
            yield from _records(enumerate(rows, 1), f"{source.uri}, row", is_header, reader)
        except (zipfile.BadZipFile, KeyError, SyntaxError, ValueError) as error:
            raise UserError(f"{source.uri} is not a readable xlsx workbook ({error}).") from error


def table_records(source: Source, is_header: IsHeader, reader: Reader) -> Iterator[Record] | None:
    """The rows of a table, or None if the file's name is not a table's."""
    if source.suffix in (".csv", ".tsv", ".txt"):
        return delimited_records(source, is_header, reader)
    if source.suffix == ".xlsx":
        return xlsx_records(source, is_header, reader)
    return parquet_records(source) if source.suffix == ".parquet" else None


def parquet_records(source: Source) -> Iterator[Record]:
    with source.binary(seekable=True) as stream:
        try:
            file = pq.ParquetFile(stream)
            limits.check_columns(len(file.schema_arrow), source.uri, limits.COLUMNS)
            rows = (row for batch in file.iter_batches(256) for row in batch.to_pylist())
            yield from (Record(f"{source.uri}, row {number}", number, row) for number, row in enumerate(rows, 1))
        except pa.ArrowException as error:
            raise UserError(f"{source.uri} is not a readable Parquet file ({error}).") from error
