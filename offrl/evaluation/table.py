"""A table of results, as text for people and as CSV, Markdown and LaTeX."""

import csv
import io
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from offrl.evaluation.statistics import Interval


@dataclass(frozen=True)
class Estimate:
    """A mean with its confidence interval."""

    mean: float
    low: float
    high: float
    sign: str = ""

    def __str__(self) -> str:
        mean, low, high = (f"{value:{self.sign}.3f}" for value in (self.mean, self.low, self.high))
        return f"{mean} [{low}, {high}]"


Cell = str | Estimate


def estimate(value: Interval | None, sign: str = "") -> Cell:
    return Estimate(value["mean"], value["low"], value["high"], sign) if value else ""


def number(value: float | None, form: str = ".3f") -> str:
    return "" if value is None else format(value, form)


def _inert(text: str) -> str:
    """Quotes a cell that starts like a formula, which a spreadsheet would run."""
    return f"'{text}" if re.match(r"\s*[=+@-]", text) and not re.fullmatch(r"[+-]?[\d.]+%?", text) else text


@dataclass(frozen=True)
class Table:
    """One table of the report."""

    name: str
    """Its file's name."""
    title: str
    header: list[str]
    rows: list[list[Cell]]

    @property
    def texts(self) -> list[list[str]]:
        return [list(map(str, row)) for row in self.rows]

    def _csv(self) -> str:
        """The table as CSV, in which an interval's ends get columns of their own."""
        wide = [any(isinstance(row[index], Estimate) for row in self.rows) for index in range(len(self.header))]
        lines: list[list[object]] = [[] for _ in range(1 + len(self.rows))]
        for name, split, *cells in zip(self.header, wide, *self.rows, strict=True):
            lines[0] += map(_inert, [name, f"{name}, low", f"{name}, high"] if split else [name])
            for line, cell in zip(lines[1:], cells, strict=True):
                if isinstance(cell, Estimate):
                    line += [cell.mean, cell.low, cell.high]
                else:
                    line += [_inert(cell), "", ""] if split else [_inert(cell)]
        text = io.StringIO()
        csv.writer(text).writerows(lines)
        return text.getvalue()

    def files(self) -> dict[str, str]:
        from tabulate import tabulate

        header, *rows = ([re.sub(r"([\\|<*`&])", r"\\\1", c) for c in row] for row in [self.header, *self.texts])
        return {
            f"{self.name}.csv": self._csv(),
            f"{self.name}.md": tabulate(rows, header, "github", disable_numparse=True) + "\n",
            f"{self.name}.tex": tabulate(self.texts, self.header, "latex_booktabs", disable_numparse=True) + "\n",
        }


def tables_of(name: str, title: str, header: list[str], rows: Mapping[str, Sequence[Cell]]) -> list[Table]:
    """One table without its empty columns, or none if there are no rows."""
    filled = [index for index in range(len(header)) if any(cells[index] for cells in rows.values())]
    lines: list[list[Cell]] = [[label, *(cells[index] for index in filled)] for label, cells in rows.items()]
    return [Table(name, title, ["", *(header[index] for index in filled)], lines)] if rows else []
