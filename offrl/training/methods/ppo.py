"""Proximal policy optimisation (Schulman et al. 2017), with the KL control of Ziegler et al. (2019)."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from offrl.core.config.section import Count, Fraction, NotNegative, Positive
from offrl.core.config.training import OnPolicy
from offrl.data.shards import Shard
from offrl.models.heads import ValueHead
from offrl.training.methods.on_policy import Advantages, OnPolicyMethod, Rollout, RolloutGroup
from offrl.training.methods.spec import MethodSpec, Stages
from offrl.training.objective import Loss, LossInputs, Totals


def token_rewards(reward: float, logprobs: Sequence[float], ref_logprobs: Sequence[float], beta: float) -> list[float]:
    """A KL penalty at every token, and the reply's reward at its last."""
    penalties = [-beta * (logprob - ref) for logprob, ref in zip(logprobs, ref_logprobs, strict=True)]
    return [*penalties[:-1], penalties[-1] + reward]


def gae(rewards: Sequence[float], values: Sequence[float], gamma: float, lam: float) -> list[float]:
    """Generalised advantage estimation (Schulman et al. 2016)."""
    advantages = []
    advantage = 0.0
    next_value = 0.0
    for reward, value in zip(reversed(rewards), reversed(values), strict=True):
        advantage = reward + gamma * next_value - value + gamma * lam * advantage
        advantages.append(advantage)
        next_value = value
    return advantages[::-1]


def whitened(advantages: Tensor, totals: Totals) -> Tensor:
    """Normalises advantages by the mean and variance of the whole step, over all workers."""
    if totals.units < 2:
        return advantages
    mean = totals.advantages / totals.units
    variance = max(0.0, totals.squared_advantages - totals.units * mean**2) / (totals.units - 1)
    return (advantages - mean) * (variance + 1e-8) ** -0.5


def value_loss(values: Tensor, old_values: Tensor, returns: Tensor, clip: float) -> Tensor:
    clipped = values.clamp(old_values - clip, old_values + clip)
    return torch.maximum((values - returns) ** 2, (clipped - returns) ** 2) / 2


def adapted_kl_weight(beta: float, kl: float, target: float, replies: int, horizon: int) -> float:
    return beta * (1 + min(0.2, max(-0.2, kl / target - 1)) * min(1, replies / horizon))


class Ppo(OnPolicy):
    """Proximal policy optimisation."""

    kind: Literal["ppo"] = "ppo"
    samples: Count = 2
    weight_decay: NotNegative = 1e-6
    gamma: Fraction = 1.0
    lam: Fraction = 0.95
    value_weight: NotNegative = 0.5
    value_clip: Positive = 0.2
    kl_target: Positive | None = None
    kl_horizon: Count = 10_000


class PpoMethod(OnPolicyMethod[Ppo]):
    """A clipped policy gradient with a value head, and a KL penalty in the reward."""

    def begin(self, shards: Sequence[Shard]) -> None:
        self.head = ValueHead(self.model.hidden_size)
        self._kl_weight = self.settings.kl

    def _with_advantages(self, rollout: Rollout) -> Rollout:
        rewards = token_rewards(rollout.reward, rollout.old_logprobs, rollout.ref_logprobs, self._kl_weight)
        return replace(rollout, advantages=gae(rewards, rollout.old_values, self.settings.gamma, self.settings.lam))

    def compute_advantages(self, groups: Sequence[RolloutGroup], kl: float) -> Advantages:
        settings = self.settings
        credited = [list(map(self._with_advantages, group)) for group in groups]
        rollouts = list(chain.from_iterable(credited))
        errors = np.concatenate([rollout.advantages for rollout in rollouts])
        returns = errors + np.concatenate([rollout.old_values for rollout in rollouts])
        explained = float(1 - errors.var() / (returns.var() + 1e-12))
        metrics = {"kl_weight": self._kl_weight, "explained_variance": explained}
        if settings.kl_target:
            self._kl_weight = adapted_kl_weight(
                self._kl_weight, kl, settings.kl_target, len(rollouts), settings.kl_horizon
            )
        return Advantages(credited, metrics)

    def totals(self, groups: Sequence[Any]) -> Totals:
        advantages = [value for group in groups for rollout in group for value in rollout.advantages]
        return Totals(len(advantages), sum(advantages), sum(value**2 for value in advantages))

    def loss(self, inputs: LossInputs) -> Loss:
        settings = self.settings
        old_values = inputs.pack.per_token(lambda rollout: rollout.old_values)
        advantages = inputs.pack.per_token(lambda rollout: rollout.advantages)
        policy = self.policy_loss(inputs, whitened(advantages, inputs.totals))
        critic = value_loss(inputs.predictions.values, old_values, advantages + old_values, settings.value_clip)
        return Loss(policy.values + settings.value_weight * critic, policy.metrics | {"value_loss": critic})

    def health_warnings(self, metrics: dict[str, float]) -> list[str]:
        warnings = super().health_warnings(metrics)
        if metrics["explained_variance"] < -1:
            warnings.append("The value head predicts returns worse than a constant. Lower `lr`, or raise `dialogues`.")
        return warnings

    def state(self) -> dict[str, Any]:
        return {"beta": self._kl_weight}

    def restore(self, state: dict[str, Any]) -> None:
        self._kl_weight = state["beta"]


SPECS = [
    MethodSpec("ppo", Ppo, PpoMethod, "proximal policy optimisation, trained on its own samples.", Stages.ROLLOUTS),
]
