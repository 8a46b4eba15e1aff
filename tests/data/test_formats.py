"""Random dialogues through each generic format, and what is particular to chat records."""

import csv
import gzip
import io
import json
import random
from datetime import datetime, timedelta

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import offrl
from offrl.core.errors import UserError

PIECES = [
    "NA",
    "null",
    "007",
    "1.0",
    "a,b",
    "c;d",
    '"q"',
    "tab\t",
    "x\ny",
    "Zürich ☕",
    "=1+1",
    " pad ",
    "<b>",
    "[{",
    "'",
]


def spoken(dialogues):
    return sorted([(m["role"], m["content"]) for m in dialogue["messages"]] for dialogue in dialogues)


def random_dialogues(draw):
    def message():
        return {
            "role": draw.choice(["user", "assistant"]),
            "content": "".join(draw.choices(PIECES, k=draw.randint(1, 3))),
        }

    return [
        {"id": f"0{n}", "messages": [message() for _ in range(draw.randint(1, 6))]} for n in range(draw.randint(2, 8))
    ]


def rows_of(dialogues, draw):
    rows = [
        {
            "Ticket ID": d["id"],
            "Sender Type": {"user": "Customer", "assistant": "AGENT"}[m["role"]],
            "Body": m["content"],
        }
        | {"Sent At": datetime(2024, 1, 30) + timedelta(hours=19 * index)}
        for d in dialogues
        for index, m in enumerate(d["messages"])
    ]
    return draw.sample(rows, len(rows))


def linked_rows(dialogues, draw):
    rows = [
        {"tweet_id": 100 * n + i + 1, "inbound": m["role"] == "user", "author_id": m["role"], "text": m["content"]}
        | {"in_response_to_tweet_id": float(100 * n + i) if i else None}
        for n, d in enumerate(dialogues)
        for i, m in enumerate(d["messages"])
    ]
    return draw.sample(rows, len(rows))


def sharegpt(dialogues, _):
    names = {"user": "human", "assistant": "gpt"}
    return [
        {"conversations": [{"from": names[m["role"]], "value": m["content"]} for m in d["messages"]]} for d in dialogues
    ]


def parts(dialogues, _):
    return [
        {"n": 1, "traj": [m | {"content": [{"type": "text", "text": m["content"]}]} for m in d["messages"]]}
        for d in dialogues
    ]


def delimited(separator):
    def write(rows):
        text = io.StringIO()
        writer = csv.DictWriter(text, rows[0], delimiter=separator)
        writer.writeheader()
        writer.writerows(rows)
        return text.getvalue().encode()

    return write


def parquet(rows):
    buffer = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(rows), buffer)
    return buffer.getvalue()


def xlsx(rows):
    book, buffer = openpyxl.Workbook(), io.BytesIO()
    book.active.append(["Notes"])
    sheet = book.create_sheet("Chats")
    for values in [["Export"], [], list(rows[0]), *(list(row.values()) for row in rows)]:
        sheet.append(values)
    for cell in (cell for row in sheet for cell in row if isinstance(cell.value, str)):
        cell.data_type = "s"
    book.save(buffer)
    return buffer.getvalue()


RECORD_FILES = {
    "a.jsonl": lambda rows: "\n".join(json.dumps(row, default=str) for row in rows).encode(),
    "lines.json": lambda rows: "\n".join(json.dumps(row, default=str) for row in rows).encode(),
    "array.json": lambda rows: json.dumps(rows, default=str, indent=1, ensure_ascii=False).encode(),
    "a.parquet": parquet,
}
WRAPPED_FILES = {
    "wrapped.json": lambda rows: json.dumps({"version": 1, "tags": ["x"], "data": rows}).encode(),
    "keyed.json": lambda rows: json.dumps({f"d{n}": row for n, row in enumerate(rows)}).encode(),
}
TABLE_FILES = {"a.csv": delimited(","), "semicolon.csv": delimited(";"), "a.tsv": delimited("\t"), "a.xlsx": xlsx}
WRITERS = RECORD_FILES | WRAPPED_FILES | TABLE_FILES
CASES = [(shape, name) for shape in (lambda d, _: d, sharegpt, parts) for name in RECORD_FILES | WRAPPED_FILES]
CASES += [(shape, name) for shape in (rows_of, linked_rows) for name in RECORD_FILES | TABLE_FILES]


@pytest.mark.parametrize(("shape", "name"), CASES)
def test_random_dialogues_survive_each_format(tmp_path, shape, name):
    for seed in range(8):
        draw = random.Random(seed)
        dialogues = random_dialogues(draw)
        content, path = WRITERS[name](shape(dialogues, draw)), tmp_path / (name + ".gz" * (seed % 2))
        path.write_bytes(gzip.compress(content) if seed % 2 else content)
        assert spoken(offrl.read(path)) == spoken(dialogues)


def read_json(tmp_path, value, **options):
    (tmp_path / "a.json").write_text(json.dumps(value))
    return list(offrl.read(tmp_path / "a.json", **options))


HELLO = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "hello"}]


@pytest.mark.parametrize("value", [HELLO, [HELLO], {"id": 1, "messages": HELLO}, [{"chat": json.dumps(HELLO)}]])
def test_one_dialogue_is_found_however_it_is_wrapped(tmp_path, value):
    assert [dialogue["messages"] for dialogue in read_json(tmp_path, value)] == [HELLO]


def test_tool_calls_are_kept_but_never_taken_for_replies(tmp_path):
    call = [{"function": {"name": "track"}}]
    messages = [
        {"role": "developer", "content": "Be kind."},
        {"role": "user", "content": [{"type": "text", "text": "Look"}, {"type": "image_url", "image_url": {}}]},
        {"role": "assistant", "content": None, "tool_calls": call},
        {"role": "assistant", "content": "One moment.", "tool_calls": call},
    ]
    expected = [("system", "Be kind."), ("user", "Look"), ("tool", json.dumps(call)), ("assistant", "One moment.")]
    assert spoken(read_json(tmp_path, [{"messages": messages}])) == [[*expected, ("tool", json.dumps(call))]]


def test_two_keys_that_fit_need_the_option(tmp_path):
    record = [{"chosen": HELLO, "draft": HELLO[:1]}]
    with pytest.raises(UserError, match=r"'chosen' and 'draft'.*data\.key"):
        read_json(tmp_path, record)
    assert read_json(tmp_path, [record[0] | {"rejected": HELLO[:1]}], key="chosen")[0]["messages"] == HELLO


def test_a_broken_json_file_names_its_line(tmp_path):
    (tmp_path / "a.json").write_text(json.dumps([{"messages": HELLO}], indent=1).replace('"hello"', "hello"))
    with pytest.raises(UserError, match=r"a\.json, line 10: not valid JSON"):
        list(offrl.read(tmp_path / "a.json"))


@pytest.mark.parametrize("name", ["a.xlsx", "a.parquet", "a.json.gz", "a.pdf"])
def test_a_file_that_is_not_what_its_name_says_is_refused(tmp_path, name):
    (tmp_path / name).write_text("just some text")
    with pytest.raises(UserError, match=name):
        list(offrl.read(tmp_path / name))


def test_keys_that_the_first_record_lacks_still_count(tmp_path):
    root, reply = {"id": 1, "role": "user", "text": "hi"}, {"id": 2, "parent_id": 1, "role": "agent", "text": "hello"}
    for value in ([root, reply, root | {"id": 3}], {"posts": [root, reply, root | {"id": 3}]}):
        assert spoken(read_json(tmp_path, value)) == spoken([{"messages": HELLO}, {"messages": HELLO[:1]}])
    rows = [{"chat": n, "role": "user", "text": "hi"} for n in range(1100)]
    with pytest.raises(UserError, match="record 1101: the key 'time' first appears"):
        read_json(tmp_path, [*rows, rows[0] | {"time": 5}])


def test_an_empty_first_record_does_not_hide_its_array(tmp_path):
    assert len(read_json(tmp_path, {"train": [{"dialog": []}, {"dialog": HELLO}], "test": [{"dialog": HELLO}]})) == 2


def test_a_list_that_may_be_many_conversations_is_not_merged(tmp_path):
    rows = [message | {"room_id": room} for room in "ab" for message in HELLO]
    for value in (rows, {"rows": rows}):
        with pytest.raises(UserError, match=r"data\.columns\.conversation=room_id"):
            read_json(tmp_path, value)
        assert len(read_json(tmp_path, value, columns={"conversation": "room_id"})) == 2


def test_what_exporters_write_for_blanks_and_line_ends_is_not_text(tmp_path):
    (tmp_path / "a.jsonl").write_text(
        json.dumps({"messages": [*HELLO, {"role": "assistant", "content": float("nan")}]})
    )
    assert next(offrl.read(tmp_path / "a.jsonl"))["messages"] == HELLO
    (tmp_path / "a.xlsx").write_bytes(xlsx([{"chat": 1, "role": "user", "text": "one_x000D_\ntwo"}]))
    assert spoken(offrl.read(tmp_path / "a.xlsx")) == [[("user", "one\r\ntwo")]]
