"""A search: the same number of trials for each method, on dev and one seed, with the poorer half stopped half-way."""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np

from offrl.core.config.loading import assign
from offrl.core.config.search import Range, Search
from offrl.core.storage.stage import stable_seed
from offrl.data.shards import examples_of
from offrl.evaluation.metrics.measuring import Measured, main_metric
from offrl.pipeline.graph import Stage
from offrl.pipeline.job import Job
from offrl.pipeline.job_file import as_given, varied
from offrl.pipeline.recipes.train import TrainPlan
from offrl.pipeline.settings import rule_of
from offrl.pipeline.stages.ingest import Data
from offrl.pipeline.stages.train import TrainStage

log = logging.getLogger(__name__)

_USUAL_SPACE = {"lr_scale": Range(low=0.25, high=4, log=True)}
_SEEDS = 3
_DRAWS_FOR_A_TRIAL = 20
"""Before a space is taken to have no new setting left."""

Changes = dict[str, Any]
RunStages = Callable[[Sequence[Stage]], None]


@dataclass(frozen=True)
class Trial:
    """One setting of one method."""

    method: str
    label: str
    changes: Changes


def _study(seed: int) -> Any:
    import optuna

    optuna.logging.set_verbosity(optuna.logging.WARNING)
    pruner = optuna.pruners.MedianPruner(n_startup_trials=0)
    return optuna.create_study(direction="maximize", sampler=optuna.samplers.RandomSampler(seed), pruner=pruner)


def _suggested(trial: Any, key: str, values: Range | tuple[Any, ...]) -> Any:
    if not isinstance(values, Range):
        return values[trial.suggest_int(key, 0, len(values) - 1)]
    if isinstance(values.low, int) and isinstance(values.high, int):
        return trial.suggest_int(key, values.low, values.high, log=values.log)
    return float(f"{trial.suggest_float(key, values.low, values.high, log=values.log):.3g}")


def _with(settings: dict[str, Any], changes: Changes) -> dict[str, Any]:
    changed = dict(settings)
    for key, value in changes.items():
        assign(changed, key, value)
    return changed


def _settings_to_try(job: Job, search: Search, method: str) -> Iterator[Changes]:
    """The job's own setting, and then new ones. Methods with the same space get the same draws."""
    own = as_given(job)["methods"][method]
    space = search.space.get(method) or _USUAL_SPACE
    study = _study(stable_seed(job.seed) % 2**32)
    seen = [own]
    yield {}
    for _ in range(_DRAWS_FOR_A_TRIAL * search.trials):
        trial = study.ask()
        changes = {key: _suggested(trial, key, values) for key, values in space.items()}
        if _with(own, changes) not in seen:
            seen.append(_with(own, changes))
            yield changes


def _survivors(scores: dict[str, float]) -> list[str]:
    """Those at or above the median of their method's trials."""
    study = _study(0)
    trials = {label: study.ask() for label in scores}
    for label, trial in trials.items():
        trial.report(scores[label], 0)
        study.tell(trial, scores[label])
    return [label for label, trial in zip(trials, study.trials, strict=True) if not study.pruner.prune(study, trial)]


def _with_needs(stages: Sequence[Stage]) -> list[Stage]:
    """The stages, each after all that it needs."""
    ordered: dict[Stage, None] = {}
    for stage in stages:
        if stage not in ordered:
            ordered |= dict.fromkeys([*_with_needs(stage.needs), stage])
    return list(ordered)


def _half_way(stage: TrainStage) -> TrainStage | None:
    """The stage paused at its last validation before half-way. None if it has no reward to be judged by then."""
    settings = stage.spec.settings
    assert settings
    until = settings.epoch_count // 2 // settings.validate_every * settings.validate_every
    return replace(stage, spec=replace(stage.spec, until=until)) if until and stage.spec.rollouts else None


class SearchPlan:
    """Every trial as a method of one job, so that they share a base model and candidates."""

    def __init__(self, job: Job, data: Data, folders: tuple[str, ...]) -> None:
        assert job.search
        self._search = job.search
        self._job = job
        self._seeds = job.seeds or tuple(range(job.seed, job.seed + _SEEDS))
        self.trials = [
            Trial(method, f"{method[:52]}-trial{number}", changes)
            for method in job.methods
            for number, changes in enumerate(islice(_settings_to_try(job, job.search, method), job.search.trials), 1)
        ]
        given = as_given(job)["methods"]
        on_dev = {
            "methods": {trial.label: _with(given[trial.method], trial.changes) for trial in self.trials},
            "seeds": self._seeds[:1],
            "evaluate": {"split": "dev", "top_k": 1, "rankers": [], "perplexity": None, "words": False},
            "suggest.models": [],
        }
        self._plan = TrainPlan(varied(job, on_dev | {"search": None, "tracker": None}, "search"), data, folders, {})
        self.stages: list[Stage] = []
        """All that the search has run or reused."""

    def every_stage(self) -> list[Stage]:
        """What it would run if no trial were stopped."""
        return _with_needs([self._plan.evaluated[trial.label] for trial in self.trials])

    def _run(self, stages: Sequence[Stage], run_stages: RunStages) -> None:
        needed = _with_needs(stages)
        self.stages += needed
        run_stages(needed)

    def _stopped_early(self, run_stages: RunStages) -> dict[str, float]:
        """Trains the trials half-way. Returns those that go no further, with their validation rewards."""
        halves = {trial.label: _half_way(self._plan.models[trial.label]) for trial in self.trials}
        paused = {label: stage for label, stage in halves.items() if stage and self._search.stop_early}
        self._run(list(paused.values()), run_stages)
        stopped: dict[str, float] = {}
        for method in self._job.methods:
            own = [trial.label for trial in self.trials if trial.method == method and trial.label in paused]
            scores = {label: paused[label].reward_at_pause() for label in own}
            survivors = _survivors(scores)
            stopped |= {label: score for label, score in scores.items() if label not in survivors}
        return stopped

    def _dev_score(self, label: str) -> float:
        rule = rule_of(self._job)
        scores = Measured.of(examples_of(self._plan.evaluated[label].outputs), rule).columns()
        return float(np.mean(scores[main_metric(rule, bool(self._job.reward.encoder))]))

    def run(self, run_stages: RunStages) -> tuple[Job, dict[str, Any]]:
        """Returns the job with each method's best setting and every seed, and what each trial gave."""
        stopped = self._stopped_early(run_stages)
        finished = [trial for trial in self.trials if trial.label not in stopped]
        self._run([self._plan.evaluated[trial.label] for trial in finished], run_stages)
        scores = {trial.label: self._dev_score(trial.label) for trial in finished}
        best = {}
        for method in self._job.methods:
            own = [trial for trial in finished if trial.method == method]
            best[method] = max(own, key=lambda trial: scores[trial.label])
            log.info("The best setting of %s on dev is %s", method, best[method].changes or "the job's own")
        found = [
            {
                "method": trial.method,
                "settings": trial.changes,
                "dev": scores.get(trial.label),
                "stopped_at": stopped.get(trial.label),
                "chosen": trial is best[trial.method],
                "minutes": self._plan.models[trial.label].history()[-1]["seconds"] / 60,
            }
            for trial in self.trials
        ]
        chosen = {f"methods.{name}.{key}": value for name, each in best.items() for key, value in each.changes.items()}
        return varied(self._job, chosen | {"seeds": self._seeds}, "search"), {"trials": found}
