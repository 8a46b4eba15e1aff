"""Where a job's curves go: TensorBoard, and W&B or MLflow if the job names them."""

import json
import os
import re
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Protocol

from offrl.core.environment import environment
from offrl.core.errors import UserError
from offrl.core.storage.folder import Folder

_UPLOAD_SECONDS = 30.0
_MOST_WRITERS = 64
_PROJECT = "offrl"


Samples = Sequence[Mapping[str, Any]]


class MetricStore(Protocol):
    """Takes the figures of each step."""

    def add(self, title: str, step: int, metrics: Mapping[str, float]) -> None: ...

    def add_samples(self, title: str, step: int, samples: Samples) -> None: ...


class _TensorBoard:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._writers: dict[str, Any] = {}

    def _writer(self, title: str) -> Any:
        from torch.utils.tensorboard import SummaryWriter

        if title not in self._writers:
            if len(self._writers) == _MOST_WRITERS:
                self._writers.pop(next(iter(self._writers))).close()
            self._writers[title] = SummaryWriter(str(self._path / title), flush_secs=10)
        return self._writers[title]

    def add_samples(self, title: str, step: int, samples: Samples) -> None:
        as_code = "\n".join(f"    {json.dumps(sample, ensure_ascii=False)}" for sample in samples)  # not as Markdown
        self._writer(title).add_text("samples", as_code, step)

    def add(self, title: str, step: int, metrics: Mapping[str, float]) -> None:
        for name, value in metrics.items():
            self._writer(title).add_scalar(name, value, step)

    def close(self) -> None:
        while self._writers:
            self._writers.popitem()[1].close()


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


class _Wandb:
    """One run for the job. Each model counts its own steps, since W&B's own count may never go back."""

    def __init__(self, out: Folder, stack: ExitStack) -> None:
        stack.enter_context(environment({"WANDB_ERROR_REPORTING": "false"}))
        import wandb

        folder = None if "WANDB_DIR" in os.environ or not out.is_local else out.uri
        # Its defaults would also upload the console's text and the command line, which may hold chats.
        settings = wandb.Settings(console="off", silent=True, x_disable_meta=True, disable_git=True, save_code=False)
        project = os.environ.get("WANDB_PROJECT", _PROJECT)
        name = os.environ.get("WANDB_NAME", _name_of(out))
        self._run = stack.enter_context(wandb.init(project=project, name=name, dir=folder, settings=settings))
        self._titles: set[str] = set()

    def add(self, title: str, step: int, metrics: Mapping[str, float]) -> None:
        if title not in self._titles:
            self._titles.add(title)
            self._run.define_metric(f"{title}/*", step_metric=f"{title}/step")
        self._run.log({f"{title}/{name}": value for name, value in {**metrics, "step": step}.items()})

    def add_samples(self, title: str, step: int, samples: Samples) -> None:
        import wandb

        rows = [[sample["from"], sample["text"], *sample["rewards"].values()] for sample in samples]
        table = wandb.Table(["from", "text", *samples[0]["rewards"]], rows)
        self._run.log({f"{title}/samples": table, f"{title}/step": step})


def _mlflow_name(name: str) -> str:
    """MLflow takes letters, digits, spaces and _-./, and no path that could be shortened."""
    parts = re.sub(r"[^\w./ -]", "_", name).split("/")
    return "/".join(part if part.strip(". ") else "_" for part in parts)


class _Mlflow:
    """One run for the job, in the store that MLFLOW_TRACKING_URI names."""

    def __init__(self, out: Folder, stack: ExitStack) -> None:
        stack.enter_context(environment({"MLFLOW_DISABLE_TELEMETRY": "true"}))
        import mlflow

        experiment = mlflow.set_experiment(os.environ.get("MLFLOW_EXPERIMENT_NAME", _PROJECT))
        self._mlflow = mlflow
        options: dict[str, Any] = {"experiment_id": experiment.experiment_id, "nested": bool(mlflow.active_run())}
        self._id = stack.enter_context(mlflow.start_run(run_name=_name_of(out), **options)).info.run_id
        stack.callback(mlflow.flush_async_logging)

    def add(self, title: str, step: int, metrics: Mapping[str, float]) -> None:
        named = {_mlflow_name(f"{title}/{name}"): value for name, value in metrics.items()}
        self._mlflow.log_metrics(named, step, synchronous=False, run_id=self._id)

    def add_samples(self, title: str, step: int, samples: Samples) -> None:
        name = _mlflow_name(f"samples/{title}/{step}.json")
        self._mlflow.log_dict({"samples": list(samples)}, name, run_id=self._id)


_SERVICES: dict[str, Callable[[Folder, ExitStack], MetricStore]] = {"wandb": _Wandb, "mlflow": _Mlflow}


def _name_of(out: Folder) -> str:
    return out.uri.rpartition("/")[2]


@contextmanager
def metric_stores(out: Folder, services: Sequence[str]) -> Iterator[list[MetricStore]]:
    with ExitStack() as stack:
        board = _TensorBoard(stack.enter_context(_mirrored(out / "tensorboard")))
        stack.callback(board.close)
        stores: list[MetricStore] = [board]
        for name in services:
            if not find_spec(name):
                raise UserError(f"compute.metrics names {name}, which is not installed. Run: pip install {name}")
            try:
                stores.append(_SERVICES[name](out, stack))
            except Exception as error:  # each has its own kinds, and those of its database or HTTP client
                raise UserError(f"compute.metrics: {name} cannot start: {error}") from error
        yield stores
