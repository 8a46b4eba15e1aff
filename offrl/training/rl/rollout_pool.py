"""The learner's handles on its generators and scorers."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any, Protocol

import numpy as np
import torch

from offrl.core.errors import UserError
from offrl.data.dialogue import Example
from offrl.models.decoding.interface import SamplingParams, logprob_tolerance
from offrl.models.tokens.tree import Sample
from offrl.training.rl.broadcast import BroadcastUpdate, Channel, Meeting, send
from offrl.training.rl.weight_sync import TensorUpdate, WeightUpdate
from offrl.training.rl.workers import ProbeResult, RolloutBatch

_AHEAD = 3
"""Batches in flight for each generator."""


class Remote(Protocol):
    """An object that may live in another process."""

    def call(self, method: str, *arguments: Any) -> Any:
        """Returns a promise at once. A promise may be the argument of another call."""

    def share(self, value: Any) -> Any:
        """A promise of `value`, stored once however many calls take it."""

    def wait(self, promise: Any) -> Any: ...


@dataclass
class RolloutPool:
    """Generators that sample replies, and scorers that reward them."""

    generators: Sequence[Remote]
    scorers: Sequence[Remote]
    tolerance: float | None = None
    sleeps: bool = False
    call_meeting: Callable[[int], Meeting] | None = None
    """For `compute.sync: broadcast`. The first learner calls it with the number of members."""
    _channel: Channel | None = None

    def warm_up(self, device: torch.device) -> None:
        """Loads the scorers, and opens any broadcast channel from the first learner's `device`."""
        self._each(self.scorers, "warm_up")
        if self.call_meeting and not self._channel:
            self._each(self.generators, "ready")  # a failure to start must show here, and not as a wait for a member
            meeting = self.call_meeting(1 + len(self.generators))
            promises = [generator.call("join", meeting, rank) for rank, generator in enumerate(self.generators, 1)]
            self._channel = meeting.join(0, device)
            for promise in promises:
                self.generators[0].wait(promise)

    def _each(self, actors: Sequence[Remote], method: str) -> None:
        promises = [actor.call(method) for actor in actors]
        for actor, promise in zip(actors, promises, strict=True):
            actor.wait(promise)

    def sleep(self) -> None:
        """Frees the generators' memory until the next sync. The learners wait, as vLLM checks that more is free."""
        if self.sleeps:
            self._each(self.generators, "sleep")

    def sync(
        self,
        updates: Sequence[WeightUpdate],
        policy_version: int,
        probe: Sequence[Sample],
        expected: Sequence[Sequence[float]],
    ) -> float:
        """Sends weights, and returns the generators' largest gap from the learner's log-probabilities of `probe`."""
        update = updates[0]
        if self._channel and isinstance(update, TensorUpdate):
            self._each(self.generators, "ready")  # a collective would only time out on one that had died
            announced = [BroadcastUpdate.announcing(update)]
            promises = [generator.call("sync", announced, policy_version, probe) for generator in self.generators]
            send(update, self._channel)
        else:
            shared = self.generators[0].share(updates)
            promises = [generator.call("sync", shared, policy_version, probe) for generator in self.generators]
        results = (generator.wait(promise) for generator, promise in zip(self.generators, promises, strict=True))
        return max(self._checked_gap(result, expected) for result in results)

    def _checked_gap(self, result: ProbeResult, expected: Sequence[Sequence[float]]) -> float:
        gap = fmean(np.abs(np.concatenate(result.logprobs) - np.concatenate(expected)))
        tolerance = self.tolerance or logprob_tolerance(result.in_fp32)
        if not gap <= tolerance:  # so that NaN fails too
            raise UserError(
                f"After a weight sync, the generator's log-probabilities differ from the learner's by {gap:.3g} a "
                f"token, above {tolerance:g}. Try compute.engine=tree or compute.precision=fp32, or raise "
                "compute.sync_tolerance."
            )
        return gap

    def _submit(self, index: int, examples: list[Example], sampling: SamplingParams, with_logprobs: bool) -> Any:
        generated = self.generators[index % len(self.generators)].call("generate", examples, sampling, with_logprobs)
        return self.scorers[index % len(self.scorers)].call("score", generated)

    def rollout(self, batches: Iterable[list[Example]], sampling: SamplingParams) -> Iterator[RolloutBatch]:
        """Scored replies, in order. A generator starts its next batch while a scorer takes its last."""
        in_flight: deque[Any] = deque()
        for index, examples in enumerate(batches):
            in_flight.append(self._submit(index, examples, sampling, False))
            if len(in_flight) > _AHEAD * len(self.generators):
                yield self.scorers[0].wait(in_flight.popleft())
        yield from map(self.scorers[0].wait, in_flight)

    def start_rollout(self, batches: Iterable[list[Example]], sampling: SamplingParams) -> Iterator[RolloutBatch]:
        """Starts a whole rollout now, with the sampler's log-probabilities. Any later sync waits behind it."""
        promises = [self._submit(index, examples, sampling, True) for index, examples in enumerate(batches)]
        return map(self.scorers[0].wait, promises)
