"""LoRA through peft. It changes the model in place, so the rest of the code sees a stock one."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from offrl.core.errors import UserError
from offrl.models.hardware import Hardware
from offrl.models.network import ForwardRequest, Network, Outputs
from offrl.models.output_layer import VocabSample
from offrl.models.tokens.packing import Pack

ADAPTER = "adapter"
_NAME = "default"


def per_layer_embeddings(lm: Any) -> list[nn.Module]:
    """Gemma 3n and 4 give each token a second embedding, which feeds every layer."""
    inputs = lm.get_input_embeddings()
    tables = (module for name, module in lm.named_modules() if name.endswith("embed_tokens_per_layer"))
    return [table for table in tables if table.num_embeddings == inputs.num_embeddings]


def _targets(lm: Any) -> str | list[str]:
    """Every linear layer of the text model. A mixture's experts and router are not such layers, and stay frozen."""
    has_experts = any(parameter.ndim == 3 for parameter in lm.parameters())
    if not has_experts and lm.config.get_text_config() is lm.config:
        return "all-linear"
    linear = {module for module in lm.get_decoder().modules() if isinstance(module, nn.Linear)}
    return [name for name, module in lm.named_modules() if module in linear]


@dataclass(frozen=True)
class Merge:
    """How an adapter's tensors change one of a stock model's weights."""

    weight: str
    factors: tuple[str, ...]
    """Their names: LoRA's two matrices, or one that holds the markers' rows."""
    scale: float = 1.0
    transposed: bool = False
    rows: tuple[int, ...] = ()

    def applied(self, own: Tensor, tensors: Mapping[str, Tensor]) -> Tensor:
        if self.rows:
            return own.index_copy(0, torch.tensor(self.rows, device=own.device), tensors[self.factors[0]].to(own))
        up, down = (tensors[name].float() for name in self.factors)
        change = up @ down * self.scale
        return (own + (change.T if self.transposed else change)).to(own.dtype)


class Adapter:
    """LoRA on a model, which can be switched off or merged."""

    def __init__(self, lm: Any, rank: int, alpha: int, markers: Sequence[int]) -> None:
        """The embeddings of `markers` are trained too."""
        if not find_spec("peft"):
            raise UserError("`lora` needs peft. Run: pip install 'offrl[train]'")
        from peft import LoraConfig, get_peft_model

        inputs = lm.get_input_embeddings()
        outputs = lm.get_output_embeddings()
        self._lm = lm
        self._tied = inputs.weight is outputs.weight
        self._output = [None if each is None else each.detach() for each in (outputs.weight, outputs.bias)]
        names = {module: name for name, module in lm.named_modules()}
        self._output_name = names[outputs]
        tables = [inputs, *([] if self._tied else [outputs]), *per_layer_embeddings(lm)]
        rows = {names[layer]: list(markers) for layer in tables if markers}
        config = LoraConfig(r=rank, lora_alpha=alpha, target_modules=_targets(lm), trainable_token_indices=rows or None)
        with warnings.catch_warnings(action="ignore"):  # it remarks on GPT-2's transposed weights
            self._peft: Any = get_peft_model(lm, config)

    def frozen_output(self, hardware: Hardware) -> SimpleNamespace:
        """The output layer under names of its own, which ZeRO-3 leaves whole."""
        weight, bias = (
            None if each is None else nn.Parameter(each.to(hardware.device, hardware.dtype), False)
            for each in self._output
        )
        return SimpleNamespace(weight=weight, bias=bias)

    @contextmanager
    def off(self) -> Iterator[None]:
        training = self._lm.training
        with torch.no_grad(), self._peft.disable_adapter():
            try:
                self._lm.eval()
                yield
            finally:
                self._lm.train(training)

    def merges(self) -> list[Merge]:
        found = []
        for name, module in self._lm.named_modules():
            if hasattr(module, "lora_A") and _NAME in module.lora_A:
                factors = tuple(f"{name}.lora_{part}.{_NAME}.weight" for part in "BA")
                found.append(Merge(f"{name}.weight", factors, module.scaling[_NAME], module.fan_in_fan_out))
            elif hasattr(module, "token_adapter") and not (self._tied and name == self._output_name):
                rows = tuple(module.token_adapter.token_indices[_NAME])
                found.append(
                    Merge(f"{name}.weight", (f"{name}.token_adapter.trainable_tokens_delta.{_NAME}",), rows=rows)
                )
        return found

    def merged(self, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        """A stock model's weights, from those of the adapted one."""
        merged = {
            name.replace(".token_adapter", "").replace(".base_layer", ""): value
            for name, value in weights.items()
            if ".lora_" not in name and ".trainable_tokens_" not in name
        }
        if self._tied:
            merged.pop(f"{self._output_name}.weight", None)
        return merged | {merge.weight: merge.applied(merged[merge.weight], weights) for merge in self.merges()}

    def save(self, path: Path, weights: dict[str, Tensor]) -> None:
        self._peft.peft_config[_NAME].base_model_name_or_path = None  # a stage's path, which means nothing elsewhere
        named = {f"base_model.model.{name}": value for name, value in weights.items()}
        self._peft.save_pretrained(path / ADAPTER, state_dict=named, save_embedding_layers=False)
        (path / ADAPTER / "README.md").unlink(missing_ok=True)  # an empty form


class Unadapted(Network):
    """The frozen reference: the model that is being trained, with its adapter off."""

    def __init__(self, lm: Any, flat: bool, adapter: Adapter, hardware: Hardware) -> None:
        super().__init__(lm, flat, output=adapter.frozen_output(hardware))
        self._adapter = adapter

    def forward(self, pack: Pack, request: ForwardRequest) -> Outputs:
        with self._adapter.off():
            return super().forward(pack, request)

    def logits_of(self, pack: Pack, vocab_sample: VocabSample | None = None) -> Any:
        with self._adapter.off():
            return super().logits_of(pack, vocab_sample)
