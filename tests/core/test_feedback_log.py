"""What the server has acknowledged is in the log, whatever happens to the file."""

import json

import pytest

import offrl
from offrl.core.errors import UserError
from offrl.core.storage.feedback_log import Event, FeedbackLog


def post(log, name, text="hello"):
    log.append(Event.of([text], 0, {"conversation": name, "context": [], "sent_reply": text}))


def names(path):
    return [json.loads(line)["conversation"] for line in path.read_text().splitlines()]


def test_a_log_may_be_rotated_replaced_or_shared(tmp_path):
    path = tmp_path / "log.jsonl"
    log, other = FeedbackLog(path), FeedbackLog(path)
    post(log, "a")
    path.rename(tmp_path / "old.jsonl")
    post(log, "b")
    (tmp_path / "edited").write_text(path.read_text())
    (tmp_path / "edited").replace(path)
    post(other, "c")
    post(log, "d")
    assert (names(tmp_path / "old.jsonl"), names(path)) == (["a"], ["b", "c", "d"])


@pytest.mark.parametrize(("cut", "kept"), [(1, ["a", "b", "c"]), (9, ["a", "c"])])
def test_only_a_torn_last_record_is_dropped(tmp_path, cut, kept):
    path = tmp_path / "log.jsonl"
    for name in "ab":
        post(FeedbackLog(path), name)
    path.write_text(path.read_text()[:-cut])
    post(FeedbackLog(path), "c")
    assert names(path) == kept


def test_a_retry_is_stored_once_whichever_server_gets_it(tmp_path):
    path, turn = tmp_path / "log.jsonl", {"conversation": "a", "context": [], "sent_reply": "hi"}
    first = FeedbackLog(path)
    for log, given_id in [(first, "1"), (first, "1"), (FeedbackLog(path), "1"), (FeedbackLog(path), "2"), (first, "2")]:
        log.append(Event.of([], None, turn, given_id))
    assert names(path) == ["a", "a"]


@pytest.mark.parametrize("cut", [0, 1, 20])
def test_a_turn_that_was_cut_between_its_lines_is_stored_whole_by_its_retry(tmp_path, cut):
    path, turn = tmp_path / "log.jsonl", {"conversation": "b", "context": [], "sent_reply": "C"}
    post(FeedbackLog(path), "a")
    FeedbackLog(path).append(Event.of(["A", "B", "C"], 2, turn, "1"))
    text = "".join(path.read_text().splitlines(keepends=True)[:-1])
    path.write_text(text[: len(text) - cut])
    FeedbackLog(path).append(Event.of(["A", "B", "C"], 2, turn, "1"))
    assert names(path) == ["a", "b", "b", "b"]


def test_a_suggestion_that_looks_like_json_stays_text(tmp_path):
    post(FeedbackLog(tmp_path / "log.jsonl"), "a", '{"role" is the key')
    assert next(offrl.read(tmp_path / "log.jsonl"))["messages"][0]["shown"][0]["text"] == '{"role" is the key'


def test_another_kind_of_file_is_never_written_to(tmp_path):
    (tmp_path / "chats.jsonl").write_text('{"messages": []}')
    with pytest.raises(UserError, match="not a feedback log"):
        FeedbackLog(tmp_path / "chats.jsonl")
    assert (tmp_path / "chats.jsonl").read_text() == '{"messages": []}'
