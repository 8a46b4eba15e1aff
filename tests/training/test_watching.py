"""What a user is shown while a method learns, and the defaults that it learns with."""

import json
import logging

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import offrl
from offrl.cli.commands.forget import forget
from offrl.pipeline.job_file import load_job
from offrl.training.methods.grpo import Grpo
from offrl.training.methods.ilql import Ilql
from offrl.training.methods.tf import Base
from offrl.training.trainer import Trainer
from tests.support import toy
from tests.support.commands import said
from tests.support.endpoint import choice, endpoint
from tests.support.interrupts import stop_at

HELPFUL = "tests.support.toy:helpful"


def silent(context, candidate, gold):
    return -len(candidate)


def in_stars(context, candidate, gold):
    return 1 + 4 * toy.helpful(context, candidate, gold)


@pytest.fixture
def job(toy_job, toy_run, tmp_path):
    evaluate = {"top_k": 1, "resamples": 1000, "perplexity": None}
    return toy_job(tmp_path / "run", reuse=[str(toy_run)], evaluate=evaluate)


def test_each_round_has_its_curves_and_samples_and_status_shows_them(job, tmp_path, caplog, monkeypatch):
    job["methods"] = {"grpo": {"rounds": 3, "lr": 1e-3, "validate_every": 1, "dialogues": 4}}
    with endpoint(lambda body: [choice("3")]) as server, caplog.at_level(logging.INFO, "offrl"):
        job["reward"] |= {"kind": {HELPFUL: 1, "judge": 0.1}}
        job["reward"]["judge"] = {"url": server.url, "model": "judge", "cache": str(tmp_path / "judge.sqlite")}
        stop_at(monkeypatch, Trainer, "end_epoch", 3)
        with pytest.raises(KeyboardInterrupt):
            offrl.run(job)
        status = said("status", job["out"])
        results = offrl.run(job)
    assert "has stopped" in status
    assert "left  train grpo: 2 of 3, loss" in status
    assert "done  train tf" in status

    history = results["training"]["grpo"]
    first = history[0]
    assert (first["start_reward"], first["validation_reward_of_judge"], first["validation_words"]) == (0.55, 0.5, 2)
    assert first["judge_calls"] > 0 < first["reply_entropy"]
    assert 0 < first["sampled_distinct"] <= 1
    sample = results["samples"]["grpo"][-1]
    assert sample["rewards"] == {HELPFUL: toy.helpful([], sample["text"], ""), "judge": 0.5}
    assert f"train grpo, a validation reply: {sample['text']!r}" in caplog.text
    board = EventAccumulator(str(tmp_path / "run/tensorboard/grpo")).Reload().Tags()
    assert "samples/text_summary" in board["tensors"]
    assert "validation_distinct" in board["scalars"]

    forget({"train-1"}, [job["out"]])
    assert not [
        *tmp_path.glob("run/**/samples*/*"),
        *tmp_path.glob("run/tables/samples*"),
        *tmp_path.glob("run/tensorboard/*"),
    ]
    assert not json.loads((tmp_path / "run/results.json").read_text())["samples"]


def test_a_policy_that_learns_to_write_nothing_is_stopped_and_not_kept(job, tmp_path):
    job["reward"]["kind"] = f"{__name__}:silent"
    job["methods"] = {
        "grpo": {"rounds": 60, "lr": 1e-2, "temperature": 2, "kl": 0, "samples": 16, "validate_every": 60}
    }
    results = offrl.run(job)
    assert len(results["training"]["grpo"]) < 60
    assert "grpo collapsed to empty replies in round" in results["verdict"]["text"]
    assert results["empty_replies"]["grpo"] == 0
    assert "collapsed" in (tmp_path / "run/models/grpo/README.md").read_text()


def test_a_method_below_its_start_says_so_and_cuts_follow_the_rewards_scale(job, tmp_path):
    del job["reward"]["threshold"]
    job["reward"]["kind"] = f"{__name__}:in_stars"
    job["methods"] = {"tf_top": {"lr": 3e-3, "epochs": 3, "gold": False}, "wrecked": {"kind": "tf_all", "lr": 1}}
    results = offrl.run(job)
    assert results["main"]["tf_top"]["mean"] == 5  # every reply is above the click's 0.6
    remark = "wrecked is worse than the model it started from"
    assert remark in results["verdict"]["text"]
    assert list(results["dev"]["remarks"]) == ["wrecked"]
    assert f"**On 11 dev dialogue(s), {remark}" in (tmp_path / "run/models/wrecked/README.md").read_text()


def test_default_rates_follow_the_model_lora_and_the_runs_length():
    assert Base().fitted(82e6, 10_000).lr == 5e-4
    assert Base().fitted(10e9, 100).lr == pytest.approx(5e-5)
    assert Base(lora={}).fitted(10e9, 100).lr == pytest.approx(5e-4)
    assert Grpo().fitted(82e6, 800).lr == pytest.approx(2.5e-5)
    assert Grpo(lr=1e-3, lr_scale=2, lora={}).fitted(10e9, 800).lr == 2e-3
    assert [Ilql().fitted(82e6, steps).polyak for steps in (50, 1000, 50_000)] == [0.5, 0.05, 0.005]


def test_a_job_with_no_methods_gets_those_that_suit_its_reward():
    def methods(**changes):
        return list(load_job({"out": "run", "data": {"path": "chats"}, **changes}).methods)

    assert methods() == ["control", "tf_top", "click"]
    assert methods(reward={"kind": HELPFUL}) == ["control", "tf_top"]
    assert methods(reward={"outcome": "csat"}) == ["control", "awr"]
