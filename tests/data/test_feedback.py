import json

import pytest

import offrl
from offrl.core.config.data import Data
from offrl.core.errors import UserError
from offrl.data.splits import Splitter
from offrl.data.text.cleaning import Cleaning
from tests.support import toy


def dialogues(path, **options):
    return [dialogue for _, dialogue in Splitter(Data(path=str(path), **options), Cleaning())]


def test_suggestions_for_one_turn_share_a_dialogue_and_context_counts_once(tmp_path):
    chat = [{"role": "assistant", "content": "Hi"}, {"role": "user", "content": "Late"}]
    longer = [*chat, {"role": "assistant", "content": "Sorry"}, {"role": "user", "content": "Well?"}]
    rows = [
        (chat, "Wait", False, "Sorry"),
        (chat, "Sorry", True, "Sorry"),
        (longer, "Bye", False, None),
        (chat, "?", None, ""),
    ]
    keys = ("context", "suggestion", "used", "sent_reply")
    (tmp_path / "a.json").write_text(json.dumps([dict(zip(keys, row, strict=True), chat_id=1) for row in rows]))
    first, second = dialogues(tmp_path / "a.json")
    assert [(c.turn, c.text, c.measures["logged"]) for c in first.logged] == [(2, "Wait", 0), (2, "Sorry", 1)]
    assert (first.agent_turns, second.agent_turns, len(second.logged)) == ([0, 2], [], 1)
    assert first.group == second.group


def test_a_suggestion_with_a_blank_is_learnt_only_as_it_was_sent(tmp_path):
    rows = [{"context": "late", "suggestion": f"{n} ____", "used": n == 1, "sent_reply": "1 day"} for n in (1, 2)]
    (tmp_path / "a.json").write_text(json.dumps(rows))
    assert [(c.text, c.measures["logged"]) for c in dialogues(tmp_path / "a.json")[0].logged] == [("1 day", 1)]


@pytest.mark.parametrize("dates", [("2026-01-15", "2026-02-15", "2026-03-15"), (46037, 46068, 46096)])
def test_any_table_of_feedback_can_be_split_by_date(tmp_path, dates):
    rows = [f"late {date},sorry,1,sorry,{date}" for date in dates]
    (tmp_path / "a.csv").write_text("\n".join(["Context,Suggestion,Used,Sent Reply,Date", *rows]))
    data = Data(path=str(tmp_path / "a.csv"), dev_from="2026-02-01", test_from="2026-03-01")
    assert [split for split, _ in Splitter(data, Cleaning())] == ["train", "dev", "test"]


def test_ratings_need_their_scale(tmp_path):
    (tmp_path / "a.csv").write_text("Context;Suggestion;Rating\nlate;sorry;4\nlate;no;1\n")
    with pytest.raises(UserError, match=r"line 2.*data\.rating_scale"):
        dialogues(tmp_path / "a.csv")
    assert [c.measures["logged"] for c in dialogues(tmp_path / "a.csv", rating_scale=(1, 5))[0].logged] == [0.75, 0]


@pytest.mark.parametrize(("count", "liked"), [(0, toy.BAD), (0, toy.GOOD), (1, toy.BAD)])
def test_dt_learns_what_agents_used_in_place_of_or_beside_generated_rows(toy_job, tmp_path, count, liked):
    toy.write_corpus(tmp_path / "logs")
    shown = [(n, reply) for n in range(30) for reply in toy.REPLIES]
    rows = [
        {"chat": n, "context": toy.QUESTIONS[n % 3], "suggestion": reply, "used": reply == liked} for n, reply in shown
    ]
    (tmp_path / "logs/train-2.jsonl").write_text("\n".join(map(json.dumps, rows)))
    job = toy_job(tmp_path / "run", methods={"dt": {"lr": 3e-3, "epochs": 4}}, candidates={"count": count})
    reward = "reward.kind={tests.support.toy:helpful: 0.1}"  # so no generated or gold reply reaches the top bin
    results = offrl.run(job, [f"data.path={tmp_path / 'logs'}", reward, "evaluate.top_k=1"])
    assert any("beam" in title for title in results["seconds"]) == bool(count)
    assert toy.first_reply(tmp_path / "run/models/dt") == liked


def test_feedback_shares_a_split_with_the_chat_of_the_same_id(tmp_path):
    chats = [{"id": n, "messages": [{"role": "assistant", "content": f"hello {n}"}]} for n in range(30)]
    feedback = [{"chat_id": n, "context": [], "suggestion": "hi", "used": 1} for n in range(30)]
    (tmp_path / "chats.json").write_text(json.dumps(chats))
    (tmp_path / "feedback.json").write_text(json.dumps([{"context": [], "suggestion": "pending"}, *feedback]))
    found = [split for split, _ in Splitter(Data(path=str(tmp_path), test_share=0.4), Cleaning())]
    assert found[:30] == found[30:]
    assert len(set(found)) > 1
