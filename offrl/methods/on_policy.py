"""What PPO and GRPO share: rows are the model's own samples, and updates clip the probability ratio."""

from abc import abstractmethod
from collections.abc import Sequence
from statistics import fmean
from typing import TYPE_CHECKING, TypeVar

import torch
from torch import Tensor

from offrl.corpus.dialogue import Candidate
from offrl.methods.method import Method
from offrl.models.network import Outputs, Request
from offrl.models.output_layer import Columns
from offrl.tokens.packing import Pack, Turn
from offrl.tokens.tree import Ids, Row

if TYPE_CHECKING:
    from offrl.config import methods as config

Settings = TypeVar("Settings", bound="config.OnPolicy")
_RUNAWAY_KL = 20.0
_MOSTLY = 0.5


def clipped_policy_loss(logprobs: Tensor, old: Tensor, advantages: Tensor, clip: float) -> dict[str, Tensor]:
    ratio = (logprobs - old).exp()
    loss = torch.maximum(-advantages * ratio, -advantages * ratio.clamp(1 - clip, 1 + clip))
    return {"loss": loss, "ratio": ratio, "clip_fraction": ((ratio - 1).abs() > clip).float()}


class OnPolicy(Method[Settings]):
    def uses(self, candidate: Candidate) -> bool:
        return candidate.tokens is not None

    def row(self, context: Ids, candidate: Candidate, reward_bin: int = -1) -> Row | None:
        """Exactly what was sampled: a reply that was cut off gets no end marker."""
        reward = self.rule.score(candidate) if self.settings.continuous else self.rule.reward(candidate)
        return self.renderer.row(self.renderer.prompt(context), candidate.tokens or (), reward)

    def request(self, pack: Pack, columns: Columns | None) -> Request:
        return Request(temperature=self.settings.temperature)

    def with_base(self, pack: Pack, outputs: Outputs) -> Outputs:
        return {**outputs, "base": self.reference(pack, self.request(pack, None))["logprobs"]}

    def record(self, pack: Pack, outputs: Outputs) -> None:
        """Before a round's updates, note on each row what the policy and the base model make of it."""
        for name, values in outputs.items():
            for row, own in zip(pack.rows, pack.by_row(values), strict=True):
                row.per_token[name] = own

    @abstractmethod
    def credit(self, turns: Sequence[Turn], kl: float) -> dict[str, float]:
        """Give each of the round's rows its `advantages`. Returns figures to log."""

    def begin_round(self, turns: Sequence[Turn]) -> dict[str, float]:
        rows = [row for turn in turns for row in turn]
        kl = fmean(sum(row.per_token["logprobs"]) - sum(row.per_token["base"]) for row in rows)
        cut_off = fmean(row.reply[-1] != self.renderer.end for row in rows)
        return {
            "reward": fmean(row.reward for row in rows),
            "reply_kl": kl,
            "cut_off": cut_off,
            **self.credit(turns, kl),
        }

    def advice(self, figures: dict[str, float]) -> list[str]:
        checks = {
            "The policy has drifted far from the base model. Raise `kl` or lower `lr`.": figures["reply_kl"]
            > _RUNAWAY_KL,
            "Most ratios are clipped. Lower `lr` or `passes`.": figures.get("clip_fraction", 0) > _MOSTLY,
            "Most replies are cut off. Raise context.max_new_tokens, or `kl`.": figures["cut_off"] > _MOSTLY,
        }
        return [text for text, fires in checks.items() if fires]
