"""Making a job small enough for a laptop while keeping its plan, with a note of each change."""

import json
import statistics
from dataclasses import replace
from itertools import islice, pairwise
from pathlib import Path
from typing import Any

import transformers

from offrl.core.config.loading import checked
from offrl.core.config.parts import Reward
from offrl.core.errors import UserError
from offrl.data.dataset import StoredCandidates
from offrl.data.dialogue import FIELDS, Dialogue
from offrl.data.formats.names import Reader
from offrl.data.public import read_named, schema_of
from offrl.models.decoding.interface import VLLM
from offrl.models.hardware import CPU
from offrl.models.metadata import ModelMetadata
from offrl.models.sources import our_model
from offrl.pipeline.job import AnyJob, Job, Regeneration, Selection
from offrl.pipeline.job_file import as_given
from offrl.pipeline.rehearsal.tiny_models import LAYERS, without_weights, write_tiny
from offrl.pipeline.resources import ResourcePlan, vllm_runs_on_cpu
from offrl.rewards.bertscore import BertScore
from offrl.rewards.encoders import Encoder

_DIALOGUES = {"train": 5, "dev": 1, "test": 2}
"""An odd number trains, so that two workers have unequal shares."""
_RATED_DIALOGUES = 13
_OUTCOME = "rehearsed outcome"
_MOST_MESSAGES = 8
_MOST_TOKENS = 4
_MOST_REPLIES = 2
_MOST_ROUNDS = 2
_EVERY_REPLY = -1e9
Settings = dict[str, Any]


class ScaledJob:
    """A scaled-down copy of a job, with notes on what was changed and what it cannot try."""

    def __init__(self, job: AnyJob, reward: Reward | None, resources: ResourcePlan, scratch: Path) -> None:
        self._real = job
        self._scratch = scratch
        self._settings: Settings = job.model_dump(mode="json") | {"out": str(scratch / "run")}
        if isinstance(job, Regeneration):
            self._settings = as_given(job) | {key: self._settings[key] for key in ("out", "compute")}
        self.scaled_down: list[str] = []
        self.not_tried = ["CUDA, NCCL, real GPU memory, and the network between nodes"]
        dialogues = self._sample_data()
        self._shrink_models()
        if reward:
            self._shrink_encoder(reward, dialogues)
        self._shorten_training()
        self._fit_compute(resources)
        self.job: AnyJob = checked(type(job), self._settings, "The rehearsal's job")

    def _sample_data(self) -> list[Dialogue]:
        data = self._real.data
        outcome = self._real.reward.outcome if isinstance(self._real, Job) else None
        counts = _DIALOGUES | {"train": _RATED_DIALOGUES} if outcome else _DIALOGUES
        wanted = sum(counts.values())
        reader = Reader(data, reject=(lambda *_: None) if isinstance(self._real, Regeneration) else None)
        answered = (dialogue for _, dialogue in read_named(data, reader) if dialogue.agent_turns)
        dialogues = [
            replace(each, messages=each.messages[: max(_MOST_MESSAGES, each.agent_turns[0] + 1)])
            for each in islice(answered, wanted)
        ]
        if not dialogues:
            raise UserError(f"{data.place} has no agent turn. Name the agent with data.agent=NAME.")
        folder = self._scratch / "chats"
        folder.mkdir()
        records = [each.as_dict() for each in (dialogues * wanted)[:wanted]]
        if outcome:
            for number, record in enumerate(records):
                record |= {"id": str(number), FIELDS: record.get(FIELDS, {}) | {_OUTCOME: number % 2}}
            self._settings["reward"]["outcome"] = {"field": _OUTCOME}
            self.not_tried.append("reading the outcomes; made-up ones stood in")
        lines = (json.dumps(record, default=str) + "\n" for record in records)
        for split, count in counts.items():
            (folder / f"{split}.jsonl").write_text("".join(islice(lines, count)))
        self._settings["data"] = {"path": str(folder), "shard_size": 3}
        self.scaled_down.append(f"the chats, to the first {_MOST_MESSAGES} messages of {len(dialogues)} dialogues")
        self.not_tried.append("reading the rest of the chats; `offrl inspect` does that")
        if any(map(StoredCandidates.at, data.paths)) and isinstance(self._real, Job):
            self.not_tried.append("the dataset's stored candidates; new ones were generated")
        if self._settings.get("tracker") and not self._settings["tracker"]["slots"]:
            self._settings["tracker"]["slots"] = schema_of(data)
        return dialogues

    def _tiny(self, name: str, key: str, loader: Any) -> str:
        source = without_weights(name, key, self._scratch / "configs")
        self.scaled_down.append(f"{key}, {name}, to {LAYERS} narrow random layers")
        return write_tiny(source, loader, self._scratch / "models" / key)

    def _shrink_models(self) -> None:
        settings = self._settings
        selects = isinstance(self._real, Selection)
        loader = transformers.AutoModel if selects else transformers.AutoModelForCausalLM
        settings["model"] = self._tiny(settings["model"], "model", loader)
        others = {
            "evaluate.perplexity": transformers.AutoModelForCausalLM,
            "reward.bleurt": transformers.AutoModelForSequenceClassification,
            "selector.model": transformers.AutoModel,
            "tracker.model": transformers.AutoModelForSeq2SeqLM,
        }
        for key, other_loader in others.items():
            parent, name = key.split(".")
            section = settings.get(parent)
            if isinstance(section, dict) and section.get(name) and not section.get("trained"):
                section[name] = self._tiny(section[name], key, other_loader)
        if isinstance(self._real, Regeneration) and our_model(settings["model"]):
            replace(ModelMetadata.read(Path(settings["model"])), guide=None).write(Path(settings["model"]))
        if isinstance(self._real, Job) and self._real.prompted:
            settings["teacher"] = None
            settings["evaluate"]["models"] = {}
            self.not_tried.append("the teacher and evaluate.models, and their memory")

    def _shrink_encoder(self, reward: Reward, dialogues: list[Dialogue]) -> None:
        """Swaps in a tiny encoder, and moves the threshold to the median of its scores."""
        layer = min(LAYERS, Encoder.of(reward).layer)
        encoder = Encoder(self._tiny(str(reward.encoder), "reward.encoder", transformers.AutoModel), layer, 0.0)
        texts = [message.content for dialogue in dialogues for message in dialogue.messages]
        threshold = min(0.99, statistics.median(BertScore(encoder, CPU)(list(pairwise([*texts, ""])))))
        scale = {"encoder": encoder.name, "layer": layer, "baseline": 0.0, "threshold": threshold}
        self._settings["reward"] = self._settings.get("reward", {}) | scale

    def _shorten_training(self) -> None:
        settings = self._settings
        _cap(settings.get("candidates"), count=_MOST_REPLIES)
        if isinstance(self._real, Regeneration):
            settings.setdefault("candidates", {}).setdefault("count", _MOST_REPLIES)
            settings.setdefault("context", {})["max_new_tokens"] = _MOST_TOKENS
            settings["max_unusable_share"] = 1
            self.scaled_down.append(f"replies, to {_MOST_REPLIES} of {_MOST_TOKENS} tokens")
            return
        if settings["sweep"] or settings.get("seeds") or settings.get("search"):
            self.not_tried.append("the sweep or search, and further seeds")
        settings |= {"sweep": {}, "reuse": []}
        for section in (settings.get(key) for key in ("base", "value", "training", "selector", "tracker")):
            _cap(section, epochs=1)
        if isinstance(self._real, Selection):
            _cap(settings["negatives"], train=1, test=1)
            self.scaled_down.append("training, to one epoch, with one wrong reply for each turn")
            return
        settings |= {"seeds": None, "search": None}
        settings["evaluate"]["replay"] = None
        settings["candidates"] |= {"share": 1, "dev_share": None}
        _cap(settings["context"], max_new_tokens=_MOST_TOKENS)
        _cap(settings["evaluate"], top_k=_MOST_REPLIES, ranked=_MOST_REPLIES, resamples=1000)
        usual = ["tf", *settings["methods"]] if settings["reward"]["encoder"] else []
        indexed = settings["suggest"]["models"]
        settings["suggest"]["models"] = (usual if indexed is None else indexed)[-1:]
        for method in settings["methods"].values():
            _shorten_method(method)
        self.scaled_down.append(f"training, to one epoch or {_MOST_ROUNDS} rounds, with filters that any reply passes")
        self.scaled_down.append(f"replies, to {_MOST_REPLIES} of {_MOST_TOKENS} tokens for each turn")

    def _fit_compute(self, resources: ResourcePlan) -> None:
        compute = self._settings["compute"]
        real = self._real.compute
        _cap(compute, workers=2, actors=2, scorers=2, readers=1)
        if isinstance(self._real, Regeneration):
            _cap(compute, gpus=2, actors=1, scorers=1)
        elif real.layout == "separate":
            compute["workers"] = min(2, resources.loop_learner.workers)
            compute["gpus"] = compute["workers"] + 2
            compute["actors"] = compute["actors"] or 2
        else:
            _cap(compute, gpus=2)
        if compute["gpus"] != real.gpus:
            self.scaled_down.append(f"{real.gpus} GPUs, to {compute['gpus']}")
        compute |= {"rehearsal": True, "zero": resources.zero, "metrics": []}
        if real.precision == "auto":
            compute["precision"] = "bf16"  # as on any GPU since 2020
        if real.tensor_parallel > 1:
            compute["tensor_parallel"] = 1
            self.not_tried.append("compute.tensor_parallel")
        if resources.engine == VLLM and not vllm_runs_on_cpu():
            compute["engine"] = "tree"
            self.not_tried.append("vLLM, which has no build for the CPU here; the tree decoder stood in for it")


def _cap(section: Any, **most: int) -> None:
    if not isinstance(section, dict):  # such as `base: none`
        return
    for key, limit in most.items():
        if section.get(key) is not None:
            section[key] = min(section[key], limit)


def _shorten_method(method: Settings) -> None:
    _cap(method, epochs=1, rounds=_MOST_ROUNDS, samples=_MOST_REPLIES, passes=2)
    _cap(method.get("candidates"), count=_MOST_REPLIES)
    _cap(method.get("collect"), count=_MOST_REPLIES)
    if "bins" in method:  # a random model may have no reply for the top bin
        method |= {"bins": 2, "edges": "fixed", "threshold": _EVERY_REPLY}
    if method["kind"] == "tf_top":
        method |= {"quantile": None, "threshold": _EVERY_REPLY}
    if "continuous" in method:  # or every reward might be 0, and no weight would change before a sync
        method["continuous"] = True
