"""A job's hours and cost, from running a small sample of it on one device."""

import math
import os
import re
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from offrl.core.config.training import OnPolicy
from offrl.core.errors import UserError
from offrl.core.storage.folder import Folder
from offrl.core.storage.scratch import chat_scratch
from offrl.data.formats.names import Reader
from offrl.data.public import read_named
from offrl.models.hardware import tune_process
from offrl.pipeline.graph import Stage
from offrl.pipeline.job import Job, Regeneration, Selection
from offrl.pipeline.job_file import J, load_job, varied
from offrl.pipeline.ray.startup import SUBMISSION
from offrl.pipeline.recipes.generate import run_regeneration
from offrl.pipeline.run import JobSource, Plan, execute, module_folders, planned
from offrl.pipeline.runner import InProcess, Pool
from offrl.pipeline.session import trusting
from offrl.pipeline.stages.call import CallStage
from offrl.pipeline.stages.index import WRITTEN_TURNS
from offrl.pipeline.stages.map import MapStage
from offrl.pipeline.stages.track import Track
from offrl.pipeline.stages.train import TrainStage
from offrl.training.methods.quark import Quark
from offrl.training.methods.registry import spec_of
from offrl.training.methods.spec import Stages


def _device() -> str:
    return torch.cuda.get_device_name() if torch.cuda.is_available() else f"{torch.get_num_threads()}-core processor"


def _on_one_device(job: J) -> J:
    """The job in this process, and without vLLM, which would keep its memory from the later stages."""
    unset = dict.fromkeys(["workers", "actors", "scorers", "zero"]) | {"offload": False, "tensor_parallel": 1}
    unset |= {"sync": "store", "metrics": ()}
    own = {"runner": "in-process", "engine": "tree", "gpus": 0 if job.compute.gpus == 0 else None}
    return varied(job, {f"compute.{key}": value for key, value in (unset | own).items()}, "")


@dataclass(frozen=True)
class Estimate:
    """How long a job will take, scaled up from a timed sample."""

    seconds: dict[str, float]
    """On one device, by stage."""
    devices: int

    def describe(self, price: float | None) -> str:
        """Formats the estimate. `price` is for one device and one hour."""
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
    limits = job.data.limit.identity()
    small["data"]["limit"] = {name: min(count, limits.get(name, count)) for name, count in wanted.items()}
    small["candidates"] |= {"share": 0.5, "dev_share": None}
    small["suggest"]["macros"] = None  # a sample may hold no pick, and the ranker takes only minutes
    searches = {each.get("candidates", {}).get("search") for each in (small, *small["methods"].values())}
    predicts_clicks = any(spec_of(each).stages is Stages.CLICKS for each in job.methods.values())
    if "logs" in searches or job.has_word_baseline or predicts_clicks:
        small["reward"]["threshold"] = 0.0  # or so few dialogues might have no stock reply, and no bank
    trained = [small["base"], small["value"], *small["methods"].values(), small["selector"], small["tracker"]]
    for index, settings in enumerate(each for each in trained if isinstance(each, dict)):
        settings["clip"] += index  # or methods that differ only in their length would become one stage
        settings |= {key: 1 for key in ("epochs", "rounds") if key in settings}
        if "bins" in settings:  # a small sample may have no reply for the top bin
            settings |= {"bins": 2, "edges": "fixed", "threshold": -1e9}
    return Job(**small)


def _map_seconds(stage: MapStage, twin: MapStage) -> float:
    timed = twin.manifest()
    most = len(stage.step.keys) if isinstance(stage.step, Track) and stage.step.keys else math.inf
    return timed.seconds / max(1, min(most, timed.timed_dialogues)) * min(most, _size(stage.missing()))


def _index_seconds(twin: Stage, indexed: int) -> float:
    timed = twin.store.manifest()
    writing = timed["writing_seconds"] * min(WRITTEN_TURNS, indexed) / min(WRITTEN_TURNS, timed["turns"])
    return float((timed["seconds"] - timed["writing_seconds"]) * indexed / timed["turns"] + writing)


def _training_seconds(stage: TrainStage, twin: TrainStage) -> float:
    settings = stage.spec.settings
    if not settings:
        return 0.0
    (timed,) = twin.store.manifest()["history"]
    epochs = settings.epoch_count
    most = settings.dialogues if isinstance(settings, OnPolicy) else math.inf
    scale = min(most, _size(stage.spec.train)) / min(most, _size(twin.spec.train))
    growth = (epochs + 1) / 2 if isinstance(settings, Quark) and settings.pool == "grow" else 1
    validations = -(-epochs // settings.validate_every)
    validation = timed["review_seconds"] * _size(stage.spec.dev) / _size(twin.spec.dev)
    return float(timed["training_seconds"] * scale * epochs * growth + validation * validations)


def _of_training(whole: Plan, sample: Plan, turns: int) -> dict[str, float]:
    """The seconds of each stage that is left, from those of the same stage in the sample."""
    twins: dict[str, Any] = {stage.title: stage for stage in sample.graph.stages}
    seconds = {}
    for stage in whole.graph.stages:
        if stage.finished() or (isinstance(stage, CallStage) and not stage.key.startswith("index")):
            continue
        twin = twins[re.sub(r"\.seed\d+", "", stage.title)]
        if isinstance(stage, MapStage):
            seconds[stage.title] = _map_seconds(stage, twin)
        elif isinstance(stage, CallStage) and isinstance(whole.job, Job):
            seconds[stage.title] = _index_seconds(twin, min(turns, whole.job.suggest.turns))
        elif isinstance(stage, TrainStage):
            seconds[stage.title] = _training_seconds(stage, twin)
            if isinstance(stage.spec.settings, Quark):  # later rounds collect as the first did
                collecting = sum(seconds.get(each.title, 0) for each in stage.candidate_stages())
                seconds[stage.title] += collecting * (stage.spec.settings.rounds - 1)
    return seconds


class _Stamping(InProcess):
    """Notes when each shard of a dataset ends, and its turns."""

    def __init__(self) -> None:
        self.stamps: list[tuple[float, int]] = []

    def pipe(self, pools: Sequence[Pool], items: Sequence[Any]) -> Iterator[Any]:
        for shard in super().pipe(pools, items):
            self.stamps.append((time.monotonic(), shard.entry["counts"]["turns"]))
            yield shard


def _turns_to_answer(job: Regeneration) -> int:
    limits = job.data.limit.identity()
    dialogues: Counter[str | None] = Counter()
    turns = 0
    for split, dialogue in read_named(job.data, Reader(job.data, reject=lambda *_: None)):
        if dialogues[split or "train"] != limits.get(split or "train"):
            dialogues[split or "train"] += 1
            turns += len(dialogue.agent_turns)
    return turns


def _of_regeneration(job: Regeneration, folders: tuple[str, ...], out: str, dialogues: int) -> dict[str, float]:
    sample = varied(job, {"out": out, "data.limit": 2 * dialogues, "data.shard_size": dialogues}, "")
    runner = _Stamping()
    start = time.monotonic()
    run_regeneration(sample, folders, runner)
    timed = runner.stamps
    if len(timed) > 1:  # the first shard also loads the models
        start = timed.pop(0)[0]
    pace = (timed[-1][0] - start) / sum(turns for _, turns in timed)
    return {"generate and score": pace * _turns_to_answer(job)}


def estimate(source: JobSource, overrides: Sequence[str], dialogues: int) -> Estimate:
    job = load_job(source, overrides)
    if isinstance(job, Selection) or (isinstance(job, Job) and (job.sweep or job.search)):
        raise UserError(
            "Only a generating job, or a training job with no sweep or search, can be estimated. Try sweep={}."
        )
    if SUBMISSION in os.environ:
        from offrl.pipeline.ray.cluster import check_client

        check_client()
    devices = job.compute.gpus or 1
    job = _on_one_device(job)
    tune_process(torch.get_num_threads())  # or this process would be slower than the workers that it stands for
    with trusting(job), chat_scratch() as out:
        if isinstance(job, Regeneration):
            return Estimate(_of_regeneration(job, module_folders(source), out, dialogues), devices)
        small = _sampled(job, out, dialogues)
        folders = module_folders(source)
        with planned(job, folders) as (data, whole, _), planned(small, folders) as (small_data, _, session):
            with session.runner(Folder.at(out)) as runner:
                sample = execute(small, small_data, folders, {}, session, lambda: runner)
            return Estimate(_of_training(whole, sample, data.splits["train"].turns), devices)
