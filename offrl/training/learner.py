"""A network under a back end: one optimiser step, or one pass without gradients, shared among the workers."""

import logging
import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field
from functools import partial
from itertools import chain
from typing import TypeVar

import torch
from torch import Tensor, nn

from offrl.core.batching import batches
from offrl.core.errors import PackTooBig, UserError
from offrl.models.memory import too_little_memory
from offrl.models.network import ForwardRequest, Network
from offrl.models.tokens.packing import Pack, SampleGroup
from offrl.models.utilisation import memory_gb
from offrl.training.backend import Backend
from offrl.training.dataset import Dataset, DialogueIndex
from offrl.training.objective import LossInputs, Objective, Predictions, Totals
from offrl.training.sampled_softmax import VocabSampler
from offrl.training.worker_group import WorkerGroup, added

log = logging.getLogger(__name__)
T = TypeVar("T")
Dialogues = Sequence[list[SampleGroup]]
"""For each dialogue, a group of samples for each of its turns."""
DIVERGED = "The loss is no longer a finite number. Lower `lr`."
_READ_AT_ONCE = 16
"""Dialogues for each worker in a pass without gradients."""


@dataclass(frozen=True)
class Batch:
    """One worker's share of a step, packed and on its device."""

    dialogues: Dialogues
    packs: list[Pack]
    pack_tokens: int
    """The limit that it was packed under."""


@dataclass(frozen=True)
class Update:
    """A step that a GPU may not have finished. Reading its numbers makes the host wait."""

    sums: dict[str, Tensor]
    """This worker's sums of what the loss logs."""
    units: float
    gradient_norm: Tensor | float
    rate: float
    tokens: int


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
    _training: bool | None = None
    """The mode that the network was last put in. Setting it walks every module."""

    def share(self, dataset: Dataset, indices: Sequence[DialogueIndex]) -> Dialogues:
        return [dataset.get(*index) for index in indices[self.workers.rank :: self.workers.size]]

    def batch(self, dialogues: Dialogues) -> Batch:
        budget = self.pack_tokens
        packs = [self.objective.pack(groups, self.device) for groups in self.objective.partition(dialogues, budget)]
        if isinstance(self.network, Network):
            self.network.prepare(packs)
        return Batch(dialogues, packs, budget)

    def batches(self, dataset: Dataset, steps: Iterable[Sequence[DialogueIndex]]) -> Iterator[Batch]:
        """This worker's batch for each step. Another thread tokenises and packs the next while this one trains."""
        with ThreadPoolExecutor(1) as packer:
            pending = None
            for indices in steps:
                ahead = packer.submit(lambda own: self.batch(self.share(dataset, own)), indices)
                if pending:
                    yield pending.result()
                pending = ahead
            if pending:
                yield pending.result()

    def update(self, batch: Batch, rate: float, seed: int) -> Update | None:
        """Takes one optimiser step. Returns None if no worker had a sample."""
        sums, units = self._within_memory(partial(self.accumulate, batch, seed))
        if not units:
            return None
        norm = self.backend.step(rate)
        self.objective.after_step(self.backend.gathered)
        return Update(sums, units, norm, rate, sum(pack.size for pack in batch.packs))

    def read(self, updates: Sequence[Update], began: float) -> list[dict[str, float]]:
        """Reads each update's metrics from the device. `began` is the first one's `time.perf_counter()`."""
        own = [{name: float(total) / update.units for name, total in update.sums.items()} for update in updates]
        rate = sum(update.tokens for update in updates) / (time.perf_counter() - began)
        usage = {"tokens_per_second": rate, "share_of_peak": rate / self.peak_tokens_per_second}
        usage["memory_gb"] = memory_gb(self.device)
        found = [
            added(parts) | {"gradient_norm": float(update.gradient_norm), "lr": update.rate} | usage
            for update, *parts in zip(updates, *self.workers.gather(own), strict=True)
        ]
        if not all(math.isfinite(metrics["loss"] + metrics["gradient_norm"]) for metrics in found):
            raise UserError(DIVERGED)
        return found

    def step(self, dialogues: Dialogues, rate: float, seed: int) -> dict[str, float]:
        """One update, read at once. Its metrics are empty if no worker had a sample."""
        began = time.perf_counter()
        update = self.update(self.batch(dialogues), rate, seed)
        return self.read([update], began)[0] if update else {}

    def accumulate(self, batch: Batch, seed: int) -> tuple[dict[str, Tensor], float]:
        """Computes the gradient of the step's mean loss. Returns the logged sums, and the step's units."""
        totals = Totals(**self.workers.sum(asdict(self.objective.totals(list(chain.from_iterable(batch.dialogues))))))
        if not totals.units:
            return {}, 0
        vocab_sample = None
        if self.vocab_sampler:
            own = {token for pack in batch.packs for sample in pack.samples for token in sample.reply}
            vocab_sample = self.vocab_sampler.draw(set().union(*self.workers.gather(own)), seed, self.device)
        if self._training != self.dropout:
            self.network.train(self.dropout)
            self._training = self.dropout
        torch.manual_seed(seed + self.workers.rank)
        sums: dict[str, Tensor] = {}
        for pack, is_real in self._packs(batch):
            request = self.objective.request(pack, vocab_sample, self.ref_model)
            predictions = self._predict(pack, request, self.objective.needs_ref_logprobs)
            loss = self.objective.loss(LossInputs(pack, predictions, totals))
            weight = 1.0 if is_real else 0.0
            self.backend.backward(loss.values.sum() * (weight / totals.units))
            for name, values in {"loss": loss.values, **loss.metrics}.items():
                sums[name] = sums.get(name, 0) + values.detach().sum() * weight
        return sums, totals.units

    def _predict(self, pack: Pack, request: ForwardRequest, with_ref_logprobs: bool) -> Predictions:
        outputs = self.backend.forward(pack, request)
        if not with_ref_logprobs:
            return Predictions(**outputs)
        assert self.ref_model
        ref_outputs = self.ref_model(pack, ForwardRequest(temperature=request.temperature))
        return Predictions(**outputs, ref_logprobs=ref_outputs["logprobs"])

    def _packs(self, batch: Batch) -> Iterator[tuple[Pack, bool]]:
        """Packs, and whether each is real. ZeRO needs every worker to run the same number, so some are filler."""
        packs = batch.packs if batch.pack_tokens == self.pack_tokens else self.batch(batch.dialogues).packs
        offers = self.workers.gather((len(packs), packs[0].groups[:1] if packs else []))
        most, filler = max(offers, key=lambda offer: offer[0])
        for index in range(most):
            self._running = packs[index] if index < len(packs) else self.objective.pack(filler, self.device)
            yield self._running, index < len(packs)

    def _within_memory(self, attempt: Callable[[], T]) -> T:
        """Runs `attempt`, halving the packs whenever memory runs out, which changes no result."""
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
        self._training = False

        @torch.no_grad()
        def run(batch: Batch) -> list[tuple[Pack, Predictions]]:
            found = []
            for pack, is_real in self._packs(batch):
                # Filler runs the reference too, which under LoRA is the model that ZeRO-3 has partitioned.
                asked = request or self.objective.request(pack, None, self.ref_model)
                predictions = self._predict(pack, asked, with_ref_logprobs)
                if is_real:
                    found.append((pack, predictions))
            return found

        for batch in self.batches(dataset, batches(dataset.indices(), _READ_AT_ONCE * self.workers.size)):
            yield from self._within_memory(partial(run, batch))

    @torch.no_grad()
    def mean_loss(self, dataset: Dataset) -> float | None:
        """The mean loss over a dataset, or None if it has no sample."""
        loss = 0.0
        units = 0.0
        for pack, predictions in self.infer(dataset, with_ref_logprobs=self.objective.needs_ref_logprobs):
            totals = self.objective.totals(pack.groups)
            loss += float(self.objective.loss(LossInputs(pack, predictions, totals)).values.sum())
            units += totals.units
        sums = self.workers.sum({"loss": loss, "units": units})
        return sums["loss"] / sums["units"] if sums["units"] else None

    def weights(self, exact: bool = True, frozen: bool = True) -> dict[str, Tensor]:
        """Copies the whole weights to the first worker; the others get nothing. Tied weights stay tied.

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
