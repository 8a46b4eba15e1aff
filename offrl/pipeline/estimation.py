"""A job's hours and cost, from running a small sample of it on one device."""

import math
import re
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from offrl.config.job import Job, Regeneration, Selection
from offrl.config.loading import load_job, varied
from offrl.config.methods import OnPolicy, Quark
from offrl.corpus.formats.names import Reader
from offrl.corpus.public import read_named
from offrl.distributed.resources import Role
from offrl.distributed.runner import InProcess
from offrl.errors import UserError
from offrl.pipeline.plan import Plan
from offrl.pipeline.preparing import JobSource, module_folders, prepared
from offrl.pipeline.regeneration import Regenerator
from offrl.pipeline.run import execute
from offrl.pipeline.session import Session
from offrl.pipeline.stages import Work
from offrl.pipeline.work import WRITTEN_TURNS, IndexWork, ShardWork, TrainWork


def _device() -> str:
    import torch

    return torch.cuda.get_device_name() if torch.cuda.is_available() else f"{torch.get_num_threads()}-core processor"


def _as_a_worker() -> None:
    """The sample runs in this process, which would otherwise be slower than the workers that it stands for."""
    import torch

    from offrl.models.hardware import tune_process

    tune_process(torch.get_num_threads())


def _one_device(job: Job | Regeneration) -> dict[str, Any]:
    """vLLM gives its memory back only when its process ends, so it cannot share one with the later stages."""
    unset = dict.fromkeys(["workers", "actors", "scorers", "zero"]) | {"offload": False, "tensor_parallel": 1}
    return {"runner": "in-process", "engine": "tree", "gpus": 0 if job.compute.gpus == 0 else None, **unset}


@dataclass(frozen=True)
class Estimate:
    seconds: dict[str, float]
    """On one device, by stage."""
    devices: int

    def describe(self, price: float | None) -> str:
        """`price` is for one device and one hour."""
        hours = sum(self.seconds.values()) / 3600
        lines = [f"{seconds / 3600:10.3f}  {title}" for title, seconds in self.seconds.items() if seconds >= 1.8]
        total = f"About {hours / self.devices:.3g} hours on {self.devices} such device(s), if they scale evenly"
        cost = [f"That is {hours:.3g} device-hours, which cost {hours * price:,.2f}."] if price is not None else []
        return "\n".join(
            [f"Hours on one {_device()}, with the tree decoder:", *lines, f"{total}, without start-up.", *cost]
        )


def _size(shards: Sequence[Any]) -> int:
    return int(sum(shard.size for shard in shards))


def _sampled(job: Job, out: str, dialogues: int) -> Job:
    small: dict[str, Any] = job.model_dump(mode="json") | {"out": out, "reuse": [], "seeds": None}
    wanted = {"train": 2 * dialogues, "dev": max(2, dialogues // 4), "test": dialogues}
    small["data"]["limit"] = {
        name: min(count, getattr(job.data.limit, name) or count) for name, count in wanted.items()
    }
    small["candidates"]["share"] = 0.5
    small["compute"] |= _one_device(job)
    if any(each.get("candidates", {}).get("search") == "logs" for each in (small, *small["methods"].values())):
        small["reward"]["threshold"] = 0.0  # or so few dialogues might have no stock reply
    trained = [small["base"], *small["methods"].values(), small["selector"], small["tracker"]]
    for index, settings in enumerate(each for each in trained if isinstance(each, dict)):
        settings["clip"] += index  # or methods that differ only in their length would become one stage
        settings |= {key: 1 for key in ("epochs", "rounds") if key in settings}
        if "bins" in settings:  # a small sample may have no reply for the top bin
            settings |= {"bins": 2, "edges": "fixed", "threshold": -1e9}
    return Job(**small)


def _scaled(work: Work, twin: Work, turns: int) -> float:
    """The seconds of `work`, from those of the same stage in the sample."""
    facts = twin.stage.manifest()
    if isinstance(work, ShardWork):
        most = len(getattr(work.step, "keys", ())) or math.inf  # a tracker may read only the first few
        return float(facts["seconds"] / max(1, min(most, facts["timed_dialogues"])) * min(most, _size(work.missing())))
    if isinstance(work, IndexWork):
        indexed, writing = min(work.turns, turns), facts["writing_seconds"]
        written = min(WRITTEN_TURNS, indexed) / min(WRITTEN_TURNS, facts["turns"])
        return float((facts["seconds"] - writing) * indexed / facts["turns"] + writing * written)
    assert isinstance(twin, TrainWork)
    if not work.settings:
        return 0.0
    settings, (epoch,) = work.settings, facts["history"]
    epochs = getattr(settings, "rounds", None) or settings.epochs
    most = settings.dialogues if isinstance(settings, OnPolicy) else math.inf
    growth = (epochs + 1) / 2 if isinstance(settings, Quark) and settings.pool == "grow" else 1
    training = epoch["training_seconds"] * min(most, _size(work.train)) / min(most, _size(twin.train)) * epochs * growth
    validation = epoch["review_seconds"] * _size(work.dev) / _size(twin.dev) * -(-epochs // settings.validate_every)
    return float(training + validation)


def _of_training(plan: Plan, sample: Plan) -> dict[str, float]:
    def twin(work: Work) -> Work:
        title = re.sub(r"\.seed\d+", "", work.stage.title)
        return next(each for each in sample.works if each.stage.title == title)

    seconds = {
        work.stage.title: _scaled(work, twin(work), plan.splits["train"].turns)
        for work in plan.works
        if not work.finished()
    }
    for label, work in plan.models.items():
        if isinstance(work.settings, Quark) and work.stage.title in seconds:  # later rounds collect as the first did
            collecting = sum(seconds.get(each.stage.title, 0) for each in plan.fed_by.get(label, []))
            seconds[work.stage.title] += collecting * (work.settings.rounds - 1)
    return seconds


def _of_regeneration(job: Regeneration, out: str, dialogues: int) -> dict[str, float]:
    limits = job.data.limit.identity()
    sizes: dict[str, list[int]] = {}
    for split, dialogue in read_named(job.data, Reader(job.data, reject=lambda *_: None)):
        tally = sizes.setdefault(split or "train", [0, 0])
        if tally[0] != limits.get(split or "train"):
            tally[:] = tally[0] + 1, tally[1] + len(dialogue.agent_turns)
    small: dict[str, Any] = job.model_dump(mode="json", exclude={"reward"}) | {"out": out}
    small["reward"] = job.reward.model_dump(mode="json", exclude_unset=True)
    small["data"] |= {"limit": 2 * dialogues, "shard_size": dialogues}
    small["compute"] |= _one_device(job)
    sample, stamps = load_job(small), []

    class Stamping(InProcess):
        def pipe(self, stages: Sequence[tuple[Role, Any]], items: Sequence[Any]) -> Any:
            for name, entry in super().pipe(stages, items):
                stamps.append((time.monotonic(), entry["counts"]["turns"]))
                yield name, entry

    assert isinstance(sample, Regeneration)
    began = time.monotonic()
    Regenerator(sample).run(Session.of(sample), Stamping())
    # The first shard also loads the models.
    start, timed = (stamps[0][0], stamps[1:]) if len(stamps) > 1 else (began, stamps)
    pace = (timed[-1][0] - start) / sum(turns for _, turns in timed)
    return {"generate and score": pace * sum(turns for _, turns in sizes.values())}


def estimate(source: JobSource, overrides: Sequence[str], dialogues: int) -> Estimate:
    job = load_job(source, overrides)
    if isinstance(job, Selection) or (isinstance(job, Job) and job.sweep):
        raise UserError("Only a generating job, or a training job without a sweep, can be estimated. Try sweep={}.")
    devices = job.compute.gpus or 1
    _as_a_worker()
    with tempfile.TemporaryDirectory(prefix="offrl-") as out:
        if isinstance(job, Regeneration):
            return Estimate(_of_regeneration(job, out, dialogues), devices)
        alone, folders = {f"compute.{key}": value for key, value in _one_device(job).items()}, module_folders(source)
        with (
            prepared(varied(job, alone, ""), folders) as whole,
            prepared(_sampled(job, out, dialogues), folders) as part,
        ):
            execute(part)
            assert isinstance(whole.plan, Plan)
            assert isinstance(part.plan, Plan)
            return Estimate(_of_training(whole.plan, part.plan), devices)
