import json
import random

import pytest

from offrl.core.errors import UserError
from offrl.core.storage.feedback_log import Event, FeedbackLog
from offrl.evaluation.online.pilot import compare_groups, pilot_table
from offrl.evaluation.online.served_log import served_turns
from offrl.evaluation.online.usage import usage, usage_page
from offrl.serving.trial import Trial
from tests.support.commands import said

SHOWN = ["<b>Hello</b>", "One moment please", "Bye"]


def logged(log, conversation, used, sent, shown=SHOWN, **more):
    turn = {"conversation": conversation, "model": "tf", "group": None, "context": [], "sent_reply": sent}
    log.append(Event.of(shown, used, turn | more))


@pytest.fixture
def place(tmp_path):
    log = FeedbackLog(tmp_path / "log.jsonl")
    logged(log, "1", 1, "One moment please", satisfaction=1)
    logged(log, "1", 1, "One moment, Jo", agent="sam")
    logged(log, "2", None, "Mail [email]", agent="sam", characters=20, keystrokes=8, fields={"Brand": "Lux"})
    logged(log, "3", None, "Typed with mistakes", [], keystrokes=30)
    for stars in (5, 1, 5):
        log.append(Event.of_rating("1", stars))
    return str(tmp_path / "log.jsonl")


def test_the_figures_by_hand(place):
    found = usage(served_turns(place), ["brand"], 100)
    saved = (17 - 1) + (10 - 1) + (20 - 8)
    assert found["total"] == {
        **{"conversations": 3, "turns": 4, "shown": 3, "taken": 2, "edited": 1, "characters": 70},
        **{"keystrokes_saved": saved, "minutes_saved": saved / 100, "rated": 1, "satisfaction": 5},
    }
    assert {name: each["turns"] for name, each in found["by"]["brand"].items()} == {"(not given)": 3, "Lux": 1}
    assert found["refused"] == [{"text": SHOWN[0], "refused": 3, "taken": 0}]
    assert "&lt;b&gt;Hello" in usage_page(found) and "<b>" not in usage_page(found)
    with pytest.raises(UserError, match="has Brand, model"):
        usage(served_turns(place), ["plan"], 100)


@pytest.mark.parametrize(
    "table", ["conversation,satisfaction\n2,4\n3,2\n", "Ratings\n\nTicket ID;CSAT\n2;4,0\n\n3;2\n9;\n"]
)
def test_satisfaction_comes_from_a_table_as_people_save_it(place, tmp_path, table):
    (tmp_path / "rated.csv").write_text(table)
    assert [turn.satisfaction for turn in served_turns(place, str(tmp_path / "rated.csv"))] == [5, 5, 4, 2]
    (tmp_path / "rated.csv").write_text("id,rating\n77,4\n")
    with pytest.raises(UserError, match="rates none"):
        served_turns(place, str(tmp_path / "rated.csv"))


def test_the_command_writes_a_page_and_never_over_the_log(place, tmp_path):
    assert "2 (67%)" in said("usage", place, "--out", tmp_path / "usage.html")
    assert "took a suggestion in 2 of the 3" in (tmp_path / "usage.html").read_text()
    with pytest.raises(UserError, match=r"must end in \.html"):
        said("usage", place, "--out", place)


def test_a_trial_by_agent_counts_agents_and_so_seldom_finds_a_gap_that_is_only_theirs(tmp_path):
    trial, wrong = Trial(pilot=0.5, by="agent"), 0
    with pytest.raises(UserError, match="`agent`"):
        trial.assigned("c", None, ["tf"])
    for seed in range(40):
        draw, lines = random.Random(seed), []
        for agent in map(str, range(14)):
            pace = draw.gauss(30, 10)
            for name in (f"{agent}-{number}" for number in range(12)):
                turn = {"conversation": name, "agent": agent, "grouped_by": "agent", "sent_reply": "hi"}
                turn |= {"group": trial.assigned(name, agent, ["tf"])[1], "seconds": draw.gauss(pace, 2)}
                lines.append(Event.of([], None, turn).lines)
        (tmp_path / "log.jsonl").write_bytes(b"".join(lines))
        found = compare_groups(str(tmp_path / "log.jsonl"))
        wrong += not found["measures"]["seconds"]["low"] <= 0 <= found["measures"]["seconds"]["high"]
    assert wrong <= 5
    assert (sum(found["agents"].values()), sum(found["conversations"].values())) == (14, 168)
    assert json.dumps(found) and pilot_table(found).title == "Means over agents"
