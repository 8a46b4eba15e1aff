"""The long-lived generator and scorer. They know nothing of where they run."""

import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
from torch import Tensor

from offrl.core.errors import UserError
from offrl.data.dialogue import Example
from offrl.models.checksum import checksum
from offrl.models.decoding.candidates import propose
from offrl.models.decoding.engines import open_engine
from offrl.models.decoding.interface import EngineConfig, InferenceEngine, SamplingParams
from offrl.models.devices import DeviceSpec
from offrl.models.endpoint.client import CALLS
from offrl.models.mapped import stored_weights
from offrl.models.metadata import ModelMetadata
from offrl.models.tokens.tree import Sample
from offrl.rewards.encoders import Encoder
from offrl.rewards.reply_metric import MetricSet, ReplyMetric
from offrl.rewards.rule import JUDGE, RewardRule
from offrl.rewards.scoring import Scorer
from offrl.training.rl.broadcast import BroadcastUpdate, Channel, Meeting
from offrl.training.rl.clock import GENERATOR, SCORER, Work
from offrl.training.rl.weight_sync import FolderUpdate, TensorUpdate, WeightUpdate


@dataclass(frozen=True)
class RolloutBatch:
    """Dialogues with the replies that one generator sampled for them."""

    examples: list[Example]
    policy_version: int
    work: tuple[Work, ...]
    """What each actor did on it."""
    sampler_logprobs: Mapping[Sample, Sequence[float]] = field(default_factory=dict)
    """The engine's log-probability of each reply token, if they were asked for."""
    judge_calls: int = 0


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
        self._start: dict[str, Tensor] = {}
        self._sent_checksums: dict[str, int] = {}
        self._held_checksum: int | None = None
        self._channel: Channel | None = None

    def _load_folder(self, update: FolderUpdate) -> dict[str, Tensor]:
        with update.as_folder() as path:
            self._start = stored_weights(path)
            if self._engine and self._engine.renderer.prompt_format == ModelMetadata.read(path).prompt_format:
                self._engine.load_weights(path)
            else:  # the first sync, or a method with other markers and so another vocabulary
                self._engine = None
                self._engine = open_engine(path, self._config, self._hardware)
        return self._start

    def _load_tensors(self, update: TensorUpdate | BroadcastUpdate) -> dict[str, Tensor]:
        assert self._engine, "a folder comes first"
        if isinstance(update, BroadcastUpdate):
            assert self._channel
            update = update.received(self._channel)
        changed = update.changed(self._start)
        self._engine.load_tensors(changed, self._start)
        return changed

    def sync(
        self, updates: Sequence[WeightUpdate | BroadcastUpdate], policy_version: int, probe: Sequence[Sample]
    ) -> ProbeResult:
        hardware = self._hardware
        sent = dict(self._sent_checksums)
        for update in updates:
            if isinstance(update, FolderUpdate):
                sent = {}
                loaded = self._load_folder(update)
            else:
                loaded = self._load_tensors(update)
            sent |= {name: checksum([value.to(hardware.device, hardware.dtype)]) for name, value in loaded.items()}
        assert self._engine
        # An engine lays weights out in its own way, so only a change in its checksum can be compared with ours.
        held = self._engine.checksum()
        if sent != self._sent_checksums and held == self._held_checksum:
            raise UserError("A weight sync sent new weights, but the engine still holds the old ones.")
        self._sent_checksums = sent
        self._held_checksum = held
        self._policy_version = policy_version
        return ProbeResult(self._engine.logprobs(probe), hardware.dtype == torch.float32)

    def ready(self) -> None:
        """Returns once all earlier calls have."""

    def sleep(self) -> None:
        if self._engine:
            self._engine.sleep()

    def join(self, meeting: Meeting, rank: int) -> None:
        self._channel = meeting.join(rank, self._hardware.device)

    def generate(self, examples: list[Example], sampling: SamplingParams, with_logprobs: bool = False) -> RolloutBatch:
        assert self._engine, "a sync comes first"
        began = time.time()
        answered = propose(self._engine, examples, [sampling])
        logprobs = self._logprobs(self._engine, answered) if with_logprobs else {}
        return RolloutBatch(answered, self._policy_version, (Work.since(began, GENERATOR, self._hardware),), logprobs)

    def _logprobs(self, engine: InferenceEngine, examples: Sequence[Example]) -> dict[Sample, list[float]]:
        renderer = engine.renderer
        samples = []
        for example in examples:
            contexts = renderer.contexts(example.dialogue.messages, example.dialogue.grounding)
            samples += [
                renderer.sample(renderer.prompt(contexts[c.turn]), c.tokens) for c in example.candidates if c.tokens
            ]
        distinct = list(dict.fromkeys(filter(None, samples)))
        return dict(zip(distinct, engine.logprobs(distinct), strict=True))


class ScorerWorker:
    """Computes each part of the reward."""

    def __init__(
        self, device: DeviceSpec, rule: RewardRule, encoder: Encoder | None, rewards: Sequence[ReplyMetric]
    ) -> None:
        self._hardware = device.open()
        self._threshold = rule.threshold
        self._rewards = rewards
        self._scorer = Scorer(encoder, self._hardware) if encoder and rule.needs_encoder else None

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
        calls_before = CALLS[JUDGE]
        examples = self._reward_functions(examples)
        work = (*batch.work, Work.since(began, SCORER, self._hardware))
        return replace(batch, examples=examples, work=work, judge_calls=CALLS[JUDGE] - calls_before)
