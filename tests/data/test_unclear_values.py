"""Outcomes, times and files that must be read right, or be refused with their cause."""

import gzip
import json
import logging

import openpyxl
import pytest

import offrl
from offrl.cli.output import printable
from offrl.core.config.data import Reading
from offrl.core.config.parts import Outcome
from offrl.core.errors import UserError
from offrl.data.dialogue import OUTCOME, Dialogue
from offrl.data.formats.names import Reader
from offrl.data.grounding.articles import read_articles
from offrl.data.outcomes import Outcomes


def scaled(values, **settings):
    outcomes = Outcomes(Outcome(field="csat", **settings), Reader(Reading()))
    numbers = [outcomes.of(Dialogue("", (), {"csat": value})) for value in values]
    scale = outcomes.scale(Dialogue(str(n), (), {OUTCOME: number}) for n, number in enumerate(numbers * 10))
    return list(map(scale, numbers))


def test_shares_and_words_are_put_on_one_scale():
    assert scaled(["4/5", "8/10", "80%", "0/5", "5 out of 5"]) == [0.8, 0.8, 0.8, 0, 1]
    assert scaled(["4/5", "8/10", "4", "1"], scale=(1, 5)) == [0.75, 0.75, 0.75, 0]
    assert scaled(["Very satisfied", "Neutral", "Very dissatisfied", ":)", ":("]) == [1, 0.5, 0, 1, 0]
    assert scaled(["1.250", "1.5", "1"]) == [0.5, 1, 0]


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        (["4/5", "3"], "mixes shares"),
        (["1.200", "900"], "thousand"),
        (["good", "3"], "mixes words"),
        (["7/5"], "not a"),
    ],
)
def test_outcomes_that_could_mean_two_things_are_refused(values, cause):
    with pytest.raises(UserError, match=cause):
        scaled(values)


def test_a_feedback_table_reads_outcomes_in_the_same_way(tmp_path):
    path = tmp_path / "a.csv"
    rows = [f"late;reply {n};{rating}" for n, rating in enumerate(["4/5", "80%", ":)", "N/A"])]
    path.write_text("\n".join(["Context;Suggestion;Rating", *rows]))
    assert [each["reward"] for each in next(offrl.read(path))["messages"][-1]["shown"]] == [0.8, 0.8, 1]
    path.write_text("Context;Suggestion;Rating\nlate;sorry;1.200")
    with pytest.raises(UserError, match="thousand"):
        list(offrl.read(path, rating_scale=(0, 5000)))


def times(folder, stamps, **options):
    rows = [f"1,agent,line {n},{stamp}" for n, stamp in enumerate(stamps)]
    (folder / "a.csv").write_text("\n".join(["chat,role,text,time", *rows]))
    return [message.get("time", "")[:10] for message in next(offrl.read(folder / "a.csv", **options))["messages"]]


def test_a_time_that_excel_cut_to_minutes_is_refused(tmp_path):
    with pytest.raises(UserError, match=r"line 2.*minutes and seconds.*data\.columns\.time=none"):
        times(tmp_path, ["19:30.0", "02:10.5"])


def test_a_year_of_two_digits_is_not_guessed(tmp_path):
    assert times(tmp_path, ["25/03/14 10:00"]) == [""]
    assert times(tmp_path, ["25/03/14 10:00"], dates="year-first") == ["2025-03-14"]
    assert times(tmp_path, ["14/03/25", "15/03/25"]) == ["2025-03-14", "2025-03-15"]
    with pytest.raises(UserError, match=r"data\.dates=year-first"):
        times(tmp_path, ["25/03/31", "25/04/01"])


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("name", ["a.tsv", "a.json", "a.jsonl.gz"])
def test_utf_16_with_a_byte_order_mark_is_read(tmp_path, name, encoding):
    chat = json.dumps({"messages": [{"role": "user", "content": "Grüße"}]}, ensure_ascii=False)
    content = ("\ufeff" + ("chat\trole\ttext\r\n1\tuser\tGrüße\r\n" if name == "a.tsv" else chat)).encode(encoding)
    (tmp_path / name).write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
    assert next(offrl.read(tmp_path / name))["messages"] == [{"role": "user", "content": "Grüße"}]


def test_a_gzip_of_blank_lines_is_refused_before_any_is_read(tmp_path):
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(b"not JSON\n" + b"\n" * 90_000_000))
    with pytest.raises(UserError, match="expands past the limit"):
        list(offrl.read(tmp_path / "a.jsonl.gz"))


def test_a_sheet_that_is_too_wide_is_refused(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["chat", "role", "text", *(f"c{n}" for n in range(1100))])
    book.active.append([1, "user", "Hi"])
    book.save(tmp_path / "a.xlsx")
    with pytest.raises(UserError, match="limit of 1,000"):
        list(offrl.read(tmp_path / "a.xlsx"))


def test_an_article_with_no_text_is_skipped(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("offrl"), "propagate", True)
    (tmp_path / "a.csv").write_text("id,title,body\n1,Video,<p></p>\n2,Returns,In 30 days.\n3,Draft,\n")
    assert [article.id for article in read_articles(str(tmp_path / "a.csv"), Reader(Reading()))] == ["2"]
    assert "2 article(s) with no text" in caplog.text


def test_escape_codes_do_not_reach_the_terminal():
    assert printable("id \x1b[31mred\x1b]0;x\x07\r\x9b\nnext") == "id red]0;x\nnext"
