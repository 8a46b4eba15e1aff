"""The one training loop. An online method's rounds are its epochs."""

import logging
import time
from collections import defaultdict
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from statistics import fmean
from typing import Protocol

from torch import Tensor

from offrl.errors import UserError
from offrl.progress import Progress
from offrl.storage.stage import stable_seed
from offrl.training.backend import Optimisation
from offrl.training.checkpoints import Checkpoints
from offrl.training.dataset import Dataset
from offrl.training.learner import Learner

log = logging.getLogger(__name__)


class Course(Protocol):
    """What to train on and how to judge it. Every worker makes every call but `export`."""

    @property
    def interruptible(self) -> bool:
        """Whether an epoch's dataset can be built again from a checkpoint taken inside it."""

    def dataset(self, epoch: int) -> Dataset: ...

    def review(self, trained: dict[str, float], validate: bool) -> tuple[float | None, dict[str, float]]:
        """After an epoch: the model's merit (higher is better) if it was validated, and figures to log."""

    def export(self, weights: dict[str, Tensor], path: Path) -> None: ...


@dataclass(frozen=True)
class Schedule:
    title: str
    epochs: int
    batch: int
    seed: int
    optimisation: Optimisation
    validate_every: int = 1
    checkpoint_seconds: float = 300.0


class Loop:
    def __init__(self, learner: Learner, course: Course, schedule: Schedule, checkpoints: Checkpoints) -> None:
        self._learner, self._course, self._schedule, self._checkpoints = learner, course, schedule, checkpoints
        self._at = checkpoints.resume()
        self._leads = learner.group.rank == 0
        self._saved = time.monotonic()
        self._began = self._saved - self._at.seconds

    def run(self) -> None:
        at, schedule = self._at, self._schedule
        if at.updates and self._leads:
            log.info("%s: resuming at epoch %d, step %d", schedule.title, at.epoch + 1, at.step)
        while at.epoch < schedule.epochs:
            began = time.monotonic()
            trained = self._train(self._course.dataset(at.epoch))
            at.epoch, at.step = at.epoch + 1, 0
            validated = at.epoch % schedule.validate_every == 0 or at.epoch == schedule.epochs
            self._review(trained, validated, time.monotonic() - began)
            if at.epoch < schedule.epochs:
                # A stored round must never be ahead of the checkpoint whose weights drew it.
                self._checkpoint(now=validated or self._course.interruptible)
        self._learner.group.lead(lambda: self._checkpoints.publish(at))

    def _train(self, dataset: Dataset) -> dict[str, float]:
        at, schedule, learner = self._at, self._schedule, self._learner
        length, seen = dataset.length(schedule.batch), defaultdict(list)
        for places in islice(dataset.steps(schedule.batch, schedule.seed, at.epoch), at.step, None):
            done = at.epoch * length + at.step
            rate = schedule.optimisation.rate(*((done + n) / (schedule.epochs * length) for n in (0, 1)))
            metrics = learner.step(learner.share(dataset, places), rate, stable_seed(schedule.seed, at.epoch, at.step))
            at.step, at.updates = at.step + 1, at.updates + bool(metrics)
            for name, value in metrics.items():
                seen[name].append(value)
            if self._leads:
                Progress(schedule.title, done + 1, schedule.epochs * length, "steps", at.updates, metrics).report()
            if self._course.interruptible and at.step < length:
                self._checkpoint()
        if not at.updates:
            raise UserError("There is nothing to train on: no reply passes the method's filter and fits the model.")
        return {name: fmean(values) for name, values in seen.items()}

    def _review(self, trained: dict[str, float], validate: bool, seconds: float) -> None:
        at, schedule, began = self._at, self._schedule, time.monotonic()
        merit, figures = self._course.review(trained, validate)
        timing = {"training_seconds": seconds, "review_seconds": time.monotonic() - began}
        # With nothing to validate on, the latest model stands.
        if validate and (merit is None or at.merit is None or merit > at.merit):
            weights = self._learner.weights()
            at.model = self._learner.group.lead(
                lambda: self._checkpoints.export(lambda p: self._course.export(weights, p))
            )
            at.merit = merit
        at.seconds = time.monotonic() - self._began
        at.history.append(
            {"epoch": at.epoch, "updates": at.updates, "seconds": at.seconds, **timing, **trained, **figures}
        )
        if self._leads and figures:
            Progress(schedule.title, 0, 0, "", at.updates, figures).report()
            shown = ", ".join(f"{name} {value:.4g}" for name, value in figures.items() if "seconds" not in name)
            log.info("%s, %d of %d: %s", schedule.title, at.epoch, schedule.epochs, shown)

    def _checkpoint(self, now: bool = False) -> None:
        if self._learner.group.lead(lambda: now or time.monotonic() - self._saved >= self._schedule.checkpoint_seconds):
            self._at.seconds = time.monotonic() - self._began
            self._checkpoints.save(self._at)
            self._saved = time.monotonic()
