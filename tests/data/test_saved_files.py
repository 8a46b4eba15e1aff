"""What exporting, joining and spreadsheets do to a file, and files that must be refused before they fill memory."""

import gzip
import json
import random

import openpyxl
import pytest
from openpyxl.styles import Font

import offrl
from offrl.core.errors import UserError
from offrl.data.formats import json_files
from offrl.pipeline.job_file import load_job
from tests.support.commands import lines, said

HEADER = "Ticket,Role,Sent At,Message\n"
CHAT = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "hello"}]


@pytest.fixture
def read(tmp_path):
    def texts(content, name="a.csv", **options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return [[m["content"] for m in dialogue["messages"]] for dialogue in offrl.read(tmp_path / name, **options)]

    return texts


def table(*rows):
    return HEADER + "".join(f"{chat},{role},2024-03-13 {time},{text}\n" for chat, role, time, text in rows)


def test_ties_in_a_newest_first_file_are_reversed_too(read):
    rows = [(2, "agent", "11:00", "b"), (2, "customer", "11:00", "a"), (1, "agent", "10:02", "A2")]
    rows += [(1, "customer", "10:02", "C2"), (1, "agent", "10:00", "A1"), (1, "customer", "10:00", "C1")]
    assert sorted(read(table(*rows))) == sorted(read(table(*rows[::-1]))) == [["C1", "A1", "C2", "A2"], ["a", "b"]]


def test_a_change_of_the_clocks_does_not_reverse_a_chat(read):
    assert read(table((1, "customer", "01:58 EDT", "first"), (1, "agent", "01:01 EST", "second")))[0][0] == "first"
    assert read("chat,turn,role,time,text\n1,2,agent,2024-11-03 01:01,b\n1,1,user,2024-11-03 01:58,a\n") == [["a", "b"]]


def test_rows_that_were_exported_twice_are_dropped_but_a_person_may_repeat_themselves(read):
    rows = [(1, "customer", "10:00", "ok"), (1, "agent", "10:01", "done"), (1, "customer", "10:02", "bye")]
    assert read(table(*rows[:2], *rows)) == [["ok", "done", "bye"]]
    assert read(table(rows[0], *rows)) == [["ok", "ok", "done", "bye"]]
    assert read(table(*[(1, "customer", "10:00:41", "ok")] * 2)) == [["ok"]]
    assert read("chat,role,text\n1,user,ok\n1,agent,ok\n1,user,ok\n1,agent,ok\n") == [["ok"] * 4]


def test_joined_files_and_bare_returns(read):
    assert read("chat,role,text\n1,user,a\ntext,chat,role\nb,1,agent\n") == [["a", "b"]]
    assert read("".join("\ufeff" + table((n, "agent", "10:00", "é")) for n in (1, 2))) == [["é"], ["é"]]
    assert read(table((1, "agent", "10:00", "a\r\rb"), (1, "user", "10:01", '"c\rd"'))) == [["a\r\rb", "c\rd"]]


@pytest.mark.parametrize("spelt", ["1.23457E+15", '"1,23457E+15"'])
def test_rounded_ids_are_refused(read, spelt):
    with pytest.raises(UserError, match="line 2: a spreadsheet has rounded the id"):
        read(table((spelt, "agent", "10:00", "a")))


def test_a_bad_row_can_be_set_aside_as_the_error_advises(tmp_path):
    (tmp_path / "a.csv").write_text(
        table((1, "user", "10:00", "a"), (1, "agent", "10:01", "b,c"), ("", "user", "9:00", "d"))
    )
    with pytest.raises(UserError, match=r"line 3: more cells.*data\.bad_rows=skip"):
        said("convert", tmp_path / "a.csv")
    assert len(lines("convert", tmp_path / "a.csv", "data.bad_rows=skip")[0]["messages"]) == 1
    assert "2 bad rows set aside. The first: " in said("inspect", tmp_path / "a.csv", "data.bad_rows=skip")


def test_whoever_opens_a_chat_can_be_its_customer(tmp_path):
    (tmp_path / "a.csv").write_text("chat,from,text\n1,ann,q\n1,bo,a\n1,ann,q\n2,bo,q\n2,ann,a\n")
    found = [m for dialogue in offrl.read(tmp_path / "a.csv", opener="customer") for m in dialogue["messages"]]
    assert {(message["role"], message["content"]) for message in found} == {("user", "q"), ("assistant", "a")}


def test_lists_as_pandas_prints_them_and_text_that_only_looks_like_one(read):
    assert read(f',id,messages\n0,1,"{CHAT}"\n') == [["hi", "hello"]]
    assert read("context,suggestion,used\n[ URGENT ] late,hello,1\n") == [["[ URGENT ] late", "hello"]]


def test_chats_under_their_ids(tmp_path):
    for names in (["chat-1", "chat-2"], ["ann", "bo", "cy", "di"]):
        (tmp_path / "a.json").write_text(json.dumps(dict.fromkeys(names, CHAT)))
        assert [dialogue["id"] for dialogue in offrl.read(tmp_path / "a.json")] == names


@pytest.mark.parametrize("seed", range(10))
def test_nan_is_a_missing_number_and_stays_in_text_wherever_a_chunk_ends(read, monkeypatch, seed):
    draw = random.Random(seed)
    monkeypatch.setattr(json_files, "_CHUNK", draw.randrange(5, 40))
    texts = ["x" + "".join(draw.choices(["NaN", '"', "\\", " ", "-Infinity"], k=9)) for _ in range(20)]
    missing = {"csat": float("nan"), "low": -float("inf")}
    records = [missing | {"messages": [{"role": "user", "content": text}]} for text in texts]
    assert read(json.dumps(records), "a.json") == [[text] for text in texts]


def test_formatted_cells_in_the_last_column_do_not_widen_a_sheet(tmp_path, monkeypatch):
    book = openpyxl.Workbook()
    for row in [("chat", "role", "text"), *[(n, "agent", "hi") for n in range(50)]]:
        book.active.append(row)
        book.active.cell(book.active.max_row, 16384).font = Font(bold=True)
    book.save(tmp_path / "a.xlsx")
    blanks = []
    monkeypatch.setattr("offrl.data.formats.table_files._blank", lambda cell: blanks.append(1) or not cell)
    assert len(list(offrl.read(tmp_path / "a.xlsx"))) == 50
    assert len(blanks) < 5000


@pytest.mark.parametrize(
    ("row", "count", "fault"),
    [(b"1,agent," + b"x" * 900_000 + b"\n", 90, "expands"), (b"1,agent" + b"," * 30_000, 1, "cells")],
    ids=["rows", "cells"],
)
def test_a_small_file_of_huge_rows_is_refused(read, row, count, fault):
    with pytest.raises(UserError, match=fault):
        read(gzip.compress(b"chat,role,text\n" + row * count), "a.csv.gz")


def test_a_job_that_would_take_all_memory_is_refused(tmp_path):
    levels = "".join(f"k{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 12))
    (tmp_path / "job.yaml").write_text(f"k0: &a0 [1]\n{levels}")
    with pytest.raises(UserError, match="limit of 100,000 values"):
        load_job(tmp_path / "job.yaml")
    with pytest.raises(UserError, match=r"evaluate\.resamples"):
        load_job({"out": "a", "data": {"path": "b"}}, ["evaluate.resamples=10000000000"])


def test_a_pattern_that_backtracks_is_stopped_and_its_advice_works(tmp_path):
    (tmp_path / "a.csv").write_text(f"chat,role,text\n1,user,12 {'word' * 20_000}! Street\n1,user,3 Elm Street\n")
    with pytest.raises(UserError, match=r"clean\.patterns\.home took more than"):
        said("convert", tmp_path / "a.csv", r"clean.patterns.home=\d+ (\w+ ?)+ Street")
    assert "[home]" in said("convert", tmp_path / "a.csv", r"clean.patterns.home=\d+ (\w+ ){1,4}Street")
