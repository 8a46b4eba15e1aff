"""The main job's stages by their purpose, and the chains that generate and score replies."""

from dataclasses import asdict, dataclass, field
from typing import Any

from offrl.config.job import BASE, Job
from offrl.config.parts import Candidates
from offrl.corpus.dataset import StoredCandidates
from offrl.corpus.storing import Split
from offrl.errors import UserError
from offrl.generation.decoding import Decoding
from offrl.pipeline.settings import cleaning_of, decoding_of, rule_of
from offrl.pipeline.stages import Stages
from offrl.pipeline.steps import (
    Call,
    Gather,
    Generate,
    Measure,
    Recall,
    Score,
    Settle,
)
from offrl.pipeline.tracking import Tracking
from offrl.pipeline.work import IndexWork, ShardWork, TrainWork
from offrl.rewards.encoders import Encoder
from offrl.rewards.judges import Judge
from offrl.storage.stage import fingerprint


@dataclass(frozen=True)
class Suggesting:
    bank: IndexWork
    calibration: ShardWork
    held_out: ShardWork | None


@dataclass(kw_only=True)
class Plan(Stages):
    job: Job = field(kw_only=False)
    encoder: Encoder
    judges: list[Judge]
    """The reward's parts other than BERTScore."""
    metrics: list[Judge]
    missing: dict[str, str]
    """Why each metric that does not run cannot."""
    selector: TrainWork | None = None
    tracking: Tracking | None = None
    rankers: dict[str, ShardWork] = field(default_factory=dict)
    suggesting: dict[str, Suggesting] = field(default_factory=dict)
    repeats: dict[str, list[str]] = field(default_factory=dict)
    """For each method, its label under each seed."""
    fed_by: dict[str, list[ShardWork]] = field(default_factory=dict)
    """The stages that made each method's offline training rows."""
    versions: dict[str, Any] = field(default_factory=dict)
    """Of the encoder and of each judge."""

    def key(self, judges: list[Judge]) -> dict[str, Any]:
        return {judge.name: self.versions[judge.name] for judge in judges}

    def scored(self, title: str, work: ShardWork, with_encoder: bool = True, judged: bool = True) -> ShardWork:
        job = self.job
        if with_encoder:
            work = self.shards(title, Score(self.encoder), self.versions["encoder"], work)
            if job.compute.precision != "fp32":
                work = self.shards(title, Settle(self.encoder, job.reward.threshold), [job.reward.threshold], work)
        called = self.judges and judged
        return self.shards(title, Call(tuple(self.judges)), [self.key(self.judges)], work) if called else work

    def measured(self, title: str, work: ShardWork) -> ShardWork:
        return self.shards(title, Measure(tuple(self.metrics)), [self.key(self.metrics)], self.scored(title, work))

    def generated(self, title: str, model: TrainWork, decodings: tuple[Decoding, ...], split: Split) -> ShardWork:
        identity = [model.stage.key, list(map(asdict, decodings)), self.job.compute.engine]
        return self.shards(title, Generate(model.stage, decodings), identity, self.stored(split))

    def candidates(self, name: str, wanted: Candidates, clicks: bool = False) -> ShardWork:
        """With their reward, or with `clicks` only their BERTScore."""
        if wanted.search == "logs":
            return self._gathered(name, wanted.count, clicks)
        title = f"{wanted.count} {wanted.search}s a turn for {name}"
        if dataset := StoredCandidates.at(self.job.data.path) if self.job.data.path else None:
            return self._recalled(name, wanted, dataset.manifest(), clicks)
        decodings = (decoding_of(wanted, self.job.seed),)
        generated = self.generated(title, self.models[BASE], decodings, self.samples[name])
        return self.scored(title, generated, clicks or rule_of(self.job).needs_encoder, not clicks)

    def _recalled(self, name: str, wanted: Candidates, made: dict[str, Any], clicks: bool) -> ShardWork:
        """A dataset's scores stand if this job would compute the same ones."""
        job, title, encoder = self.job, f"{wanted.count} stored candidates a turn for {name}", made["encoder"]
        if wanted.count > made["settings"]["count"]:
            held = made["settings"]["count"]
            raise UserError(f"{job.data.path} holds {held} candidates a turn. Set candidates.count to at most that.")
        work = self.shards(title, Recall(wanted.count), [wanted.count], self.stored(self.samples[name]))
        same = [fingerprint(self.versions["encoder"][0]), *self.versions["encoder"][1:]] == [
            encoder[key] for key in ("fingerprint", "layer", "baseline")
        ]
        needed = clicks or rule_of(job).needs_encoder
        if not needed or not same or cleaning_of(job):
            return self.scored(title, work, needed, not clicks)
        return self._settled(title, work, clicks)

    def _gathered(self, name: str, count: int, clicks: bool) -> ShardWork:
        title, train = f"{count} stock replies a turn for {name}", self.samples["train"]
        step = Gather(self.encoder, tuple(self.stored(train)), self.job.reward.threshold, count)
        identity = [self.versions["encoder"], train.key, step.threshold, count]
        return self._settled(title, self.shards(title, step, identity, self.stored(self.samples[name])), clicks)

    def _settled(self, title: str, work: ShardWork, clicks: bool) -> ShardWork:
        """For candidates that come with their BERTScore."""
        settle = Settle(self.encoder, self.job.reward.threshold)
        settled = self.shards(title, settle, [settle.threshold, self.versions["encoder"]], work)
        return self.scored(title, settled, False, not clicks)
