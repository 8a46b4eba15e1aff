"""Scoring a dataset's shards. Each score is stored with its version, so a new one is added to what is there."""

from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from offrl.core.storage.folder import Folder
from offrl.core.storage.stage import fingerprint
from offrl.data.dataset import BERTSCORE_ALONE, StoredCandidates
from offrl.data.dialogue import Example
from offrl.data.text.guard import Guard
from offrl.evaluation.metrics.dataset_health import Glance, glance_at
from offrl.models.devices import DeviceSpec
from offrl.pipeline.stages.dataset_manifest import UNSCORED
from offrl.rewards.encoders import Encoder
from offrl.rewards.reply_metric import MetricSet, ReplyMetric

_GIVEN = "given"
"""The version of a score that came with imported replies."""


@dataclass(frozen=True)
class DatasetScoring:
    """The scores that a job asks of a dataset."""

    encoder: Encoder | None = None
    threshold: float = 0.0
    rewards: tuple[ReplyMetric, ...] = ()
    versions: dict[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, encoder: Encoder | None, threshold: float, rewards: list[ReplyMetric]) -> "DatasetScoring":
        versions = {reward.name: fingerprint(reward.version()) for reward in rewards}
        return cls(encoder, threshold, tuple(rewards), (BERTSCORE_ALONE if encoder else {}) | versions)


@dataclass(frozen=True)
class ScoredShard:
    """What a scorer says of a shard that it has written."""

    name: str
    entry: dict[str, Any]
    glance: Glance


class ShardScorer:
    """Gives each shard the scores that it lacks."""

    def __init__(self, out: Folder, scoring: DatasetScoring, device: DeviceSpec, guard: Guard | None) -> None:
        """`guard` is that of the model that wrote the replies, if it is one of ours."""
        self._dataset = StoredCandidates(out)
        self._scoring = scoring
        self._hardware = device.open()
        self._guard = guard
        self._opened: dict[str, MetricSet] = {}

    @cached_property
    def _bertscore(self) -> Any:
        from offrl.rewards.scoring import Scorer

        assert self._scoring.encoder
        return Scorer(self._scoring.encoder, self._hardware)

    def _rewarded(self, reward: ReplyMetric, examples: list[Example]) -> list[Example]:
        if reward.name not in self._opened:
            with ExitStack() as stack:
                self._opened[reward.name] = MetricSet([reward], self._hardware, stack)
        return self._opened[reward.name](examples)

    def __call__(self, name: str) -> ScoredShard:
        dataset = self._dataset
        out = dataset.folder
        wanted = self._scoring.versions
        is_new = not out.has(f"candidates/{name}")
        examples = (dataset.shard(name).only(out / UNSCORED) if is_new else dataset.shard(name)).read()
        given = {score: _GIVEN for example in examples for c in example.candidates for score in c.measures}
        held = given if is_new else dataset.scores(name)
        missing = {score for score, version in wanted.items() if held.get(score) != version}
        if "bertscore" in missing:
            examples = self._bertscore.score_clicks(examples, self._scoring.threshold)
        for reward in self._scoring.rewards:
            if reward.name in missing:
                examples = self._rewarded(reward, examples)
        if is_new or missing:
            dataset.write(name, examples, held | wanted)
        (out / UNSCORED).remove(name)
        return ScoredShard(name, dataset.entry(name, examples), glance_at(examples, self._guard))
