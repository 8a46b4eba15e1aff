"""Searches and sweeps choose on dev, and test only what they chose."""

import pytest

import offrl
from offrl.cli.commands.dry_run import describe_job
from offrl.core.config.parts import Compute
from offrl.core.errors import UserError
from offrl.core.storage.folder import Folder
from offrl.pipeline.leftovers import leftovers
from offrl.pipeline.resources import ClusterResources, plan_resources, with_lanes
from offrl.training.trainer import Trainer
from tests.support.commands import said
from tests.support.interrupts import stop_at


@pytest.fixture
def job(toy_job, toy_run, tmp_path):
    evaluate = {"top_k": 1, "resamples": 1000, "perplexity": None}
    return toy_job(tmp_path / "run", reuse=[str(toy_run)], evaluate=evaluate)


def test_a_search_tunes_stops_poor_trials_and_tests_the_best_on_every_seed(job, tmp_path, monkeypatch):
    job["methods"] = {"quark": {"rounds": 4, "lr": 1e-7}, "tf_top": {"epochs": 4, "lr": 1e-7, "gold": False}}
    job["search"] = {"trials": 2, "space": {"quark": {"lr": [3e-3]}, "tf_top": {"lr": {"low": 2e-3, "high": 3e-3}}}}
    assert "train quark-trial2" in describe_job(job)
    epochs = stop_at(monkeypatch, Trainer, "end_epoch", None)
    results = offrl.run(job)

    trials = results["search"]["trials"]
    assert [(each["method"], each["chosen"], each["dev"]) for each in trials] == [
        ("quark", False, None),
        ("quark", True, 1),
        ("tf_top", False, None),
        ("tf_top", True, 1),
    ]
    assert 2e-3 <= trials[3]["settings"]["lr"] <= 3e-3
    assert len(epochs) == 2 * (2 + 3 * 4)  # a stopped trial, and three seeds of which the trial is the first
    assert [each["reward"]["values"] for each in results["seeds"].values()] == [[1, 1, 1]] * 2
    assert not any("trial" in title for title in results["seconds"])
    assert (results["setup"]["split"], results["verdict"]["winner"]) == ("test", None)
    assert (tmp_path / "run/figures/learning-by-compute.svg").exists()
    assert not leftovers(Folder.at(job["out"]))

    assert offrl.run(tmp_path / "run/job.yaml")["search"] == results["search"]
    assert len(epochs) == 28
    assert "is finished" in said("status", job["out"])


def test_a_search_needs_methods_that_exist_and_valid_settings(job):
    for search, message in [({"space": {"dtt": {}}}, "Did you mean `dt`"), ({"space": {"dt": {"lrr": [1]}}}, "lrr")]:
        with pytest.raises(UserError, match=message):
            offrl.run(job | {"methods": ["dt"], "search": search})


def test_a_sweep_chooses_each_methods_best_on_dev_and_trains_nothing_twice(job, tmp_path, monkeypatch):
    job["methods"] = {"a": {"kind": "tf_top", "epochs": 3}, "b": {"kind": "tf_top", "epochs": 2}}
    job["sweep"] = {"methods.a.lr": [3e-3, 1e-7], "methods.b.lr": [1e-7, 4e-3]}
    trained = stop_at(monkeypatch, Trainer, "finish", None)
    results = offrl.run(job)
    assert results["sweep"]["chosen"] == {"methods.a.lr": "0.003", "methods.b.lr": "0.004"}
    assert [list(point["methods"]) for point in results["sweep"]["points"]] == [["a", "b"], ["b"], ["a"], []]
    assert [results["main"][label]["mean"] for label in "ab"] == [1, 1]
    assert len(trained) == 4
    splits = [Folder.at(each["out"]).read_json("results.json")["setup"]["split"] for each in results["sweep"]["points"]]
    assert (set(splits), results["setup"]["split"]) == ({"dev"}, "test")
    assert "methods.b.lr" in (tmp_path / "run/figures/sweep-2.svg").read_text()


def test_trials_take_the_gpus_that_training_leaves_idle():
    cluster = ClusterResources.supposing(8)

    def lanes(wanted=None, **compute):
        plan = with_lanes(plan_resources(Compute(**compute), cluster), cluster, wanted)
        return plan.lanes, (plan.lane or plan).learner.workers, (plan.lane or plan).generator.workers

    assert [lanes(), lanes(workers=2), lanes(8)] == [(1, 8, 8), (4, 2, 2), (8, 1, 1)]
    with pytest.raises(UserError, match="a GPU or a core for each"):
        lanes(9)


@pytest.mark.long
def test_trials_side_by_side_on_ray_give_what_they_give_in_turn(job, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("torch.get_num_threads", lambda: 2)
    job |= {"methods": {"quark": {"rounds": 2, "lr": 3e-3}}, "seeds": [0], "search": {"trials": 2, "stop_early": False}}
    in_turn = offrl.run(job)
    with caplog.at_level("INFO", "offrl"):
        at_once = offrl.run(job, [f"out={tmp_path}/ray", "compute.runner=ray", "search.parallel=2"])
    assert "Training 2 models, 2 at a time" in caplog.text
    assert [each["dev"] for each in at_once["search"]["trials"]] == [
        each["dev"] for each in in_turn["search"]["trials"]
    ]
    assert at_once["training"]["quark"][-1]["loss"] == pytest.approx(in_turn["training"]["quark"][-1]["loss"], 1e-3)
