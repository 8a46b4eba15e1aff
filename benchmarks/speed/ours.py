"""offrl's side of each contest, built as a job builds it. Tokenising and packing are timed too."""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from benchmarks.speed.contender import Batch, Clock, Run, pairs_of, turns_of
from benchmarks.work import needed_operations, product_rate
from offrl.config.job import Job
from offrl.corpus.dialogue import Candidate, Dialogue, Example, Message
from offrl.corpus.shards import Shard, write_dialogues
from offrl.distributed.resources import Role
from offrl.distributed.runner import InProcess
from offrl.generation.candidates import propose
from offrl.generation.decoding import Decoding, Engine
from offrl.generation.tree_decoder import TreeDecoder
from offrl.methods.course import OfflineCourse
from offrl.models.card import Card
from offrl.models.devices import DeviceSpec
from offrl.models.hardware import Hardware
from offrl.online.actors import GeneratorActor, ScorerActor
from offrl.online.courses import OnPolicyCourse
from offrl.online.crew import Crew
from offrl.pipeline.fitting import Fitting
from offrl.pipeline.work import TrainWork
from offrl.rewards.encoders import Encoder
from offrl.rewards.functions import RewardFunction
from offrl.rewards.scoring import Scorer
from offrl.storage.folder import Folder
from offrl.storage.stage import Stage
from offrl.tokens.packing import pack
from offrl.training.dataset import Dataset
from offrl.training.learner import Learner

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


def learner_for(
    source: str, precision: str, kind: str, reward: str = "bertclick", **changes: Any
) -> tuple[Learner, Any]:
    given = {"base": changes} if kind == "tf" else {"methods": {kind: changes}}
    job = Job(out="unused", data={"path": "unused"}, reward={"kind": reward}, compute={"precision": precision}, **given)
    work = TrainWork(Stage(kind, Folder("unused")), kind, job.methods.get(kind, job.base), 0, [], [])
    return Fitting(job, 0, DeviceSpec(precision)).learner(work, source)


def _training(model: Path, precision: str, kind: str, **changes: Any) -> Run:
    learner, method = learner_for(str(model), precision, kind, **changes)

    def run(batch: Batch, unit: str | None, clock: Clock) -> None:
        examples = list(_examples(batch))
        dialogues = [method.turns(example) for example in examples]
        method.sample_columns(learner, Dataset.in_memory(dialogues))
        units: float = len(batch) if kind == "tf" else sum(len(turn) for turns in dialogues for turn in turns)
        if unit == "operations":
            units = needed_operations(method.model.lm, pack([turn for turns in dialogues for turn in turns]))
        with clock.timing(units):
            for start in range(0, len(examples), _STEP):
                learner.step([method.turns(example) for example in examples[start : start + _STEP]], _RATE, 0)

    return run


def base(model: Path, precision: str) -> Run:
    return _training(model, precision, "tf")


def fine_tune(model: Path, precision: str) -> Run:
    return _training(model, precision, "tf_all")


def fine_tune_sampled(model: Path, precision: str) -> Run:
    return _training(model, precision, "tf_all", softmax_sample=4096)


def dpo(model: Path, precision: str) -> Run:
    return _training(model, precision, "dpo")


def products(model: Path, precision: str) -> Run:
    def run(batch: Batch, mode: None, clock: Clock) -> None:
        clock.units, clock.seconds = product_rate(Hardware.detect(precision)), 1

    return run


def _decoding(model: Path, precision: str, search: str) -> Run:
    decoder = TreeDecoder(model, Hardware.detect(precision))

    def run(batch: Batch, mode: None, clock: Clock) -> None:
        with clock.timing(len(turns_of(batch))):
            propose(decoder, list(_examples(batch)), [Decoding(search, 5)])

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
    learner, method = learner_for(str(model), precision, "grpo", _OVERLAP)
    actors = (
        lambda: GeneratorActor(DeviceSpec(precision), Engine()),
        lambda: ScorerActor(DeviceSpec(precision), method.rule, Encoder.named(_ENCODER), [RewardFunction(_OVERLAP)]),
    )
    crew = Crew(*(InProcess().actors(Role(1, 1), build).__enter__() for build in actors))

    def run(batch: Batch, mode: None, clock: Clock) -> None:
        with tempfile.TemporaryDirectory() as scratch:
            folder = Folder(scratch)
            shards = [Shard(write_dialogues(folder, [e.dialogue for e in _examples(batch)]), len(batch), folder)]
            parts = (method, learner, shards, shards, Card("grpo", method.renderer.markup))
            course: OfflineCourse = OnPolicyCourse(*parts, crew, folder, 0, Decoding("sample", 8))
            course.begin_round()  # the sync before a job's first round is start-up
            with clock.timing(len(turns_of(batch))):
                dataset = course.dataset(0)
                course.review(learner.step(learner.share(dataset, list(dataset.places())), _RATE, 0), validate=False)

    return run
