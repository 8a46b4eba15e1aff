"""Checkpoints and exported models in a stage's folder. Each gets a path of its own; one small file says which count."""

import logging
import uuid
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch

from offrl.core.errors import UserError
from offrl.core.storage.checksums import checksums, damaged_files
from offrl.core.storage.stage import POINTER, StageFolder, read_versioned, write_versioned
from offrl.training.backend import PORTABLE
from offrl.training.learner import Learner

log = logging.getLogger(__name__)


@dataclass
class Position:
    """How far training has come."""

    epoch: int = 0
    step: int = 0
    """The step within the epoch."""
    updates: int = 0
    seconds: float = 0.0
    model: str | None = None
    """The folder of the best model so far."""
    validation_score: float | None = None
    history: list[dict[str, float]] = field(default_factory=list)
    """One entry for each finished epoch."""


class Checkpoints:
    """A training stage's resumable state, and its best model so far."""

    def __init__(self, stage: StageFolder, learner: Learner, setup: dict[str, Any]) -> None:
        """`setup` holds the compute settings that a checkpoint's layout depends on."""
        self._stage = stage
        self._folder = stage.folder
        self._learner = learner
        self._setup = setup

    def resume(self) -> Position:
        if not self._folder.has(POINTER):
            self._learner.workers.lead(self._keep_only)
            return Position()
        saved = read_versioned(self._folder, POINTER)
        self._check_setup(saved["setup"], f"{saved['state']}/{PORTABLE.format(0)}" in saved["files"])
        if self._learner.workers.lead(lambda: damaged_files(self._folder, saved["files"], saved.get("sha256", {}))):
            log.warning("%s: its checkpoint is damaged, so it starts again", self._stage.title)
            self._learner.workers.lead(lambda: self._folder.remove(""))
            return Position()
        # What a failed attempt left half written may be what fills the disk.
        self._learner.workers.lead(lambda: self._keep_only(saved["state"], saved["position"]["model"]))
        with (self._folder / saved["state"]).on_disk() as path:
            self._learner.backend.load(path)
            self._learner.objective.restore(torch.load(path / "method.pt", map_location="cpu"))
        return Position(**saved["position"])

    def _check_setup(self, saved: dict[str, Any], is_portable: bool) -> None:
        free = {"dtype", "workers", "zero"} if is_portable else {"dtype"}
        settings = {key: value for key, value in saved.items() if key not in free}
        otherwise = f"or delete {self._folder} to start it again."
        if settings != {key: value for key, value in self._setup.items() if key not in free}:
            wanted = " ".join(f"compute.{key}={value}" for key, value in settings.items())
            raise UserError(f"It was stopped part-way. Resume with {wanted}, {otherwise}")
        if saved.get("dtype", self._setup["dtype"]) != self._setup["dtype"]:  # the first release did not record it
            raise UserError(
                f"It was stopped part-way in {saved['dtype']}, and compute.precision=auto means "
                f"{self._setup['dtype']} on this hardware. Resume on the kind that it ran on, {otherwise}"
            )

    def save(self, position: Position) -> None:
        workers = self._learner.workers
        name = workers.lead(lambda: f"state-{uuid.uuid4().hex[:12]}")
        with (self._folder / name).filling() as path:
            self._learner.backend.save(path)
            if workers.is_first:
                torch.save(self._learner.objective.state(), path / "method.pt")
        workers.barrier()
        workers.lead(lambda: self._point_at(name, position))

    def _files(self, *folders: str | None) -> dict[str, int]:
        return {name: size for name, size in self._folder.sizes().items() if name.split("/")[0] in folders}

    def _point_at(self, name: str, position: Position) -> None:
        files = self._files(name, position.model)
        content = {"state": name, "setup": self._setup, "position": asdict(position), "files": files}
        if self._folder.is_local:  # an object store checks its own, and reading a checkpoint back would take minutes
            self._folder.sync(files)
            content["sha256"] = checksums(self._folder, files)
        write_versioned(self._folder, POINTER, content)
        self._keep_only(name, position.model)

    def _keep_only(self, *names: str | None) -> None:
        for child in self._folder.children():
            if child.startswith(("state-", "model-")) and child not in names:
                self._folder.remove(child)

    def export(self, write: Callable[[Path], None]) -> str:
        name = f"model-{uuid.uuid4().hex[:12]}"
        with (self._folder / name).filling() as path:
            write(path)
        return name

    def publish(self, position: Position) -> None:
        facts = {key: value for key, value in asdict(position).items() if key not in ("epoch", "step")}
        self._stage.publish(list(self._files(position.model)), **facts, setup=self._setup)
        self._folder.remove(POINTER)
        self._keep_only(position.model)
