"""The one decoder: a model that reads tokens into a cache and gives logits, for batches and for live requests."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path

import torch
from torch import Tensor, nn

from offrl.models.attention import run_trunk
from offrl.models.critic import Critic
from offrl.models.decoding.cache import CacheLayout, Extension, NodeCache
from offrl.models.decoding.vocabulary import FusedVocabulary, Vocabulary, vocabulary_for
from offrl.models.fast_paths import padded_vocabulary
from offrl.models.hardware import Hardware
from offrl.models.language_model import LanguageModel
from offrl.models.metadata import ModelMetadata
from offrl.models.network import Network
from offrl.models.packed_weights import pack_weights, set_weight
from offrl.models.tokens.tree import Tree, grow
from offrl.models.tree_layout import TreeLayout


def _centred(weight: Tensor) -> Tensor:
    """Softmax ignores a shift, and GPT-2's logits sit near -100, where bf16 steps by 0.5."""
    return (weight.float() - weight.float().mean(0)).to(weight.dtype)


def rounded_rows(rows: Tensor) -> Tensor:
    """Pads the rows with zeros to one of a few counts, by at most a quarter when there are many.

    oneDNN compiles and keeps a kernel for each count. With every count, a server would compile for ever, and grow.
    """
    step = 1 if len(rows) <= 4 else 2 if len(rows) <= 32 else 1 << (len(rows).bit_length() - 3)
    return torch.cat([rows, rows.new_zeros(-len(rows) % step, *rows.shape[1:])])


@dataclass(frozen=True)
class Decoder:
    """A policy made ready to decode with, and the critic that guides it if it has one."""

    policy: LanguageModel
    critic: Critic | None
    eta: float
    vocabulary: Vocabulary
    network: Network
    """For log-probabilities. It takes the output layer's weights before they are packed."""
    _fixed_steps: dict[int, bool] = field(default_factory=dict)

    @classmethod
    def load(
        cls, path: Path | str, hardware: Hardware, metadata: ModelMetadata | None = None, halved: bool = False
    ) -> "Decoder":
        """`metadata` takes the place of the folder's own. With it, `path` may be a hub's name.

        `halved` keeps fp32 weights as fp16, where that is faster.
        """
        metadata = metadata or ModelMetadata.read(Path(path))
        policy = LanguageModel.load(path, metadata.prompt_format, hardware)
        eta = metadata.guide.eta if metadata.guide else 0
        critic = Critic.load(Path(path), metadata.prompt_format, hardware) if eta else None
        network = Network(policy.lm, policy.flat)
        banned = torch.tensor(policy.renderer.banned(policy.vocabulary), dtype=torch.long, device=hardware.device)
        loaded = cls(policy, critic, eta, vocabulary_for(policy.vocabulary, banned, network.output.weight), network)
        if not policy.flat:
            policy.lm.get_output_embeddings().weight = nn.Parameter(loaded._output_weight())
            pack_weights(policy.lm, halved)
        if critic and not policy.flat:
            pack_weights(critic.model.lm.base_model, halved)
        return loaded

    def _output_weight(self) -> Tensor:
        """The stock weight as the decoder's own output layer holds it."""
        output = self.network.output
        weight: Tensor = output.weight.data
        if weight.dtype != torch.float32 and not output.rule.cap:
            weight = _centred(weight)
        is_padded = isinstance(self.vocabulary, FusedVocabulary) and output.bias is None
        return padded_vocabulary(weight) if is_padded else weight

    @property
    def trunks(self) -> list[LanguageModel]:
        """The policy, then any critic."""
        return [self.policy, *([self.critic.model] if self.critic else [])]

    def update(self, tensors: Mapping[str, Tensor]) -> None:
        """Replaces some of the policy's weights, by their stock names. It does so in place, where graphs see them."""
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
        if has_new_output and not self.policy.flat:
            set_weight(output_layer, "weight", self._output_weight())

    def no_states(self, rows: int) -> Tensor:
        return self.network.output.weight.data.new_zeros(rows, len(self.trunks), self.policy.hidden_size)

    def read(self, tree: Tree, cache: NodeCache, first_slot: int) -> Tensor:
        """[nodes, trunks, D] the hidden states of a tree, whose nodes fill the slots from `first_slot` on."""

        def keep(trunk: int, kind: str, layer: int, entries: Tensor) -> None:
            cache.write((trunk, kind, layer), slice(first_slot, first_slot + len(tree)), entries)

        states = []
        for number, trunk in enumerate(self.trunks):
            layout = TreeLayout(tree, self.vocabulary.banned.device, partial(keep, number))
            states.append(run_trunk(trunk.lm.base_model, layout.tokens, layout.positions, layout))
        return torch.stack(states, 1)

    def extend(self, extensions: Sequence[Extension], rounded: bool = False) -> Tensor:
        """[rows, trunks, D] the hidden states of the new tokens, from one pass. `rounded` adds filler to it."""
        tokens = torch.cat([extension.tokens for extension in extensions])
        positions = torch.cat([extension.positions for extension in extensions])
        inputs = (rounded_rows(tokens), rounded_rows(positions)) if rounded else (tokens, positions)
        trunks = enumerate(self.trunks)
        states = [run_trunk(trunk.lm.base_model, *inputs, CacheLayout(number, extensions)) for number, trunk in trunks]
        return torch.stack(states, 1)[: len(tokens)]

    def logits(self, states: Tensor) -> Tensor:
        """Logits from [rows, trunks, D]. They may be in the model's own type, with padding past the vocabulary."""
        logits: Tensor = self.policy.lm.get_output_embeddings()(states[:, 0])
        rule = self.network.output.rule
        if rule.scale == 1 and not rule.cap and not self.critic:
            return logits
        return self.guided(rule(logits[:, : self.vocabulary.size].float()), states[:, -1])

    @cached_property
    def node_bytes(self) -> int:
        """What the cache holds for one token."""
        if not self.policy.flat:
            cache = NodeCache(1)
            self.read(grow([(0,)]), cache, 0)
            return cache.nbytes
        config = self.policy.lm.config.get_text_config()
        return int(2 * config.num_hidden_layers * config.hidden_size * self.policy.lm.dtype.itemsize * len(self.trunks))

    def has_fixed_steps(self, count: int) -> bool:
        """Whether kernels do all of a step for prompts with `count` rows each, so that the host need not read them."""
        if not isinstance(self.vocabulary, FusedVocabulary):
            return False
        if count not in self._fixed_steps:
            zeros = self.vocabulary.banned.new_zeros(count)
            paths = torch.arange(count, dtype=torch.int32, device=zeros.device)[:, None]
            trial = Extension(NodeCache(count), zeros, zeros, paths, zeros, count)
            self.extend([trial])
            self._fixed_steps[count] = not trial.waited
        return self._fixed_steps[count]

    def best_among(self, tokens: Tensor) -> Callable[[list[Tensor]], list[int]] | None:
        """A function from states to the likeliest of `tokens`, or None if that needs the whole output layer."""
        if self.policy.flat or self.critic:
            return None
        tokens = tokens.to(self.vocabulary.banned.device)
        tokens = tokens[~torch.isin(tokens, self.vocabulary.banned)]
        rows = self.network.output.weight.detach()[tokens]
        weight = rows if rows.dtype == torch.float32 else _centred(rows)
        return lambda states: tokens[(torch.stack(states)[:, 0] @ weight.T).argmax(1)].tolist()

    def guided(self, logits: Tensor, last_hidden: Tensor) -> Tensor:
        """With a critic, log π + η(Q − V), less the terms that are the same for every token."""
        return logits.add_(self.critic.q(last_hidden), alpha=self.eta) if self.critic else logits
