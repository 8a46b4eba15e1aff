"""The memory of four ZeRO-3 workers on this machine, beside the model's size and the rehearsal's plan."""

import json
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import psutil
import transformers

from offrl.core.config.parts import Compute
from offrl.core.storage.folder import Folder
from offrl.models.devices import DeviceSpec
from offrl.models.hardware import CPU, release_memory
from offrl.models.language_model import LanguageModel
from offrl.pipeline.job_file import load_job
from offrl.pipeline.ray.startup import embedded
from offrl.pipeline.rehearsal.memory_plan import GB, MemoryPlan, ModelShape
from offrl.pipeline.resources import Role
from tests.support import tiny
from tests.support.steps import PROMPT_FORMAT, dataset_of, scored_shard, task_of

_WORKERS = 4
_SIZES = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 16, "num_attention_heads": 8}
_KINDS = {"lora": {"lora": {}}, "whole": {}}


def _private() -> int:
    """Pages mapped from files are the node's cache, which all its processes share and the kernel can take back."""
    memory = psutil.Process().memory_info()
    return memory.rss - memory.shared


@contextmanager
def _peak() -> Iterator[list[int]]:
    samples = [_private()]
    done = threading.Event()

    def watch() -> None:
        while not done.wait(0.002):
            samples.append(_private())

    threading.Thread(target=watch, daemon=True).start()
    yield samples
    done.set()


def _measure(folder: Path, shard: Any, group: Any) -> None:
    build = partial(task_of, kind="tf_all", shard=shard, compute={"zero": 3}, group=group)
    build(folder / "small", lora={}).learner.backend.close()  # so that imports do not count
    found = {}
    kept = []
    for name, settings in _KINDS.items():
        release_memory()
        with _peak() as samples:
            task = build(folder / "large", **settings)
        dataset = dataset_of(task)
        task.learner.step(task.learner.share(dataset, list(dataset.indices())), 0, 0)
        release_memory()
        found[name] = {"loading": max(samples) - samples[0], "after a step": _private() - samples[0]}
        kept.append(task)
    every = group.gather(found)
    if group.is_first:
        (folder / "found.json").write_text(json.dumps(every))


def sharded_memory() -> dict[str, Any]:
    """In bytes and in fp32, for the worker that took most."""
    from offrl.pipeline.ray.on_ray import OnRay
    from offrl.pipeline.ray.relay import relay

    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        small = LanguageModel.load(
            tiny.exported(tiny.language_model(folder / "a", "llama"), folder / "small"), PROMPT_FORMAT, CPU
        )
        config = transformers.LlamaConfig(vocab_size=small.vocabulary, **_SIZES)
        transformers.LlamaForCausalLM(config).save_pretrained(folder / "large")
        small.tokenizer.save_pretrained(folder / "large")
        work = partial(_measure, folder, scored_shard(folder, small.renderer, _WORKERS))
        with embedded(_WORKERS, 0), relay() as mailbox:
            runner = OnRay(mailbox, Folder.at(folder / "ray"), DeviceSpec("fp32"), Compute())
            runner.train(Role(_WORKERS, 1), work)
            runner.close()
        workers = json.loads((folder / "found.json").read_text())
    shape = ModelShape(config)
    found: dict[str, Any] = {"model": 4 * shape.weights}
    for name, settings in _KINDS.items():
        compute = {"gpus": _WORKERS, "zero": 3, "precision": "fp32"}
        job = load_job({"out": "unused", "data": {"path": "unused"}, "base": settings, "compute": compute})
        planned = MemoryPlan(job, shape, 0, 0, GB, 1).learner_state(job.base, _WORKERS)
        found[name] = {key: max(each[name][key] for each in workers) for key in workers[0][name]} | {"planned": planned}
    return found
