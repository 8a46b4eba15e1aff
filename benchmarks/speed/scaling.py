"""What Ray costs, what a second worker gains, and how time and memory grow with the data."""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.memory import watched
from benchmarks.speed.workload import Inputs
from benchmarks.tiny import tiny_reward, write_chats
from offrl.core.storage.folder import Folder
from offrl.models.decoding.interface import EngineConfig, SamplingParams
from offrl.pipeline.job_file import load_job
from offrl.pipeline.run import planned
from offrl.pipeline.session import Session
from offrl.pipeline.stages.generate import Generate
from offrl.pipeline.stages.step import ShardTask, ShardWorker
from tests.support import tiny

_SHORT = {"train": 24, "generate": 16}
_LONG = {"train": 160, "generate": 80}
"""Dialogues. Enough that start-up is under a fifth of a two-worker run."""
_USUAL = 250


class _Stamped(ShardWorker):
    def __call__(self, tasks: Any) -> Any:
        """When its work began, once the model was loaded."""
        (done,) = super().__call__(tasks)
        return time.time() - done.seconds


def _stage(kind: str, job: dict[str, Any], model: str) -> dict[str, float]:
    """One stage as a job runs it. Everything before its first step or shard, and after its last, is start-up."""
    loaded = load_job(job)
    with planned(loaded, ()) as (data, plan, _), ExitStack() as stack:
        out, work, session = Folder.at(job["out"]), plan.trained()["tf"], Session.of(loaded)
        data.store()
        began, resources = time.time(), session.resources
        runner = stack.enter_context(session.runner(out))
        if kind == "train":
            work.run([work], resources, runner)
            seconds = work.seconds()
        else:
            step = Generate(Folder(model), (SamplingParams("beam", 5),))
            worker = partial(_Stamped, resources.device, EngineConfig(), [step])
            tasks = [[ShardTask(0, shard, out / "made")] for shard in work.spec.train]
            first = min(runner.pipe([(resources.pool, worker)], tasks))
            seconds = time.time() - first
        return {"seconds": seconds, "start-up": time.time() - began - seconds}


def _trial(
    inputs: Inputs, kind: str, dialogues: int, threads: int | None, batch: int, **compute: Any
) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as out:
        job = {
            "out": out,
            "data": inputs.data | {"limit": {"train": dialogues, "dev": 2, "test": 1}, "shard_size": 8},
            "model": str(inputs.model),
            "base": {"epochs": 1, "batch": batch},
            "methods": {},
            "compute": compute,
        }
        command = [sys.executable, "-m", __name__, json.dumps([kind, job, str(inputs.model)])]
        environment = os.environ | ({"OMP_NUM_THREADS": str(threads)} if threads else {})
        return json.loads(subprocess.check_output(command, env=environment).splitlines()[-1])


def under_ray(inputs: Inputs, repeats: int, spare_core: bool = False) -> dict[str, Any]:
    """With `spare_core`, both sides leave one core free, which Ray's own processes can then use."""
    threads = max(1, len(os.sched_getaffinity(0)) - 1) if spare_core else None
    found: dict[str, Any] = {kind: {"in-process": [], "ray": []} for kind in _SHORT}
    for kind, runners in found.items():
        for index in range(repeats):
            for runner in list(runners)[:: -1 if index % 2 else 1]:
                runners[runner].append(_trial(inputs, kind, _SHORT[kind], threads, 8, runner=runner, actors=1))
    return found


def two_workers(inputs: Inputs) -> dict[str, Any]:
    return {
        kind: [_trial(inputs, kind, size, 1, 16, runner="ray", workers=count, actors=count) for count in (1, 2)]
        for kind, size in _LONG.items()
    }


def ten_times() -> list[dict[str, float]]:
    """The whole job on Ray with a tiny model, in which offrl's own bookkeeping shows most."""
    found = []
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        model, reward = tiny.language_model(folder / "model"), tiny_reward(folder)
        for size in (_USUAL, 10 * _USUAL):
            job = {
                "out": str(folder / f"run-{size}"),
                "data": {"path": str(write_chats(folder / f"{size}.jsonl", size))},
                "model": str(model),
                "context": {"max_new_tokens": 8},
                "base": {"epochs": 1},
                "reward": reward,
                "methods": {"dt": {"epochs": 1}},
                "evaluate": {"top_k": 1, "perplexity": str(model)},
                "suggest": {"models": []},
            }
            (folder / "job.yaml").write_text(json.dumps(job))
            usage = watched([sys.executable, "-m", "offrl", "run", folder / "job.yaml"])
            stages = sum(json.loads(Path(job["out"], "results.json").read_text())["seconds"].values())
            found.append({"dialogues": size, "stage seconds": stages, **usage})
    return found


if __name__ == "__main__":
    from benchmarks.speed import scaling
    from offrl.models.hardware import tune_process

    tune_process(int(os.environ.get("OMP_NUM_THREADS") or len(os.sched_getaffinity(0))))
    print(json.dumps(scaling._stage(*json.loads(sys.argv[1]))))
