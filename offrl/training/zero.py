"""The DeepSpeed back end: ZeRO stages 0 to 3, inside a process group that already exists."""

import logging
from collections.abc import Iterable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import deepspeed
import torch
from torch import Tensor, nn

from offrl.models.hardware import Hardware
from offrl.models.network import Outputs, Request
from offrl.tokens.packing import Pack
from offrl.training.backend import Optimisation
from offrl.training.group import Group

_BUCKET = 1 << 25


class DeepSpeedBackend:
    def __init__(
        self, network: nn.Module, settings: Optimisation, hardware: Hardware, stage: int, offload: bool = False
    ) -> None:
        # On a CPU, DeepSpeed would first spend minutes compiling a collective that Gloo already has.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        logging.getLogger("DeepSpeed").setLevel(logging.ERROR)
        self._workers = Group().size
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
        self._engine = deepspeed.initialize(model=network, optimizer=settings.optimiser(network), config=config)[0]
        if not stage and self._workers == 1 and hardware.dtype == torch.float32:
            self._engine.enable_backward_allreduce = False  # it would copy every gradient out and back
        for name, buffer in buffers.items():  # rotary frequencies must stay in fp32
            network.get_buffer(name).data = buffer

    def forward(self, pack: Pack, request: Request) -> Outputs:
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
        self._engine.load_checkpoint(str(path), tag="deepspeed", load_module_strict=False)

    def close(self) -> None:
        self._engine.destroy()
