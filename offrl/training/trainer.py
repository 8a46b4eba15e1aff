"""Steps, checkpoints and the best model so far, for any task. An online method's rounds are its epochs."""

import logging
import math
import re
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from pathlib import Path
from statistics import fmean
from typing import Any, Protocol

from torch import Tensor

from offrl.core.errors import UserError
from offrl.core.progress import Progress
from offrl.core.storage.stage import stable_seed
from offrl.models.fast_paths import has_kernels
from offrl.training.backend import Optimisation
from offrl.training.checkpoints import Checkpoints
from offrl.training.dataset import Dataset
from offrl.training.learner import DIVERGED, Learner, Update

log = logging.getLogger(__name__)
_STEPS_BETWEEN_READS = 8
"""Applies on a GPU, where the host can queue the next step only if it does not wait for this one's loss."""
_USAGE = re.compile("second|idle|memory|bytes|tokens|sampled_(?!words|empty)")
"""Figures for the charts, which would crowd a line of the log."""
COLLAPSED = "collapsed"

Export = Callable[[dict[str, Tensor], Path], None]
"""Writes a model folder from a network's weights."""


@dataclass(frozen=True)
class Evaluation:
    """How a model did after an epoch."""

    score: float | None = None
    """Its validation score, where higher is better. None if there was nothing to validate on."""
    metrics: dict[str, float] = field(default_factory=dict)
    """With COLLAPSED, training ends here, and this model is not kept."""

    @classmethod
    def of_loss(cls, loss: float | None) -> "Evaluation":
        return cls() if loss is None else cls(-loss, {"validation_loss": loss})

    def plus(self, metrics: dict[str, float]) -> "Evaluation":
        return Evaluation(self.score, self.metrics | metrics)


class Task(Protocol):
    """What to train on offline, and how to judge the result."""

    def dataset(self, epoch: int) -> Dataset: ...

    def evaluate(self, validate: bool) -> Evaluation:
        """Evaluates an epoch. Without `validate`, it returns only what training itself has counted."""

    def export(self, weights: dict[str, Tensor], path: Path) -> None: ...


@dataclass(frozen=True)
class Schedule:
    """How long to train, in what batches, and how often to validate and to checkpoint."""

    title: str
    epochs: int
    batch: int
    seed: int
    optimisation: Optimisation
    validate_every: int = 1
    checkpoint_seconds: float = 300.0
    until: int | None = None
    """Pause after this many epochs, at a checkpoint."""


class Trainer:
    """Takes a learner through a schedule, from wherever its last checkpoint left off."""

    def __init__(self, learner: Learner, schedule: Schedule, checkpoints: Checkpoints) -> None:
        self.learner = learner
        self.schedule = schedule
        self._checkpoints = checkpoints
        self._position = checkpoints.resume()
        self._saved_at = time.monotonic()
        self._began = self._saved_at - self._position.seconds
        self._epoch_began = self._saved_at
        self._trained_at = self._saved_at
        if self._position.updates and learner.workers.is_first:
            epoch = self._position.epoch + 1
            log.info("%s: resuming at epoch %d, step %d", schedule.title, epoch, self._position.step)

    def fit(self, task: Task) -> None:
        for epoch in self.epochs_left():
            self.begin_epoch()
            trained = self.train(task.dataset(epoch), resumable=True)
            evaluation = task.evaluate(self.validates_after(epoch))
            self.end_epoch(trained, evaluation, task.export, resumable=True)
        self.finish()

    def epochs_left(self) -> range:
        return range(self._position.epoch, self._position.epoch if self.has_collapsed else self._last_epoch)

    @property
    def _last_epoch(self) -> int:
        return self.schedule.until or self.schedule.epochs

    @property
    def history(self) -> list[dict[str, float]]:
        return self._position.history

    @property
    def has_collapsed(self) -> bool:
        return any(COLLAPSED in epoch for epoch in self._position.history[-1:])

    def validates_after(self, epoch: int) -> bool:
        return (epoch + 1) % self.schedule.validate_every == 0 or epoch + 1 == self.schedule.epochs

    def begin_epoch(self) -> None:
        self._epoch_began = time.monotonic()

    def train(self, dataset: Dataset, resumable: bool) -> dict[str, float]:
        """Runs one epoch, and returns its mean metrics. A `resumable` dataset can be built again after a crash."""
        position = self._position
        schedule = self.schedule
        length = dataset.length(schedule.batch)
        total = schedule.epochs * length
        seen = defaultdict(list)
        steps = islice(dataset.steps(schedule.batch, schedule.seed, position.epoch), position.step, None)
        read_every = _STEPS_BETWEEN_READS if has_kernels(self.learner.device) and schedule.checkpoint_seconds else 1
        unread: list[Update] = []
        began = time.perf_counter()
        for batch in self.learner.batches(dataset, steps):
            done = position.epoch * length + position.step
            rate = schedule.optimisation.rate(done / total, (done + 1) / total)
            update = self.learner.update(batch, rate, stable_seed(schedule.seed, position.epoch, position.step))
            if update:
                unread.append(update)
            position.step += 1
            if position.step % read_every and position.step < length:
                continue
            for metrics in self.learner.read(unread, began) or [{}]:  # before a checkpoint, so that none has diverged
                if metrics:
                    position.updates += 1
                for name, value in metrics.items():
                    seen[name].append(value)
                if self.learner.workers.is_first:
                    Progress(schedule.title, done + 1, total, "steps", position.updates, metrics).report()
            if resumable and position.step < length:
                self._checkpoint()
            unread = []
            began = time.perf_counter()
        if not position.updates:
            raise UserError("There is nothing to train on: no reply passes the method's filter and fits the model.")
        self._trained_at = time.monotonic()
        return {name: fmean(values) for name, values in seen.items()}

    def end_epoch(self, trained: dict[str, float], evaluation: Evaluation, export: Export, resumable: bool) -> None:
        if not all(map(math.isfinite, evaluation.metrics.values())):  # the last step has no next one to find this
            raise UserError(DIVERGED)
        position = self._position
        timing = {
            "training_seconds": self._trained_at - self._epoch_began,
            "review_seconds": time.monotonic() - self._trained_at,
        }
        validated = self.validates_after(position.epoch)
        if COLLAPSED in evaluation.metrics:
            if not position.model:
                self._keep_if_best(None, export)
        elif validated:
            self._keep_if_best(evaluation.score, export)
        position.epoch += 1
        position.step = 0
        position.seconds = time.monotonic() - self._began
        counts = {"epoch": position.epoch, "updates": position.updates, "seconds": position.seconds}
        position.history.append({**counts, **timing, **trained, **evaluation.metrics})
        if self.learner.workers.is_first and evaluation.metrics:
            self._log(evaluation.metrics)
        if position.epoch < self.schedule.epochs:
            # A stored round must never be ahead of the checkpoint whose weights drew it.
            self._checkpoint(now=validated or resumable)

    def finish(self) -> None:
        if self.has_collapsed or self._position.epoch == self.schedule.epochs:
            self.learner.workers.lead(partial(self._checkpoints.publish, self._position))

    def _keep_if_best(self, score: float | None, export: Export) -> None:
        """Exports the model if its score is the best so far, or if there is nothing to validate on."""
        position = self._position
        if score is None or position.validation_score is None or score > position.validation_score:
            write = partial(export, self.learner.weights())
            position.model = self.learner.workers.lead(partial(self._checkpoints.export, write))
            position.validation_score = score

    def show(self, samples: list[dict[str, Any]]) -> None:
        Progress(self.schedule.title, 0, 0, "", self._position.updates, samples=samples).report()

    def _log(self, metrics: dict[str, float]) -> None:
        Progress(self.schedule.title, 0, 0, "", self._position.updates, metrics).report()
        shown = ", ".join(f"{name} {value:.4g}" for name, value in metrics.items() if not _USAGE.search(name))
        log.info("%s, %d of %d: %s", self.schedule.title, self._position.epoch, self.schedule.epochs, shown)

    def _checkpoint(self, now: bool = False) -> None:
        is_due = now or time.monotonic() - self._saved_at >= self.schedule.checkpoint_seconds
        if self.learner.workers.lead(lambda: is_due):  # by one clock, or only some workers might save
            self._position.seconds = time.monotonic() - self._began
            self._checkpoints.save(self._position)
            self._saved_at = time.monotonic()
