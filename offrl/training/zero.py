"""The DeepSpeed back end: ZeRO stages 0 to 3, inside a process group that already exists."""

import logging
from collections.abc import Iterable
from contextlib import AbstractContextManager
from itertools import chain
from pathlib import Path
from typing import Any

import deepspeed
import torch
from deepspeed.utils import (
    safe_get_full_fp32_param,
    safe_get_full_optimizer_state,
    safe_set_full_fp32_param,
    safe_set_full_optimizer_state,
    safe_set_local_fp32_param,
    safe_set_local_optimizer_state,
)
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from offrl.models.hardware import Hardware, release_memory
from offrl.models.network import ForwardRequest, Outputs
from offrl.models.tokens.packing import Pack
from offrl.training.backend import PORTABLE, Optimisation
from offrl.training.worker_group import WorkerGroup

_BUCKET = 1 << 25
_WEIGHT = "weight"
_MOMENTS = ("exp_avg", "exp_avg_sq")


def _split_one_by_one(network: nn.Module, hardware: Hardware, config: dict[str, Any]) -> None:
    """Shards one weight at a time, since DeepSpeed would first put the whole network on the device."""
    deepspeed.init_distributed(dist_backend=torch.distributed.get_backend())
    for parameter in network.parameters():
        # A copy, since DeepSpeed broadcasts into it, and a write to a mapped file's page would make that page private.
        parameter.data = parameter.data.to(hardware.device, hardware.dtype, copy=True)
        deepspeed.zero.Init(nn.ParameterList([parameter]), config_dict_or_path=config, dtype=hardware.dtype)
        release_memory()  # the shards would otherwise pin the freed copies between them


class DeepSpeedBackend:
    """Trains on several workers under ZeRO."""

    def __init__(
        self,
        network: nn.Module,
        settings: Optimisation,
        hardware: Hardware,
        group: WorkerGroup,
        stage: int,
        offload: bool = False,
        verbose: bool = False,
    ) -> None:
        # On a CPU, DeepSpeed would first spend minutes compiling a collective that Gloo already has.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        logging.getLogger("DeepSpeed").setLevel(logging.INFO if verbose else logging.ERROR)
        self._group = group
        self._workers = group.size
        self._stage = stage
        self._rounds = hardware.dtype == torch.bfloat16
        self._trained = {name: parameter for name, parameter in network.named_parameters() if parameter.requires_grad}
        exact = {parameter: parameter.detach().cpu() for parameter in self._trained.values() if self._rounds}
        buffers = {name: buffer.to(hardware.device, copy=True) for name, buffer in network.named_buffers()}
        # At stage 0 in fp32, DeepSpeed would not say the norm that it clipped, so the optimiser clips instead.
        self._clips_itself = not stage and not self._rounds
        self._norm: Tensor | float = 0.0
        config: dict[str, Any] = {
            "train_micro_batch_size_per_gpu": 1,
            "managed_gradient_accumulation": False,  # a step has as many packs as its dialogues fill
            "gradient_clipping": 0.0 if self._clips_itself else settings.clip,
            "bf16": {"enabled": self._rounds},
            "zero_optimization": {"stage": stage, "reduce_bucket_size": _BUCKET, "allgather_bucket_size": _BUCKET},
        }
        if offload:
            memory = {"device": "cpu", "pin_memory": hardware.is_gpu}
            config["zero_optimization"]["offload_optimizer"] = memory
            if stage == 3:
                config["zero_optimization"]["offload_param"] = memory
            config["zero_force_ds_cpu_optimizer"] = False  # torch's fused AdamW runs there too, with no compiling
        group.barrier()  # a slow download must not time a collective out
        if stage == 3:
            _split_one_by_one(network, hardware, config)
        self._optimiser = settings.optimiser(network)
        if self._clips_itself:
            self._optimiser.register_step_pre_hook(lambda *_: self._clip(settings.clip))
        self._engine = deepspeed.initialize(model=network, optimizer=self._optimiser, config=config)[0]
        # At stage 0 in bf16, DeepSpeed takes an empty step that Adam would count.
        for state in self._optimiser.state.values():
            state["step"].zero_()
        if not stage and self._workers == 1 and hardware.dtype == torch.float32:
            self._engine.enable_backward_allreduce = False  # it would copy every gradient out and back
        for name, buffer in buffers.items():  # rotary frequencies must stay in fp32
            network.get_buffer(name).data = buffer
        self._stage_0_masters = self._unpartitioned_masters() if self._rounds and not stage else {}
        for parameter, value in exact.items():  # DeepSpeed made its master weights from the rounded ones
            self._set_state(parameter, _WEIGHT, value)

    def _clip(self, most: float) -> None:
        self._norm = nn.utils.clip_grad_norm_(self._trained.values(), most)

    def _unpartitioned_masters(self) -> dict[nn.Parameter, Tensor]:
        """Finds stage 0's fp32 weights, which DeepSpeed 0.20 keeps where its accessors do not look."""
        optimizer = self._engine.optimizer
        return dict(zip(chain(*optimizer.fp16_groups), chain(*optimizer.fp32_groups), strict=True))

    def _updated(self) -> list[Tensor]:
        """The tensors that Adam updates: one for each parameter at stage 0, and otherwise this worker's flat shares."""
        if self._stage == 3:
            return list(self._engine.optimizer.fp32_partitioned_groups_flat)
        return [tensor for group in self._optimiser.param_groups for tensor in group["params"]]

    def _allocate_moments(self) -> None:
        """Allocates Adam's moments, as its first step would."""
        for tensor in self._updated():
            if not self._optimiser.state[tensor]:
                moments = {name: torch.zeros_like(tensor) for name in _MOMENTS}
                self._optimiser.state[tensor] = {"step": torch.zeros((), device=tensor.device), **moments}
        if self._stage in (1, 2):
            self._engine.optimizer._lazy_init_hp_params_optimizer_state()

    def _unpartitioned(self, parameter: nn.Parameter, kind: str) -> Tensor:
        master = self._stage_0_masters.get(parameter, parameter)
        return master.data if kind == _WEIGHT else self._optimiser.state[master][kind]

    def _state(self, parameter: nn.Parameter, kind: str) -> Tensor:
        """Gathers a whole weight or moment in fp32. Every worker must ask."""
        if self._stage == 0:
            return self._unpartitioned(parameter, kind)
        whole: Tensor = (
            safe_get_full_fp32_param(parameter) if kind == _WEIGHT else safe_get_full_optimizer_state(parameter, kind)
        )
        return whole

    def _set_state(self, parameter: nn.Parameter, kind: str, whole: Tensor) -> None:
        if self._stage == 0:
            self._unpartitioned(parameter, kind).copy_(whole)
        elif self._stage < 3 and kind == _WEIGHT:
            safe_set_full_fp32_param(parameter, whole)
        elif self._stage < 3:
            safe_set_full_optimizer_state(parameter, whole, kind)
        elif kind == _WEIGHT:
            safe_set_local_fp32_param(parameter, self._own_slice(whole))
        else:
            safe_set_local_optimizer_state(parameter, self._own_slice(whole), kind)

    def _own_slice(self, whole: Tensor) -> Tensor:
        """This worker's ZeRO-3 slice. All are equal, with padding after the last."""
        size = -(-whole.numel() // self._workers)
        own = whole.flatten()[self._group.rank * size :][:size]
        return nn.functional.pad(own, (0, size - len(own)))

    def master(self, parameter: nn.Parameter) -> Tensor | None:
        return self._state(parameter, _WEIGHT) if self._rounds and parameter.requires_grad else None

    def forward(self, pack: Pack, request: ForwardRequest) -> Outputs:
        outputs: Outputs = self._engine(pack, request)
        return outputs

    def backward(self, loss: Tensor) -> None:
        self._engine.backward(loss * self._workers, scale_wrt_gas=False)  # DeepSpeed averages over workers

    def step(self, rate: float) -> Tensor | float:
        for group in self._engine.optimizer.param_groups:
            group["lr"] = rate
        self._engine.step()
        norm = self._engine.get_global_grad_norm()
        return self._norm if norm is None or self._clips_itself else norm

    def discard(self) -> bool:
        return False  # part of the gradient is already reduced, and other workers wait in a collective

    def gathered(self, parameters: Iterable[nn.Parameter]) -> AbstractContextManager[Any]:
        whole: AbstractContextManager[Any] = deepspeed.zero.GatheredParameters(list(parameters))
        return whole

    def save(self, path: Path) -> None:
        """Saves whole tensors by name, spread over the workers' files, so that any number of workers can load them."""
        self._allocate_moments()
        own = {}
        for index, (name, parameter) in enumerate(self._trained.items()):
            for kind in (_WEIGHT, *_MOMENTS):
                whole = self._state(parameter, kind)
                if index % self._workers == self._group.rank:
                    own[f"{kind}/{name}"] = whole.detach().to("cpu", copy=True).contiguous()
        if self._group.is_first:
            own["step"] = torch.stack([self._optimiser.state[tensor]["step"].cpu() for tensor in self._updated()]).max()
        path.mkdir(parents=True, exist_ok=True)
        save_file(own, path / PORTABLE.format(self._group.rank))

    def load(self, path: Path) -> None:
        self._group.barrier()
        if not (path / PORTABLE.format(0)).exists():  # format 1 also allows DeepSpeed's own checkpoints
            self._engine.load_checkpoint(str(path), tag="deepspeed", load_module_strict=False)
            return
        saved = {name: value for file in path.glob(PORTABLE.format("*")) for name, value in load_file(file).items()}
        self._allocate_moments()
        for tensor in self._updated():
            self._optimiser.state[tensor]["step"].copy_(saved["step"])
        for name, parameter in self._trained.items():
            with deepspeed.zero.GatheredParameters([parameter], modifier_rank=0):
                parameter.data.copy_(saved[f"{_WEIGHT}/{name}"])
            for kind in (_WEIGHT, *_MOMENTS):
                self._set_state(parameter, kind, saved[f"{kind}/{name}"])

    def close(self) -> None:
        self._engine.destroy()
