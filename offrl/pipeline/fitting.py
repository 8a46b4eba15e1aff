"""A training stage, as each training worker runs it."""

import gc
import os
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, fields, replace
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from offrl.config.job import Job
from offrl.corpus.shards import Shard
from offrl.errors import UserError
from offrl.methods.course import OfflineCourse
from offrl.methods.method import Method
from offrl.methods.registry import METHODS
from offrl.models.card import Card
from offrl.models.hardware import Hardware
from offrl.models.language_model import LanguageModel
from offrl.models.memory import pack_budget
from offrl.models.network import Network
from offrl.models.sources import folder_of
from offrl.pipeline.work import TrainWork, markup_of, rule_of
from offrl.storage.folder import Folder
from offrl.training.backend import Backend, Optimisation, TorchBackend
from offrl.training.checkpoints import Checkpoints
from offrl.training.group import Group
from offrl.training.learner import Learner
from offrl.training.loop import Course, Loop, Schedule

if TYPE_CHECKING:
    from offrl.online.crew import Crew


@dataclass(frozen=True)
class Fitting:
    job: Job
    zero: int
    crew: "Crew | None" = None
    pack_tokens: int | None = None
    """Set after running out of memory."""

    def run(self, works: Sequence[TrainWork]) -> None:
        """One process group trains them all in turn, since starting a group is slow."""
        for work in works:
            if Group().lead(work.finished):
                continue
            try:
                with ExitStack() as stack:
                    folder = work.start.model() if work.start else folder_of(work.pretrained)
                    source = stack.enter_context(folder.on_disk()) if folder else work.pretrained
                    self._fit(work, str(source))
            except UserError as error:
                raise type(error)(f"{work.stage.title}: {error}", *error.args[1:]) from error
            gc.collect()

    def learner(self, work: TrainWork, source: str) -> tuple[Learner, Method[Any], Optimisation]:
        settings, kind, markup = work.settings, METHODS[work.kind], markup_of(self.job)
        hardware = Hardware.detect(self.job.compute.precision, self.job.compute.gpus != 0)
        if not hardware.is_gpu:  # saving a model imports DeepSpeed, which would warn that it found no GPU
            os.environ.setdefault("DS_ACCELERATOR", "cpu")
        torch.manual_seed(work.seed)
        model = LanguageModel.load(source, kind.markup(settings, markup), replace(hardware, dtype=torch.float32))
        if settings.top_layers:
            model.train_only_top(settings.top_layers)
        method = kind(settings, rule_of(self.job), model, lambda: LanguageModel.load(source, markup, hardware))
        network = Network(model.lm, model.flat, method.head()).to(hardware.device)
        optimisation = Optimisation(**{field.name: getattr(settings, field.name) for field in fields(Optimisation)})
        backend: Backend
        if dist.is_initialized():
            from offrl.training.zero import DeepSpeedBackend

            backend = DeepSpeedBackend(network, optimisation, hardware, self.zero)
        else:
            backend = TorchBackend(network, optimisation, hardware)
        budget = self.pack_tokens or self.job.compute.pack_tokens or pack_budget(model.lm, training=True)
        learner = Learner(network, method, backend, hardware.device, budget, getattr(settings, "dropout", False))
        return learner, method, optimisation

    def _course(self, work: TrainWork, learner: Learner, method: Method[Any]) -> Course:
        card = Card(work.kind, method.renderer.markup)
        parts: tuple[Any, Any, list[Shard], list[Shard], Card] = (method, learner, work.train, work.dev, card)
        if self.crew is None or work.collect is None:
            return OfflineCourse(*parts)
        from offrl.online.courses import course_for

        rounds: Folder = work.stage.folder / "rounds"
        return course_for(method)(*parts, self.crew, rounds, work.seed, work.collect)

    def _fit(self, work: TrainWork, source: str) -> None:
        learner, method, optimisation = self.learner(work, source)
        settings, compute = work.settings, self.job.compute
        setup: dict[str, Any] = {"runner": compute.runner, "precision": compute.precision}
        if dist.is_initialized():
            setup |= {"workers": learner.group.size, "zero": self.zero}
        schedule = Schedule(
            work.stage.title,
            getattr(settings, "rounds", None) or settings.epochs,
            settings.batch,
            work.seed,
            optimisation,
            settings.validate_every,
            compute.checkpoint_seconds,
        )
        Loop(learner, self._course(work, learner, method), schedule, Checkpoints(work.stage, learner, setup)).run()
        learner.backend.close()
