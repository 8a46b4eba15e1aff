"""The long-lived generator and scorer. They know nothing of where they run."""

import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property

import torch

from offrl.corpus.dialogue import Example
from offrl.errors import UserError
from offrl.generation.candidates import propose
from offrl.generation.engines import open_engine
from offrl.generation.interface import EngineConfig, InferenceEngine, SamplingParams
from offrl.models.checksum import checksum, stored_tensors
from offrl.models.devices import DeviceSpec
from offrl.models.metadata import ModelMetadata
from offrl.rewards.encoders import Encoder
from offrl.rewards.reply_metric import MetricSet, ReplyMetric
from offrl.rewards.rule import RewardRule
from offrl.rewards.scoring import Scorer
from offrl.rl.weight_sync import WeightUpdate
from offrl.tokens.tree import Sample


@dataclass(frozen=True)
class RolloutBatch:
    """Dialogues with the replies that one generator sampled for them."""

    examples: list[Example]
    policy_version: int
    busy: tuple[tuple[float, float], ...]
    """When each actor worked on it, by the wall clock."""


@dataclass(frozen=True)
class ProbeResult:
    """An engine's log-probabilities of a few fixed replies, just after a sync."""

    logprobs: list[list[float]]
    in_fp32: bool


class GeneratorWorker:
    """An inference engine that follows the learner's weights."""

    def __init__(self, device: DeviceSpec, config: EngineConfig) -> None:
        self._hardware = device.open()
        self._config = config
        self._engine: InferenceEngine | None = None
        self._policy_version = 0
        self._sent_checksum: int | None = None
        self._held_checksum: int | None = None

    def sync(self, update: WeightUpdate, policy_version: int, probe: Sequence[Sample]) -> ProbeResult:
        hardware = self._hardware
        with update.as_folder() as path:
            sent = checksum(tensor.to(hardware.device, hardware.dtype) for _, tensor in stored_tensors(path))
            if self._engine and self._engine.renderer.prompt_format == ModelMetadata.read(path).prompt_format:
                self._engine.load_weights(path)
            else:  # the first sync, or a method with other markers and so another vocabulary
                self._engine = None
                self._engine = open_engine(path, self._config, hardware)
        # An engine lays weights out in its own way, so only a change in its checksum can be compared with ours.
        held = self._engine.checksum()
        if sent != self._sent_checksum and held == self._held_checksum:
            raise UserError("A weight sync sent new weights, but the engine still holds the old ones.")
        self._sent_checksum = sent
        self._held_checksum = held
        self._policy_version = policy_version
        return ProbeResult(self._engine.logprobs(probe), hardware.dtype == torch.float32)

    def generate(self, examples: list[Example], sampling: SamplingParams) -> RolloutBatch:
        assert self._engine, "a sync comes first"
        began = time.time()
        answered = propose(self._engine, examples, [sampling])
        return RolloutBatch(answered, self._policy_version, ((began, time.time()),))


class ScorerWorker:
    """Computes each part of the reward."""

    def __init__(self, device: DeviceSpec, rule: RewardRule, encoder: Encoder, rewards: Sequence[ReplyMetric]) -> None:
        self._hardware = device.open()
        self._threshold = rule.threshold
        self._rewards = rewards
        self._scorer = Scorer(encoder, self._hardware) if rule.needs_encoder else None

    @cached_property
    def _reward_functions(self) -> MetricSet:
        with ExitStack() as stack:
            return MetricSet(self._rewards, self._hardware, stack)

    def warm_up(self) -> None:
        self._reward_functions([])
        if self._scorer:
            self._scorer.fast([])

    def score(self, batch: RolloutBatch) -> RolloutBatch:
        began = time.time()
        examples = batch.examples
        if self._scorer:
            examples = self._scorer.score_clicks(examples, self._threshold)
        examples = self._reward_functions(examples)
        return replace(batch, examples=examples, busy=(*batch.busy, (began, time.time())))
