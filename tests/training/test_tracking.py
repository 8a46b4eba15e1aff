import json
import random

import numpy as np
import pytest

import offrl
from offrl.data.dialogue import Dialogue, Example, Message
from offrl.training.tracker.asking import BySlot, WholeState
from offrl.training.tracker.slots import Slot, joint_goal, read_slots
from offrl.training.tracker.task import TrackerObjective
from tests.support import tiny, toy

SLOTS = (Slot("shop-area", "shop", "[slot] area", True), Slot("shop-name", "shop", "[slot] name", False))


@pytest.fixture(scope="module")
def t5(tmp_path_factory):
    return str(tiny.t5(tmp_path_factory.mktemp("t5")))


def test_joint_goal_accuracy():
    area, name = "shop-area", "shop-name"
    turns = [
        ({}, {}),
        ({area: "north", name: "acorn"}, {area: ["north"]}),
        ({area: "north", name: "acorn house"}, {area: ["north"], name: ["acorn", "acorn house"]}),
        ({name: "acorn"}, {area: ["east"], name: ["acorn"]}),
        ({area: "east", name: "acorns"}, {area: ["east"], name: ["acorn"]}),
    ]
    found = [list(joint_goal(*turn, SLOTS).values()) for turn in turns]
    assert found == [[1, 1, 1], [0, 1, 0], [1, 1, 1], [0, 0, 1], [0, 1, 0]]
    assert np.mean(found, 0) == pytest.approx([0.4, 0.8, 0.6])
    assert not joint_goal({area: "east"}, {area: ["north", "east"]}, SLOTS)["joint"]


def test_multiwoz_has_thirty_slots(real_data):
    slots = {slot.name: slot for slot in read_slots(str(real_data / "multiwoz/schema.json"))}
    assert len(slots) == 30
    assert slots["hotel-type"].prompt.endswith("[slot] type what is the type of the hotel [PVs] guesthouse, hotel")


def test_rows_keep_the_slot_and_subsample_the_empty_ones(t5):
    slots = tuple(Slot(f"shop-{n}", "shop", f"[slot] {n}", False) for n in range(40))
    messages = [Message("user", "word " * 30, {"state": {f"shop-{n}": ["yes"] for n in range(4)}})] * 30
    task, example = TrackerObjective(t5, BySlot(slots), 32, 100, 0.5, 0), Example(Dialogue("a", tuple(messages)))
    rows = [row for (row,) in task.groups(example, 0)]
    decode = task._tracker.tokenizer.decode
    assert all(len(row.question) == 32 and "[slot]" in decode(row.question) for row in rows)
    assert 35 <= sum(decode(row.answer) == "yes</s>" for row in rows) <= 60
    assert task.groups(example, 0) == task.groups(example, 0) != task.groups(example, 1)


@pytest.mark.parametrize("asking", [BySlot(SLOTS), WholeState(SLOTS)])
@pytest.mark.parametrize("state", [{}, {"shop-area": "east"}, {"shop-area": "a = b", "shop-name": "fish; chips, 9:15"}])
def test_a_state_is_read_back_from_its_answers(asking, state):
    assert asking.state(asking.answers({name: [value, "other"] for name, value in state.items()})) == state


def test_a_whole_state_ignores_what_is_not_a_slot():
    assert WholeState(SLOTS).state(["shop food = thai; shop area = east; shop name = none"]) == {"shop-area": "east"}


def write_corpus(folder):
    """The second state can be known only from what the agent said."""
    slot = {"name": "action", "description": "next", "is_categorical": False}
    (folder / "schema.json").write_text(json.dumps([{"service_name": "shop", "description": "", "slots": [slot]}]))
    for split, count in {"train": 66, "dev": 11, "test": 22}.items():
        replies = [toy.GOOD if n % 11 < 4 else toy.USUAL for n in range(count)]
        random.Random(0).shuffle(replies)
        chats = [
            [
                {"role": "user", "content": toy.QUESTIONS[n % 3], "state": {}},
                {"role": "assistant", "content": reply},
                {"role": "user", "content": "ok", "state": {"shop-action": [reply.split()[0]]}},
            ]
            for n, reply in enumerate(replies)
        ]
        (folder / f"{split}.jsonl").write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))


@pytest.mark.parametrize("ask", ["slot", "state"])
def test_a_tracker_learns_and_is_misled_by_a_models_replies(toy_job, t5, tmp_path, ask):
    (chats := tmp_path / "chats").mkdir()
    write_corpus(chats)
    tracker = {"model": t5, "ask": ask, "epochs": 14, "lr": 1e-2, "batch": 11, "validate_every": 14, "dialogues": 20}
    job = toy_job(tmp_path / "run", data={"path": str(chats)}, tracker=tracker)
    found = offrl.run(job)["tracking"]
    test = [json.loads(line)["messages"] for line in (chats / "test.jsonl").read_text().splitlines()][:20]
    usual = sum(chat[1]["content"] == toy.USUAL for chat in test)
    joint = {label: entry["joint"]["mean"] for label, entry in found["methods"].items()}
    assert joint == {"gold": 1, "tf": (20 + usual) / 40, "empty": 0.5}
    assert found["differences"]["gold"]["joint"]["low"] > 0
    assert "Joint goal accuracy" in (tmp_path / "run/report.html").read_text()


def test_chats_without_states_are_refused_before_any_work(toy_job, t5, tmp_path):
    write_corpus(tmp_path)
    with pytest.raises(offrl.UserError, match="has no schema"):
        offrl.run(toy_job(tmp_path / "run", tracker={"model": t5}))
    with pytest.raises(offrl.UserError, match="no customer message of the train split has a `state`"):
        offrl.run(toy_job(tmp_path / "run", tracker={"model": t5, "slots": str(tmp_path / "schema.json")}))
    with pytest.raises(offrl.UserError, match="is not a schema"):
        offrl.run(toy_job(tmp_path / "run", tracker={"model": t5, "slots": str(tmp_path / "dev.jsonl")}))
