"""The long-lived generator and scorer. They know nothing of where they run."""

import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from offrl.corpus.dialogue import Example
from offrl.generation.candidates import propose
from offrl.generation.decoding import Decoding, Policy
from offrl.generation.engines import open_policy
from offrl.models.card import Card
from offrl.models.hardware import Hardware
from offrl.rewards.encoders import Encoder
from offrl.rewards.functions import RewardFunction, call_all
from offrl.rewards.rule import RewardRule
from offrl.rewards.scoring import Scorer
from offrl.tokens.tree import Row


@dataclass(frozen=True)
class Batch:
    examples: list[Example]
    busy: tuple[tuple[float, float], ...]
    """When each actor worked on it, by the wall clock."""


class GeneratorActor:
    def __init__(self, precision: str, use_gpu: bool, engine: str, shares_device: bool) -> None:
        self._hardware, self._engine, self._shares_device = Hardware.detect(precision, use_gpu), engine, shares_device
        self._policy: Policy | None = None

    def sync(self, files: dict[str, memoryview], probe: Sequence[Row]) -> tuple[list[list[float]], bool]:
        """Take a model folder's files. Returns the probe's log-probabilities, and whether they come from fp32."""
        with tempfile.TemporaryDirectory(prefix="offrl-") as scratch:
            path = Path(scratch)
            for name, content in files.items():
                (path / name).write_bytes(content)
            if self._policy and self._policy.renderer.markup == Card.read(path).markup:
                self._policy.load_weights(path)
            else:  # the first sync, or a method with other markers and so another vocabulary
                self._policy = None
                self._policy = open_policy(path, self._engine, self._hardware, self._shares_device)
        return self._policy.logprobs(probe), self._hardware.dtype == torch.float32

    def generate(self, examples: list[Example], decoding: Decoding) -> Batch:
        if self._policy is None:
            raise ConnectionResetError("The generator was restarted, and has lost its weights")
        began = time.time()
        return Batch(propose(self._policy, examples, [decoding]), ((began, time.time()),))


class ScorerActor:
    def __init__(
        self, precision: str, use_gpu: bool, rule: RewardRule, encoder: Encoder, functions: Sequence[RewardFunction]
    ) -> None:
        self._scorer = Scorer(encoder, Hardware.detect(precision, use_gpu)) if rule.needs_encoder else None
        self._threshold, self._functions = rule.threshold, functions

    def warm_up(self) -> None:
        if self._scorer:
            self._scorer.fast([])

    def score(self, batch: Batch) -> Batch:
        began, examples = time.time(), batch.examples
        if self._scorer:
            examples = self._scorer.settle(self._scorer.score(examples), self._threshold)
        return Batch(call_all(self._functions, examples), (*batch.busy, (began, time.time())))
