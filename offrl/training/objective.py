"""What the learner asks of a method, and what it gives the method's loss."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from offrl.models.network import ForwardRequest, Network
from offrl.models.output_layer import VocabSample
from offrl.models.tokens.packing import Pack, SampleGroup, pack, partition

Gathered = Callable[[Iterable[nn.Parameter]], AbstractContextManager[Any]]
"""Makes parameters whole for a while; ZeRO-3 otherwise keeps only a slice of each."""
_NOT_COMPUTED = torch.empty(0)


@dataclass(frozen=True)
class Totals:
    """Sums over a whole step, on all workers."""

    units: float
    """What the loss is a mean over: tokens, pairs or turns."""
    advantages: float = 0.0
    squared_advantages: float = 0.0


@dataclass(frozen=True)
class Predictions:
    """What the networks computed for a pack of T target tokens and U states. What was not asked for is empty."""

    logprobs: Tensor = _NOT_COMPUTED
    """[T]"""
    ref_logprobs: Tensor = _NOT_COMPUTED
    """[T] under the frozen model that training started from."""
    reduced: Tensor = _NOT_COMPUTED
    """[U, …] what the request's `reduce` made of each state's logits."""
    values: Tensor = _NOT_COMPUTED
    """[T]"""
    q: Tensor = _NOT_COMPUTED
    """[2, T] from ILQL's twin heads."""
    regulariser: Tensor = _NOT_COMPUTED
    """[2, T]"""
    hidden: Tensor = _NOT_COMPUTED
    """[U, D], detached. From the click head, only the state before each reply."""
    bank_logits: Tensor = _NOT_COMPUTED
    """[samples, replies] from the click head."""
    reply_terms: Tensor = _NOT_COMPUTED
    """[samples, 2]"""
    scores: Tensor = _NOT_COMPUTED
    """An encoder's number for each sample: a selector's logit, or a tracker's log-probability."""


@dataclass(frozen=True)
class LossInputs:
    """All that a loss may use."""

    pack: Any
    """What the objective's own `pack` made."""
    predictions: Predictions
    totals: Totals


@dataclass(frozen=True)
class Loss:
    """A value for each unit, and any other such values that are worth logging."""

    values: Tensor
    metrics: dict[str, Tensor] = field(default_factory=dict)


class Objective(ABC):
    """A loss, and how its samples are batched. The learner calls it; it never calls the learner."""

    needs_ref_logprobs = False
    """Whether each pass should also run the reference model."""
    averages_groups = False
    """Whether the loss is a mean over groups rather than over tokens."""

    def partition(self, dialogues: Sequence[list[SampleGroup]], budget: int) -> list[list[SampleGroup]]:
        return partition(dialogues, budget)

    def pack(self, groups: Sequence[SampleGroup], device: torch.device) -> Any:
        """Builds the network's input, which has the `groups` and a `size` in tokens."""
        return pack(groups, device)

    def totals(self, groups: Sequence[SampleGroup]) -> Totals:
        """This worker's share of the step's totals."""
        if self.averages_groups:
            return Totals(len(groups))
        return Totals(sum(len(sample.reply) for group in groups for sample in group))

    def request(self, pack: Pack, vocab_sample: VocabSample | None, ref_model: Network | None) -> ForwardRequest:
        return ForwardRequest(vocab_sample=vocab_sample)

    @abstractmethod
    def loss(self, inputs: LossInputs) -> Loss: ...

    def after_step(self, gathered: Gathered) -> None:
        return

    def state(self) -> dict[str, Any]:
        """What a checkpoint must hold beside the weights and the optimiser."""
        return {}

    def restore(self, state: dict[str, Any]) -> None:
        return
