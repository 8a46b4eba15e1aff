"""Group relative policy optimisation (Shao et al. 2024): a reply's advantage is its standing among its turn's."""

from collections.abc import Sequence
from statistics import fmean, stdev
from typing import TYPE_CHECKING

from torch import Tensor

from offrl.methods.on_policy import OnPolicy, clipped_policy_loss
from offrl.models.network import Outputs
from offrl.tokens.packing import Pack, Turn
from offrl.training.objective import Totals

if TYPE_CHECKING:
    from offrl.config import methods as config  # noqa: F401


def group_advantages(rewards: Sequence[float]) -> list[float]:
    mean, spread = fmean(rewards), stdev(rewards)
    return [(reward - mean) / (spread + 1e-4) for reward in rewards]


class Grpo(OnPolicy["config.Grpo"]):
    def credit(self, turns: Sequence[Turn], kl: float) -> dict[str, float]:
        for turn in turns:
            for row, advantage in zip(turn, group_advantages([row.reward for row in turn]), strict=True):
                row.per_token["advantages"] = [advantage] * len(row.reply)
        return {"tied_groups": fmean(len({row.reward for row in turn}) == 1 for turn in turns)}

    def loss(self, outputs: Outputs, pack: Pack, totals: Totals) -> dict[str, Tensor]:
        old, base, advantages = map(pack.per_token, ("logprobs", "base", "advantages"))
        terms = clipped_policy_loss(outputs["logprobs"], old, advantages, self.settings.ratio_clip)
        gap = base - outputs["logprobs"]
        return terms | {"loss": terms["loss"] + self.settings.kl * (gap.exp() - gap - 1)}

    def advice(self, figures: dict[str, float]) -> list[str]:
        tied = "Nearly all groups tie on reward, and teach nothing. Set `continuous: true`, or raise `samples`."
        return super().advice(figures) + [tied] * (figures["tied_groups"] > 0.9)
