"""Sheets out and back. Every rating here is synthetic."""

import csv
import json

import openpyxl
import pytest

import offrl
from tests.support.commands import lines, said
from tests.support.runs import write_run

FORMULA = '=HYPERLINK("http://example.com")'


@pytest.fixture
def sheets(tmp_path):
    """Replies above 0.8 mean the same as the gold one, so the click's 0.6 is too lenient."""
    scores = {"tf": [0.1, 0.7] * 30, "dt": [0.9, 0.9, 0.9, 0.7] * 15}
    texts = {0.1: FORMULA, 0.7: "near\x00\ufffe", 0.9: "same"}
    write_run(tmp_path / "run", {label: [texts[score] for score in each] for label, each in scores.items()}, scores)
    said("sheets", tmp_path / "run", "--out", tmp_path / "sheets", "--raters", 3)
    return tmp_path / "sheets"


def rows_of(path):
    return [list(row) for row in openpyxl.load_workbook(path)["Ratings"].values]


def synthetic(row):
    return {FORMULA: 1, "near  ": 2, "same": 3}[row[3]]


def fill(path, rate=synthetic):
    book = openpyxl.load_workbook(path)
    for row in list(book["Ratings"])[1:]:
        row[4].value, row[5].value = rate([cell.value for cell in row]), 3
    book.save(path)


def test_sheets_are_blind_and_shuffled_and_formulas_stay_text(sheets):
    book = openpyxl.load_workbook(sheets / "rater-1.xlsx")
    cells = [cell for sheet in book for row in sheet for cell in row if cell.value]
    assert {cell.data_type for cell in cells} == {"s"}
    assert FORMULA in {cell.value for cell in cells}
    assert not {"tf", "dt"} & {cell.value for cell in cells}
    assert "The same meaning" in " ".join(cell.value for cell in cells)
    firsts = {row[2]: row[3] for row in reversed(rows_of(sheets / "rater-1.xlsx")[1:])}
    assert (len(firsts), len(set(firsts.values()))) == (40, 3)
    with pytest.raises(offrl.UserError, match="may hold ratings"):
        said("sheets", sheets.parent / "run", "--out", sheets)


def test_means_tests_agreement_and_a_better_threshold(sheets):
    for path in sheets.glob("*.xlsx"):
        fill(path)
    (found,) = lines("ratings", sheets, "--json")
    similarity, threshold = found["similarity"], found["threshold"]
    assert [similarity["methods"][label]["mean"] for label in ("tf", "dt")] == [1.5, 2.75]
    assert similarity["differences"]["dt"]["t_test_p"] < 1e-6
    assert similarity["agreement"] == {"pairs": 105, "exact": 1, "kappa": 1}
    assert found["relevance"]["differences"]["dt"]["p"] == 1
    assert (threshold["precision"]["mean"], threshold["recall"]["mean"], threshold["better"]) == (0.6, 1, 0.7)
    fill(sheets / "rater-1.xlsx", lambda row: 2)
    assert lines("ratings", sheets, "--json")[0]["similarity"]["agreement"]["kappa"] < 0.6
    assert "raters agree on" in said("ratings", sheets)


def test_sheets_as_raters_return_them_give_the_same_result(sheets):
    for path in sheets.glob("*.xlsx"):
        fill(path)
    expected = lines("ratings", sheets, "--json")
    header, *rows = rows_of(sheets / "rater-1.xlsx")
    spellings = ["{} ", "{},0", "{}.0", "{}/3", "{} - as the guide says"]
    rows = [
        [row[0].upper(), *row[1:4], spellings[n % 5].format(row[4]), row[5], "a note"] for n, row in enumerate(rows)
    ]
    with (sheets / "Final (2).CSV").open("w", newline="", encoding="utf-8-sig") as stream:
        header = [*header[:4], "SIMILARITY (1-3)", " relevance", "Comments"]
        csv.writer(stream, delimiter=";").writerows([["My ratings"], [], header, *sorted(rows), [], ["", "done!"]])
    assert lines("ratings", sheets, "--json") == expected  # beside the first copy
    (sheets / "rater-1.xlsx").unlink()
    assert lines("ratings", sheets, "--json") == expected


def test_what_is_not_rated_is_counted(sheets):
    with pytest.raises(offrl.UserError, match="has a rating yet"):
        said("ratings", sheets)
    fill(sheets / "rater-1.xlsx", lambda row: "n/a")
    (found,) = lines("ratings", sheets, "--json")
    assert found["ratings"] + found["unrated"] == 2 * len(json.loads((sheets / "key.json").read_text())["items"])
    assert (found["similarity"]["methods"], found["relevance"]["methods"]["dt"]["mean"]) == ({}, 3)
    assert "no reply was rated twice" in said("ratings", sheets)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Item,Similarity,Relevance\nITEM,4,3", "line 2: the rating '4' is not 1, 2 or 3"),
        ("Item,Similarity,Relevance\nITEM,2 or 3,3", "the rating '2 or 3'"),
        ("Item,Similarity,Relevance\nITEM,2.5,3", "the rating '2.5'"),
        ("Item,Similarity,Relevance\nITEM,2,3\nITEM,1,3", "rate the same item differently"),
        ("Item,Similarity,Relevance\nother,2,3", "another set of sheets"),
        ("Similarity,Relevance\n2,3", "needs one column each"),
    ],
)
def test_a_doubtful_sheet_is_named(sheets, text, message):
    (sheets / "back.csv").write_text(text.replace("ITEM", rows_of(sheets / "rater-1.xlsx")[1][0]))
    with pytest.raises(offrl.UserError, match=message):
        said("ratings", sheets)
