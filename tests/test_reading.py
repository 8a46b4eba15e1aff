import gzip
import json
from collections import Counter

import pytest

import offrl
from offrl.corpus import files
from offrl.corpus.reading import read_corpus
from offrl.corpus.shards import examples_of
from offrl.corpus.splits import split_corpus
from offrl.corpus.synthetic import synthetic_dialogues
from offrl.errors import UserError
from offrl.storage.folder import Folder

ROWS = [dialogue.as_dict() for dialogue in synthetic_dialogues(60)]
SHARES = {"dev": 0.2, "test": 0.2}


def jsonl(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def split(place, scratch, **limits):
    found, _ = split_corpus(str(place), Folder.at(scratch / "shards"), 8, SHARES, limits)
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
        ('{"messages": [', "not one JSON object"),
        ("[1]", "expected"),
        ('{"messages": [{"role": "robot", "content": "x"}]}', "role 'robot'"),
        ('{"messages": [{"role": "user"}]}', "message 1 needs"),
        ('{"messages": [{"role": "user", "content": {"a": 1}}]}', "must be text"),
        ('{"messages": [{"role": "user", "content": "\\ud83d"}]}', "surrogate"),
        ("[" * 100_000, "nested too deeply"),
    ],
    ids=range(7),
)
def test_a_broken_line_is_named(tmp_path, line, cause):
    (tmp_path / "a.jsonl").write_text(jsonl(ROWS[:2]) + line)
    with pytest.raises(UserError, match=f"a.jsonl, line 3.*{cause}"):
        list(offrl.read(tmp_path))


def test_unreadable_files_are_named(tmp_path, monkeypatch):
    (tmp_path / "cut.jsonl.gz").write_bytes(gzip.compress(jsonl(ROWS).encode())[:-200])
    (tmp_path / "wide.jsonl").write_bytes(jsonl(ROWS).encode("utf-16"))
    (tmp_path / "long.jsonl").write_text("x" * 5000)
    monkeypatch.setattr(files, "MAX_LINE", 4000)
    for name, cause in {"cut.jsonl.gz": "", "wide.jsonl": "UTF-8", "long.jsonl": "limit", "none": "not exist"}.items():
        with pytest.raises(UserError, match=f"{name}.*{cause}"):
            list(offrl.read(tmp_path / name))


def test_blank_messages_are_dropped_and_counted(tmp_path):
    blank = {"role": "assistant", "content": " "}
    (tmp_path / "a.jsonl").write_text(jsonl([{"messages": [blank]}, {"messages": [blank, *ROWS[0]["messages"]]}]))
    counts = Counter()
    assert [dialogue.id for _, dialogue in read_corpus(str(tmp_path), counts)] == ["a.jsonl:2"]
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
    found = split(tmp_path / "data", tmp_path, dev=3)
    assert found["dev"] == [row["id"] for row in ROWS[50:53]]
    assert sorted(found["train"] + found["test"]) == sorted(row["id"] for row in ROWS[:50])
    (tmp_path / "data/extra.jsonl").write_text(jsonl(ROWS[:1]))
    with pytest.raises(UserError, match=r"extra\.jsonl"):
        split(tmp_path / "data", tmp_path)


def test_a_smaller_share_is_part_of_a_larger_one(tmp_path):
    (tmp_path / "a.jsonl").write_text(jsonl(ROWS))
    train = split_corpus(str(tmp_path / "a.jsonl"), Folder.at(tmp_path / "s"), 8, SHARES, {})[0]["train"]
    small, large = ({e.dialogue.id for e in examples_of(train.sample(share, 0).shards)} for share in (0.25, 0.5))
    assert small < large
    assert len(large) == round(train.dialogues / 2)


def test_abcd_has_its_documented_counts(real_data, tmp_path):
    found, _ = split_corpus(str(real_data / "abcd"), Folder.at(tmp_path), 500, SHARES, {})
    counts = {name: (each.dialogues, each.turns) for name, each in found.items()}
    assert counts == {"train": (1604, 15138), "dev": (150, 1404), "test": (250, 2411)}
