"""Things that would give a wrong result without a word."""

import json
import logging

import numpy as np
import pytest
import torch

import offrl
from offrl.core.errors import UserError
from offrl.evaluation.statistics import Bootstrap
from offrl.training.learner import Learner
from tests.support import toy
from tests.support.commands import said


def zero_half(path):
    content = path.read_bytes()
    path.write_bytes(content[: len(content) // 2].ljust(len(content), b"\0"))


def test_weights_that_were_zeroed_are_neither_served_nor_built_on(toy_copy, toy_run):
    zero_half(toy_copy / "models/dt/model.safetensors")
    with pytest.raises(UserError, match=r"model\.safetensors is damaged"):
        offrl.load(toy_copy / "models/dt")
    with pytest.raises(UserError, match=r"model\.safetensors is damaged"):
        said("evaluate", toy_copy / "models/dt", toy.write_corpus(toy_copy.parent / "chats"))
    zero_half(next(toy_copy.glob("stages/tf-*/*/model.safetensors")))
    zero_half(next(toy_copy.glob("dialogues/*.parquet")))
    offrl.run(toy_copy / "job.yaml", [f"out={toy_copy}"])
    for label in ("tf", "dt"):
        assert len({(run / "models" / label / "model.safetensors").read_bytes() for run in (toy_copy, toy_run)}) == 1


def test_each_model_is_stored_once(toy_job, tmp_path):
    offrl.run(toy_job(tmp_path, base={"epochs": 1}, methods={"ilql": {"epochs": 1, "batch": 22}}), ["evaluate.top_k=1"])
    (tmp_path / "models/tf/generation_config.json").write_text("{}")
    assert "run   " not in said("run", tmp_path / "job.yaml", "--dry-run")
    files = list(tmp_path.rglob("model.safetensors"))
    assert len({path.stat().st_ino for path in files}) == len({path.read_bytes() for path in files}) < len(files)


def test_an_edited_module_that_a_reward_imports_is_computed_again(toy_job, toy_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "weighted.py").write_text("def reward(c, r, g):\n    from scales import UNIT\n    return UNIT\n")
    job = toy_job(tmp_path / "run", reuse=[str(toy_run)])
    for unit in (1, 20):
        (tmp_path / "scales.py").write_text(f"UNIT = {unit}\n")
        assert offrl.run(job, ["reward.kind=weighted:reward"])["methods"]["tf"]["reward"]["mean"] == unit


def test_one_conversations_turns_are_one_dialogue_and_name_no_winner(toy_job, tmp_path):
    folder = toy.write_corpus(tmp_path / "chats")
    turn = {"conversation": "only", "suggestion": toy.GOOD, "used": True, "sent_reply": toy.GOOD}
    rows = [turn | {"context": f"parcel late {n}"} for n in range(30)]
    (folder / "test.jsonl").write_text("\n".join(map(json.dumps, rows)))
    job = toy_job(tmp_path / "run", data={"path": str(folder)}, base={"epochs": 1}, methods={"tf_top": {"epochs": 1}})
    results = offrl.run(job, ["evaluate.top_k=1"])
    assert (results["setup"]["turns"], results["setup"]["dialogues"]) == (30, 1)
    assert results["verdict"]["text"].startswith("No winner: 1 held-out")


def test_hopeless_candidates_are_reported_before_training(toy_job, tmp_path, caplog):
    job = toy_job(tmp_path, base={"epochs": 1, "lr": 0}, methods={"tf_top": {"epochs": 1}}, suggest={"models": ["tf"]})
    with caplog.at_level(logging.INFO, "offrl"):
        results = offrl.run(job, ["reward.kind=bertclick", "reward.threshold=1.5", "evaluate.top_k=1"])
    before_training = caplog.text.partition("train tf_top, 1 of")[0]
    assert not any(text in caplog.text for text in (*toy.REPLIES, *toy.QUESTIONS))
    for text in (
        "every reply scores at or below",
        "Only 0 of 198 candidates",
        "reward.threshold",
        "context.max_new_tokens",
    ):
        assert text in before_training
    for text in ("Only 0 of 198", "the comparison says little", "confidences mean little"):
        assert text in " ".join(results["warnings"])


def test_clicks_that_never_differ_do_not_make_every_difference_detectable():
    none = {"click": np.zeros(100)}
    assert Bootstrap(range(100), 1000, 0).differences(none, none)["click"]["detectable"] == pytest.approx(0.0785, 1e-3)


def test_a_last_step_that_diverges_is_an_error(toy_job, tmp_path, monkeypatch):
    real = Learner.update

    def diverging(learner, *arguments):
        metrics = real(learner, *arguments)
        next(learner.network.parameters()).data.fill_(torch.nan)
        return metrics

    monkeypatch.setattr(Learner, "update", diverging)
    with pytest.raises(UserError, match="train tf: The loss is no longer a finite number"):
        offrl.run(toy_job(tmp_path, base={"epochs": 1, "batch": 66}))
