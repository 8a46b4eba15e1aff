"""The one forward pass: a language model's trunk over a pack, then its output layer and any head."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from offrl.models.attention import run_trunk
from offrl.models.memory import in_halves, pack_budget
from offrl.models.output_layer import LogitRule, OutputLayer, Reduce, VocabSample, restrict
from offrl.models.tokens.packing import Pack, SampleGroup, pack, partition
from offrl.models.tokens.tree import Sample, Tree
from offrl.models.tree_layout import layout_of

Outputs = dict[str, Tensor]
"""Named tensors: a plain dictionary, because ZeRO-3 must find them to set its backward hooks."""


@dataclass(frozen=True)
class ForwardRequest:
    """What a loss wants from the forward pass."""

    logprobs: bool = True
    temperature: float = 1.0
    vocab_sample: VocabSample | None = None
    reduce: Reduce | None = None
    """Applied to the output layer's logits; the result is the output `reduced`."""
    head_reduce: Reduce | None = None
    """Passed to a head that is as wide as the vocabulary."""


def part(weights: dict[str, Tensor], prefix: str) -> dict[str, Tensor]:
    """One submodule's share of a network's weights."""
    return {name.removeprefix(prefix): value for name, value in weights.items() if name.startswith(prefix)}


def flat_forward(lm: Any, tree: Tree, nodes: Tensor) -> tuple[Tensor, Tensor]:
    """Hidden states and logits at `nodes`, from the model's stock forward over each root-to-leaf row."""
    paths = [tree.path(int(leaf)) for leaf in np.flatnonzero(tree.ends == np.arange(len(tree)) + 1)]
    rows = np.zeros((len(paths), max(map(len, paths))), np.int64)  # padding comes last, so nothing sees it
    row_of = np.zeros(len(tree), np.int64)
    for index, path in enumerate(paths):
        rows[index, : len(path)] = tree.tokens[path]
        row_of[path] = index
    output = lm(input_ids=torch.as_tensor(rows, device=nodes.device), use_cache=False, output_hidden_states=True)
    places = tuple(torch.as_tensor(index, device=nodes.device)[nodes] for index in (row_of, tree.depths))
    return output.hidden_states[-1][places], output.logits[places].float()


def stock_logits(lm: Any, hidden: Tensor) -> Tensor:
    return LogitRule.of(lm)(lm.get_output_embeddings()(hidden).float())


def tree_forward(lm: Any, tree: Tree, nodes: Tensor) -> Tensor:
    layout = layout_of(tree, nodes.device)
    return run_trunk(lm.base_model, layout.tokens, layout.positions, layout).index_select(0, nodes)


class KeepStates(nn.Module):
    """A head that only hands on the trunk's hidden states."""

    def forward(self, hidden: Tensor, pack: Pack, request: ForwardRequest) -> Outputs:
        return {"hidden": hidden}


class Network(nn.Module):
    """A language model and any head, run on a pack of token trees."""

    def __init__(self, lm: Any, flat: bool, head: nn.Module | None = None, output: Any = None) -> None:
        """`flat` is for models that cannot run on trees. `head` maps (hidden, pack, request) to outputs."""
        super().__init__()
        self.lm = lm
        self.flat = flat
        self.head = head
        self.output = OutputLayer(output or lm.get_output_embeddings(), LogitRule.of(lm))

    def prepare(self, packs: Sequence[Pack]) -> None:
        """Works out ahead of their passes what each pack's attention needs."""
        if not self.flat:
            for each in packs:
                layout_of(each.tree, each.nodes.device).prepare()

    def forward(self, pack: Pack, request: ForwardRequest) -> Outputs:
        logprobs = reduced = None
        if self.flat:
            hidden, logits = flat_forward(self.lm, pack.tree, pack.nodes)
            logprobs = (logits / request.temperature).log_softmax(1)[pack.state, pack.target]
            reduced = request.reduce(logits, slice(None)) if request.reduce else None
        else:
            hidden = tree_forward(self.lm, pack.tree, pack.nodes)
            if request.logprobs:
                logprobs, reduced = self.output(
                    hidden, pack.state, pack.target, request.temperature, request.vocab_sample, request.reduce
                )
        outputs = {"logprobs": logprobs, "reduced": reduced, **(self.head(hidden, pack, request) if self.head else {})}
        return {name: value for name, value in outputs.items() if value is not None}

    @torch.no_grad()
    def over(self, dialogues: Sequence[Sequence[Sample]], request: ForwardRequest) -> Iterator[tuple[Pack, Outputs]]:
        """Outputs for each dialogue's samples, in order, a pack at a time."""

        def run(groups: Sequence[SampleGroup]) -> list[tuple[Pack, Outputs]]:
            packed = pack(groups, self.lm.device)
            return [(packed, self(packed, request))]

        alone = [[[sample] for sample in samples] for samples in dialogues]
        for groups in partition(alone, pack_budget(self.lm)):
            yield from in_halves(run, groups, "reply")

    @torch.no_grad()
    def logits_of(self, pack: Pack, vocab_sample: VocabSample | None = None) -> Callable[[slice | Tensor], Tensor]:
        """A function that gives a frozen reference's logits at a few of the pack's states at a time."""
        if self.flat:
            logits = flat_forward(self.lm, pack.tree, pack.nodes)[1]
            return lambda states: logits[states] if vocab_sample is None else logits[states][:, vocab_sample.ids]
        hidden = tree_forward(self.lm, pack.tree, pack.nodes)
        weight, bias = restrict(self.output.weight, self.output.bias, vocab_sample)
        return lambda states: self.output.rule(F.linear(hidden[states], weight, bias).float())
