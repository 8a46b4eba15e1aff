"""The main job: base model → candidates → scores → methods → evaluation."""

from dataclasses import dataclass
from typing import Any

from offrl.core.config.labels import BASE, BASELINES, SELECTOR, TRACKER, VALUE, WORDS
from offrl.models.metadata import CRITIC
from offrl.pipeline.graph import Graph
from offrl.pipeline.job import Job
from offrl.pipeline.stages.call import CallStage
from offrl.pipeline.stages.candidates import CandidateSource
from offrl.pipeline.stages.clicks import held_out_replies, word_replies
from offrl.pipeline.stages.generate import retrieve
from offrl.pipeline.stages.index import Suggestions, prepare_suggestions
from offrl.pipeline.stages.ingest import Data
from offrl.pipeline.stages.keystrokes import replay_keys
from offrl.pipeline.stages.macros import learn_picks
from offrl.pipeline.stages.map import MapStage
from offrl.pipeline.stages.outcomes import OutcomeStages
from offrl.pipeline.stages.privacy import guard_of
from offrl.pipeline.stages.rank import JobSelector, job_selector, rank
from offrl.pipeline.stages.score import Scoring
from offrl.pipeline.stages.track import Tracking, track_states
from offrl.pipeline.stages.train import TrainStage
from offrl.pipeline.stages.train_models import train_base, train_on_gold, train_on_replies
from offrl.training.methods.registry import spec_of
from offrl.training.methods.spec import Stages


@dataclass(frozen=True)
class TrainPlan:
    """The main job's graph, with its stages by purpose and by label."""

    job: Job
    graph: Graph
    scoring: Scoring
    models: dict[str, TrainStage]
    repeats: dict[str, list[str]]
    """For each method, its label under each seed."""
    evaluated: dict[str, MapStage]
    ranked: dict[str, MapStage]
    suggestions: dict[str, Suggestions]
    typing: dict[str, MapStage]
    valued: dict[str, MapStage]
    """Each model's held-out replies, with their estimated outcomes."""
    selector: JobSelector | None
    tracking: Tracking | None
    macros: CallStage | None
    outcomes: OutcomeStages | None
    guard: CallStage

    def trained(self) -> dict[str, TrainStage]:
        stages = dict(self.models)
        if self.selector and self.selector.stage:
            stages[SELECTOR] = self.selector.stage
        if self.outcomes:
            stages[VALUE] = self.outcomes.value
        if self.tracking:
            stages[TRACKER] = self.tracking.model
        return stages

    @property
    def pretrained(self) -> dict[str, str]:
        """The models that it cannot do without, by the key that names each."""
        job = self.job
        names = {"model": job.model, **self.scoring.reward_models()}
        if job.selector and not job.selector.trained:
            names["selector.model"] = job.selector.model
        if job.tracker:
            names["tracker.model"] = job.tracker.model
        return names

    def optional_models(self) -> dict[str, str]:
        """The model of each metric that is still to be computed."""
        return {} if all(stage.finished() for stage in self.evaluated.values()) else self.scoring.metric_models()


def train_recipe(job: Job, data: Data, folders: tuple[str, ...], missing: dict[str, str]) -> TrainPlan:
    graph = Graph(job.out, job.reuse, job.compute.precision)
    scoring = Scoring(graph, job, folders, missing)

    base = train_base(graph, job, data)
    candidates = CandidateSource(graph, job, data, base, scoring)
    selector = job_selector(graph, job, data, candidates)
    if selector:
        scoring.add_learned_reward(selector.reward, selector.stages)

    outcomes = OutcomeStages(graph, job, data, base) if job.reward.outcome else None

    builders: dict[Stages, Any] = {Stages.GOLD: train_on_gold, Stages.OUTCOMES: outcomes and outcomes.train_on_outcomes}
    models = {BASE: base}
    repeats: dict[str, list[str]] = {}
    for method, settings in job.methods.items():
        train = builders.get(spec_of(settings).stages) or train_on_replies
        for seed in job.seeds or (job.seed,):
            label = f"{method}.seed{seed}" if method in repeats else method
            repeats.setdefault(method, []).append(label)
            models[label] = train(candidates, label, settings, seed)

    split = job.evaluate.split
    held_out = data.shards(split)
    replies = {label: held_out_replies(candidates, label, model) for label, model in models.items()}
    baselines = {name: retrieve(graph, name, data, split, job.evaluate.top_k) for name in BASELINES}
    if job.has_word_baseline:
        baselines[WORDS] = word_replies(candidates)
    evaluated = {
        label: scoring.measured(f"{label} on {split}", stage) for label, stage in (replies | baselines).items()
    }
    tracking = track_states(graph, job, job.tracker, data, replies) if job.tracker else None

    typing = replay_keys(graph, data, split, {label: models[label] for label in job.evaluate.typing})
    valued = {label: outcomes.values(f"of {label}", stage) for label, stage in replies.items()} if outcomes else {}
    rankers = {
        label: outcomes.value if outcomes and label == VALUE else models[label]
        for label in _ranker_labels(job, repeats)
    }
    ranked = rank(graph, job, base, held_out, scoring, rankers, selector)

    served = [BASE, *job.methods] if job.suggest.models is None else job.suggest.models
    suggestions = {label: prepare_suggestions(graph, job, data, label, models[label], scoring) for label in served}
    macros = learn_picks(graph, data, job.seed) if data.macros else None
    return TrainPlan(
        job,
        graph,
        scoring,
        models,
        repeats,
        evaluated,
        ranked,
        suggestions,
        typing,
        valued,
        selector=selector,
        tracking=tracking,
        macros=macros,
        outcomes=outcomes,
        guard=guard_of(graph, job, data),
    )


def _ranker_labels(job: Job, repeats: dict[str, list[str]]) -> list[str]:
    named = job.evaluate.rankers
    if named is None:
        named = tuple(label for label, method in job.methods.items() if spec_of(method).scorer == CRITIC)
    return [label for ranker in named if ranker != SELECTOR for label in repeats.get(ranker, [ranker])]
