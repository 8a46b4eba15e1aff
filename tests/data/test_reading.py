import gzip
import json
import re

import pytest

import offrl
from offrl.core.config.data import Data, Reading
from offrl.core.errors import UserError
from offrl.core.storage.folder import Folder
from offrl.data import limits
from offrl.data.formats.names import Reader
from offrl.data.reading import read_corpus
from offrl.data.shards import examples_of
from offrl.data.splits import Splitter
from offrl.data.storing import store_splits
from offrl.data.synthetic import synthetic_dialogues
from offrl.data.text.cleaning import Cleaning

ROWS = [dialogue.as_dict() for dialogue in synthetic_dialogues(60)]


def jsonl(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def stored(place, scratch, limit=None, **options):
    data = Data(path=str(place), dev_share=0.2, test_share=0.2, **options)
    return store_splits(Splitter(data, Cleaning()), Folder.at(scratch / "shards"), 8, limit or {})


def split(place, scratch, limit=None, **options):
    found = stored(place, scratch, limit, **options)
    return {name: [example.dialogue.id for example in examples_of(each.shards)] for name, each in found.items()}


@pytest.mark.parametrize(
    ("name", "saved"),
    [
        ("a.jsonl", lambda text: text.encode("utf-8-sig")),
        ("a.jsonl", lambda text: text.replace("\n", "\r\n\r\n").encode()),
        ("a.jsonl", lambda text: text.rstrip().replace('"assistant"', '" Assistant"').encode()),
        ("A.JSONL.GZ", lambda text: gzip.compress(text.encode())),
    ],
)
def test_a_file_as_people_save_it_gives_the_same_dialogues(tmp_path, name, saved):
    rows = [*ROWS, {"id": "007", "messages": [{"role": "user", "content": "NA\u2028null\r☕", "author": "a"}]}]
    (tmp_path / name).write_bytes(saved(jsonl(rows)))
    assert list(offrl.read(tmp_path)) == rows


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"messages": [', "not one whole JSON"),
        ("1", "expected"),
        ('{"messages": [{"role": "robot", "content": "x"}]}', "role of the speaker 'robot'"),
        ('{"messages": [{"role": "user"}]}', "message 1 needs"),
        ('{"messages": [{"role": "user", "content": {"a": 1}}]}', "must be text"),
        ('{"messages": [{"role": "user", "content": "\\ud83d"}]}', "surrogate"),
        ("[" * 100_000, "nested more deeply"),
    ],
    ids=range(7),
)
def test_a_broken_line_is_named(tmp_path, line, cause):
    (tmp_path / "a.jsonl").write_text(jsonl(ROWS[:2]) + line)
    with pytest.raises(UserError, match=f"a.jsonl, line 3.*{cause}"):
        list(offrl.read(tmp_path))


def test_unreadable_files_are_named(tmp_path, monkeypatch):
    (tmp_path / "cut.jsonl.gz").write_bytes(gzip.compress(jsonl(ROWS).encode())[:-200])
    (tmp_path / "wide.jsonl").write_bytes(jsonl(ROWS).encode("utf-16-le"))
    (tmp_path / "long.jsonl").write_text("x" * 5000)
    monkeypatch.setattr(limits, "RECORD", 4000)
    for name, cause in {"cut.jsonl.gz": "", "wide.jsonl": "UTF-8", "long.jsonl": "limit", "none": "not exist"}.items():
        with pytest.raises(UserError, match=f"{name}.*{cause}"):
            list(offrl.read(tmp_path / name))


def test_blank_messages_are_dropped_and_counted(tmp_path):
    blank = {"role": "assistant", "content": " "}
    (tmp_path / "a.jsonl").write_text(jsonl([{"messages": [blank]}, {"messages": [blank, *ROWS[0]["messages"]]}]))
    reader = Reader(Reading())
    counts = reader.counts
    assert [dialogue.id for _, dialogue in read_corpus(str(tmp_path), reader)] == ["a.jsonl:2"]
    assert (counts["blank messages dropped"], counts["empty dialogues dropped"]) == (2, 1)


def test_hashed_splits_are_stable_and_keep_duplicates_together(tmp_path):
    (tmp_path / "few.jsonl").write_text(jsonl(ROWS[:40]))
    (tmp_path / "more.jsonl").write_text(jsonl([*ROWS[::-1], *({**row, "id": f"copy {row['id']}"} for row in ROWS)]))
    few, more = (split(tmp_path / name, tmp_path) for name in ("few.jsonl", "more.jsonl"))
    for name, ids in few.items():
        assert {*ids, *(f"copy {each}" for each in ids)} <= set(more[name])


def test_names_give_the_splits_and_a_missing_one_is_cut_from_train(tmp_path):
    (tmp_path / "data/Train").mkdir(parents=True)
    (tmp_path / "data/Train/day1.jsonl").write_text(jsonl(ROWS[:50]))
    (tmp_path / "data/validation-01.jsonl").write_text(jsonl(ROWS[50:]))
    found = split(tmp_path / "data", tmp_path, {"dev": 3})
    assert found["dev"] == [row["id"] for row in ROWS[50:53]]
    assert sorted(found["train"] + found["test"]) == sorted(row["id"] for row in ROWS[:50])
    (tmp_path / "data/extra.jsonl").write_text(jsonl(ROWS[:1]))
    with pytest.raises(UserError, match=r"extra\.jsonl"):
        split(tmp_path / "data", tmp_path)


@pytest.mark.parametrize("start", range(0, 30, 3))
def test_three_dialogues_are_enough_to_fill_every_split(tmp_path, start):
    (tmp_path / "a.jsonl").write_text(jsonl(ROWS[start : start + 3]))
    assert [len(ids) for ids in split(tmp_path / "a.jsonl", tmp_path).values()] == [1, 1, 1]


def test_a_smaller_share_is_part_of_a_larger_one(tmp_path):
    (tmp_path / "a.jsonl").write_text(jsonl(ROWS))
    train = stored(tmp_path / "a.jsonl", tmp_path)["train"]
    small, large = ({e.dialogue.id for e in examples_of(train.sample(share, 0).shards)} for share in (0.25, 0.5))
    assert small < large
    assert len(large) == round(train.dialogues / 2)


def test_a_glob_picks_files_and_keeps_their_splits(tmp_path):
    for name, rows in {"train/a.jsonl": ROWS[:5], "train/b.jsonl": ROWS[5:9], "test/a.jsonl": ROWS[9:11]}.items():
        Folder.at(tmp_path).write(name, jsonl(rows))
    found = [name for name, _ in read_corpus(f"{tmp_path}/*/a.jso?l", Reader(Reading()))]
    assert found == ["test"] * 2 + ["train"] * 5
    assert len(list(offrl.read(f"file://{tmp_path}/**/b.*"))) == 4


def test_overlap_between_given_splits_is_reported(tmp_path):
    for name, rows in {"train": ROWS[:40], "dev": ROWS[40:], "test": ROWS[:3]}.items():
        (tmp_path / f"{name}.jsonl").write_text(jsonl(rows))
    splitter = Splitter(Data(path=str(tmp_path)), Cleaning())
    assert len(list(splitter)) == 63
    assert (splitter.duplicates, splitter.overlap) == (3, {"test and train": 3})


def test_splits_by_time_keep_a_duplicate_with_its_first_copy(tmp_path):
    def dated(row, day, name):
        return {"id": name, "messages": [message | {"time": f"2024-01-{day:02}T10:00"} for message in row["messages"]]}

    rows = [dated(row, day, str(day)) for day, row in enumerate(ROWS[:6], 1)]
    (tmp_path / "a.jsonl").write_text(jsonl([*rows, dated(ROWS[0], 9, "copy")]))
    found = split(tmp_path / "a.jsonl", tmp_path, dev_from="2024-01-04", test_from="2024-01-05")
    assert found == {"train": ["1", "2", "3", "copy"], "dev": ["4"], "test": ["5", "6"]}
    (tmp_path / "a.jsonl").write_text(re.sub(r'"time": "2024-01-(..)T', r'"sent_at": "\1/01/2024 ', jsonl(rows)))
    with pytest.raises(UserError, match=r"no clear time.*data\.dates"):
        split(tmp_path / "a.jsonl", tmp_path, test_from="2024-01-05")
    assert split(tmp_path / "a.jsonl", tmp_path, test_from="2024-01-05", dates="day-first")["test"] == ["5", "6"]


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.jsonl", lambda: jsonl([{"messages": [{"role": "user", "content": "x" * 1_000_001}]}]), "1,000,000 char"),
        ("a.jsonl", lambda: jsonl([{"messages": [{"role": "user", "content": "x"}] * 10_001}]), "10,000 messages"),
        ("a.jsonl", lambda: '{"messages": [], "x": ' + "[" * 101 + "]" * 101 + "}", "100 levels"),
        ("a.json", lambda: "[" * 1_000_000, "100 levels"),
        ("a.json", lambda: '[{"messages": "' + "x" * 18_000_000, "16,000,000 char"),
        ("a.csv", lambda: "chat,role,text\n" + "1,user,x\n" * 10_001, "10,000 messages"),
        ("a.csv", lambda: 'chat,role,text\n1,user,"' + ("x" * 1000 + "\n") * 17_000, "16,000,000 char"),
    ],
)
def test_input_past_a_limit_is_refused(tmp_path, name, text, cause):
    (tmp_path / name).write_text(text())
    with pytest.raises(UserError, match=f"{name}, line.*{cause}"):
        list(offrl.read(tmp_path / name))
