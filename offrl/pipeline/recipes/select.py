"""Response selection: groups of responses → a selector for each strategy → their rankings."""

from dataclasses import asdict

from offrl.core.config.labels import TFIDF
from offrl.core.config.selection import Contender
from offrl.models.tokens.truncation import Strategy
from offrl.pipeline.graph import Graph
from offrl.pipeline.job import Selection
from offrl.pipeline.stages.ingest import Data
from offrl.pipeline.stages.map import MapStage, add_map
from offrl.pipeline.stages.rank import MatchWords, SampleNegatives, Select
from offrl.pipeline.stages.train import TrainStage
from offrl.pipeline.stages.train_models import train_selector


class SelectPlan:
    """A selection job's graph, with its stages by label."""

    def __init__(self, job: Selection, data: Data) -> None:
        self.job = job
        self.graph = graph = Graph(job.out, job.reuse, job.compute.precision)

        def with_negatives(split: str, count: int) -> MapStage:
            step = SampleNegatives(tuple(data.shards(split)), count, job.seed)
            identity = [data.splits[split].key, count, job.seed]
            return add_map(graph, f"{split} with {count}", step, identity, data.shards(split))

        train = with_negatives("train", job.negatives.train)
        dev = with_negatives("dev", job.negatives.train)
        held_out = with_negatives(job.evaluate.split, job.negatives.test)
        self.models: dict[str, TrainStage] = {}
        self.evaluated: dict[str, MapStage] = {}
        for label, method in job.methods.items():
            trained_with = Strategy(job.length, **method.training())
            model = train_selector(graph, label, job.model, job.training, trained_with, job.seed, train, dev)
            strategy = strategy_of(job, method)
            step = Select(model.store, strategy)
            identity = [model.key, asdict(strategy)]
            self.models[label] = model
            self.evaluated[label] = add_map(graph, f"by {label}", step, identity, held_out, [model])
        words = MatchWords(tuple(data.shards("train")))
        self.evaluated[TFIDF] = add_map(graph, f"by {TFIDF}", words, [data.splits["train"].key], held_out)

    def trained(self) -> dict[str, TrainStage]:
        return self.models

    @property
    def pretrained(self) -> dict[str, str]:
        return {"model": self.job.model}

    def optional_models(self) -> dict[str, str]:
        return {}


def strategy_of(job: Selection, method: Contender) -> Strategy:
    return Strategy(job.length, **method.identity("trained_as"))
