"""A network under a back end: one optimiser step, or one pass without gradients, shared among the workers."""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import TypeVar

import torch
from torch import Tensor, nn

from offrl.corpus.batching import batches
from offrl.errors import PackTooBig, UserError
from offrl.models.memory import too_little_memory
from offrl.models.network import Outputs, Request
from offrl.tokens.packing import Pack, Turn
from offrl.training.backend import Backend
from offrl.training.dataset import Dataset, Place
from offrl.training.group import Group
from offrl.training.objective import Objective
from offrl.training.sampled_softmax import ColumnSampler

log = logging.getLogger(__name__)
T = TypeVar("T")
_READ_AT_ONCE = 16
"""Dialogues for each worker in a pass without gradients."""


@dataclass
class Learner:
    network: nn.Module
    objective: Objective
    backend: Backend
    device: torch.device
    pack_tokens: int
    dropout: bool = False
    sampler: ColumnSampler | None = None
    group: Group = field(default_factory=Group)
    _running: Pack | None = None

    def share(self, dataset: Dataset, places: Sequence[Place]) -> list[list[Turn]]:
        """This worker's dialogues among `places`."""
        return [dataset.get(*place) for place in places[self.group.rank :: self.group.size]]

    def _packs(self, dialogues: Sequence[list[Turn]]) -> Iterator[tuple[Pack, bool]]:
        """Packs, and whether each counts. ZeRO needs every worker to run the same number, so some are filler."""
        groups = self.objective.partition(dialogues, self.pack_tokens)
        everyone = self.group.gather((len(groups), groups[0][:1] if groups else []))
        most, filler = max(everyone, key=lambda offer: offer[0])
        for index, turns in enumerate(groups + [filler] * (most - len(groups))):
            self._running = packed = self.objective.pack(turns, self.device)
            yield packed, index < len(groups)

    def _within_memory(self, attempt: Callable[[], T]) -> T:
        """Tries again with packs of half the size, which changes no result."""
        while True:
            try:
                return attempt()
            except torch.OutOfMemoryError:
                pass  # the traceback holds the failed pass's tensors, so the retry must be outside this block
            if self._running is None or len(self._running.turns) == 1:
                raise too_little_memory("turn")
            self.pack_tokens = self._running.size // 2
            message = f"Out of memory, so packs are cut to {self.pack_tokens:,} tokens (compute.pack_tokens)"
            if not self.backend.discard():
                raise PackTooBig(message, self.pack_tokens)
            log.warning("%s", message)

    def accumulate(self, dialogues: Sequence[list[Turn]], seed: int) -> dict[str, float]:
        """Leave the gradient of the whole step's mean loss. Returns the means of what the loss logs."""
        turns = list(chain.from_iterable(dialogues))
        totals = self.group.sum(self.objective.totals(turns))
        if not totals["units"]:
            return {}
        columns = None
        if self.sampler:
            targets = self.group.gather({token for turn in turns for row in turn for token in row.reply})
            columns = self.sampler.draw(set().union(*targets), seed, self.device)
        self.network.train(self.dropout)
        torch.manual_seed(seed + self.group.rank)
        sums: dict[str, Tensor] = {}
        for one, counts in self._packs(dialogues):
            terms = self.objective.loss(self.backend.forward(one, self.objective.request(one, columns)), one, totals)
            self.backend.backward(terms["loss"].sum() * (counts / totals["units"]))
            for name, values in terms.items():
                sums[name] = sums.get(name, 0) + values.detach().sum() * counts
        return self.group.sum({name: float(total) / totals["units"] for name, total in sums.items()})

    def step(self, dialogues: Sequence[list[Turn]], rate: float, seed: int) -> dict[str, float]:
        """Empty if no worker had a row."""
        metrics = self._within_memory(partial(self.accumulate, dialogues, seed))
        if not metrics:
            return {}
        if not math.isfinite(metrics["loss"]):
            raise UserError("The loss is no longer a finite number. Lower `lr`.")
        norm = self.backend.step(rate)
        self.objective.after_step(self.backend.gathered)
        return {**metrics, "gradient_norm": norm, "lr": rate}

    def infer(
        self, dataset: Dataset, request: Request | None = None, then: Callable[[Pack, Outputs], Outputs] | None = None
    ) -> Iterator[tuple[Pack, Outputs]]:
        """This worker's packs, in order, with their outputs over the whole vocabulary. Read it to its end.

        `then` replaces the outputs. It runs on filler packs too, so it may use a model that ZeRO-3 has partitioned.
        """
        self.network.eval()

        @torch.no_grad()
        def run(dialogues: list[list[Turn]]) -> list[tuple[Pack, Outputs]]:
            found = []
            for one, counts in self._packs(dialogues):
                outputs = self.backend.forward(one, request or self.objective.request(one, None))
                outputs = then(one, outputs) if then else outputs
                if counts:
                    found.append((one, outputs))
            return found

        for places in batches(dataset.places(), _READ_AT_ONCE * self.group.size):
            yield from self._within_memory(partial(run, self.share(dataset, places)))

    def mean_loss(self, dataset: Dataset) -> float | None:
        def terms(one: Pack, outputs: Outputs) -> Outputs:
            return self.objective.loss(outputs, one, self.objective.totals(one.turns))

        loss = units = 0.0
        for one, found in self.infer(dataset, then=terms):
            loss += float(found["loss"].sum())
            units += self.objective.totals(one.turns)["units"]
        sums = self.group.sum({"loss": loss, "units": units})
        return sums["loss"] / sums["units"] if sums["units"] else None

    def weights(self, exact: bool = True) -> dict[str, Tensor]:
        """Every worker calls this; the first gets whole copies. Tied weights stay tied.

        Without `exact`, they are those that the forward pass uses, which may be rounded to bf16.
        """
        copies: dict[int, Tensor] = {}
        for parameter in self.network.parameters():
            master = self.backend.master(parameter) if exact else None
            with self.backend.gathered([parameter] if master is None else []):
                if self.group.rank == 0:
                    copies[id(parameter)] = (parameter if master is None else master).detach().to("cpu", copy=True)
        named = self.network.state_dict(keep_vars=True).items()
        return {name: copies.get(id(value), value) for name, value in named} if self.group.rank == 0 else {}
