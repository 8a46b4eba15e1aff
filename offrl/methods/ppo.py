"""Proximal policy optimisation (Schulman et al. 2017), with the KL control of Ziegler et al. (2019)."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from offrl.methods.on_policy import OnPolicy, clipped_policy_loss
from offrl.models.heads import ValueHead
from offrl.models.network import Outputs
from offrl.tokens.packing import Pack, Turn
from offrl.training.objective import Totals

if TYPE_CHECKING:
    from offrl.config import methods as config  # noqa: F401


def token_rewards(reward: float, old: Sequence[float], base: Sequence[float], beta: float) -> list[float]:
    penalties = [-beta * (mine - theirs) for mine, theirs in zip(old, base, strict=True)]
    return [*penalties[:-1], penalties[-1] + reward]


def gae(rewards: Sequence[float], values: Sequence[float], gamma: float, lam: float) -> list[float]:
    advantages, later, next_value = [], 0.0, 0.0
    for reward, value in zip(reversed(rewards), reversed(values), strict=True):
        later, next_value = reward + gamma * next_value - value + gamma * lam * later, value
        advantages.append(later)
    return advantages[::-1]


def whitened(advantages: Tensor, totals: Totals) -> Tensor:
    """By the mean and variance of the whole step, over all workers."""
    count, mean = totals["units"], totals["sum"] / totals["units"]
    if count < 2:
        return advantages
    return (advantages - mean) * (max(0.0, totals["squares"] - count * mean**2) / (count - 1) + 1e-8) ** -0.5


def value_loss(values: Tensor, old: Tensor, returns: Tensor, clip: float) -> Tensor:
    return torch.maximum((values - returns) ** 2, (values.clamp(old - clip, old + clip) - returns) ** 2) / 2


def adapted(beta: float, kl: float, target: float, replies: int, horizon: int) -> float:
    return beta * (1 + min(0.2, max(-0.2, kl / target - 1)) * min(1, replies / horizon))


class Ppo(OnPolicy["config.Ppo"]):
    def __init__(self, *parts: Any) -> None:
        super().__init__(*parts)
        self._beta = self.settings.kl

    def head(self) -> nn.Module:
        return ValueHead(self.model.hidden_size)

    def credit(self, turns: Sequence[Turn], kl: float) -> dict[str, float]:
        settings, beta, rows = self.settings, self._beta, [row for turn in turns for row in turn]
        for row in rows:
            rewards = token_rewards(row.reward, row.per_token["logprobs"], row.per_token["base"], beta)
            row.per_token["advantages"] = gae(rewards, row.per_token["value"], settings.gamma, settings.lam)
        if settings.kl_target:
            self._beta = adapted(beta, kl, settings.kl_target, len(rows), settings.kl_horizon)
        errors, values = (np.concatenate([row.per_token[name] for row in rows]) for name in ("advantages", "value"))
        return {"kl_weight": beta, "explained_variance": float(1 - errors.var() / ((errors + values).var() + 1e-12))}

    def totals(self, turns: Sequence[Turn]) -> Totals:
        found = [value for turn in turns for row in turn for value in row.per_token["advantages"]]
        return {"units": len(found), "sum": sum(found), "squares": sum(value**2 for value in found)}

    def loss(self, outputs: Outputs, pack: Pack, totals: Totals) -> dict[str, Tensor]:
        old, old_values, advantages = map(pack.per_token, ("logprobs", "value", "advantages"))
        terms = clipped_policy_loss(outputs["logprobs"], old, whitened(advantages, totals), self.settings.ratio_clip)
        critic = value_loss(outputs["value"], old_values, advantages + old_values, self.settings.value_clip)
        return terms | {"loss": terms["loss"] + self.settings.value_weight * critic, "value_loss": critic}

    def advice(self, figures: dict[str, float]) -> list[str]:
        useless = "The value head predicts returns worse than a constant. Lower `lr`, or raise `dialogues`."
        return super().advice(figures) + [useless] * (figures["explained_variance"] < -1)

    def state(self) -> dict[str, Any]:
        return {"beta": self._beta}

    def restore(self, state: dict[str, Any]) -> None:
        self._beta = state["beta"]
