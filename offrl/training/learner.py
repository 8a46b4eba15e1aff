"""A network under a back end: one optimiser step, or one pass without gradients, shared among the workers."""

import logging
import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from functools import partial
from itertools import chain
from typing import TypeVar

import torch
from torch import Tensor, nn

from offrl.corpus.batching import batches
from offrl.errors import PackTooBig, UserError
from offrl.models.memory import too_little_memory
from offrl.models.network import ForwardRequest, Network
from offrl.models.utilisation import memory_gb
from offrl.tokens.packing import Pack, SampleGroup
from offrl.training.backend import Backend
from offrl.training.dataset import Dataset, DialogueIndex
from offrl.training.objective import LossInputs, Objective, Predictions, Totals
from offrl.training.sampled_softmax import VocabSampler
from offrl.training.worker_group import WorkerGroup

log = logging.getLogger(__name__)
T = TypeVar("T")
Dialogues = Sequence[list[SampleGroup]]
"""For each dialogue, a group of samples for each of its turns."""
DIVERGED = "The loss is no longer a finite number. Lower `lr`."
_READ_AT_ONCE = 16
"""Dialogues for each worker in a pass without gradients."""


@dataclass
class Learner:
    """One worker's copy or share of the model in training. Every worker makes every call."""

    network: nn.Module
    objective: Objective
    backend: Backend
    device: torch.device
    pack_tokens: int
    dropout: bool = False
    ref_model: Network | None = None
    vocab_sampler: VocabSampler | None = None
    workers: WorkerGroup = field(default_factory=WorkerGroup)
    peak_tokens_per_second: float = math.inf
    """What one worker would train on if its device only ever multiplied matrices."""
    _running: Pack | None = None
    _tokens: int = 0

    def share(self, dataset: Dataset, indices: Sequence[DialogueIndex]) -> Dialogues:
        """This worker's dialogues among `indices`."""
        return [dataset.get(*index) for index in indices[self.workers.rank :: self.workers.size]]

    def step(self, dialogues: Dialogues, rate: float, seed: int) -> dict[str, float]:
        """One update. Returns its metrics, which are empty if no worker had a sample."""
        began = time.perf_counter()
        metrics = self._within_memory(partial(self.accumulate, dialogues, seed))
        if not metrics:
            return {}
        if not math.isfinite(metrics["loss"]):
            raise UserError(DIVERGED)
        norm = self.backend.step(rate)
        if not math.isfinite(norm):
            raise UserError(DIVERGED)
        self.objective.after_step(self.backend.gathered)
        return {**metrics, "gradient_norm": norm, "lr": rate, **self._usage(time.perf_counter() - began)}

    def _usage(self, seconds: float) -> dict[str, float]:
        """This worker's."""
        rate = self._tokens / seconds
        return {
            "tokens_per_second": rate,
            "share_of_peak": rate / self.peak_tokens_per_second,
            "memory_gb": memory_gb(self.device),
        }

    def accumulate(self, dialogues: Dialogues, seed: int) -> dict[str, float]:
        """Leaves the gradient of the whole step's mean loss. Returns the means of what the loss logs."""
        groups = list(chain.from_iterable(dialogues))
        totals = Totals(**self.workers.sum(asdict(self.objective.totals(groups))))
        if not totals.units:
            return {}
        vocab_sample = None
        if self.vocab_sampler:
            targets = self.workers.gather({token for group in groups for sample in group for token in sample.reply})
            vocab_sample = self.vocab_sampler.draw(set().union(*targets), seed, self.device)
        self.network.train(self.dropout)
        torch.manual_seed(seed + self.workers.rank)
        sums: dict[str, Tensor] = {}
        self._tokens = 0
        for pack, is_real in self._packs(dialogues):
            request = self.objective.request(pack, vocab_sample, self.ref_model)
            predictions = self._predict(pack, request, self.objective.needs_ref_logprobs)
            loss = self.objective.loss(LossInputs(pack, predictions, totals))
            weight = 1.0 if is_real else 0.0
            self._tokens += pack.size if is_real else 0
            self.backend.backward(loss.values.sum() * (weight / totals.units))
            for name, values in {"loss": loss.values, **loss.metrics}.items():
                sums[name] = sums.get(name, 0) + values.detach().sum() * weight
        return self.workers.sum({name: float(total) / totals.units for name, total in sums.items()})

    def _predict(self, pack: Pack, request: ForwardRequest, with_ref_logprobs: bool) -> Predictions:
        outputs = self.backend.forward(pack, request)
        if not with_ref_logprobs:
            return Predictions(**outputs)
        assert self.ref_model
        ref_outputs = self.ref_model(pack, ForwardRequest(temperature=request.temperature))
        return Predictions(**outputs, ref_logprobs=ref_outputs["logprobs"])

    def _packs(self, dialogues: Dialogues) -> Iterator[tuple[Pack, bool]]:
        """Packs, and whether each is real. ZeRO needs every worker to run the same number, so some are filler."""
        parts = self.objective.partition(dialogues, self.pack_tokens)
        offers = self.workers.gather((len(parts), parts[0][:1] if parts else []))
        most, filler = max(offers, key=lambda offer: offer[0])
        for index, groups in enumerate(parts + [filler] * (most - len(parts))):
            pack = self.objective.pack(groups, self.device)
            self._running = pack
            yield pack, index < len(parts)

    def _within_memory(self, attempt: Callable[[], T]) -> T:
        """Tries again with packs of half the size, which changes no result."""
        while True:
            try:
                return attempt()
            except torch.OutOfMemoryError:
                pass  # the traceback holds the failed pass's tensors, so the retry must be outside this block
            if self._running is None or len(self._running.groups) == 1:
                raise too_little_memory("turn")
            self.pack_tokens = self._running.size // 2
            if not self.backend.discard():
                raise PackTooBig(self.pack_tokens)
            log.warning("%s", PackTooBig(self.pack_tokens))

    def infer(
        self, dataset: Dataset, request: ForwardRequest | None = None, with_ref_logprobs: bool = False
    ) -> Iterator[tuple[Pack, Predictions]]:
        """This worker's packs, in order, with predictions over the whole vocabulary. Read it to its end."""
        self.network.eval()

        @torch.no_grad()
        def run(dialogues: Dialogues) -> list[tuple[Pack, Predictions]]:
            found = []
            for pack, is_real in self._packs(dialogues):
                # Filler runs the reference too, which under LoRA is the model that ZeRO-3 has partitioned.
                asked = request or self.objective.request(pack, None, self.ref_model)
                predictions = self._predict(pack, asked, with_ref_logprobs)
                if is_real:
                    found.append((pack, predictions))
            return found

        for indices in batches(dataset.indices(), _READ_AT_ONCE * self.workers.size):
            yield from self._within_memory(partial(run, self.share(dataset, indices)))

    @torch.no_grad()
    def mean_loss(self, dataset: Dataset) -> float | None:
        """None if the dataset has no sample."""
        loss = 0.0
        units = 0.0
        for pack, predictions in self.infer(dataset, with_ref_logprobs=self.objective.needs_ref_logprobs):
            totals = self.objective.totals(pack.groups)
            loss += float(self.objective.loss(LossInputs(pack, predictions, totals)).values.sum())
            units += totals.units
        sums = self.workers.sum({"loss": loss, "units": units})
        return sums["loss"] / sums["units"] if sums["units"] else None

    def weights(self, exact: bool = True, frozen: bool = True) -> dict[str, Tensor]:
        """The first worker gets whole copies, and the others nothing. Tied weights stay tied.

        Without `exact`, they are those that the forward pass uses, which may be rounded to bf16. Without `frozen`,
        only those that are trained.
        """
        copies: dict[int, Tensor] = {}
        for parameter in (each for each in self.network.parameters() if frozen or each.requires_grad):
            master = self.backend.master(parameter) if exact else None
            with self.backend.gathered([parameter] if master is None else []):
                if self.workers.is_first:
                    whole = parameter if master is None else master
                    copies[id(parameter)] = whole.detach().to("cpu", copy=True)
        if not self.workers.is_first:
            return {}
        named = self.network.state_dict(keep_vars=True).items()
        return {name: copies.get(id(value), value) for name, value in named if frozen or id(value) in copies}
