import json
import shutil

import numpy as np
import pytest

import offrl
from offrl.core.config.data import Reading
from offrl.core.config.parts import Outcome
from offrl.core.errors import UserError
from offrl.data.dialogue import OUTCOME, Dialogue
from offrl.data.formats.names import Reader
from offrl.data.formats.scores import outcome_number
from offrl.data.outcomes import Outcomes
from offrl.evaluation.statistics import auc
from offrl.pipeline.job_file import load_job
from offrl.rewards.returns import discounted
from offrl.training.methods.awr import advantage_weight
from tests.support import desk, toy
from tests.support.commands import said


@pytest.fixture(scope="module")
def run(tmp_path_factory, toy_job):
    out = tmp_path_factory.mktemp("outcomes") / "run"
    data = {
        name: list(desk.tickets(count, seed))
        for seed, (name, count) in enumerate([("train", 1200), ("dev", 150), ("test", 150)])
    }
    training = {"epochs": 2, "lr": 2e-3, "batch": 100}
    job = toy_job(
        out,
        data={"shard_size": 200},
        base={"epochs": 6, "lr": 5e-3, "batch": 100, "validate_every": 6},
        value={"epochs": 4, "lr": 1e-3, "batch": 60},
        methods={"awr": training, "successes": {"kind": "awr", "weights": "success", **training}},
        evaluate={"top_k": 1, "ranked": 3, "rankers": ["value"], "resamples": 1000, "perplexity": None},
    )
    job["reward"]["outcome"] = "csat"
    return out, job, data, offrl.run(job, data=data)


def test_awr_raises_the_true_outcome_above_tf_and_imitating_the_successes(run):
    found = {label: desk.true_outcome(offrl.load(run[0] / "models" / label)) for label in ("tf", "successes", "awr")}
    assert found == pytest.approx({"tf": 0.65, "successes": 0.65, "awr": 0.875})


@pytest.mark.long
def test_awr_lowers_it_when_the_outcome_is_reversed(run, tmp_path):
    out, job, data, _ = run
    job = job | {"out": str(tmp_path), "reuse": [str(out)], "methods": {"awr": job["methods"]["awr"]}}
    offrl.run(job, ["reward.outcome={field: csat, scale: [1, 0]}", "evaluate.rankers=[]"], data=data)
    assert desk.true_outcome(offrl.load(tmp_path / "models/awr")) == pytest.approx(0.475)


def test_the_report_shows_what_the_value_predicts_and_favours_and_that_it_is_an_estimate(run):
    out, _, data, results = run
    found = results["outcomes"]
    assert found["conversations"] == sum(each["CSAT"] != "offered" for each in data["test"])
    assert min(found["auc"]["last"][name]["mean"] for name in ("value", "tfidf")) > 0.7
    assert [each["text"] for each in found["favoured"]] == [toy.GOOD, toy.USUAL, toy.BAD]
    assert found["differences"]["awr"]["low"] > 0.1
    page = (out / "report.html").read_text()
    assert "estimates from logs" in page and "The value model" in page


def test_forget_removes_the_favoured_replies_and_the_run_can_still_be_fetched(run, tmp_path):
    out, _, data, results = run
    copy = shutil.copytree(out, tmp_path / "run")
    assert results["outcomes"]["favoured"]
    assert len(list(copy.glob("tables/favoured.*"))) == 3
    said("fetch", copy, "--to", tmp_path / "fetched", "--no-models")
    said("forget", data["test"][0]["id"], "--from", copy)
    said("fetch", copy, "--to", tmp_path / "fetched", "--no-models")
    for folder in (copy, tmp_path / "fetched"):
        left = json.loads((folder / "results.json").read_text())
        assert (left["outcomes"]["favoured"], left["verdict"]) == ([], results["verdict"])
        assert not [*folder.glob("tables/favoured.*"), *folder.glob("report.html")]


def test_the_value_ranks_candidates_and_writes_none(run):
    out, _, _, results = run
    assert results["rankers"]["value"]["reward"]["mean"] > results["methods"]["tf"]["reward"]["mean"]
    model = offrl.load(out / "models/tf", ranker=out / "models/value")
    assert desk.true_outcome(model) == pytest.approx(0.875)
    with pytest.raises(UserError, match="--ranker"):
        offrl.load(out / "models/value")


def test_the_formulas_by_hand():
    assert discounted(1, 3, 0.9) == pytest.approx([0.81, 0.9, 1])
    assert (advantage_weight(0.5, 1, 20), advantage_weight(1, 1e-9, 20)) == pytest.approx((1.6487, 20), abs=1e-4)
    assert auc(np.array([0.1, 0.4, 0.4, 0.8]), np.array([False, False, True, True])) == 0.875


@pytest.mark.parametrize(
    ("value", "expected"),
    [(4, 4), ("4,5", 4.5), ("4/5", 0.8), ("5 Stars", 5), (True, 1), (" No ", 0), ("GOOD", 1), (-2.5, -2.5)]
    + [(blank, None) for blank in (None, "", "N/A", "unoffered", float("nan"), "-")],
)
def test_outcomes_as_people_write_them(value, expected):
    found = outcome_number(value, "")
    assert (found and found[0]) == expected


@pytest.mark.parametrize("value", ["meh", "1,200", "inf", "%$", [5]])
def test_an_unclear_outcome_is_refused(value):
    with pytest.raises(UserError, match="the outcome"):
        outcome_number(value, "")


def test_a_second_table_is_joined_by_id_and_may_fill_in_late(tmp_path):
    table = tmp_path / "csat.csv"
    table.write_text("Ratings\n\nTicket ID;Score\n7.0;\n8;2\n;\n7;5\n")
    outcomes = Outcomes(Outcome(field="score", table=str(table)), Reader(Reading()))
    assert [outcomes.of(Dialogue(name, ())) for name in "789"] == [5, 2, None]
    with pytest.raises(UserError, match="2 training conversation"):
        outcomes.scale(Dialogue(name, (), {OUTCOME: 1}) for name in "78")
    for content, message in [("id,score\n7,1\n7,2\n", "two different"), ("id,stars\n7,1\n", "`score`")]:
        table.write_text(content)
        with pytest.raises(UserError, match=message):
            Outcomes(Outcome(field="score", table=str(table)), Reader(Reading()))


def test_an_outcome_makes_awr_the_default_method_and_awr_needs_one():
    job = {"out": "run", "data": {"path": "chats"}}
    assert list(load_job(job | {"reward": {"outcome": "CSAT"}}).methods) == ["control", "awr"]
    with pytest.raises(UserError, match=r"reward\.outcome"):
        load_job(job | {"methods": ["awr"]})


def test_a_rolling_window_counts_back_from_the_newest_conversation(tmp_path):
    from offrl.core.config.data import Data
    from offrl.data.splits import Splitter
    from offrl.data.text.cleaning import Cleaning

    rows = [
        {"id": day, "messages": [{"role": "assistant", "content": f"day {day}", "time": f"2026-03-{day:02}T09:00"}]}
        for day in range(1, 11)
    ]
    (tmp_path / "chats.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    data = Data(path=str(tmp_path / "chats.jsonl"), days={"train": 3, "dev": 2, "test": 1})
    found = {dialogue.id: split for split, dialogue in Splitter(data, Cleaning())}
    assert found == {"4": "train", "5": "train", "6": "train", "7": "dev", "8": "dev", "9": "test", "10": "test"}
