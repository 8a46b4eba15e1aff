"""Faults of the GPU and cluster path that one process can show."""

import json
import logging
import os
import time
import zipfile
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import transformers
import yaml
from safetensors.torch import load_file, save_file

import offrl
from offrl.core import environment
from offrl.core.config.parts import Compute
from offrl.core.errors import UserError, WorkerError
from offrl.core.progress import Progress
from offrl.core.storage.folder import Folder, locate
from offrl.models.checksum import checksum, share_changed_in_bf16
from offrl.models.decoding.interface import VLLM, EngineConfig, SamplingParams
from offrl.models.decoding.tree_decoder import TreeDecoder
from offrl.models.decoding.vllm_engine import launch_options
from offrl.models.devices import DeviceSpec
from offrl.models.hardware import Hardware
from offrl.pipeline import display
from offrl.pipeline.job_file import load_job
from offrl.pipeline.metric_stores import metric_stores
from offrl.pipeline.ray import failures, packaging
from offrl.pipeline.ray.jobs_api import Submitted
from offrl.pipeline.resources import ClusterResources, plan_resources
from offrl.pipeline.runner import Lost, with_retries
from offrl.training.learner import Learner
from tests.support.interrupts import stop_at

QWEN_7B = transformers.Qwen2Config(
    vocab_size=152064,
    hidden_size=3584,
    intermediate_size=18944,
    num_hidden_layers=28,
    num_attention_heads=28,
    num_key_value_heads=4,
)
GPU = Hardware(torch.device("cuda"), torch.bfloat16)
SMALLEST = {"out": "run", "data": {"path": "logs"}}


def test_vllm_is_asked_for_what_a_search_needs_with_room_for_a_cache_and_an_fp32_head():
    options = launch_options(QWEN_7B, 4096, GPU, EngineConfig(VLLM, shares_device=True, beams=5), 80 * 10**9)
    assert (options["max_logprobs"], options["hf_overrides"]) == (11, {"head_dtype": "float32"})
    assert options["gpu_memory_utilization"] * 80 == pytest.approx(15.23 + 4.29 + 8, abs=0.01)
    own = EngineConfig(VLLM, memory=0.5, options={"max_num_seqs": 7, "hf_overrides": {"a": 1}})
    options = launch_options(QWEN_7B, 4096, GPU, own, 80 * 10**9)
    assert (options["gpu_memory_utilization"], options["max_num_seqs"]) == (0.5, 7)
    assert options["hf_overrides"] == {"head_dtype": "float32", "a": 1}
    with pytest.raises(UserError, match=r"Set compute\.vllm_memory"):
        load_job(SMALLEST, ["compute.vllm.gpu_memory_utilization=0.5"])


@pytest.mark.parametrize(
    ("compute", "search", "expected"),
    [
        ({}, "beam", "tree"),
        ({}, "sample", "vllm"),
        ({"engine": "vllm"}, "beam", "vllm"),
        ({"tensor_parallel": 2}, "beam", "vllm"),
        ({"runner": "in-process"}, "sample", "tree"),
    ],
)
def test_auto_leaves_beams_to_the_tree_decoder(compute, search, expected):
    resources = plan_resources(Compute(**compute), ClusterResources((64,), 8, supposed=True))
    assert (
        resources.engine_of(resources.generating, [SamplingParams(), SamplingParams(search, 4)]).kind.name == expected
    )


def test_a_rehearsal_changes_only_the_device_and_the_collective():
    real, rehearsed = (
        plan_resources(Compute(engine="tree", rehearsal=r), ClusterResources((64,), 8)) for r in (False, True)
    )
    assert replace(rehearsed, compute=real.compute) == real
    assert (real.device.collective, rehearsed.device.collective) == ("nccl", "gloo")
    assert rehearsed.device.open().device.type == "cpu"


@pytest.mark.skipif(torch.cuda.is_available(), reason="CUDA works here")
def test_a_gpu_that_cuda_cannot_open_is_an_error_that_names_the_driver(monkeypatch):
    for cuda in (None, "13.0"):
        monkeypatch.setattr(torch.version, "cuda", cuda)
        monkeypatch.setattr(torch.cuda, "init", lambda: (_ for _ in ()).throw(RuntimeError("driver is too old")))
        with pytest.raises(UserError, match=r"Node 7 has a GPU that CUDA cannot open.*driver 580"):
            DeviceSpec(holds_gpu=True).check("Node 7")


def test_cudnn_attention_is_off_on_a_gpu(monkeypatch):
    for name, value in {"is_available": True, "current_device": 0, "is_bf16_supported": True}.items():
        monkeypatch.setattr(torch.cuda, name, lambda value=value, **_: value)
    torch.backends.cuda.enable_cudnn_sdp(True)
    assert Hardware.detect().is_gpu
    assert not torch.backends.cuda.cudnn_sdp_enabled()


def test_a_sync_that_loads_nothing_stops_the_job(toy_job, toy_run, tmp_path, monkeypatch):
    monkeypatch.setattr(TreeDecoder, "load_tensors", lambda *_: None)
    job = toy_job(tmp_path, methods={"grpo": {"rounds": 1, "lr": 1e-6}}, reuse=[str(toy_run)])
    with pytest.raises(UserError, match="still holds the old ones"):
        offrl.run(job)


def test_a_checksum_sees_steps_that_cancel():
    one = torch.tensor([1.0, 1.5], dtype=torch.bfloat16)
    assert len({checksum([each]) for each in (one, one + torch.tensor([2**-7, -(2**-7)]), one.flip(0))}) == 3


def test_an_update_that_bf16_rounds_away_gets_a_warning(toy_job, tmp_path, monkeypatch):
    warnings = []
    monkeypatch.setattr(
        "offrl.pipeline.stages.train_worker.log.warning", lambda text, *values: warnings.append(text % values)
    )
    methods = {
        label: {"kind": "tf_all", "epochs": 1, "batch": 66, "lr": lr} for label, lr in [("a", 1e-7), ("b", 1e-2)]
    }
    job = toy_job(tmp_path, base={"epochs": 1, "batch": 66}, methods=methods, compute={"precision": "bf16"})
    offrl.run(job, ["evaluate.top_k=1", "candidates.count=1"])
    assert [text.split(":")[0] for text in warnings] == ["train a"]
    assert "`lr`" in warnings[0]
    weights = load_file(tmp_path / "models/tf/model.safetensors")
    save_file({name: value * 2 for name, value in weights.items()}, tmp_path / "model.safetensors")
    assert share_changed_in_bf16(tmp_path / "models/tf", tmp_path) == 1


def test_a_checkpoint_is_not_resumed_in_another_dtype(toy_job, tmp_path, monkeypatch):
    job = toy_job(tmp_path, base={"epochs": 1, "batch": 22}, compute={"checkpoint_seconds": 0, "precision": "auto"})
    stop_at(monkeypatch, Learner, "update", 2)
    with pytest.raises(KeyboardInterrupt):
        offrl.run(job)
    with monkeypatch.context() as patch:
        patch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: True)
        with pytest.raises(UserError, match=r"part-way in float32.*bfloat16 on this hardware"):
            offrl.run(job)
    pointer = next(tmp_path.glob("stages/*/checkpoint.json"))
    saved = json.loads(pointer.read_text())
    del saved["setup"]["dtype"]  # as the first release wrote it
    pointer.write_text(json.dumps(saved))
    assert offrl.run(job, ["evaluate.top_k=1"])["training"]["tf"][0]["updates"] == 3


def test_only_a_lost_peer_is_retried_and_only_a_killed_process_is_blamed_on_memory():
    fault = failures.reported(RuntimeError("NCCL error: unhandled system error"), "Training worker 1")
    peer = failures.reported(RuntimeError("[gloo] Connection closed by peer [10.0.0.2]:1"), "Training worker 0")
    assert (type(fault), type(peer), peer.memory_settings) == (WorkerError, Lost, None)
    assert failures.first_cause([peer, fault]) is fault
    assert str(fault).startswith("Training worker 1 on node ")
    assert str(fault).endswith("RuntimeError: NCCL error: unhandled system error")
    killed = failures.lost("An actor", "compute.actors", RuntimeError("ip: 10.0.0.3\nkilled by SIGKILL by OOM killer"))

    def die():
        raise killed

    with pytest.raises(UserError, match=r"An actor on node 10.0.0.3 keeps dying.*lower compute.actors"):
        with_retries(die, lambda: 0)


def test_a_job_that_fails_before_its_driver_starts_gives_rays_reason():
    from ray.job_submission import JobStatus

    def job(code, message):
        about = {"start_time": 0, "metadata": {}, "submission_id": "a", "status": JobStatus.FAILED}
        return Submitted.of(SimpleNamespace(driver_exit_code=code, message=message, **about))

    assert job(None, "runtime_env setup failed: no space").cause == "runtime_env setup failed: no space"
    assert job(2, "Job entrypoint command failed with exit code 2, last available logs: …").cause is None


def test_values_with_a_dollar_reach_a_worker_as_they_were(monkeypatch):
    from ray._private.utils import update_envs

    given = {"OFFRL_A": "pa$HOME${NONE}$$", "OFFRL_B": "plain"}
    monkeypatch.setattr(os, "environ", os.environ.copy())
    update_envs(environment.for_runtime_env(given))
    environment.restore_encoded()
    assert {name: os.environ[name] for name in given} == given


def test_what_is_shipped_is_whole_or_refused(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "extra/venv").mkdir(parents=True)
    for name, text in {"extra/.gitignore": "*.txt", "extra/words.txt": "a", "extra/venv/x": "b"}.items():
        (tmp_path / name).write_text(text)
    job = load_job({"out": "unopened://b/run", "data": {"path": "/logs/on/the/cluster"}})
    with packaging.package(job, "job.yaml", [tmp_path / "extra"], []) as ready:
        assert {"extra/words.txt", "extra/venv/x"} < set(zipfile.ZipFile(ready.archive).namelist())
    monkeypatch.setattr(packaging, "_MOST_ARCHIVE_BYTES", 100)
    with pytest.raises(UserError, match="Ray takes"), packaging.package(job, "job.yaml", [tmp_path / "extra"], []):
        pass


def test_articles_outcomes_and_a_retriever_are_shipped(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    files = {"help.jsonl": "articles", "csat.csv": "ratings", "shipped_search.py": "def find(*_): return []"}
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    job = {"out": "unopened://b/run", "data": {"path": "/logs/on/the/cluster"}}
    job["reward"] = {"outcome": {"field": "csat", "table": "csat.csv"}}
    with packaging.package(load_job(job, ["grounding.articles=help.jsonl"]), "job.yaml", [], []) as ready:
        archive = zipfile.ZipFile(ready.archive)
        sent = yaml.safe_load(archive.read(packaging.JOB_FILE))
        assert archive.read(sent["grounding"]["articles"]) == b"articles"
        assert archive.read(sent["reward"]["outcome"]["table"]) == b"ratings"
    with packaging.package(load_job(job, ["grounding.retriever=shipped_search:find"]), "job.yaml", [], []) as ready:
        assert "shipped_search.py" in zipfile.ZipFile(ready.archive).namelist()


def test_a_stores_host_is_no_part_of_the_path():
    uri = "abfss://box@account.dfs.core.windows.net/runs/a b"
    assert load_job(SMALLEST, [f"out={uri}"]).out == uri
    assert locate(uri)[1] == locate("abfs://account.blob.core.windows.net/box/runs/a b/")[1] == "box/runs/a b"
    with pytest.raises(UserError, match="password"):
        load_job(SMALLEST, ["out=abfss://box:secret@account.dfs.core.windows.net/runs"])


@pytest.mark.cluster
def test_curves_reach_s3_while_the_job_runs(s3, monkeypatch):
    boards = Folder("s3://bucket/curves")
    monkeypatch.setattr("offrl.pipeline.metric_stores._UPLOAD_SECONDS", 0.1)
    with pytest.raises(KeyboardInterrupt), metric_stores(boards, ()) as stores, display.showing_progress(stores):
        Progress("train tf", 1, 2, "steps", 1, {"loss": 1.0}).report()
        while not boards.sizes():
            time.sleep(0.1)
        Progress("train tf", 2, 2, "steps", 2, {"last_figure": 1.0}).report()
        raise KeyboardInterrupt
    assert b"last_figure" in boards.read(*boards.sizes())
    assert all("offrl" not in type(each).__module__ for each in logging.getLogger("offrl.core.progress").handlers)
