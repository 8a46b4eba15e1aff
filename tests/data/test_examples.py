"""Questions with answers, preference pairs, and labelled replies."""

import json

import pytest

import offrl
from offrl.core.errors import UserError
from tests.support import toy
from tests.support.commands import said

ASKED = [{"role": "user", "content": "late?"}]
GOOD, BAD = ([{"role": "assistant", "content": text}] for text in ("today", "no idea"))
SHOWN = [{"text": "today", "reward": 1}, {"text": "no idea", "reward": 0}]


@pytest.fixture
def read(tmp_path):
    def dialogues(records, name="a.jsonl", **options):
        text = records if isinstance(records, str) else "\n".join(map(json.dumps, records))
        (tmp_path / name).write_text(text)
        return list(offrl.read(tmp_path / name, **options))

    return dialogues


def texts(dialogue):
    return [f"{message['role'][0]}:{message['content']}" for message in dialogue["messages"]]


@pytest.mark.parametrize("name", ["a.jsonl", "a.json"])
@pytest.mark.parametrize(
    "record",
    [
        {"prompt": "late?", "chosen": "today", "rejected": "no idea"},
        {"prompt": ASKED, "chosen": GOOD, "rejected": BAD},
        {"chosen": ASKED + GOOD, "rejected": ASKED + BAD},
        {"prompt": "late?", "chosen": ASKED + GOOD, "rejected": ASKED + BAD, "messages": ASKED + GOOD},
        {"chosen": "\n\nHuman: late?\n\nAssistant: today", "rejected": "\n\nHuman: late?\n\nAssistant: no idea"},
        {"input": {"messages": ASKED, "tools": []}, "preferred_output": GOOD, "non_preferred_output": BAD},
        {"conversations": [{"from": "human", "value": "late?"}]}
        | {"chosen": {"from": "gpt", "value": "today"}, "rejected": {"from": "gpt", "value": "no idea"}},
    ],
)
def test_each_layout_of_a_pair(read, record, name):
    (dialogue,) = read([record], name)
    assert (texts(dialogue), dialogue["messages"][-1]["shown"]) == (["u:late?", "a:today"], SHOWN)


def test_a_pair_that_is_not_one_is_named(read):
    with pytest.raises(UserError, match="line 1: the chosen and rejected chats differ"):
        read([{"chosen": ASKED + GOOD, "rejected": BAD + BAD}])
    with pytest.raises(UserError, match="no prompt"):
        read([{"chosen": "a", "rejected": "b"}])
    assert texts(read("Prompt;Chosen;Rejected\nlate?;today;no idea\nwhy?;same;same\n", "a.csv")[0])[1] == "a:today"


@pytest.mark.parametrize(
    "record",
    [
        lambda reply, good: {"messages": ASKED + reply, "label": good},
        lambda reply, good: {"conversations": ASKED + reply, "kto_tag": good},
        lambda reply, good: {"instruction": "late?", "output": reply[0]["content"], "kto_tag": int(good)},
        lambda reply, good: {"prompt": "late?", "response": reply[0]["content"], "label": good},
        lambda reply, good: {"prompt": ASKED, "completion": reply, "label": good},
    ],
)
def test_a_reply_that_is_labelled_bad_is_never_gold(read, record):
    (dialogue,) = read([record(BAD, False), record(GOOD, True)])
    assert (texts(dialogue), dialogue["messages"][-1]["shown"]) == (["u:late?", "a:today"], SHOWN[::-1])
    assert read([record(BAD, False)])[0]["messages"][-1]["unsent"]


def test_a_label_about_the_whole_chat_is_a_field(read):
    assert read([{"messages": ASKED + GOOD, "label": "billing"}])[0]["fields"] == {"label": "billing"}
    with pytest.raises(UserError, match=r"data\.columns\.reward=none"):
        read([{"messages": ASKED, "label": True}])
    assert read([{"messages": ASKED, "label": True}], columns={"reward": "none"})[0]["fields"] == {"label": True}


def test_a_label_of_0_or_1_may_mean_anything_and_gets_a_warning(tmp_path):
    (tmp_path / "a.jsonl").write_text(json.dumps({"messages": ASKED + BAD, "label": 0}))
    assert "set data.columns.reward=label" in said("inspect", tmp_path / "a.jsonl")
    assert "0 agent turns, 1 logged" in said("inspect", tmp_path / "a.jsonl", "columns.reward=label")


def test_a_reply_of_weight_zero_is_only_context(tmp_path):
    (tmp_path / "a.jsonl").write_text(json.dumps({"messages": [*ASKED, BAD[0] | {"weight": 0}, *ASKED, *GOOD]}))
    assert "4 messages, 1 agent turns" in said("inspect", tmp_path / "a.jsonl")


def test_questions_and_answers(read):
    (first, _) = read("Instruction,Intent,Response,\nlate?,track,today,\nbroken,fault,sorry,\n", "a.csv")
    assert (texts(first), first["fields"]) == (["u:late?", "a:today"], {"Intent": "track"})
    assert texts(read([{"instruction": "Answer.", "input": "late?", "output": "today"}])[0])[0] == "u:Answer.\n\nlate?"
    assert texts(read([{"prompt": ASKED, "completion": GOOD}])[0]) == ["u:late?", "a:today"]
    assert texts(read("chat,question,answer\n1,a,b\n2,x,y\n1,c,d\n", "a.csv")[0]) == ["u:a", "a:b", "u:c", "a:d"]
    assert texts(read("chat,turn,question,answer\n1,2,c,d\n1,1,a,b\n", "a.csv")[0]) == ["u:a", "a:b", "u:c", "a:d"]
    assert len(read([{"instruction": "c", "output": "d", "history": [["a", "b"]]}])[0]["messages"]) == 4
    with pytest.raises(UserError, match=r"data\.columns\.question"):
        read("Frage,Antwort\nlate?,today\n", "a.csv")
    assert len(read("Frage,Antwort\nlate?,today\n", "a.csv", columns={"question": "Frage", "answer": "Antwort"})) == 1


def test_pairs_alone_train_dpo_as_they_are(toy_job, tmp_path):
    pairs = [{"prompt": f"{toy.QUESTIONS[n % 3]} {n}", "chosen": toy.GOOD, "rejected": toy.BAD} for n in range(60)]
    (tmp_path / "pairs.jsonl").write_text("\n".join(map(json.dumps, pairs)))
    said("init", tmp_path / "pairs.jsonl", "--out", tmp_path / "job.yaml")
    assert "dpo: {candidates: {count: 0}}" in (tmp_path / "job.yaml").read_text()
    dpo = {"kind": "dpo", "lr": 1e-3, "epochs": 2}
    methods = {"alone": dpo | {"candidates": {"count": 0}}, "beside": dpo}
    job = toy_job(tmp_path / "run", data={"path": str(tmp_path / "pairs.jsonl")}, methods=methods, base={"epochs": 1})
    assert offrl.run(job, ["evaluate.top_k=1"])["training"]["alone"][-1]["pair_accuracy"] == 1
    assert len({(tmp_path / "run/models" / label / "model.safetensors").read_bytes() for label in methods}) == 1
