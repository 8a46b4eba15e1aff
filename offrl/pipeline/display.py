"""Progress on the terminal, with rate and time left. Its figures go on to the metric stores."""

import logging
import math
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, TaskID, TextColumn
from rich.progress import Progress as Bars

from offrl.core.errors import UserError
from offrl.core.progress import Progress
from offrl.core.storage.folder import Folder
from offrl.core.storage.run_file import PROGRESS
from offrl.core.storage.stage import write_versioned
from offrl.pipeline.metric_stores import MetricStore

log = logging.getLogger(__name__)
_LINE_SECONDS = 30.0
"""How often to print a line where there is no terminal to draw a bar on."""


@dataclass
class _Bar:
    """One stage's line. Several stages may be in hand at once."""

    task: TaskID
    first: float
    began: float
    printed: float


class _Display(logging.Handler):
    def __init__(self, bars: Bars, stores: Sequence[MetricStore], run: Folder | None) -> None:
        super().__init__()
        self._bars = bars
        self._stores = list(stores)
        self._run = run
        self._open: dict[str, _Bar] = {}
        self._written = -math.inf

    def emit(self, record: logging.LogRecord) -> None:
        progress: Progress = record.__dict__["progress"]
        if progress.total and (progress.title not in self._open or not progress.done):
            task = self._bars.add_task(progress.title, total=1, status="")
            self._open[progress.title] = _Bar(task, progress.done / progress.total, time.monotonic(), time.monotonic())
        for sample in progress.samples:
            rewards = ", ".join(f"{name} {value:.2f}" for name, value in sample["rewards"].items())
            log.info("%s, a %s reply: %r (%s)", progress.title, sample["from"], sample["text"], rewards)
        if progress.metrics or progress.samples:
            self._store(progress)
        if progress.total:
            self._show(progress, self._open[progress.title])

    def _show(self, progress: Progress, bar: _Bar) -> None:
        now = time.monotonic()
        share = progress.done / progress.total
        of_total = f"/{progress.total:,.0f}" if math.isfinite(progress.total) else ""
        status = f"{progress.done:,.0f}{of_total} {progress.unit}"
        if share > bar.first and now > bar.began:
            pace = (share - bar.first) / (now - bar.began)
            status += f", {pace * progress.total:.3g}/s, {timedelta(seconds=round((1 - share) / pace))} left"
        if "loss" in progress.metrics:
            status += f", loss {progress.metrics['loss']:.3f}"
        self._bars.update(bar.task, completed=share, status=status)
        if self._bars.disable and (now - bar.printed > _LINE_SECONDS or share == 1):
            bar.printed = now
            log.info("%s: %s", progress.title, status)
        if share == 1:
            del self._open[progress.title]
        if self._run and now - self._written > _LINE_SECONDS:
            self._written = now
            with suppress(OSError, UserError):  # an outage is reported by the stage that it stops
                write_versioned(self._run, PROGRESS, {"line": f"{progress.title}: {status}", "time": time.time()})

    def _store(self, progress: Progress) -> None:
        title = progress.title.removeprefix("train ")
        for store in list(self._stores):
            try:
                if progress.samples:
                    store.add_samples(title, progress.step, progress.samples)
                else:
                    store.add(title, progress.step, progress.metrics)
            except Exception as error:  # a service's outage must not end the training
                log.warning("A metric store failed, and gets no more figures: %s", error)
                self._stores.remove(store)


@contextmanager
def showing_progress(stores: Sequence[MetricStore], run: Folder | None = None) -> Iterator[None]:
    """The latest line is also kept in `run`, for `offrl status`."""
    console = Console(stderr=True)
    source = logging.getLogger("offrl.core.progress")
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TextColumn("{task.fields[status]}")
    with Bars(*columns, console=console, disable=not console.is_terminal, redirect_stdout=False) as bars:
        display = _Display(bars, stores, run)
        source.setLevel(logging.DEBUG)
        source.propagate = False
        source.addHandler(display)
        try:
            yield
        finally:
            source.removeHandler(display)
