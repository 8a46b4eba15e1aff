"""A training stage, as each training worker runs it."""

import gc
import logging
import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from offrl.core.config import training as config
from offrl.core.errors import UserError
from offrl.core.storage.stage import StageFolder
from offrl.data.shards import examples_of
from offrl.models.checksum import share_changed_in_bf16
from offrl.models.hardware import CPU, Hardware
from offrl.models.language_model import LanguageModel, place
from offrl.models.loading import load_config
from offrl.models.lora import Unadapted
from offrl.models.mapped import Streamed
from offrl.models.memory import pack_budget
from offrl.models.metadata import CRITIC, METADATA, ModelMetadata
from offrl.models.network import Network
from offrl.models.sources import local_source
from offrl.models.stock_layers import parameter_count, recompute_layers
from offrl.models.utilisation import peak_flops, training_flops
from offrl.pipeline.resources import ResourcePlan
from offrl.pipeline.stages.step import model_folder
from offrl.pipeline.stages.train_spec import LanguageTask, TrainSpec
from offrl.suggest.guard_file import read_guard
from offrl.training.backend import Backend, Optimisation, TorchBackend
from offrl.training.checkpoints import Checkpoints
from offrl.training.encoder_task import EncoderTask
from offrl.training.learner import Learner
from offrl.training.methods.registry import METHODS
from offrl.training.methods.task import MethodTask
from offrl.training.objective import Objective
from offrl.training.rl.loop import RlLoop
from offrl.training.rl.rollout_pool import RolloutPool
from offrl.training.rl.watch import Watch
from offrl.training.trainer import Schedule, Trainer
from offrl.training.worker_group import WorkerGroup

log = logging.getLogger(__name__)
_MOSTLY_ROUNDED_AWAY = 0.25
"""The share of weights that must still differ in bf16."""


def train_all(
    models: Sequence[tuple[StageFolder, TrainSpec]],
    resources: ResourcePlan,
    pool: RolloutPool | None,
    pack_tokens: int | None,
    workers: WorkerGroup,
) -> None:
    """Trains the models in turn on one process group, since starting a group is slow."""
    worker = TrainWorker(resources, workers, pack_tokens)
    for store, spec in models:
        if workers.lead(store.finished):
            continue
        try:
            with ExitStack() as stack:
                start = spec.start if isinstance(spec.start, str) else model_folder(spec.start).uri
                worker.train(store, spec, local_source(start, stack), pool)
        except UserError as error:
            raise UserError(f"{store.title}: {error}") from error
        gc.collect()


class TrainWorker:
    """Builds the learner for a model, and trains it."""

    def __init__(self, resources: ResourcePlan, workers: WorkerGroup, pack_tokens: int | None = None) -> None:
        self._compute = resources.compute
        self._zero = resources.zero
        self._workers = workers
        self._pack_tokens = pack_tokens
        self._splits_weights = workers.is_distributed and resources.zero == 3
        self._hardware = resources.device.open()
        if not self._hardware.is_gpu:  # saving a model imports DeepSpeed, which would warn that it found no GPU
            os.environ.setdefault("DS_ACCELERATOR", "cpu")

    def train(self, store: StageFolder, spec: TrainSpec, source: str, pool: RolloutPool | None) -> None:
        """Trains one model, starting from `source` on this node."""
        settings = spec.settings
        if settings is None:
            return self._workers.lead(partial(self._keep_pretrained, store, spec, source))
        if isinstance(settings, config.Training):
            steps = settings.steps(sum(shard.size for shard in spec.train))
            settings = settings.fitted(parameter_count(load_config(source)), steps)
            spec = replace(spec, settings=settings)
        torch.manual_seed(spec.seed)
        build = self.method_task if isinstance(spec.task, LanguageTask) else self._encoder_task
        task: MethodTask | EncoderTask = build(spec, source)
        schedule = Schedule(
            store.title,
            settings.epoch_count,
            settings.batch,
            spec.seed,
            self.optimisation(settings),
            settings.validate_every,
            self._compute.checkpoint_seconds,
            spec.until,
        )
        trainer = Trainer(task.learner, schedule, Checkpoints(store, task.learner, self._checkpoint_setup()))
        if spec.rollouts and pool and isinstance(task, MethodTask):
            watch = Watch(task.method.rule, examples_of(spec.rollouts.start), read_guard(spec.rollouts.guard))
            RlLoop(task, trainer, pool, spec.rollouts.sampling, store.folder, watch).run()
        else:
            trainer.fit(task)
        is_fine_tuned = isinstance(spec.start, StageFolder) and bool(settings.lr) and not spec.until
        if is_fine_tuned and self._workers.is_first and self._hardware.dtype == torch.bfloat16:
            _warn_if_rounded_away(store, Path(source))
        return task.learner.backend.close()

    def method_task(self, spec: TrainSpec, source: str) -> MethodTask:
        settings = spec.settings
        assert isinstance(settings, config.Training)
        assert isinstance(spec.task, LanguageTask)
        record = METHODS[spec.kind]
        # Weights that stay frozen need no copy in fp32.
        hardware = self._hardware if settings.lora else replace(self._hardware, dtype=torch.float32)
        prompt_format = spec.task.prompt_format
        if isinstance(spec.start, StageFolder):  # a method must prompt as its base model was trained to be
            prompt_format = prompt_format.rendered_as(ModelMetadata.read(Path(source)).prompt_format)
        own_format = record.method.prompt_format(settings, prompt_format)
        model = LanguageModel.load(source, own_format, None if self._splits_weights else hardware)
        if settings.top_layers:
            model.train_only_top(settings.top_layers)
        if settings.top_layers and not settings.lora and isinstance(spec.start, str):
            model.warn_unless_it_ends()
        if settings.lora:
            model = model.adapted(settings.lora.rank, settings.lora.alpha)
        model.check_export()
        with Streamed(model.lm, hardware) if self._splits_weights else nullcontext():
            method = record.method(settings, spec.task.rule, model)
            method.begin(spec.task.bank_train or spec.train)
        load_start = partial(
            LanguageModel.load, source, prompt_format, None if self._splits_weights else self._hardware
        )
        ref_model = _reference(model, load_start, self._hardware) if settings.needs_ref_model else None
        learner = self.learner(settings, Network(model.lm, model.flat, method.head), method, model.lm, ref_model)
        softmax_sample = settings.softmax_sample if isinstance(settings, config.Supervised) else None
        shards = spec.train, spec.dev
        banks = spec.task.bank_train, spec.task.bank_dev
        return record.task(
            spec.kind, record.scorer, method, model, learner, *shards, softmax_sample, load_start, *banks
        )

    def _encoder_task(self, spec: TrainSpec, source: str) -> EncoderTask:
        assert spec.settings
        assert not isinstance(spec.task, LanguageTask)
        objective = spec.task.open(source)
        learner = self.learner(spec.settings, objective.network, objective, objective.body, None)
        return EncoderTask(objective, learner, spec.train, spec.dev)

    def optimisation(self, settings: config.Optimising) -> Optimisation:
        rate = settings.usual_lr if settings.lr is None else settings.lr
        return Optimisation(
            rate, settings.betas, settings.weight_decay, settings.schedule, settings.warmup, settings.clip
        )

    def learner(
        self,
        settings: config.Optimising,
        network: nn.Module,
        objective: Objective,
        body: Any,
        ref_model: Network | None,
    ) -> Learner:
        """Builds the learner. `body` is the pretrained model within `network`."""
        compute = self._compute
        device = self._hardware.device
        if not self._splits_weights:
            network.to(device)
        if compute.recompute:
            recompute_layers(body)
        peak = peak_flops(device, self._hardware.dtype) / training_flops(body.base_model)  # ZeRO-3 will hide the sizes
        backend = self._backend(network, self.optimisation(settings))
        budget = self._pack_tokens or pack_budget(body, True, compute.recompute, device)
        dropout = settings.uses_dropout
        return Learner(network, objective, backend, device, budget, dropout, ref_model, None, self._workers, peak)

    def _backend(self, network: nn.Module, optimisation: Optimisation) -> Backend:
        if not self._workers.is_distributed:
            return TorchBackend(network, optimisation, self._hardware)
        from offrl.training.zero import DeepSpeedBackend

        compute = self._compute
        return DeepSpeedBackend(
            network, optimisation, self._hardware, self._workers, self._zero, compute.offload, compute.verbose
        )

    def _checkpoint_setup(self) -> dict[str, Any]:
        setup: dict[str, Any] = {"runner": self._compute.runner, "precision": self._compute.precision}
        setup["dtype"] = str(self._hardware.dtype).removeprefix("torch.")
        if self._workers.is_distributed:
            setup |= {"workers": self._workers.size, "zero": self._zero}
        return setup

    def _keep_pretrained(self, store: StageFolder, spec: TrainSpec, source: str) -> None:
        """Stores the pretrained model unchanged, for `base: none`."""
        assert isinstance(spec.task, LanguageTask)
        hardware = None if self._splits_weights else replace(self._hardware, device=CPU.device)
        prompt_format = spec.task.prompt_format
        if Path(source, METADATA).is_file():
            prompt_format = prompt_format.rendered_as(ModelMetadata.read(Path(source)).prompt_format)
        model = LanguageModel.load(source, prompt_format, hardware)
        model.warn_unless_it_ends()
        with (store.folder / "model").filling() as path:
            model.save(path)
            ModelMetadata(spec.kind, model.renderer.prompt_format).write(path)
        store.publish(list(store.folder.sizes()), model="model", seconds=0, history=[])


def _reference(model: LanguageModel, load_start: Callable[[], LanguageModel], hardware: Hardware) -> Network:
    """The model that training starts from, frozen. Under LoRA that needs no copy."""
    if model.adapter:
        return Unadapted(model.lm, model.flat, model.adapter, hardware)
    start = load_start()
    place(start.lm, hardware)
    return Network(start.lm.requires_grad_(False), start.flat)


def _warn_if_rounded_away(store: StageFolder, start: Path) -> None:
    with model_folder(store).on_disk() as trained:
        share = share_changed_in_bf16(start, trained / CRITIC if (trained / CRITIC).is_dir() else trained)
    if share is not None and share < _MOSTLY_ROUNDED_AWAY:
        log.warning(
            "%s: the update is so small that in bf16, as the engines run it, only %.0f%% of the weights have changed. "
            "Raise its `lr`, train for longer, or set compute.precision=fp32",
            store.title,
            100 * share,
        )
