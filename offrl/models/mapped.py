"""Weights that stay in their files until they are needed, so that no process holds a whole large model.

transformers maps a weight from its file when the type asked for is the stored one. The pages belong to the node's
file cache, where all of its workers share them.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from offrl.models.hardware import Hardware


def stored_weights(folder: Path) -> dict[str, Tensor]:
    """Maps a folder's weights from its files, so they take no memory of their own, and outlive the folder."""
    return {
        name: value for path in sorted(folder.glob("model*.safetensors")) for name, value in load_file(path).items()
    }


def as_stored(config: Any, source: Path) -> dict[str, Any]:
    """Options for `from_pretrained`. The config's own type may be narrower than the files', so it is cleared."""
    config.dtype = None
    config.get_text_config().dtype = None
    # After `top_layers` in bf16 only the trained layers are in fp32, and `auto` would round them.
    is_mixed = len({value.dtype for value in stored_weights(source).values() if value.ndim > 1}) > 1
    return {"config": config, "dtype": torch.float32 if is_mixed else "auto"}


class Streamed(TorchFunctionMode):
    """A context in which `lm` computes on `hardware`, copying each weight there only while it is used."""

    def __init__(self, lm: nn.Module, hardware: Hardware) -> None:
        super().__init__()
        self._own = {id(parameter) for parameter in lm.parameters()}
        self._hardware = hardware
        for buffer in lm.buffers():
            buffer.data = buffer.data.to(hardware.device)

    def _placed(self, parameter: nn.Parameter) -> Tensor:
        if id(parameter) not in self._own:
            return parameter
        return parameter.detach().to(self._hardware.device, self._hardware.dtype)

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        args, options = tree_map_only(nn.Parameter, self._placed, (args, kwargs or {}))
        return function(*args, **options)
