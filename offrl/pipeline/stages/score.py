"""Steps that give replies their numbers: BERTScore, the other parts of the reward, and metrics."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar

from offrl.core.config.parts import Reward
from offrl.core.errors import MetricUnavailable, UserError
from offrl.core.versions import versioned
from offrl.data.dialogue import ASSISTANT, USER, Example
from offrl.data.shards import examples_of
from offrl.evaluation.metrics.catalogue import OVERLAPS, SETTINGS, Perplexity, optional_metrics
from offrl.models.sources import anchored, model_identity
from offrl.pipeline.graph import Graph, Stage
from offrl.pipeline.job import Job
from offrl.pipeline.settings import rule_for
from offrl.pipeline.stages.map import MapStage, add_map
from offrl.pipeline.stages.step import Step, Transform, Worker
from offrl.rewards.bleurt import Bleurt
from offrl.rewards.encoders import Encoder
from offrl.rewards.functions import RewardFunction
from offrl.rewards.judge import JudgeReward
from offrl.rewards.reply_metric import MetricSet, ReplyMetric
from offrl.rewards.rule import is_unrated
from offrl.rewards.strict_click import Consistency

_JUDGE_IS_A_PARTY = (
    "The judge's ratings are what the models were trained on, so a higher `reward` may only mean that a model pleases "
    "it."
)


@dataclass(frozen=True)
class Score(Step):
    """BERTScore, in the hardware's precision."""

    name: ClassVar[str] = "score"
    reuses_texts: ClassVar[bool] = True
    encoder: Encoder

    def open(self, worker: Worker) -> Transform:
        from offrl.rewards.scoring import Scorer

        scorer = Scorer(self.encoder, worker.hardware)
        scorer.fast([])  # loads it now, outside the stage's time
        return scorer.score


@dataclass(frozen=True)
class Rescore(Step):
    """BERTScore again, in fp32, for what bf16 put near the threshold. Apart, so a new threshold scores little."""

    name: ClassVar[str] = "settle"
    verb: ClassVar[str] = "rescore"
    reuses_texts: ClassVar[bool] = True
    encoder: Encoder
    threshold: float

    def changes_nothing(self, any_approximate: bool) -> bool:
        return not any_approximate

    def open(self, worker: Worker) -> Transform:
        from offrl.rewards.scoring import Scorer

        return partial(Scorer(self.encoder, worker.hardware).rescore, threshold=self.threshold)


@dataclass(frozen=True)
class ApplyRewards(Step):
    """The parts of the reward other than BERTScore."""

    name: ClassVar[str] = "call"
    verb: ClassVar[str] = "reward"
    rewards: tuple[ReplyMetric, ...]

    def open(self, worker: Worker) -> Transform:
        return MetricSet(self.rewards, worker.hardware, worker.stack)


@dataclass(frozen=True)
class Measure(Step):
    """The metrics that are no part of the reward."""

    name: ClassVar[str] = "measure"
    metrics: tuple[ReplyMetric, ...]

    def open(self, worker: Worker) -> list[MetricSet]:
        opened = []
        for metric in self.metrics:
            try:
                opened.append(MetricSet([metric], worker.hardware, worker.stack, gold=False))
            except UserError as error:
                raise MetricUnavailable(metric.name, str(error)) from error
        return opened

    def apply(self, opened: list[MetricSet], examples: list[Example]) -> list[Example]:
        for metric in opened:
            examples = metric(examples)
        return examples


def reward_parts(reward: Reward, roles: tuple[str, ...], folders: tuple[str, ...]) -> list[ReplyMetric]:
    """The parts of a reward other than BERTScore and a selector. A judge is sent the messages of `roles`."""
    functions = rule_for(reward).functions
    parts: list[ReplyMetric] = [RewardFunction.named(name, folders, reward.concurrency) for name in functions]
    if reward.judge:
        parts.append(JudgeReward(**reward.judge.model_dump(), concurrency=reward.concurrency, roles=roles))
    if "strict_click" in reward.kind:
        parts.append(Consistency())
    if reward.bleurt and "bleurt" in reward.kind:
        parts.append(Bleurt(anchored(reward.bleurt)))
    return parts


class Scoring:
    """A job's encoder, reward functions and metrics. Its methods add the stages that apply them."""

    def __init__(self, graph: Graph, job: Job, folders: tuple[str, ...], missing: dict[str, str]) -> None:
        """`folders` may hold the modules of reward functions. `missing` has the metrics that cannot run."""
        self._graph = graph
        self._job = job
        reward = job.reward
        self.any_encoder = Encoder.of(reward) if reward.encoder else None
        self.rewards = reward_parts(reward, (USER, ASSISTANT, *job.context.include), folders)
        """The reward's parts other than BERTScore."""
        self.reward_stages: list[Stage] = []
        """What must be trained before the reward can be computed."""
        self.metrics: list[ReplyMetric] = [*OVERLAPS]
        self.missing: dict[str, str] = {}
        for name, metric in optional_metrics(job.evaluate.perplexity, job.reward.bleurt).items():
            if name in reward.kind:
                continue
            if metric and name not in missing:
                self.metrics.append(metric)
            else:
                self.missing[name] = missing.get(name, f"{SETTINGS[name]} names no model for it.")
        self.versions: dict[str, Any] = {each.name: self._version(each) for each in [*self.rewards, *self.metrics]}
        self.versions["encoder"] = None
        if encoder := self.any_encoder:
            version = versioned("bertscore", model_identity(graph.revisions.identity(encoder.name)))
            self.versions["encoder"] = [version, encoder.layer, encoder.baseline]

    @property
    def encoder(self) -> Encoder:
        if not self.any_encoder:
            raise UserError(
                "reward.encoder: `click`, stock replies, a selector, the word baseline and `suggest.models` all "
                "need one. Leave those out, or name an encoder."
            )
        return self.any_encoder

    def _version(self, metric: ReplyMetric) -> Any:
        if isinstance(metric, Perplexity | Bleurt):
            return replace(metric, source=self._graph.revisions.identity(metric.source)).version()
        return metric.version()

    def add_learned_reward(self, reward: ReplyMetric, needs: Sequence[Stage]) -> None:
        self.versions[reward.name] = reward.version()
        if reward.name in self._job.reward.kind:
            self.rewards.append(reward)
            self.reward_stages += needs

    def reward_models(self) -> dict[str, str]:
        """The reward's models, by the key that names each."""
        models = {SETTINGS[each.name]: each.source for each in self.rewards if isinstance(each, Bleurt)}
        return ({"reward.encoder": self.any_encoder.name} if self.any_encoder else {}) | models

    def metric_models(self) -> dict[str, str]:
        return {each.name: each.source for each in self.metrics if isinstance(each, Perplexity | Bleurt)}

    def warnings(self) -> list[str]:
        """What a finished job's report must say of its judge."""
        if not self._job.reward.judge:
            return []
        verdict = "by BERTClick, in which the judge has no part" if self.any_encoder else "the judge's own"
        found = [f"{_JUDGE_IS_A_PARTY} The verdict is {verdict}."] if self._job.methods else []
        stages = [
            each for each in self._graph.stages if isinstance(each, MapStage) and isinstance(each.step, ApplyRewards)
        ]
        counts = Counter(is_unrated(c) for stage in stages for e in examples_of(stage.outputs) for c in e.candidates)
        if counts[True]:
            found.append(
                f"The judge gave no rating to {counts[True]:,} of {counts.total():,} replies, which count as 0."
            )
        return found

    def identity(self, metrics: Sequence[ReplyMetric]) -> dict[str, Any]:
        return {metric.name: self.versions[metric.name] for metric in metrics}

    def with_bertscore(self, title: str, replies: MapStage) -> MapStage:
        threshold = self._job.reward.threshold
        scored = add_map(self._graph, title, Score(self.encoder), self.versions["encoder"], replies)
        if self._job.compute.precision == "fp32":
            return scored
        return add_map(self._graph, title, Rescore(self.encoder, threshold), [threshold], scored)

    def with_close_calls_rescored(self, title: str, replies: MapStage) -> MapStage:
        """Rescores close calls among replies that come with their BERTScore."""
        step = Rescore(self.encoder, self._job.reward.threshold)
        return add_map(self._graph, title, step, [step.threshold, self.versions["encoder"]], replies)

    def with_rewards(self, title: str, replies: MapStage) -> MapStage:
        if not self.rewards:
            return replies
        step = ApplyRewards(tuple(self.rewards))
        return add_map(self._graph, title, step, [self.identity(self.rewards)], replies, self.reward_stages)

    def scored(self, title: str, replies: MapStage) -> MapStage:
        return self.with_rewards(title, self.with_bertscore(title, replies) if self.any_encoder else replies)

    def measured(self, title: str, replies: MapStage) -> MapStage:
        step = Measure(tuple(self.metrics))
        return add_map(self._graph, title, step, [self.identity(self.metrics)], self.scored(title, replies))
