"""Reuse, resume and the run folder, with the in-process runner."""

import json
import os
import shutil
import socket
import threading
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

import offrl
from offrl.cli.commands.dry_run import describe_job
from offrl.cli.commands.fetch import fetch
from offrl.core.config.training import Optimising
from offrl.core.errors import UserError
from offrl.core.storage.folder import Folder
from offrl.core.storage.lease import lease
from offrl.core.versions import VERSIONS
from offrl.data.shards import examples_of
from offrl.pipeline import preflight
from offrl.pipeline.job_file import load_job
from offrl.pipeline.run import planned, run
from offrl.pipeline.stages.step import ShardWorker
from offrl.training.learner import Learner
from offrl.training.methods.registry import METHODS
from tests.support import toy
from tests.support.interrupts import stop_at


def to_run(job, *overrides):
    with planned(load_job(job, overrides), ()) as (_, plan, _):
        return {stage.title for stage in plan.graph.stages if not stage.finished()}


def test_a_run_folder_holds_what_the_manual_says(toy_run):
    results = json.loads((toy_run / "results.json").read_text())
    assert list(results["methods"]) == ["tf", "tf_top", "dt", "commonest", "tfidf"]
    assert all(
        value.keys() == {"mean", "low", "high"} for entry in results["methods"].values() for value in entry.values()
    )
    assert {path.name for path in (toy_run / "models").iterdir()} == {"tf", "tf_top", "dt"}
    assert (results["format"], json.loads((toy_run / "models/dt/offrl.json").read_text())["format"]) == (1, 2)
    assert list((toy_run / "tensorboard/dt").glob("events.*"))
    assert results["verdict"]["text"] in (toy_run / "report.html").read_text()
    assert results["verdict"]["text"] in (toy_run / "models/dt/README.md").read_text()
    assert not [*toy_run.glob("stages/*/state-*"), *toy_run.glob("lease.json")]


def test_too_few_held_out_dialogues_are_named_before_training(toy_job, tmp_path, monkeypatch):
    warnings = []
    monkeypatch.setattr("offrl.pipeline.preflight.log.warning", lambda text, *values: warnings.append(text % values))
    for overrides in ([], ["data.limit={test: 4}"]):
        job = load_job(toy_job(tmp_path), overrides)
        with planned(job, ()) as (data, plan, _):
            preflight.check_models(job, data, plan)
    assert [warning.split(".")[0] for warning in warnings] == ["The test split has 4 dialogue(s)"]


def test_a_model_is_trained_again_when_the_default_rate_that_it_took_changes(toy_copy, monkeypatch):
    job, out = toy_copy / "job.yaml", f"out={toy_copy}"
    offrl.run(job, [out, "methods.tf_top.lr=null"])
    assert to_run(job, out) == set()
    monkeypatch.setattr(Optimising, "usual_lr", 1e-3)
    assert {title for title in to_run(job, out) if title.startswith("train")} == {"train tf_top"}


def test_only_what_a_change_touches_runs_again(toy_copy, tmp_path):
    job, out = toy_copy / "job.yaml", f"out={toy_copy}"
    assert to_run(job, out) == set()
    assert to_run(job, out, "evaluate.resamples=5000", "compute.checkpoint_seconds=1") == set()
    steps = ("generate", "score", "reward", "measure")
    added = {f"{step} tf_all on test" for step in steps} | {f"{step} tf_all for validation" for step in steps[:3]}
    assert to_run(job, out, "methods.tf_all={}") == {"train tf_all", *added}
    assert not {
        title
        for title in to_run(job, out, "reward.threshold=0.7")
        if "beam" in title or "tf on" in title or "tf's" in title
    }
    assert "train tf" in to_run(job, out, "base.lr=0.1")
    moved = toy.write_corpus(tmp_path / "moved")
    assert to_run(job, out, f"data.path={moved}") == set()
    toy.write_corpus(moved, test=12)
    assert all("on test" in title for title in to_run(job, out, f"data.path={moved}") or ["nothing"])


def test_a_new_version_of_a_method_or_reward_makes_its_stages_again(toy_copy, monkeypatch):
    job, out = toy_copy / "job.yaml", f"out={toy_copy}"
    monkeypatch.setitem(METHODS, "dt", replace(METHODS["dt"], version=2))
    assert {title for title in to_run(job, out) if title.startswith("train")} == {"train dt"}
    monkeypatch.setitem(VERSIONS, "bertscore", 2)
    assert "score tf on test" in to_run(job, out)
    assert "train tf" not in to_run(job, out)


def test_redo_trains_one_model_again_and_once(toy_copy, monkeypatch):
    job, out = toy_copy / "job.yaml", f"out={toy_copy}"
    planned_again = [line for line in describe_job(job, [out], ["tf_top"]).splitlines() if line.startswith("run ")]
    assert {"tf_top" in line for line in planned_again} == {True}
    steps = stop_at(monkeypatch, Learner, "update", None)
    run(job, [out], redo=["tf_top"])
    assert len(steps) == json.loads((toy_copy / "results.json").read_text())["training"]["tf_top"][-1]["updates"]
    assert to_run(job, out) == set()
    with pytest.raises(UserError, match=r"no model `tf_tp`.*tf_top"):
        run(job, [out], redo=["tf_tp"])


def test_an_edited_reward_function_is_computed_again(toy_job, toy_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my_reward.py").write_text("def length(context, candidate, gold):\n    return len(candidate)\n")
    job, change = toy_job(tmp_path / "run", reuse=[str(toy_run)]), "reward.kind={my_reward:length: 2, bertclick: 1}"
    results = offrl.run(job, [change])["methods"]["tf"]
    assert results["reward"]["mean"] == pytest.approx(2 * len(toy.USUAL) + results["bertclick"]["mean"])
    (tmp_path / "my_reward.py").write_text("def length(context, candidate, gold):\n    return 0\n")
    assert {title.split()[0] for title in to_run(job, change)} == {"reward", "measure"}


@pytest.mark.parametrize(
    ("kind", "settings", "stop"),
    [
        ("dt", {"epochs": 2, "dropout": True, "softmax_sample": 64}, 2),
        ("dt", {"epochs": 2, "warmup": 0.3}, 4),  # exactly at an epoch's end
        ("ilql", {"epochs": 2, "polyak": 0.5}, 5),
        ("quark", {"rounds": 3, "collect": {"search": "sample"}}, 5),
        ("ppo", {"rounds": 3, "passes": 2, "dialogues": 44, "kl_horizon": 100}, 7),
    ],
)
def test_a_resumed_run_equals_an_unbroken_one(toy_job, toy_run, tmp_path, monkeypatch, kind, settings, stop):
    methods = {kind: {"lr": 1e-3, "batch": 22, **settings}}
    whole, broken = (
        toy_job(tmp_path / name, methods=methods, reuse=[str(toy_run)], compute={"checkpoint_seconds": 0})
        for name in "ab"
    )
    steps = stop_at(monkeypatch, Learner, "update", None)
    expected, total = offrl.run(whole), len(steps)
    steps = stop_at(monkeypatch, Learner, "update", stop)
    with pytest.raises(KeyboardInterrupt):
        offrl.run(broken)
    found = offrl.run(broken)
    assert len(steps) == total + 1 + (2 if kind == "ppo" else 0)  # PPO starts its round again
    assert found["methods"] == expected["methods"]
    for path in (tmp_path / "a/models" / kind).rglob("*.safetensors"):
        twin = tmp_path / "b" / path.relative_to(tmp_path / "a")
        torch.testing.assert_close(load_file(twin), load_file(path), atol=0, rtol=0)
    last, twin = (results["training"][kind][-1] for results in (expected, found))
    assert all(last.get(name) == twin.get(name) for name in ("updates", "validation_loss", "kl_weight", "reply_kl"))


def test_a_stopped_data_stage_keeps_its_shards(toy_job, toy_run, tmp_path, monkeypatch):
    job = toy_job(tmp_path, methods={"tf_all": {"epochs": 1, "candidates": {"count": 2}}}, reuse=[str(toy_run)])
    stop_at(monkeypatch, ShardWorker, "process", 4)
    with pytest.raises(KeyboardInterrupt):
        offrl.run(job)
    kept = {path: path.stat().st_mtime_ns for path in tmp_path.glob("stages/generate-*/*.parquet")}
    offrl.run(job)
    assert len(kept) == 3
    assert kept == {path: path.stat().st_mtime_ns for path in kept}


def test_a_failing_reward_stops_its_stage_and_the_rest_is_kept(toy_job, toy_run, tmp_path, monkeypatch):
    job, change = (
        toy_job(tmp_path, methods={"dpo": {"candidates": {"count": 2}}}, reuse=[str(toy_run)]),
        "reward.kind=tests.support.toy:fragile",
    )
    monkeypatch.setenv("TOY_BREAKS_ON", "wrong size")
    with pytest.raises(UserError, match=r"dialogue train-\d+, message 2.*no such .*toy.py"):
        offrl.run(job, [change])
    assert not {title for title in to_run(job, change) if title.startswith("generate 2 beams")}


def test_damaged_files_are_made_again(toy_copy):
    expected = json.loads((toy_copy / "results.json").read_text())["methods"]
    for pattern in ("stages/score-*/*.parquet", "stages/dt-*/*/model.safetensors", "models/tf/model.safetensors"):
        os.truncate(next(toy_copy.glob(pattern)), 100)
    assert offrl.run(toy_copy / "job.yaml", [f"out={toy_copy}"])["methods"] == expected
    assert toy.first_reply(toy_copy / "models/tf") == toy.USUAL


def test_seeds_repeat_the_methods_and_report_their_spread(toy_job, toy_run, tmp_path):
    results = offrl.run(toy_job(tmp_path, methods={"tf_all": {"epochs": 1}}, reuse=[str(toy_run)], seeds=[0, 1, 2]))
    labels = ["tf_all", "tf_all.seed1", "tf_all.seed2"]
    assert results["seeds"]["tf_all"]["reward"]["values"] == [results["methods"][x]["reward"]["mean"] for x in labels]
    assert len({(tmp_path / "models" / label / "model.safetensors").read_bytes() for label in labels}) == 3


def test_the_best_epoch_is_kept_and_never_the_starting_weights(toy_job, toy_run, tmp_path):
    methods = {"tf_all": {"epochs": 4, "lr": 0.3, "schedule": "constant"}}
    history = offrl.run(toy_job(tmp_path, methods=methods, reuse=[str(toy_run)]))["training"]["tf_all"]
    manifest = json.loads(next(tmp_path.glob("stages/tf_all-*/manifest.json")).read_text())
    assert -manifest["validation_score"] == min(point["validation_loss"] for point in history)
    assert len({(tmp_path / "models" / label / "model.safetensors").read_bytes() for label in ("tf", "tf_all")}) == 2


def test_nothing_to_train_on_is_an_error(toy_job, toy_run, tmp_path):
    with pytest.raises(UserError, match="train dpo: There is nothing to train on"):
        offrl.run(toy_job(tmp_path, methods={"dpo": {}}, reuse=[str(toy_run)]), ["reward.threshold=-1"])


def test_a_folder_from_a_newer_release_is_refused(toy_run, tmp_path):
    folder = shutil.copytree(toy_run / "models/tf", tmp_path / "tf")
    (folder / "offrl.json").write_text('{"format": 99}')
    with pytest.raises(UserError, match="Upgrade"):
        offrl.load(folder)


def test_a_live_driver_keeps_others_out_and_a_dead_one_does_not(tmp_path):
    folder, held, done = Folder.at(tmp_path), threading.Event(), threading.Event()

    def hold():
        with lease(folder, 0.1):
            held.set()
            done.wait()

    holder = threading.Thread(target=hold)
    holder.start()
    held.wait()
    try:
        with pytest.raises(UserError, match="in use"), lease(folder, 10):
            pass
    finally:
        done.set()
        holder.join()
    for host in ("elsewhere", socket.gethostname()):
        folder.write_json("lease.json", {"id": "old", "host": host, "pid": 2**22 + 1})
        with lease(folder, 0.1):
            assert folder.read_json("lease.json")["pid"] == os.getpid()


def test_a_driver_whose_lease_was_taken_stops_and_leaves_it(tmp_path, monkeypatch):
    folder, stopped = Folder.at(tmp_path), threading.Event()
    monkeypatch.setattr("_thread.interrupt_main", stopped.set)
    with lease(folder, 0.1):
        while not stopped.wait(0.05):
            folder.write_json("lease.json", {"id": "other", "host": "elsewhere", "pid": 1})
    assert folder.read_json("lease.json")["id"] == "other"


def test_a_damaged_checkpoint_starts_its_stage_again(toy_job, toy_run, tmp_path, monkeypatch):
    job = toy_job(tmp_path, compute={"checkpoint_seconds": 0})
    stop_at(monkeypatch, Learner, "update", 3)
    with pytest.raises(KeyboardInterrupt):
        offrl.run(job)
    os.truncate(next(tmp_path.glob("stages/*/state-*/torch.pt")), 100)
    offrl.run(job)
    assert len({(run / "models/tf/model.safetensors").read_bytes() for run in (tmp_path, toy_run)}) == 1


def test_fetch_copies_a_run_and_overwrites_only_its_own_copy(toy_run, tmp_path):
    assert [fetch(Folder.at(toy_run), Folder.at(tmp_path / "got"), ["tf"]) for _ in range(2)] == [["tf"]] * 2
    assert toy.first_reply(tmp_path / "got/models/tf") == toy.USUAL
    (tmp_path / "models/tf").mkdir(parents=True)
    with pytest.raises(UserError, match="would be overwritten"):
        fetch(Folder.at(toy_run), Folder.at(tmp_path), None)


def test_the_whole_job_runs_in_bf16_and_settles_its_clicks(toy_job, tmp_path):
    methods = {"tf_top": {"lr": 2e-3}, "ilql": {"epochs": 1, "batch": 33}, "ppo": {"rounds": 1, "batch": 16}}
    job = toy_job(tmp_path, methods=methods, compute={"precision": "bf16", "sync_tolerance": 100})
    results = offrl.run(job, ["evaluate.top_k=1"])
    assert results["methods"]["tf_top"]["reward"]["mean"] == 1
    assert results["training"]["ppo"][0]["sync_gap"] < 0.02  # the run itself would allow any gap
    changes = ["methods={}", "evaluate.top_k=1", "reward.threshold=0.99"]  # next to every exact match
    offrl.run(job, changes)
    with planned(load_job(job, changes), ()) as (_, plan, _):
        found = [c for example in examples_of(plan.evaluated["tf"].outputs) for c in example.candidates]
    assert {(c.bertscore == 1, c.approximate) for c in found} == {(True, False), (False, True)}
