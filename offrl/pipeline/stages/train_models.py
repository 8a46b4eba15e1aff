"""The training stage of each kind of model: what it trains on, and what its fingerprint covers."""

from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from offrl.config import methods as config
from offrl.config.job import BASE, SELECTOR, Job
from offrl.config.selection import SelectorTraining
from offrl.corpus.shards import Shard
from offrl.errors import UserError
from offrl.models.sources import anchored, model_identity
from offrl.pipeline.graph import Graph, Stage
from offrl.pipeline.settings import prompt_format_of, rollout_sampling, rule_of
from offrl.pipeline.stages.candidates import CandidateSource
from offrl.pipeline.stages.ingest import Data
from offrl.pipeline.stages.map import MapStage
from offrl.pipeline.stages.train import MethodSpec, RolloutSpec, TrainSpec, TrainStage
from offrl.rewards.imports import source_digest
from offrl.tokens.truncation import Strategy
from offrl.versions import versioned

if TYPE_CHECKING:
    from offrl.training.encoder_task import EncoderObjective


def add_training(
    graph: Graph, label: str, spec: TrainSpec, identity: Any, needs: list[Stage], candidates: MapStage | None = None
) -> TrainStage:
    build = partial(TrainStage, needs=needs, spec=spec, candidates=candidates)
    return graph.add(f"train {label}", spec.kind, versioned(spec.kind, identity), build)


def train_base(graph: Graph, job: Job, data: Data) -> TrainStage:
    identity = [model_identity(job.model), job.context.identity()]
    if job.grounding.fields or job.grounding.retrieves:  # they add markers
        identity.append(list(prompt_format_of(job).roles))
    if job.base:
        identity += [job.base.identity(), job.seed, data.splits["train"].key, data.splits["dev"].key]
    task = MethodSpec(prompt_format_of(job), rule_of(job))
    spec = TrainSpec(BASE, job.base, job.seed, anchored(job.model), task, data.shards("train"), data.shards("dev"))
    return add_training(graph, BASE, spec, identity, [])


def train_control(
    graph: Graph, job: Job, data: Data, label: str, settings: config.Control, seed: int, base: TrainStage
) -> TrainStage:
    """It needs no candidates, so `candidates.share` does not limit it."""
    identity = [base.key, settings.identity(), seed, data.splits["train"].key, data.splits["dev"].key]
    task = MethodSpec(prompt_format_of(job), rule_of(job))
    spec = TrainSpec(settings.kind, settings, seed, base.store, task, data.shards("train"), data.shards("dev"))
    return add_training(graph, label, spec, identity, [base])


def train_method(
    graph: Graph, job: Job, data: Data, label: str, settings: config.ByReply, seed: int, source: CandidateSource
) -> TrainStage:
    scoring = source.scoring
    sampling = rollout_sampling(job, settings, seed)
    if sampling and not all(sample.turns for sample in data.samples.values()):
        raise UserError(f"methods.{label}: the sampled dialogues have no gold reply to score. Raise candidates.share.")
    identity = [
        source.base.key,
        settings.identity("candidates", "collect"),  # what those two resolve to follows
        seed,
        [sample.key for sample in data.samples.values()],
        job.reward.identity("encoder", "bleurt", "outcome", "judge", "concurrency"),
        scoring.versions["encoder"],
        scoring.identity(scoring.rewards),
        asdict(sampling) if sampling else None,
    ]
    if isinstance(settings, config.Plugin):
        identity.append(source_digest(settings.loss))
    needs: list[Stage] = [source.base, *scoring.reward_stages]
    train = data.sampled_shards("train")
    dev = data.sampled_shards("dev")
    candidates = None
    if not isinstance(settings, config.OnPolicy):
        wanted = job.candidates.but(settings.candidates)
        if not wanted.count and not data.samples["train"].logged:
            raise UserError(f"methods.{label}: candidates.count is 0, and the data holds no logged suggestions.")
        scored = source.with_rewards
        if isinstance(settings, config.Click):
            scored = source.with_bertscore
            if wanted.search == "logs":  # stock replies are chosen by the gold reply, and the bank has them already
                wanted = wanted.but(config.SamplingSettings(search="beam"))
        if wanted.count:
            candidates = scored("train", wanted)
            train = candidates.outputs
            identity.append(candidates.key)
            needs.append(candidates)
        if wanted.count and not sampling:  # otherwise it validates on its own replies
            dev_candidates = scored("dev", wanted)
            dev = dev_candidates.outputs
            needs.append(dev_candidates)
    rollouts = RolloutSpec(sampling, scoring.encoder, tuple(scoring.rewards)) if sampling else None
    task = MethodSpec(prompt_format_of(job), rule_of(job), rollouts)
    if isinstance(settings, config.Click):
        banks = [source.bank_scores(split, settings.bank) for split in ("train", "dev")]
        task = replace(task, bank_train=banks[0].outputs, bank_dev=banks[1].outputs)
        identity.append([banks[0].key, data.splits["dev"].key])
        needs += banks
    spec = TrainSpec(settings.kind, settings, seed, source.base.store, task, train, dev)
    return add_training(graph, label, spec, identity, needs, candidates)


@dataclass(frozen=True)
class SelectorSpec:
    """How a selector reads a dialogue, and what it learns from."""

    strategy: Strategy
    learns: str
    threshold: float | None

    def open(self, source: str) -> "EncoderObjective":
        from offrl.selection.task import SelectorObjective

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
    """With a click `threshold`, logged suggestions are added to the candidates of `train` and `dev`."""
    needs: list[Stage] = [each for each in (train, dev) if isinstance(each, MapStage)]
    train_shards = train.outputs if isinstance(train, MapStage) else train
    dev_shards = dev.outputs if isinstance(dev, MapStage) else dev
    inputs = [[stage.key for stage in needs], [shard.name for shard in train_shards + dev_shards]]
    identity = [model_identity(model), settings.identity(), asdict(strategy), seed, inputs, threshold]
    task = SelectorSpec(strategy, settings.learns, threshold)
    spec = TrainSpec(SELECTOR, settings, seed, anchored(model), task, train_shards, dev_shards)
    return add_training(graph, label, spec, identity, needs)
