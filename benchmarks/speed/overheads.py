"""Time and memory that go on other things than arithmetic: syncs, waits, start-up, reading and loading."""

import io
import json
import os
import subprocess
import sys
import tarfile
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq

from benchmarks.speed.contests import ROOT
from benchmarks.speed.workload import Inputs
from benchmarks.tiny import tiny_reward, write_chats
from offrl.pipeline.job_file import load_job
from offrl.pipeline.recipes.generate import generate_recipe
from offrl.pipeline.session import Session
from offrl.pipeline.stages.read_chats import parts_to_stream
from tests.support import tiny

FIRST_RELEASE = "40eb120"
LATEST_RELEASE = "aa8f3ad"
_READ_DIALOGUES = 400_000


@contextmanager
def _release(commit: str) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.check_output(["git", "archive", commit, "offrl"], cwd=ROOT)
        with tarfile.open(fileobj=io.BytesIO(archive)) as files:
            files.extractall(folder, filter="data")
        subprocess.run([sys.executable, "-m", "compileall", "-q", folder], check=True)
        yield Path(folder)


def _run(job: dict[str, Any], code: Path, threads: int | None = None) -> tuple[float, dict[str, Any]]:
    """The whole command's seconds, and its results."""
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "job.yaml").write_text(json.dumps(job | {"out": "run"}))
        Path(scratch, "free.py").write_text("def length(context, candidate, gold):\n    return len(candidate) / 100\n")
        variables = os.environ | {"PYTHONPATH": str(code)} | ({"OMP_NUM_THREADS": str(threads)} if threads else {})
        began = time.monotonic()
        command = [sys.executable, "-m", "offrl", "run", "job.yaml"]
        subprocess.run(command, cwd=scratch, env=variables, stdout=sys.stderr, check=True)
        return time.monotonic() - began, json.loads(Path(scratch, "run/results.json").read_text())


def _rounds_job(inputs: Inputs, folder: Path, methods: dict[str, Any]) -> dict[str, Any]:
    """GRPO on Ray with a reward that costs nothing, and as little else as a job can have."""
    return {
        "data": {"path": inputs.data["path"], "name": inputs.data["name"], "limit": {"train": 32, "dev": 1, "test": 1}},
        "model": str(inputs.model),
        "base": "none",
        "reward": tiny_reward(folder) | {"kind": "free:length"},
        "methods": {label: {"kind": "grpo", "continuous": True} | each for label, each in methods.items()},
        "evaluate": {"top_k": 1, "perplexity": None},
        "suggest": {"models": []},
        "compute": {"actors": 1},
    }


def syncs(inputs: Inputs) -> dict[str, Any]:
    """Of each round but the first, whose figures include the sync that starts the engine."""
    small = {"rounds": 4, "dialogues": 1, "samples": 2, "lr": 1e-5}
    with tempfile.TemporaryDirectory() as scratch, _release(FIRST_RELEASE) as release:
        before = _run(_rounds_job(inputs, Path(scratch), {"whole": small}), release)[1]["training"]
        now = _run(_rounds_job(inputs, Path(scratch), {"whole": small, "lora": small | {"lora": {}}}), ROOT)[1][
            "training"
        ]
    return {
        "seconds": [[each["sync_seconds"] for each in run["whole"][1:]] for run in (now, before)],
        "bytes": [now[label][-1]["sync_bytes"] for label in ("lora", "whole")],
    }


def overlap(inputs: Inputs) -> dict[str, Any]:
    """The learner has one thread, and the generator another. The first round and the last are left out."""
    settings = {"rounds": 7, "dialogues": 2, "lr": 1e-5}
    with tempfile.TemporaryDirectory() as scratch:
        job = _rounds_job(inputs, Path(scratch), {"in_turn": settings, "overlapped": settings | {"overlap": True}})
        training = _run(job, ROOT, threads=1)[1]["training"]
    keys = ("round_seconds", "collection_seconds", "reward")
    return {label: {key: [each[key] for each in training[label][1:-1]] for key in keys} for label in job["methods"]}


def tiny_job() -> list[float]:
    """Seconds now, and at the latest release."""
    with tempfile.TemporaryDirectory() as scratch, _release(LATEST_RELEASE) as release:
        folder = Path(scratch)
        model = str(tiny.language_model(folder / "model"))
        job = {
            "data": {"path": str(write_chats(folder / "chats.jsonl", 60))},
            "model": model,
            "context": {"max_new_tokens": 8},
            "base": {"epochs": 1},
            "reward": tiny_reward(folder),
            "methods": {"tf_top": {"epochs": 1}, "dt": {"epochs": 1, "threshold": -9}},
            "evaluate": {"top_k": 1, "perplexity": model},
        }
        return [_run(job, code)[0] for code in (ROOT, release)]


def _reading_seconds(given: dict[str, Any]) -> float:
    """From the first shard to the last, so without Ray's start-up."""
    job = load_job(given)
    session = Session.of(job)
    stage = replace(generate_recipe(job), parts=parts_to_stream(job, lambda: job.compute.readers))
    with session.runner(stage.manifest.out, boards=False) as runner:
        times = [time.monotonic() for _ in runner.pipe(stage.reading_pools(session.resources), stage.parts)]
    return times[-1] - times[0]


def _share_read_at_first_candidates(given: dict[str, Any], folder: Path) -> float:
    (folder / "job.yaml").write_text(json.dumps(given))
    out = Path(given["out"])
    with subprocess.Popen([sys.executable, "-m", "offrl", "run", folder / "job.yaml"], cwd=ROOT) as command:
        while not any(out.glob("candidates/*.parquet")) and command.poll() is None:
            time.sleep(0.2)
        shards = list(out.glob("dialogues/*.parquet"))
        command.terminate()
    return sum(pq.read_metadata(shard).num_rows for shard in shards) / _READ_DIALOGUES


def reading() -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        model = tiny.exported(tiny.language_model(folder / "random", width=16, layers=1), folder / "model")
        data = {"path": str(write_chats(folder / "chats.jsonl", _READ_DIALOGUES)), "shard_size": 256}
        job = {"task": "generate", "model": str(model), "data": data, "reward": tiny_reward(folder)}
        jobs = [job | {"out": str(folder / str(count)), "compute": {"readers": count}} for count in (1, 2)]
        share = _share_read_at_first_candidates(job | {"out": str(folder / "whole")}, folder)
        return {"seconds": list(map(_reading_seconds, jobs)), "share": share}
