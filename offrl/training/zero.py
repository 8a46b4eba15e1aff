"""The DeepSpeed back end: ZeRO stages 0 to 3, inside a process group that already exists."""

import logging
from collections.abc import Iterable
from contextlib import AbstractContextManager
from itertools import chain
from pathlib import Path
from typing import Any

import deepspeed
import torch
from deepspeed.utils import safe_get_full_fp32_param, safe_set_full_fp32_param, safe_set_local_fp32_param
from torch import Tensor, nn

from offrl.models.hardware import Hardware
from offrl.models.network import ForwardRequest, Outputs
from offrl.tokens.packing import Pack
from offrl.training.backend import Optimisation
from offrl.training.worker_group import WorkerGroup

_BUCKET = 1 << 25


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
        trained = [parameter for parameter in network.parameters() if parameter.requires_grad]
        exact = {parameter: parameter.detach().cpu() for parameter in trained if self._rounds}
        buffers = {name: buffer.clone() for name, buffer in network.named_buffers()}
        config: dict[str, Any] = {
            "train_micro_batch_size_per_gpu": 1,
            "managed_gradient_accumulation": False,  # a step has as many packs as its dialogues fill
            "gradient_clipping": settings.clip,
            "bf16": {"enabled": hardware.dtype == torch.bfloat16},
            "zero_optimization": {"stage": stage, "reduce_bucket_size": _BUCKET, "allgather_bucket_size": _BUCKET},
        }
        if offload:
            memory = {"device": "cpu", "pin_memory": hardware.is_gpu}
            config["zero_optimization"] |= {"offload_optimizer": memory} | (
                {"offload_param": memory} if stage == 3 else {}
            )
            config["zero_force_ds_cpu_optimizer"] = False  # torch's fused AdamW runs there too, with no compiling
        group.barrier()  # a slow download must not time a collective out
        optimiser = settings.optimiser(network)
        self._engine = deepspeed.initialize(model=network, optimizer=optimiser, config=config)[0]
        for (
            state
        ) in optimiser.state.values():  # at stage 0 in bf16, DeepSpeed takes an empty step that Adam would count
            state["step"].zero_()
        if not stage and self._workers == 1 and hardware.dtype == torch.float32:
            self._engine.enable_backward_allreduce = False  # it would copy every gradient out and back
        for name, buffer in buffers.items():  # rotary frequencies must stay in fp32
            network.get_buffer(name).data = buffer
        self._stage_0_masters = self._unpartitioned_masters() if self._rounds and not stage else {}
        for parameter, value in exact.items():  # DeepSpeed made its master weights from the rounded ones
            self._set_master(parameter, value.to(hardware.device))

    def _unpartitioned_masters(self) -> dict[nn.Parameter, Tensor]:
        """At stage 0, DeepSpeed 0.20 keeps them where its accessors do not look."""
        optimizer = self._engine.optimizer
        return dict(zip(chain(*optimizer.fp16_groups), chain(*optimizer.fp32_groups), strict=True))

    def _set_master(self, parameter: nn.Parameter, value: Tensor) -> None:
        if self._stage == 0:
            self._stage_0_masters[parameter].data.copy_(value)
        elif self._stage < 3:
            safe_set_full_fp32_param(parameter, value)
        else:  # equal slices, with padding after the last
            padded = nn.functional.pad(value.flatten(), (0, -value.numel() % self._workers))
            safe_set_local_fp32_param(parameter, padded.chunk(self._workers)[self._group.rank])

    def master(self, parameter: nn.Parameter) -> Tensor | None:
        if not (self._rounds and parameter.requires_grad):
            return None
        whole: Tensor = self._stage_0_masters[parameter] if self._stage == 0 else safe_get_full_fp32_param(parameter)
        return whole

    def forward(self, pack: Pack, request: ForwardRequest) -> Outputs:
        outputs: Outputs = self._engine(pack, request)
        return outputs

    def backward(self, loss: Tensor) -> None:
        self._engine.backward(loss * self._workers, scale_wrt_gas=False)  # DeepSpeed averages over workers

    def step(self, rate: float) -> float:
        for group in self._engine.optimizer.param_groups:
            group["lr"] = rate
        self._engine.step()
        return float(self._engine.get_global_grad_norm() or 0)

    def discard(self) -> bool:
        return False  # part of the gradient is already reduced, and other workers wait in a collective

    def gathered(self, parameters: Iterable[nn.Parameter]) -> AbstractContextManager[Any]:
        whole: AbstractContextManager[Any] = deepspeed.zero.GatheredParameters(list(parameters))
        return whole

    def save(self, path: Path) -> None:
        self._engine.save_checkpoint(str(path), tag="deepspeed", save_latest=False, exclude_frozen_parameters=True)

    def load(self, path: Path) -> None:
        self._group.barrier()
        self._engine.load_checkpoint(str(path), tag="deepspeed", load_module_strict=False)

    def close(self) -> None:
        self._engine.destroy()
