"""The stages of response selection."""

from dataclasses import asdict

from offrl.config.job import SELECTOR, Selection
from offrl.config.selection import Contender, SelectorTraining
from offrl.corpus.storing import Split
from offrl.models.sources import anchored, model_identity
from offrl.pipeline.selector_steps import Distract, Match, Select
from offrl.pipeline.stages import Stages
from offrl.pipeline.work import ShardWork, TrainWork
from offrl.tokens.truncation import Strategy

TFIDF = "tfidf"


def add_selector(
    stages: Stages,
    label: str,
    model: str,
    settings: SelectorTraining,
    strategy: Strategy,
    rows: tuple[ShardWork | Split, ShardWork | Split],
    threshold: float | None = None,
) -> TrainWork:
    """`rows` are the train and dev candidates. With a click `threshold`, logged suggestions are added to them."""
    train, dev = (each.outputs if isinstance(each, ShardWork) else stages.stored(each) for each in rows)
    keys = [[each.stage.key for each in rows if isinstance(each, ShardWork)], [shard.name for shard in train + dev]]
    identity = [model_identity(model), settings.identity(), asdict(strategy), stages.job.seed, keys, threshold]
    task = {"strategy": strategy, "learns": settings.learns, "threshold": threshold}
    parts = (SELECTOR, settings, stages.job.seed, train, dev, None, anchored(model))
    return stages.add(f"train {label}", SELECTOR, identity, lambda stage: TrainWork(stage, *parts, task=task))


def strategy_of(job: Selection, method: Contender) -> Strategy:
    return Strategy(job.length, **method.identity("trained_as"))


def plan_selection(job: Selection, splits: dict[str, Split]) -> Stages:
    stages = Stages(job, splits, sources={"model": job.model})

    def groups(name: str, count: int) -> ShardWork:
        shards, identity = stages.stored(splits[name]), [splits[name].key, count, job.seed]
        return stages.shards(f"{name} with {count}", Distract(tuple(shards), count, job.seed), identity, shards)

    rows = groups("train", job.negatives.train), groups("dev", job.negatives.train)
    held_out = groups(job.evaluate.split, job.negatives.test)
    for label, method in job.methods.items():
        trained = Strategy(job.length, **method.training())
        stages.models[label] = add_selector(stages, label, job.model, job.training, trained, rows)
    stages.phases.append([])
    for label, method in job.methods.items():
        model, strategy = stages.models[label].stage, strategy_of(job, method)
        step, identity = Select(model, strategy), [model.key, asdict(strategy)]
        stages.evaluated[label] = stages.shards(f"by {label}", step, identity, held_out)
    train = splits["train"]
    stages.evaluated[TFIDF] = stages.shards(f"by {TFIDF}", Match(tuple(stages.stored(train))), [train.key], held_out)
    return stages
