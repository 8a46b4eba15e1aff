"""A training stage, as each training worker runs it."""

import gc
import logging
import os
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from offrl.config.job import Job, Selection
from offrl.corpus.shards import Shard
from offrl.errors import UserError
from offrl.methods.course import OfflineCourse
from offrl.methods.method import Method
from offrl.methods.registry import METHODS
from offrl.models.card import CRITIC, Card
from offrl.models.checksum import share_changed_in_bf16
from offrl.models.devices import DeviceSpec
from offrl.models.hardware import CPU, Hardware
from offrl.models.language_model import LanguageModel
from offrl.models.memory import pack_budget, recompute_layers
from offrl.models.network import Network
from offrl.models.sources import local_source
from offrl.pipeline.settings import markup_of, rule_of
from offrl.pipeline.work import TrainWork
from offrl.selection.task import SelectorTask
from offrl.storage.folder import Folder
from offrl.tracking.task import TrackerTask
from offrl.training.backend import Backend, Optimisation, TorchBackend
from offrl.training.checkpoints import Checkpoints
from offrl.training.group import Group
from offrl.training.learner import Learner
from offrl.training.loop import Course, Loop, Schedule
from offrl.training.objective import Objective
from offrl.training.rows import RowCourse, RowTask

if TYPE_CHECKING:
    from offrl.online.crew import Crew

log = logging.getLogger(__name__)
_MOSTLY_ROUNDED_AWAY = 0.25
"""The share of weights that must still differ in bf16."""
_TASKS: dict[str, Any] = {"selector": SelectorTask, "tracker": TrackerTask}


def _optimisation(settings: Any) -> Optimisation:
    return Optimisation(**{each.name: getattr(settings, each.name) for each in fields(Optimisation)})


@dataclass(frozen=True)
class Fitting:
    job: Job | Selection
    zero: int
    device: DeviceSpec
    crew: "Crew | None" = None
    pack_tokens: int | None = None
    """Set after running out of memory."""
    group: Group = field(default_factory=Group)

    def run(self, works: Sequence[TrainWork], group: Group) -> None:
        replace(self, group=group)._run(works)

    def _run(self, works: Sequence[TrainWork]) -> None:
        """One process group trains them all in turn, since starting a group is slow."""
        for work in works:
            if self.group.lead(work.finished):
                continue
            try:
                with ExitStack() as stack:
                    self._fit(work, local_source(work.start.model().uri if work.start else work.pretrained, stack))
            except UserError as error:
                raise type(error)(f"{work.stage.title}: {error}", *error.args[1:]) from error
            gc.collect()

    def _hardware(self) -> Hardware:
        hardware = self.device.open()
        if not hardware.is_gpu:  # saving a model imports DeepSpeed, which would warn that it found no GPU
            os.environ.setdefault("DS_ACCELERATOR", "cpu")
        return hardware

    def _learner(self, settings: Any, network: nn.Module, objective: Objective, body: Any) -> Learner:
        hardware, compute, optimisation = self._hardware(), self.job.compute, _optimisation(settings)
        network.to(hardware.device)
        if compute.recompute:
            recompute_layers(body)
        backend: Backend
        if self.group.is_distributed:
            from offrl.training.zero import DeepSpeedBackend

            backend = DeepSpeedBackend(
                network, optimisation, hardware, self.group, self.zero, compute.offload, compute.verbose
            )
        else:
            backend = TorchBackend(network, optimisation, hardware)
        budget = self.pack_tokens or compute.pack_tokens or pack_budget(body, True, compute.recompute, hardware.device)
        dropout = getattr(settings, "dropout", False)
        return Learner(network, objective, backend, hardware.device, budget, dropout, group=self.group)

    def learner(self, work: TrainWork, source: str) -> tuple[Learner, Method[Any]]:
        assert isinstance(self.job, Job)
        settings, kind, markup, hardware = work.settings, METHODS[work.kind], markup_of(self.job), self._hardware()
        # Weights that stay frozen need no copy in fp32.
        trained = hardware if settings.lora else replace(hardware, dtype=torch.float32)
        model = LanguageModel.load(source, kind.markup(settings, markup), trained)
        if settings.top_layers:
            model.train_only_top(settings.top_layers)
        if settings.lora:
            model = model.adapted(settings.lora.rank, settings.lora.alpha)
        method = kind(settings, rule_of(self.job), model, lambda: LanguageModel.load(source, markup, hardware))
        return self._learner(settings, Network(model.lm, model.flat, method.head()), method, model.lm), method

    def _keep(self, work: TrainWork, source: str) -> None:
        """For `base: none`: the model as it is, in the layout that later stages read."""
        model = LanguageModel.load(source, markup_of(self.job), replace(self._hardware(), device=CPU.device))
        with (work.stage.folder / "model").filling() as path:
            model.save(path)
            Card(work.kind, model.renderer.markup).write(path)
        work.stage.publish(list(work.stage.folder.sizes()), model="model", seconds=0, history=[])

    def _course(self, work: TrainWork, learner: Learner, method: Method[Any]) -> Course:
        card = Card(work.kind, method.renderer.markup)
        parts: tuple[Any, Any, list[Shard], list[Shard], Card] = (method, learner, work.train, work.dev, card)
        if self.crew is None or work.collect is None:
            return OfflineCourse(*parts)
        from offrl.online.courses import course_for

        rounds: Folder = work.stage.folder / "rounds"
        return course_for(method)(*parts, self.crew, rounds, work.seed, work.collect)

    def _fit(self, work: TrainWork, source: str) -> None:
        settings, compute = work.settings, self.job.compute
        if settings is None:
            return self.group.lead(lambda: self._keep(work, source))
        torch.manual_seed(work.seed)
        course: Course
        if work.task:
            task: RowTask = _TASKS[work.kind](source, **work.task)
            learner = self._learner(settings, task.network, task, task.body)
            course = RowCourse(task, learner, work.train, work.dev)
        else:
            learner, method = self.learner(work, source)
            course = self._course(work, learner, method)
        setup: dict[str, Any] = {"runner": compute.runner, "precision": compute.precision}
        setup["dtype"] = str(self._hardware().dtype).removeprefix("torch.")
        if self.group.is_distributed:
            setup |= {"workers": learner.group.size, "zero": self.zero}
        schedule = Schedule(
            work.stage.title,
            getattr(settings, "rounds", None) or settings.epochs,
            settings.batch,
            work.seed,
            _optimisation(settings),
            settings.validate_every,
            compute.checkpoint_seconds,
        )
        Loop(learner, course, schedule, Checkpoints(work.stage, learner, setup)).run()
        if self.group.rank == 0 and work.start and settings.lr and self._hardware().dtype == torch.bfloat16:
            _warn_if_rounded_away(work, Path(source))
        return learner.backend.close()


def _warn_if_rounded_away(work: TrainWork, start: Path) -> None:
    with work.model().on_disk() as trained:
        share = share_changed_in_bf16(start, trained / CRITIC if (trained / CRITIC).is_dir() else trained)
    if share is not None and share < _MOSTLY_ROUNDED_AWAY:
        log.warning(
            "%s: the update is so small that in bf16, as the engines run it, only %.0f%% of the weights have changed. "
            "Raise its `lr`, train for longer, or set compute.precision=fp32",
            work.stage.title,
            100 * share,
        )
