"""The long-lived generator and scorer. They know nothing of where they run."""

import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch

from offrl.corpus.dialogue import Example
from offrl.errors import UserError
from offrl.generation.candidates import propose
from offrl.generation.decoding import Decoding, Engine, Policy
from offrl.generation.engines import open_policy
from offrl.models.card import Card
from offrl.models.checksum import checksum, stored_tensors
from offrl.models.devices import DeviceSpec
from offrl.rewards.encoders import Encoder
from offrl.rewards.judges import Judge, Panel
from offrl.rewards.rule import RewardRule
from offrl.rewards.scoring import Scorer
from offrl.tokens.tree import Row


@dataclass(frozen=True)
class Batch:
    examples: list[Example]
    busy: tuple[tuple[float, float], ...]
    """When each actor worked on it, by the wall clock."""


class GeneratorActor:
    def __init__(self, device: DeviceSpec, engine: Engine) -> None:
        self._hardware, self._engine = device.open(), engine
        self._policy: Policy | None = None
        self._sent: int | None = None
        self._held: int | None = None

    def sync(self, files: dict[str, memoryview], probe: Sequence[Row]) -> tuple[list[list[float]], bool]:
        """Take a model folder's files. Returns the probe's log-probabilities, and whether they come from fp32."""
        with tempfile.TemporaryDirectory(prefix="offrl-") as scratch:
            path = Path(scratch)
            for name, content in files.items():
                (path / name).write_bytes(content)
            sent = checksum(each.to(self._hardware.device, self._hardware.dtype) for _, each in stored_tensors(path))
            if self._policy and self._policy.renderer.markup == Card.read(path).markup:
                self._policy.load_weights(path)
            else:  # the first sync, or a method with other markers and so another vocabulary
                self._policy = None
                self._policy = open_policy(path, self._engine, self._hardware)
        # An engine lays weights out in its own way, so only a change in its checksum can be compared with ours.
        held = self._policy.checksum()
        if sent != self._sent and held == self._held:
            raise UserError("A weight sync sent new weights, but the engine still holds the old ones.")
        self._sent, self._held = sent, held
        return self._policy.logprobs(probe), self._hardware.dtype == torch.float32

    def generate(self, examples: list[Example], decoding: Decoding) -> Batch:
        assert self._policy, "a sync comes first"
        began = time.time()
        return Batch(propose(self._policy, examples, [decoding]), ((began, time.time()),))


class ScorerActor:
    def __init__(self, device: DeviceSpec, rule: RewardRule, encoder: Encoder, judges: Sequence[Judge]) -> None:
        self._hardware, self._threshold, self._judges = device.open(), rule.threshold, judges
        self._scorer = Scorer(encoder, self._hardware) if rule.needs_encoder else None

    @cached_property
    def _panel(self) -> Panel:
        with ExitStack() as stack:
            return Panel(self._judges, self._hardware, stack)

    def warm_up(self) -> None:
        self._panel([])
        if self._scorer:
            self._scorer.fast([])

    def score(self, batch: Batch) -> Batch:
        began, examples = time.time(), batch.examples
        if self._scorer:
            examples = self._scorer.settle(self._scorer.score(examples), self._threshold)
        return Batch(self._panel(examples), (*batch.busy, (began, time.time())))
