"""Group relative policy optimisation (Shao et al. 2024): a reply's advantage is its standing among its turn's."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean, stdev
from typing import Annotated, Literal

from pydantic import Field
from torch import Tensor

from offrl.core.config.section import Count
from offrl.core.config.training import OnPolicy
from offrl.training.methods.on_policy import Advantages, OnPolicyMethod, RolloutGroup
from offrl.training.methods.spec import MethodSpec, Stages
from offrl.training.objective import Loss, LossInputs

_NEARLY_ALL = 0.9


def group_advantages(rewards: Sequence[float]) -> list[float]:
    mean = fmean(rewards)
    spread = stdev(rewards)
    return [(reward - mean) / (spread + 1e-4) for reward in rewards]


def kl_estimate(logprobs: Tensor, ref_logprobs: Tensor) -> Tensor:
    """Estimates KL(policy ‖ reference) at each token, without bias and never below zero (Schulman 2020)."""
    log_ratio = ref_logprobs - logprobs
    return log_ratio.exp() - log_ratio - 1


class Grpo(OnPolicy):
    """Group relative policy optimisation."""

    kind: Literal["grpo"] = "grpo"
    batch: Count = 2
    samples: Annotated[Count, Field(ge=2)] = 4


class GrpoMethod(OnPolicyMethod[Grpo]):
    """A clipped policy gradient with no value head, and a KL penalty in the loss."""

    def compute_advantages(self, groups: Sequence[RolloutGroup], kl: float) -> Advantages:
        credited = []
        for group in groups:
            pairs = zip(group, group_advantages([rollout.reward for rollout in group]), strict=True)
            credited.append([replace(rollout, advantages=[value] * len(rollout.reply)) for rollout, value in pairs])
        tied = fmean(len({rollout.reward for rollout in group}) == 1 for group in groups)
        return Advantages(credited, {"tied_groups": tied})

    def loss(self, inputs: LossInputs) -> Loss:
        logprobs = inputs.predictions.logprobs
        ref_logprobs = inputs.pack.per_token(lambda rollout: rollout.ref_logprobs)
        advantages = inputs.pack.per_token(lambda rollout: rollout.advantages)
        policy = self.policy_loss(inputs, advantages)
        return Loss(policy.values + self.settings.kl * kl_estimate(logprobs, ref_logprobs), policy.metrics)

    def health_warnings(self, metrics: dict[str, float]) -> list[str]:
        warnings = super().health_warnings(metrics)
        if metrics["tied_groups"] > _NEARLY_ALL:
            warnings.append(
                "Nearly all groups tie on reward, and teach nothing. Raise `samples`, or set `continuous: true`, "
                "which rewards BERTScore in place of the click."
            )
        return warnings


SPECS = [
    MethodSpec(
        "grpo",
        Grpo,
        GrpoMethod,
        "group relative policy optimisation, trained on groups of its own samples.",
        Stages.ROLLOUTS,
    ),
]
