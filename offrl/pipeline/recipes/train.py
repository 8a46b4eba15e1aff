"""The main job: base model → candidates → scores → methods → evaluation."""

from typing import Any

from offrl.core.config.labels import BASE, BASELINES, LIVE, SELECTOR, TRACKER, VALUE, WORDS
from offrl.models.decoding.interface import SamplingParams
from offrl.models.metadata import CRITIC
from offrl.pipeline.graph import Graph
from offrl.pipeline.job import Job
from offrl.pipeline.stages.candidates import CandidateSource
from offrl.pipeline.stages.clicks import held_out_replies, live_replies, validation_replies, word_replies
from offrl.pipeline.stages.index import prepare_suggestions
from offrl.pipeline.stages.ingest import Data
from offrl.pipeline.stages.keystrokes import replay_keys
from offrl.pipeline.stages.macros import learn_picks
from offrl.pipeline.stages.outcomes import OutcomeStages
from offrl.pipeline.stages.rank import job_selector, rank
from offrl.pipeline.stages.score import Scoring
from offrl.pipeline.stages.track import track_states
from offrl.pipeline.stages.train import TrainStage
from offrl.pipeline.stages.train_models import train_base, train_on_gold, train_on_replies
from offrl.training.methods.registry import spec_of
from offrl.training.methods.spec import Stages


class TrainPlan:
    """The main job's graph, with its stages by purpose and by label."""

    def __init__(self, job: Job, data: Data, folders: tuple[str, ...], missing: dict[str, str]) -> None:
        self.job = job
        self.graph = Graph(job.out, job.reuse, job.compute.precision)
        self.scoring = Scoring(self.graph, job, folders, missing)
        source = CandidateSource(self.graph, job, data, train_base(self.graph, job, data), self.scoring)
        self.selector = job_selector(source)
        if self.selector:
            self.scoring.add_learned_reward(self.selector.reward, self.selector.stages)
        self.outcomes = OutcomeStages(source) if job.reward.outcome else None
        self._add_methods(source)
        self._add_evaluation(source)
        calibrated = [BASE, *job.methods] if job.reward.encoder else []  # a confidence is a chance of a click
        served = calibrated if job.suggest.models is None else job.suggest.models
        self.suggestions = {label: prepare_suggestions(source, label, self.models[label]) for label in served}
        self.guard = source.guard
        self.macros = learn_picks(self.graph, data, job.seed) if data.macros else None

    def _add_methods(self, source: CandidateSource) -> None:
        builders: dict[Stages, Any] = {Stages.GOLD: train_on_gold}
        if self.outcomes:
            builders[Stages.OUTCOMES] = self.outcomes.train_on_outcomes
        self.models = {BASE: source.base}
        self.repeats: dict[str, list[str]] = {}
        """For each method, its label under each seed."""
        for method, settings in self.job.methods.items():
            train = builders.get(spec_of(settings).stages, train_on_replies)
            for seed in self.job.seeds or (self.job.seed,):
                label = f"{method}.seed{seed}" if method in self.repeats else method
                self.repeats.setdefault(method, []).append(label)
                self.models[label] = train(source, label, settings, seed)

    def _add_evaluation(self, source: CandidateSource) -> None:
        job = self.job
        outcomes = self.outcomes
        split = job.evaluate.split
        replies = {label: held_out_replies(source, label, model) for label, model in self.models.items()}
        measured = replies | {name: source.retrieved(name) for name in BASELINES}
        for label, writer in job.prompted.items():
            measured[label] = source.written(f"{label} on {split}", writer, SamplingParams(), split, is_row=True)
        if job.evaluate.live:
            measured[LIVE] = live_replies(source, job.evaluate.live)
        if job.has_word_baseline:
            measured[WORDS] = word_replies(source)
        self.evaluated = {label: self.scoring.measured(f"{label} on {split}", each) for label, each in measured.items()}
        checked = self.models if job.methods else {}
        self.on_dev = {label: validation_replies(source, label, model) for label, model in checked.items()}
        self.tracking = track_states(self.graph, job, job.tracker, source.data, replies) if job.tracker else None
        typed = {label: self.models[label] for label in job.evaluate.typing}
        self.typing = replay_keys(self.graph, source.data, split, typed)
        self.valued = {label: outcomes.values(f"of {label}", each) for label, each in replies.items() if outcomes}
        """Each model's held-out replies, with their estimated outcomes."""
        rankers = {
            label: outcomes.value if outcomes and label == VALUE else self.models[label]
            for label in _ranker_labels(job, self.repeats)
        }
        self.ranked = rank(source, rankers, self.selector)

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
        """The pretrained models that the job needs, by the key that names each."""
        job = self.job
        names = {"model": job.model, **self.scoring.reward_models()}
        for label, writer in job.prompted.items():
            if not writer.endpoint:
                names[label if writer is job.teacher else f"evaluate.models.{label}"] = writer.model
        if job.selector and not job.selector.trained:
            names["selector.model"] = job.selector.model
        if job.tracker:
            names["tracker.model"] = job.tracker.model
        return names

    def optional_models(self) -> dict[str, str]:
        """The model of each metric that is still to be computed."""
        return {} if all(stage.finished() for stage in self.evaluated.values()) else self.scoring.metric_models()


def _ranker_labels(job: Job, repeats: dict[str, list[str]]) -> list[str]:
    named = job.evaluate.rankers
    if named is None:
        named = tuple(label for label, method in job.methods.items() if spec_of(method).scorer == CRITIC)
    return [label for ranker in named if ranker != SELECTOR for label in repeats.get(ranker, [ranker])]
