"""Value and Q heads. Each is Linear(D, 2D), ReLU, Linear(2D, outputs)."""

import torch
from torch import Tensor, nn

from offrl.models.network import ForwardRequest, Outputs
from offrl.models.output_layer import Reduce, VocabSample, at_targets, reduce_chunks, restrict
from offrl.models.tokens.packing import Pack


class ValueHead(nn.Module):
    """V(s) from a hidden state."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(size, 2 * size), nn.ReLU(), nn.Linear(2 * size, 1))
        # A trunk's hidden states are large, so a random last layer would start far outside the reward's range.
        for parameter in self.layers[-1].parameters():
            nn.init.zeros_(parameter)

    def forward(self, hidden: Tensor, pack: Pack, request: ForwardRequest) -> Outputs:
        return {"values": self.layers(_scaled(hidden))[:, 0].float()[pack.state]}


def _scaled(hidden: Tensor) -> Tensor:
    """Normalises to unit RMS, since a few of GPT-2's features are in the hundreds."""
    return nn.functional.rms_norm(hidden, hidden.shape[-1:])


class QHead(nn.Module):
    """Q(s, a) for every token, from a hidden state."""

    def __init__(self, size: int, vocabulary: int) -> None:
        super().__init__()
        self.inner = nn.Sequential(nn.Linear(size, 2 * size), nn.ReLU())
        self.weight = nn.Parameter(torch.zeros(vocabulary, 2 * size))
        self.bias = nn.Parameter(torch.zeros(vocabulary))

    def forward(
        self, hidden: Tensor, pack: Pack, reduce: Reduce | None = None, vocab_sample: VocabSample | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """Q at the actions taken [T], and what `reduce` makes of each state's Q over the vocabulary."""
        inner = self.inner(_scaled(hidden))
        taken = at_targets(inner, self.weight, self.bias, pack.state, pack.target)
        return taken, reduce_chunks(inner, *restrict(self.weight, self.bias, vocab_sample), reduce) if reduce else None

    def every_action(self, hidden: Tensor) -> Tensor:
        return nn.functional.linear(self.inner(_scaled(hidden)), self.weight, self.bias).float()


class CriticHeads(nn.Module):
    """ILQL's twin Q heads and V."""

    def __init__(self, size: int, vocabulary: int) -> None:
        super().__init__()
        self.q = nn.ModuleList([QHead(size, vocabulary), QHead(size, vocabulary)])
        self.v = ValueHead(size)

    @property
    def twins(self) -> list[QHead]:
        return [head for head in self.q if isinstance(head, QHead)]

    def forward(self, hidden: Tensor, pack: Pack, request: ForwardRequest) -> Outputs:
        taken, reduced = zip(
            *(head(hidden, pack, request.head_reduce, request.vocab_sample) for head in self.q), strict=True
        )
        outputs = {"q": torch.stack(taken), "hidden": hidden.detach(), **self.v(hidden, pack, request)}
        return outputs | ({"regulariser": torch.stack(reduced)[:, pack.state]} if request.head_reduce else {})
