"""The training stage of each kind of model: what it trains on, and what its fingerprint covers."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

from offrl.core.config.labels import BASE, SELECTOR
from offrl.core.config.selection import SelectorTraining
from offrl.core.config.training import Training
from offrl.core.errors import UserError
from offrl.core.versions import versioned
from offrl.data.shards import Shard
from offrl.models.sources import anchored, model_identity
from offrl.models.tokens.truncation import Strategy
from offrl.pipeline.graph import Graph, Stage
from offrl.pipeline.job import Job
from offrl.pipeline.settings import prompt_format_of, rule_of
from offrl.pipeline.stages.candidates import CandidateSource
from offrl.pipeline.stages.ingest import Data
from offrl.pipeline.stages.map import MapStage
from offrl.pipeline.stages.train import TrainStage
from offrl.pipeline.stages.train_spec import LanguageTask, RolloutSpec, TrainSpec
from offrl.training.encoder_task import EncoderObjective
from offrl.training.methods.registry import METHODS, spec_of
from offrl.training.methods.spec import Stages


def add_training(
    graph: Graph, label: str, spec: TrainSpec, identity: Any, needs: list[Stage], candidates: MapStage | None = None
) -> TrainStage:
    build = partial(TrainStage, needs=needs, spec=spec, candidates=candidates)
    version = METHODS[spec.kind].version if spec.kind in METHODS else None
    return graph.add(f"train {label}", spec.kind, versioned(spec.kind, identity, version), build)


def train_base(graph: Graph, job: Job, data: Data) -> TrainStage:
    identity = [model_identity(graph.revisions.identity(job.model)), job.context.identity()]
    if job.grounding.fields or job.grounding.retrieves:  # they add markers
        identity.append(list(prompt_format_of(job).roles))
    if job.base:
        identity += [job.base.identity(), job.seed, data.splits["train"].key, data.splits["dev"].key]
    task = LanguageTask(prompt_format_of(job), rule_of(job))
    spec = TrainSpec(BASE, job.base, job.seed, anchored(job.model), task, data.shards("train"), data.shards("dev"))
    return add_training(graph, BASE, spec, identity, [])


def train_on_gold(source: CandidateSource, label: str, settings: Training, seed: int) -> TrainStage:
    """Adds a method that learns the agents' replies, which `candidates.share` does not limit."""
    data = source.data
    identity = [source.base.key, settings.identity(), seed, data.splits["train"].key, data.splits["dev"].key]
    task = LanguageTask(prompt_format_of(source.job), rule_of(source.job))
    kind = spec_of(settings).kind
    spec = TrainSpec(kind, settings, seed, source.base.store, task, data.shards("train"), data.shards("dev"))
    return add_training(source.graph, label, spec, identity, [source.base])


def _candidates(source: CandidateSource, label: str, settings: Any, splits: Sequence[str]) -> list[MapStage]:
    """The scored candidates of each split. None if the method takes only rollouts, or only logged suggestions."""
    stages = spec_of(settings).stages
    if stages is Stages.ROLLOUTS:
        return []
    wanted = source.job.candidates.but(settings.candidates)
    if not wanted.count and not source.data.samples["train"].logged:
        raise UserError(f"methods.{label}: candidates.count is 0, and the data holds no logged suggestions.")
    scored = source.written_with_bertscore if stages is Stages.CLICKS else source.with_rewards
    return [scored(split, wanted) for split in splits] if wanted.count else []


def train_on_replies(source: CandidateSource, label: str, settings: Any, seed: int) -> TrainStage:
    """Adds a method whose reward is a reply's own."""
    job = source.job
    data = source.data
    scoring = source.scoring
    record = spec_of(settings)
    sampling = record.method.rollout_sampling(settings, job.candidates, seed)
    if sampling and not all(sample.turns for sample in data.samples.values()):
        raise UserError(f"methods.{label}: the sampled dialogues have no gold reply to score. Raise candidates.share.")
    # In the actor loop, a method validates on its own replies.
    scored = _candidates(source, label, settings, ["train"] if sampling else ["train", "dev"])
    identity = [
        source.base.key,
        settings.identity("candidates", "collect"),  # what those two resolve to follows
        seed,
        [sample.key for sample in data.samples.values()],
        job.reward.identity("encoder", "bleurt", "outcome", "judge", "concurrency"),
        scoring.versions["encoder"],
        scoring.identity(scoring.rewards),
        sampling.identity() if sampling else None,
        *record.method.code_identity(settings),
        *(stage.key for stage in scored[:1]),
    ]
    if rule_of(job).has_own_scale:
        identity.append("own scale")
    needs: list[Stage] = [source.base, *scoring.reward_stages, *scored]
    rollouts = None
    if sampling:
        start = source.on_dev(BASE, source.base)
        guard = source.guard
        rollouts = RolloutSpec(sampling, scoring.any_encoder, tuple(scoring.rewards), start.outputs, guard.store.folder)
        needs += [start, guard]
    task = LanguageTask(prompt_format_of(job), rule_of(job), rollouts)
    if record.stages is Stages.CLICKS:
        banks = [source.bank_scores(split, settings.bank) for split in ("train", "dev")]
        task = replace(task, bank_train=banks[0].outputs, bank_dev=banks[1].outputs)
        identity.append([banks[0].key, data.splits["dev"].key])
        needs += banks
    train = scored[0].outputs if scored else data.sampled_shards("train")
    dev = scored[1].outputs if scored[1:] else data.sampled_shards("dev")
    spec = TrainSpec(record.kind, settings, seed, source.base.store, task, train, dev)
    return add_training(source.graph, label, spec, identity, needs, scored[0] if scored else None)


@dataclass(frozen=True)
class SelectorSpec:
    """How a selector reads a dialogue, and what it learns from."""

    strategy: Strategy
    learns: str
    threshold: float | None

    def open(self, source: str) -> EncoderObjective:
        from offrl.training.selector.task import SelectorObjective

        return SelectorObjective(source, self.strategy, self.learns, self.threshold)


def train_selector(
    graph: Graph,
    label: str,
    model: str,
    settings: SelectorTraining,
    strategy: Strategy,
    seed: int,
    train: MapStage | list[Shard],
    dev: MapStage | list[Shard],
    threshold: float | None = None,
) -> TrainStage:
    """Adds a selector. With a click `threshold`, it learns from logged suggestions too."""
    needs: list[Stage] = [each for each in (train, dev) if isinstance(each, MapStage)]
    train_shards = train.outputs if isinstance(train, MapStage) else train
    dev_shards = dev.outputs if isinstance(dev, MapStage) else dev
    inputs = [[stage.key for stage in needs], [shard.name for shard in train_shards + dev_shards]]
    start = model_identity(graph.revisions.identity(model))
    identity = [start, settings.identity(), asdict(strategy), seed, inputs, threshold]
    task = SelectorSpec(strategy, settings.learns, threshold)
    spec = TrainSpec(SELECTOR, settings, seed, anchored(model), task, train_shards, dev_shards)
    return add_training(graph, label, spec, identity, needs)
