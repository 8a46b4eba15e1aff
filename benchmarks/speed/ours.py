"""offrl's side of each contest, built as a job builds it. Tokenising and packing are timed too."""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from benchmarks.speed.contender import Batch, Clock, Run, pairs_of, turns_of
from benchmarks.work import needed_operations, product_rate
from offrl.core.storage.folder import Folder
from offrl.core.storage.stage import StageFolder
from offrl.data.dialogue import Candidate, Dialogue, Example, Message
from offrl.data.shards import Shard, write_dialogues
from offrl.data.text.guard import Guard
from offrl.models.decoding.candidates import propose
from offrl.models.decoding.interface import EngineConfig, SamplingParams
from offrl.models.decoding.tree_decoder import TreeDecoder
from offrl.models.devices import DeviceSpec
from offrl.models.hardware import Hardware
from offrl.models.tokens.packing import pack
from offrl.pipeline.job import Job
from offrl.pipeline.resources import Role
from offrl.pipeline.runner import InProcess
from offrl.pipeline.session import Session
from offrl.pipeline.settings import prompt_format_of, rule_of
from offrl.pipeline.stages.train_spec import LanguageTask, TrainSpec
from offrl.pipeline.stages.train_worker import TrainWorker
from offrl.rewards.encoders import Encoder
from offrl.rewards.functions import RewardFunction
from offrl.rewards.scoring import Scorer
from offrl.training.backend import Optimisation
from offrl.training.checkpoints import Checkpoints
from offrl.training.dataset import Dataset
from offrl.training.methods.task import MethodTask
from offrl.training.rl.loop import RlLoop
from offrl.training.rl.rollout_pool import RolloutPool
from offrl.training.rl.watch import Watch
from offrl.training.rl.workers import GeneratorWorker, ScorerWorker
from offrl.training.sampled_softmax import VocabSampler
from offrl.training.trainer import Schedule, Trainer
from offrl.training.worker_group import WorkerGroup

_STEP = 4
_RATE = 1e-6
_OVERLAP = "benchmarks.speed.contender:overlap"
_ENCODER = "FacebookAI/roberta-large"


def _examples(batch: Batch) -> Iterator[Example]:
    for each in batch:
        dialogue = Dialogue(each["id"], tuple(Message(m["role"], m["content"]) for m in each["messages"]))
        candidates = (
            Candidate(turn["turn"], rank, reply["text"], tuple(reply["ids"]), bertscore=reply["score"])
            for turn in each["turns"]
            for rank, reply in enumerate(turn["replies"], -1)
        )
        yield Example(dialogue, tuple(candidates))


def _worker_and_spec(
    source: str, precision: str, kind: str, reward: str = "bertclick", **changes: Any
) -> tuple[TrainWorker, TrainSpec]:
    given = {"base": changes} if kind == "tf" else {"methods": {kind: changes}}
    compute = {"precision": precision, "runner": "in-process"}
    job = Job(out="unused", data={"path": "unused"}, reward={"kind": reward}, compute=compute, **given)
    method = LanguageTask(prompt_format_of(job), rule_of(job))
    spec = TrainSpec(kind, job.methods.get(kind, job.base), 0, source, method)
    return TrainWorker(Session.of(job).resources, WorkerGroup()), spec


def task_for(source: str, precision: str, kind: str, reward: str = "bertclick", **changes: Any) -> MethodTask:
    worker, spec = _worker_and_spec(source, precision, kind, reward, **changes)
    return worker.method_task(spec, source)


def _training(model: Path, precision: str, kind: str, **changes: Any) -> Run:
    task = task_for(str(model), precision, kind, **changes)
    learner, method = task.learner, task.method
    if kind == "dpo":
        method._cut = method.cut([])  # `prepare` wants shards, and this has only batches

    def run(batch: Batch, unit: str | None, clock: Clock) -> None:
        examples = list(_examples(batch))
        dialogues = [method.groups(example) for example in examples]
        if task.softmax_sample:
            dataset = Dataset.in_memory(dialogues)
            learner.vocab_sampler = VocabSampler(task.softmax_sample, task.model.vocabulary, dataset)
        units: float = len(batch) if kind == "tf" else sum(len(group) for groups in dialogues for group in groups)
        if unit == "operations":
            units = needed_operations(task.model.lm, pack([group for groups in dialogues for group in groups]))
        with clock.timing(units):
            for start in range(0, len(examples), _STEP):
                learner.step([method.groups(example) for example in examples[start : start + _STEP]], _RATE, 0)

    return run


def base(model: Path, precision: str) -> Run:
    return _training(model, precision, "tf")


def fine_tune(model: Path, precision: str) -> Run:
    return _training(model, precision, "tf_all")


def fine_tune_sampled(model: Path, precision: str) -> Run:
    return _training(model, precision, "tf_all", softmax_sample=4096)


def dpo(model: Path, precision: str) -> Run:
    return _training(model, precision, "dpo", gold=True)


def products(model: Path, precision: str) -> Run:
    def run(batch: Batch, mode: None, clock: Clock) -> None:
        clock.units, clock.seconds = product_rate(Hardware.detect(precision)), 1

    return run


def _decoding(model: Path, precision: str, search: str) -> Run:
    decoder = TreeDecoder(model, Hardware.detect(precision))

    def run(batch: Batch, mode: None, clock: Clock) -> None:
        with clock.timing(len(turns_of(batch))):
            propose(decoder, list(_examples(batch)), [SamplingParams(search, 5)])

    return run


def beam(model: Path, precision: str) -> Run:
    return _decoding(model, precision, "beam")


def sample(model: Path, precision: str) -> Run:
    return _decoding(model, precision, "sample")


def score(model: Path, precision: str) -> Run:
    def run(batch: Batch, mode: None, clock: Clock) -> None:
        scorer = Scorer(Encoder.named(_ENCODER), Hardware.detect(precision))  # a new one, so its cache is cold
        scorer.fast([("loads", "the weights")])
        if Hardware.detect(precision).dtype != torch.float32:
            scorer._exact([("loads", "the weights")])
        with clock.timing(len(pairs_of(batch))):
            scorer.pairs(pairs_of(batch), 0.6)

    return run


def grpo(model: Path, precision: str) -> Run:
    """A whole round: sampling, rewards, both sets of log-probabilities, one step, and the weight sync."""
    task = task_for(str(model), precision, "grpo", _OVERLAP, samples=8, kl=0.04, temperature=1.0)
    device = DeviceSpec(precision)
    actors = (
        lambda: GeneratorWorker(device, EngineConfig()),
        lambda: ScorerWorker(device, task.method.rule, Encoder.named(_ENCODER), [RewardFunction(_OVERLAP)]),
    )
    pool = RolloutPool(*(InProcess().actors(Role(1, 1), build).__enter__() for build in actors))

    def run(batch: Batch, mode: None, clock: Clock) -> None:
        with tempfile.TemporaryDirectory() as scratch:
            folder = Folder(scratch)
            task.train = [Shard(write_dialogues(folder, [e.dialogue for e in _examples(batch)]), len(batch), folder)]
            task.method.settings = task.method.settings.model_copy(update={"dialogues": len(batch)})
            # The first of two rounds, so that no validation follows it.
            schedule = Schedule("grpo", 2, len(batch), 0, Optimisation(_RATE), validate_every=2)
            checkpoints = Checkpoints(StageFolder("grpo", folder / "stage"), task.learner, {})
            trainer = Trainer(task.learner, schedule, checkpoints)
            start = [
                e.dialogue.answered(lambda turn: [Candidate(turn, 0, "Hello", bertscore=0, measures={_OVERLAP: 0})])
                for e in _examples(batch)
            ]
            loop = RlLoop(
                task, trainer, pool, SamplingParams("sample", 8), folder, Watch(task.method.rule, start, Guard())
            )
            loop.start()  # the sync before a job's first round is start-up
            with clock.timing(len(turns_of(batch))):
                loop.round(0)

    return run
