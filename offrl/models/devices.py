"""Where a process computes. This module holds all that differs between a GPU job and its rehearsal."""

import os
from dataclasses import dataclass
from typing import TYPE_CHECKING

from offrl.core.errors import UserError
from offrl.models.hub import REMOTE_CODE

if TYPE_CHECKING:
    from offrl.models.hardware import Hardware

_DRIVERS = {"11": 450, "12": 525, "13": 580}
"""The oldest NVIDIA driver for each major version of CUDA."""
_IMAGE_CUDA = "13"


@dataclass(frozen=True)
class DeviceSpec:
    """What the resource plan gave a job's processes, as a description that can travel to them."""

    precision: str = "auto"
    holds_gpu: bool = False
    rehearsal: bool = False
    remote_code: bool = False

    @property
    def uses_cuda(self) -> bool:
        return self.holds_gpu and not self.rehearsal

    @property
    def collective(self) -> str:
        return "nccl" if self.uses_cuda else "gloo"

    def prepare_worker(self) -> None:
        """Sets a worker's environment, before it imports DeepSpeed or vLLM."""
        if not self.uses_cuda:
            os.environ.update(CUDA_VISIBLE_DEVICES="", DS_ACCELERATOR="cpu")
        if self.remote_code:
            os.environ[REMOTE_CODE] = "1"

    def check(self, node: str) -> None:
        """Refuses a GPU that CUDA cannot open, since falling back to the CPU would waste it silently."""
        if self.uses_cuda and (fault := _cuda_fault()):
            raise UserError(
                f"{node} has a GPU that CUDA cannot open. {fault} "
                "To work without GPUs, set compute.gpus=0; to try the GPU plan on CPUs, set compute.rehearsal=true."
            )

    def open(self) -> "Hardware":
        from offrl.models.hardware import Hardware

        self.check("This machine")
        return Hardware.detect(self.precision, self.uses_cuda)


def _cuda_fault() -> str | None:
    import torch

    if torch.version.cuda is None:
        return (
            f"Its torch {torch.__version__} was built without CUDA. Install the build in cluster/requirements.txt, "
            f"which needs NVIDIA driver {_DRIVERS[_IMAGE_CUDA]} or later."
        )
    try:
        torch.cuda.init()
    except RuntimeError as error:
        driver = _DRIVERS.get(torch.version.cuda.split(".")[0])
        needed = f"NVIDIA driver {driver} or later" if driver else "an NVIDIA driver that supports it"
        reason = str(error).splitlines()[0].rstrip(". ")
        return f"Its torch was built for CUDA {torch.version.cuda}, which needs {needed}. CUDA says: {reason}."
    return None
