"""The stages that learn a job's guard, and that check each model for leaks."""

import time
from collections.abc import Sequence
from functools import partial
from itertools import islice

from offrl.core.storage.folder import Folder
from offrl.core.storage.stage import StageFolder, fingerprint, write_versioned
from offrl.core.versions import versioned
from offrl.data.guard_learning import MOST_DIALOGUES, learn_guard
from offrl.data.shards import Shard, examples_of
from offrl.data.text.guard import Guard
from offrl.evaluation.metrics.leaks import count_leaks, leak_probes
from offrl.models.devices import DeviceSpec
from offrl.models.sources import our_model
from offrl.pipeline.graph import Graph, Stage
from offrl.pipeline.job import Job
from offrl.pipeline.stages.call import CallStage
from offrl.pipeline.stages.ingest import Data
from offrl.pipeline.stages.step import model_folder
from offrl.suggest.guard_file import FILE, read_guard, stored_guard, write_guard

LEAKS = "leaks.json"


def _learn(train: Sequence[Shard], inherited: Guard | None, store: StageFolder, _: DeviceSpec) -> None:
    began = time.monotonic()
    guard = learn_guard(example.dialogue for example in islice(examples_of(train), MOST_DIALOGUES))
    write_guard(guard.plus(inherited) if inherited else guard, store.folder)
    store.publish([FILE], seconds=time.monotonic() - began)


def guard_of(graph: Graph, job: Job, data: Data) -> CallStage:
    """Adds the stage. A job that starts from one of our models keeps what that model was allowed to say."""
    parent = our_model(job.model)
    inherited = stored_guard(parent) if parent else None
    train = data.splits["train"]
    known = inherited and fingerprint(inherited.allowed, sorted(inherited.common or ()))
    identity = versioned("guard", [train.key, train.customers, known])
    work = partial(_learn, data.shards("train"), inherited)
    return graph.add("learn the guard", "guard", identity, partial(CallStage, needs=[], work=work))


def _check(
    model: StageFolder, index: Folder, guard: Folder, train: Sequence[Shard], store: StageFolder, device: DeviceSpec
) -> None:
    from offrl.suggest.index import ReplyIndex
    from offrl.suggest.pipeline import SuggestionPipeline

    began = time.monotonic()
    known = read_guard(guard)
    probes = leak_probes((example.dialogue for example in islice(examples_of(train), MOST_DIALOGUES)), known)
    counts = {"turns": 0, "written": 0, "shown": 0}
    if probes:
        with model_folder(model).on_disk() as path, index.on_disk() as index_path:
            counts = count_leaks(SuggestionPipeline(path, ReplyIndex.load(index_path), known, device.open()), probes)
    write_versioned(store.folder, LEAKS, {"counts": counts})
    store.publish([LEAKS], seconds=time.monotonic() - began)


def check_for_leaks(graph: Graph, data: Data, label: str, model: Stage, index: Stage, guard: Stage) -> CallStage:
    work = partial(_check, model.store, index.store.folder, guard.store.folder, data.shards("train"))
    build = partial(CallStage, needs=[index, guard], work=work)
    return graph.add(f"check {label} for leaks", "leaks", versioned("leaks", [index.key, guard.key]), build)
