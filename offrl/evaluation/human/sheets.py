"""Blinded, shuffled sheets on which people rate replies, on the two scales of Sodhi et al. (2023)."""

import io
import random
import re
import string
from collections.abc import Sequence
from typing import Any

import openpyxl
from openpyxl.styles import Alignment, Font
from openpyxl.worksheet.datavalidation import DataValidation

from offrl.core.config.labels import BASE
from offrl.core.config.section import suggestion
from offrl.core.errors import UserError
from offrl.core.storage.folder import Folder
from offrl.core.storage.stage import write_versioned
from offrl.data.dialogue import USER
from offrl.evaluation.turns import Turns, read_run

KEY = "key.json"
SCALES = {
    "similarity": (
        "To the agent's reply",
        "The meaning is different or opposite, however many words are shared",
        "Partly the same, with details wrong, missing or added",
        "The same meaning",
    ),
    "relevance": (
        "To the chat",
        "Unrelated",
        "Acceptable, but incomplete or padded",
        "It could pass as a person's; a stock phrase that fits counts",
    ),
}
_WIDTHS = {"Item": 11, "Chat": 70, "Agent's reply": 40, "Suggestion": 40, "Similarity": 11, "Relevance": 11}
_CELL_CHARACTERS = 32_000
_NOT_XML = re.compile("[^\t\n\r\x20-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")


def _append(sheet: Any, texts: Sequence[str]) -> None:
    sheet.append([_NOT_XML.sub(" ", text)[-_CELL_CHARACTERS:] for text in texts])
    for cell in sheet[sheet.max_row][: len(texts)]:
        # Both, so that a cell which starts like a formula is text now, and still after it has been edited.
        cell.data_type = "s"
        cell.quotePrefix = True
        cell.alignment = Alignment(wrap_text=True, vertical="top")
        cell.font = Font(bold=sheet.max_row == 1)


def _workbook(rows: Sequence[Sequence[str]]) -> bytes:
    book = openpyxl.Workbook()
    guide = book.worksheets[0]
    sheet = book.create_sheet("Ratings")
    guide.title = "Guidance"
    _append(
        guide, ["On the sheet Ratings, give each suggestion 1, 2 or 3 on both scales. Leave the Item column as it is."]
    )
    for scale, (about, *levels) in SCALES.items():
        _append(guide, [f"{scale.title()}: {about.lower()}"])
        for rating, text in enumerate(levels, 1):
            _append(guide, [f"    {rating}  {text}"])
    guide.column_dimensions["A"].width = 100
    for row in [list(_WIDTHS), *rows]:
        _append(sheet, row)
    for letter, width in zip(string.ascii_uppercase, _WIDTHS.values(), strict=False):
        sheet.column_dimensions[letter].width = width
    sheet.freeze_panes = "A2"
    sheet.add_data_validation(DataValidation("list", '"1,2,3"', sqref=f"E2:F{len(rows) + 1}", showErrorMessage=True))
    content = io.BytesIO()
    book.save(content)
    return content.getvalue()


def _chat(turns: Turns, index: int) -> str:
    return "\n".join(f"{'Customer' if role == USER else 'Agent'}: {text}" for role, text in turns.context(index))


def write_sheets(
    run: Folder, out: Folder, labels: Sequence[str] | None, examples: int, raters: int, each: int, seed: int
) -> list[str]:
    """Writes the sheets and returns their names. Each example goes to `each` raters; equal replies share a row."""
    results, turns = read_run(run)
    draw = random.Random(seed)
    if results["verdict"]["reference"] != BASE:
        raise UserError(f"{run} is not a run whose models write replies.")
    labels = list(dict.fromkeys([BASE, *(labels or results["tests"])]))
    if unknown := [label for label in labels if label not in turns.replies]:
        raise UserError(f"{run} has no method `{unknown[0]}`. {suggestion(unknown[0], list(turns.replies))}")
    if out.children():
        raise UserError(f"{out} is not empty, and may hold ratings. Choose another --out.")
    total = len(turns.about["gold"])
    items = dict[str, Any]()
    sheets: list[list[list[list[str]]]] = [[] for _ in range(raters)]
    for place, index in enumerate(draw.sample(range(total), min(examples, total))):
        authors: dict[str, list[str]] = {}
        for label in labels:
            authors.setdefault(turns.replies[label][index].strip(), []).append(label)
        for rater in {(place + turn) % raters for turn in range(each)}:
            sheets[rater].append([])
            for text, wrote in draw.sample(list(authors.items()), len(authors)):
                name = "".join(draw.choices("bcdfghjkmnpqrstvwxz", k=8))  # nothing that a spreadsheet would convert
                sheets[rater][-1].append([name, _chat(turns, index), turns.about["gold"][index], text])
                score = float(turns.columns[wrote[0]]["bertscore"][index])
                dialogue = turns.about["dialogue"][index]
                items[name] = {"rater": rater, "turn": index, "dialogue": dialogue, "labels": wrote, "bertscore": score}
    named = {f"rater-{number}.xlsx": groups for number, groups in enumerate(sheets, 1) if groups}
    for name, groups in named.items():
        out.write(name, _workbook([row for group in draw.sample(groups, len(groups)) for row in group]))
    write_versioned(out, KEY, {"labels": labels, "threshold": results["setup"]["threshold"], "items": items})
    return list(named)
