"""Progress on the terminal, with rate and time left. Its figures go on to the metric stores."""

import logging
import math
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, TextColumn
from rich.progress import Progress as Bars

from offrl.core.progress import Progress
from offrl.pipeline.metric_stores import MetricStore

log = logging.getLogger(__name__)
_LINE_SECONDS = 30.0
"""How often to print a line where there is no terminal to draw a bar on."""


class _Display(logging.Handler):
    def __init__(self, bars: Bars, stores: Sequence[MetricStore]) -> None:
        super().__init__()
        self._bars = bars
        self._stores = list(stores)
        self._title = ""

    def _begin(self, progress: Progress) -> None:
        self._title = progress.title
        self._first = progress.done / progress.total
        self._began = time.monotonic()
        self._printed = self._began
        self._bar = self._bars.add_task(progress.title, total=1, status="")

    def emit(self, record: logging.LogRecord) -> None:
        progress: Progress = record.__dict__["progress"]
        if progress.total and (progress.title != self._title or not progress.done):
            self._begin(progress)
        if progress.metrics:
            self._store(progress)
        if progress.total:
            self._show(progress)

    def _show(self, progress: Progress) -> None:
        now = time.monotonic()
        share = progress.done / progress.total
        of_total = f"/{progress.total:,.0f}" if math.isfinite(progress.total) else ""
        status = f"{progress.done:,.0f}{of_total} {progress.unit}"
        if share > self._first and now > self._began:
            pace = (share - self._first) / (now - self._began)
            status += f", {pace * progress.total:.3g}/s, {timedelta(seconds=round((1 - share) / pace))} left"
        if "loss" in progress.metrics:
            status += f", loss {progress.metrics['loss']:.3f}"
        self._bars.update(self._bar, completed=share, status=status)
        if self._bars.disable and (now - self._printed > _LINE_SECONDS or share == 1):
            self._printed = now
            log.info("%s: %s", progress.title, status)

    def _store(self, progress: Progress) -> None:
        for store in list(self._stores):
            try:
                store.add(progress.title.removeprefix("train "), progress.step, progress.metrics)
            except Exception as error:  # a service's outage must not end the training
                log.warning("A metric store failed, and gets no more figures: %s", error)
                self._stores.remove(store)


@contextmanager
def showing_progress(stores: Sequence[MetricStore]) -> Iterator[None]:
    console = Console(stderr=True)
    source = logging.getLogger("offrl.core.progress")
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TextColumn("{task.fields[status]}")
    with Bars(*columns, console=console, disable=not console.is_terminal, redirect_stdout=False) as bars:
        display = _Display(bars, stores)
        source.setLevel(logging.DEBUG)
        source.propagate = False
        source.addHandler(display)
        try:
            yield
        finally:
            source.removeHandler(display)
