"""Response selection: groups of responses → a selector for each strategy → their rankings."""

from dataclasses import dataclass

from offrl.core.config.labels import TFIDF
from offrl.core.config.selection import Contender
from offrl.models.tokens.truncation import Strategy
from offrl.pipeline.graph import Graph
from offrl.pipeline.job import Selection
from offrl.pipeline.stages.ingest import Data
from offrl.pipeline.stages.map import MapStage
from offrl.pipeline.stages.rank import match_words, sample_negatives, select
from offrl.pipeline.stages.train import TrainStage
from offrl.pipeline.stages.train_models import train_selector


@dataclass(frozen=True)
class SelectPlan:
    """A selection job's graph, with its stages by label."""

    job: Selection
    graph: Graph
    models: dict[str, TrainStage]
    evaluated: dict[str, MapStage]

    def trained(self) -> dict[str, TrainStage]:
        return self.models

    @property
    def pretrained(self) -> dict[str, str]:
        return {"model": self.job.model}

    def optional_models(self) -> dict[str, str]:
        return {}


def strategy_of(job: Selection, method: Contender) -> Strategy:
    return Strategy(job.length, **method.identity("trained_as"))


def select_recipe(job: Selection, data: Data) -> SelectPlan:
    graph = Graph(job.out, job.reuse, job.compute.precision)
    train = sample_negatives(graph, data, "train", job.negatives.train, job.seed)
    dev = sample_negatives(graph, data, "dev", job.negatives.train, job.seed)
    held_out = sample_negatives(graph, data, job.evaluate.split, job.negatives.test, job.seed)

    models = {}
    evaluated = {}
    for label, method in job.methods.items():
        trained_with = Strategy(job.length, **method.training())
        models[label] = train_selector(graph, label, job.model, job.training, trained_with, job.seed, train, dev)
        evaluated[label] = select(graph, label, models[label], strategy_of(job, method), held_out)
    evaluated[TFIDF] = match_words(graph, data, held_out)
    return SelectPlan(job, graph, models, evaluated)
