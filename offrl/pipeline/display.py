"""Progress on the terminal, with rate and time left, and in TensorBoard."""

import logging
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, TextColumn
from rich.progress import Progress as Bars

from offrl.progress import Progress
from offrl.storage.folder import Folder

log = logging.getLogger(__name__)
_LINE_SECONDS = 30.0
"""How often to print a line where there is no terminal to draw a bar on."""
_UPLOAD_SECONDS = 30.0


class _Display(logging.Handler):
    def __init__(self, bars: Bars, boards: Path | None) -> None:
        super().__init__()
        self._bars = bars
        self._boards = boards
        self._title = ""
        self._writer: Any = None

    def _begin(self, progress: Progress) -> None:
        self.close()
        self._title = progress.title
        self._first = progress.done / progress.total
        self._began = time.monotonic()
        self._printed = self._began
        self._bar = self._bars.add_task(progress.title, total=1, status="")
        if self._boards:
            from torch.utils.tensorboard import SummaryWriter

            self._writer = SummaryWriter(str(self._boards / progress.title.removeprefix("train ")), flush_secs=10)

    def emit(self, record: logging.LogRecord) -> None:
        progress: Progress = record.__dict__["progress"]
        if progress.total and (progress.title != self._title or not progress.done):
            self._begin(progress)
        if self._writer:
            for name, value in progress.metrics.items():
                self._writer.add_scalar(name, value, progress.step)
        if progress.total:
            self._show(progress)

    def _show(self, progress: Progress) -> None:
        now = time.monotonic()
        share = progress.done / progress.total
        status = f"{progress.done:,.0f}/{progress.total:,.0f} {progress.unit}"
        if share > self._first and now > self._began:
            pace = (share - self._first) / (now - self._began)
            status += f", {pace * progress.total:.3g}/s, {timedelta(seconds=round((1 - share) / pace))} left"
        if "loss" in progress.metrics:
            status += f", loss {progress.metrics['loss']:.3f}"
        self._bars.update(self._bar, completed=share, status=status)
        if self._bars.disable and (now - self._printed > _LINE_SECONDS or share == 1):
            self._printed = now
            log.info("%s: %s", progress.title, status)

    def close(self) -> None:
        if self._writer:
            self._writer.close()


@contextmanager
def _mirrored(boards: Folder) -> Iterator[Path]:
    """A local path for event files. A remote folder gets them as they grow, and however the job ends."""
    if boards.is_local:
        yield Path(boards.uri)
        return
    with tempfile.TemporaryDirectory(prefix="offrl-") as scratch:
        uploaded: dict[str, int] = {}
        ended = threading.Event()

        def upload() -> None:
            last = False
            while not last:
                last = ended.wait(_UPLOAD_SECONDS)
                with suppress(OSError):  # an outage is reported by the stage that it stops
                    sizes = Folder(scratch).sizes()
                    Folder(scratch).copy_to(boards, [name for name in sizes if uploaded.get(name) != sizes[name]])
                    uploaded.update(sizes)

        thread = threading.Thread(target=upload, daemon=True)
        thread.start()
        try:
            yield Path(scratch)
        finally:
            ended.set()
            thread.join()


@contextmanager
def showing_progress(boards: Folder | None) -> Iterator[None]:
    console = Console(stderr=True)
    source = logging.getLogger("offrl.progress")
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TextColumn("{task.fields[status]}")
    with ExitStack() as stack:
        bars = stack.enter_context(
            Bars(*columns, console=console, disable=not console.is_terminal, redirect_stdout=False)
        )
        display = _Display(bars, stack.enter_context(_mirrored(boards)) if boards else None)
        source.setLevel(logging.DEBUG)
        source.propagate = False
        source.addHandler(display)
        stack.callback(display.close)
        stack.callback(source.removeHandler, display)
        yield
