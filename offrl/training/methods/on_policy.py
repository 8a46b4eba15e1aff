"""What PPO and GRPO share: samples are the model's own rollouts, and updates clip the probability ratio."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

from offrl.core.config.parts import Candidates
from offrl.core.config.training import OnPolicy
from offrl.data.dialogue import Candidate
from offrl.models.decoding.interface import SamplingParams
from offrl.models.network import ForwardRequest, Network
from offrl.models.output_layer import VocabSample
from offrl.models.tokens.packing import Pack, SampleGroup
from offrl.models.tokens.tree import Ids, Sample
from offrl.training.methods.method import Method
from offrl.training.objective import Loss, LossInputs

Settings = TypeVar("Settings", bound=OnPolicy)
_RUNAWAY_KL = 20.0
_MOSTLY = 0.5
_MOST_WEIGHT = 2.0


@dataclass(frozen=True)
class Rollout(Sample):
    """A prompt, the tokens sampled after it, and their reward. Each sequence below has a value for each such token."""

    sampler_logprobs: Sequence[float] = ()
    """The engine's own, if it may have been a version behind."""
    old_logprobs: Sequence[float] = ()
    """The learner's, before the round's updates."""
    ref_logprobs: Sequence[float] = ()
    old_values: Sequence[float] = ()
    advantages: Sequence[float] = ()


RolloutGroup = list[Rollout]
"""The rollouts of one agent turn."""


def truncated_weights(old_logprobs: Tensor, sampler_logprobs: Tensor) -> Tensor:
    """Importance weights for tokens that another policy sampled, cut so that no one token dominates."""
    return (old_logprobs - sampler_logprobs).exp().clamp(max=_MOST_WEIGHT)


def clipped_policy_loss(logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, clip: float) -> Loss:
    ratio = (logprobs - old_logprobs).exp()
    values = torch.maximum(-advantages * ratio, -advantages * ratio.clamp(1 - clip, 1 + clip))
    return Loss(values, {"ratio": ratio, "clip_fraction": ((ratio - 1).abs() > clip).float()})


@dataclass(frozen=True)
class Advantages:
    """A round's groups, in their order, now that each rollout has its `advantages`."""

    groups: list[RolloutGroup]
    metrics: dict[str, float]


class OnPolicyMethod(Method[Settings]):
    """A method that trains on fresh rollouts each round."""

    @classmethod
    def rollout_sampling(cls, settings: OnPolicy, candidates: Candidates, seed: int) -> SamplingParams:
        return SamplingParams("sample", settings.samples, settings.temperature, seed)

    def uses(self, candidate: Candidate) -> bool:
        return candidate.tokens is not None

    def samples(self, context: Ids, candidates: list[Candidate]) -> SampleGroup:
        """The tokens exactly as sampled, so a reply that was cut off gets no end marker."""
        renderer = self.builder.renderer
        reward = self.rule.score if self.settings.continuous else self.rule.reward
        prompt = renderer.prompt(context)
        return self.builder.group(renderer.sample(prompt, c.tokens or (), reward(c)) for c in candidates)

    def request(self, pack: Pack, vocab_sample: VocabSample | None, ref_model: Network | None) -> ForwardRequest:
        return ForwardRequest(temperature=self.settings.temperature)

    def policy_loss(self, inputs: LossInputs, advantages: Tensor) -> Loss:
        old_logprobs = inputs.pack.per_token(lambda rollout: rollout.old_logprobs)
        loss = clipped_policy_loss(inputs.predictions.logprobs, old_logprobs, advantages, self.settings.ratio_clip)
        if not self.settings.overlap:
            return loss
        weights = truncated_weights(old_logprobs, inputs.pack.per_token(lambda rollout: rollout.sampler_logprobs))
        return Loss(weights * loss.values, loss.metrics | {"importance_weight": weights})

    @abstractmethod
    def compute_advantages(self, groups: Sequence[RolloutGroup], kl: float) -> Advantages:
        """Gives each rollout its advantages. `kl` is the round's mean KL to the reference, for a whole reply."""

    def health_warnings(self, metrics: dict[str, float]) -> list[str]:
        warnings = []
        if metrics["reply_kl"] > _RUNAWAY_KL:
            warnings.append("The policy has drifted far from the base model. Raise `kl` or lower `lr`.")
        if metrics["clip_fraction"] > _MOSTLY:
            warnings.append("Most ratios are clipped. Lower `lr` or `passes`.")
        if metrics["cut_off"] > _MOSTLY:
            warnings.append("Most replies are cut off. Raise context.max_new_tokens, or `kl`.")
        return warnings
