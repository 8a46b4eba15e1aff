"""Minimum risk training (Shen et al. 2016): the expected reward over a turn's distinct candidates."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from offrl.corpus.dialogue import GOLD, Candidate
from offrl.methods.method import Method
from offrl.models.network import Outputs
from offrl.tokens.packing import Pack, Turn
from offrl.tokens.tree import Ids, Row
from offrl.training.objective import Totals

if TYPE_CHECKING:
    from offrl.config import methods as config  # noqa: F401


def expected_reward(logprobs: Tensor, rewards: Tensor, sharpness: float) -> Tensor:
    """[turns] from [turns, replies], where padding has a log-probability of minus infinity."""
    return ((sharpness * logprobs).softmax(1) * rewards).sum(1)


class Mrt(Method["config.Mrt"]):
    def row(self, context: Ids, candidate: Candidate, reward_bin: int = -1) -> Row | None:
        row, share = super().row(context, candidate), self.settings.blend
        return row and replace(row, reward=(1 - share) * row.reward + share * max(0, self.rule.score(candidate)))

    def rows(self, context: Ids, candidates: list[Candidate]) -> Turn:
        """The gold reply is in the list only if the model wrote it too. Otherwise it is only the anchor."""
        listed = {c.text.strip(): c for c in reversed(candidates) if c.rank != GOLD}.values()
        rows = self.fitting(self.row(context, c) for c in listed)
        gold = self.fitting(self.row(context, c) for c in candidates if c.rank == GOLD)
        anchors = [replace(row, per_token={"anchor": [1 / len(row.reply)] * len(row.reply)}) for row in gold]
        return [replace(row, per_token={"anchor": [0.0] * len(row.reply)}) for row in rows] + anchors if rows else []

    def totals(self, turns: Sequence[Turn]) -> Totals:
        return {"units": len(turns)}

    def loss(self, outputs: Outputs, pack: Pack, totals: Totals) -> dict[str, Tensor]:
        def by_turn(values: Tensor, padding: float = 0) -> Tensor:
            return pad_sequence(list(values.split([len(turn) for turn in pack.turns])), True, padding)

        logprobs, anchor = outputs["logprobs"], pack.per_token("anchor")
        listed = pack.row_sums(logprobs).masked_fill(pack.row_sums(anchor) > 0, -torch.inf)
        reward = expected_reward(by_turn(listed, -torch.inf), by_turn(pack.rewards), self.settings.sharpness)
        gold_loss = by_turn(pack.row_sums(-logprobs * anchor)).sum(1)
        return {"loss": self.settings.anchor * gold_loss - reward, "expected_reward": reward, "gold_loss": gold_loss}
