"""The stages that learn from outcomes: value models, the values of the agents' replies, and AWR."""

from dataclasses import asdict, dataclass, replace
from typing import ClassVar

from offrl.core.config.labels import VALUE
from offrl.core.config.training import Training
from offrl.core.storage.stage import StageFolder
from offrl.data.dialogue import Example
from offrl.data.shards import Shard
from offrl.pipeline.settings import prompt_format_of, rule_of
from offrl.pipeline.stages.candidates import CandidateSource
from offrl.pipeline.stages.map import MapStage, add_map
from offrl.pipeline.stages.step import Step, Transform, Worker
from offrl.pipeline.stages.train import TrainStage
from offrl.pipeline.stages.train_models import add_training
from offrl.pipeline.stages.train_spec import LanguageTask, TrainSpec
from offrl.rewards.returns import FOLDS, Returns, fold_of
from offrl.training.methods.awr import Awr
from offrl.training.methods.registry import spec_of


@dataclass(frozen=True)
class EstimateValues(Step):
    """The value before and after each candidate, or each gold reply if there are none."""

    name: ClassVar[str] = "values"
    models: tuple[StageFolder, ...]
    """One, or for each fold the model that did not train on it."""

    def open(self, worker: Worker) -> Transform:
        from offrl.suggest.scorers import ValueScorer

        models = [ValueScorer(worker.on_disk(each), worker.hardware) for each in self.models]

        def valued(examples: list[Example]) -> list[Example]:
            found = [each if each.candidates else each.dialogue.answered(lambda _: []) for each in examples]
            folds = [fold_of(each.dialogue) % len(models) for each in found]
            parts = [
                iter(model.rank([each for each, own in zip(found, folds, strict=True) if own == fold]))
                for fold, model in enumerate(models)
            ]
            return [next(parts[fold]) for fold in folds]

        return valued


class OutcomeStages:
    """Adds value models, and the stages that use them, to a job's graph."""

    def __init__(self, source: CandidateSource) -> None:
        self._graph = source.graph
        self._job = source.job
        self._data = source.data
        self._base = source.base
        assert source.data.outcome_scale
        self._returns = Returns(source.data.outcome_scale, source.job.value.gamma)
        self.value = self._value_model(VALUE, None)
        split = source.job.evaluate.split
        self.held_out = self.values(f"of {split}", source.data.shards_with_fields(split))

    def _train(
        self, label: str, settings: Training, seed: int, returns: Returns, values: tuple[MapStage, ...] = ()
    ) -> TrainStage:
        """Adds a training stage. `values` are the value estimates of train and dev."""
        splits = ("train", "dev")
        train, dev = [each.outputs for each in values] or map(self._data.shards_with_fields, splits)
        task = LanguageTask(prompt_format_of(self._job), replace(rule_of(self._job), returns=returns))
        spec = TrainSpec(spec_of(settings).kind, settings, seed, self._base.store, task, train, dev)
        inputs = [self._data.with_fields[split].key for split in splits] + [each.key for each in values]
        identity = [self._base.key, settings.identity(), seed, asdict(returns), inputs]
        return add_training(self._graph, label, spec, identity, [self._base, *values])

    def _value_model(self, label: str, without_fold: int | None) -> TrainStage:
        return self._train(label, self._job.value, self._job.seed, replace(self._returns, without_fold=without_fold))

    def values(self, title: str, over: list[Shard] | MapStage, models: list[TrainStage] | None = None) -> MapStage:
        """Adds a stage that estimates values, by default with the model that learnt from all of train."""
        models = models or [self.value]
        step = EstimateValues(tuple(model.store for model in models))
        return add_map(self._graph, title, step, [model.key for model in models], over, models)

    def train_on_outcomes(self, source: CandidateSource, label: str, settings: Awr, seed: int) -> TrainStage:
        if settings.weights == "success":
            return self._train(label, settings, seed, self._returns)
        folds = [self._value_model(f"{VALUE} without fold {fold + 1}", fold) for fold in range(FOLDS)]
        train = self.values("of train", self._data.shards_with_fields("train"), folds)
        dev = self.values("of dev", self._data.shards_with_fields("dev"))
        return self._train(label, settings, seed, self._returns, (train, dev))
