"""A model folder made ready to decode with: its policy, and the critic that guides it if it has one."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn

from offrl.models.critic import Critic
from offrl.models.hardware import Hardware, pack_weights, set_weight
from offrl.models.language_model import LanguageModel
from offrl.models.metadata import ModelMetadata
from offrl.models.network import Network
from offrl.models.output_layer import LogitRule


def _centred(weight: Tensor) -> Tensor:
    """Softmax ignores a shift, and GPT-2's logits sit near -100, where bf16 steps by 0.5."""
    return (weight.float() - weight.float().mean(0)).to(weight.dtype)


def _needs_centring(model: LanguageModel, weight: Tensor) -> bool:
    return weight.dtype != torch.float32 and not model.flat and not LogitRule.of(model.lm).cap


def _tune(model: LanguageModel) -> None:
    layer = model.lm.get_output_embeddings()
    if _needs_centring(model, layer.weight):
        layer.weight = nn.Parameter(_centred(layer.weight))
    pack_weights(model.lm)


@dataclass(frozen=True)
class DecodingModel:
    """A policy as the decoder runs it, with its critic if it has one."""

    policy: LanguageModel
    critic: Critic | None
    eta: float
    banned: Tensor
    network: Network
    """For log-probabilities. It takes the output layer's weights before they are packed."""

    @classmethod
    def load(cls, path: Path, hardware: Hardware) -> "DecodingModel":
        metadata = ModelMetadata.read(path)
        policy = LanguageModel.load(path, metadata.prompt_format, hardware)
        eta = metadata.guide.eta if metadata.guide else 0
        banned = torch.tensor(policy.renderer.banned(policy.vocabulary), device=hardware.device)
        critic = Critic.load(path, metadata.prompt_format, hardware) if eta else None
        loaded = cls(policy, critic, eta, banned, Network(policy.lm, policy.flat))
        for trunk in (trunk for trunk in loaded.trunks if not trunk.flat):
            _tune(trunk)
        return loaded

    @property
    def trunks(self) -> list[LanguageModel]:
        """The policy, then any critic."""
        return [self.policy, *([self.critic.model] if self.critic else [])]

    def update(self, tensors: Mapping[str, Tensor]) -> None:
        """Replaces some of the policy's weights, by their stock names."""
        lm = self.policy.lm
        output_layer = lm.get_output_embeddings()
        output = self.network.output.weight  # the stock parameter, which may be the input embedding too
        has_new_output = False
        for name, value in tensors.items():
            owner, _, attribute = name.rpartition(".")
            layer = lm.get_submodule(owner)
            if (layer is output_layer and attribute == "weight") or getattr(layer, attribute, None) is output:
                output.data.copy_(value)
                has_new_output = True
            else:
                set_weight(layer, attribute, value.to(output.dtype))
        if has_new_output:
            set_weight(
                output_layer, "weight", _centred(output.data) if _needs_centring(self.policy, output) else output.data
            )

    def best_among(self, tokens: Tensor) -> Callable[[list[Tensor]], list[int]] | None:
        """From hidden states [trunks, D] to the likeliest of `tokens`. None unless those rows of the layer suffice."""
        if self.policy.flat or self.critic:
            return None
        tokens = tokens.to(self.banned.device)
        tokens = tokens[~torch.isin(tokens, self.banned)]
        rows = self.network.output.weight.detach()[tokens]
        weight = rows if rows.dtype == torch.float32 else _centred(rows)
        return lambda states: tokens[(torch.stack(states)[:, 0] @ weight.T).argmax(1)].tolist()

    def guided(self, logits: Tensor, last_hidden: Tensor) -> Tensor:
        """With a critic, log π + η(Q − V), less the terms that are the same for every token."""
        return logits.add_(self.critic.q(last_hidden), alpha=self.eta) if self.critic else logits
