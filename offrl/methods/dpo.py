"""Direct preference optimisation (Rafailov et al. 2023), on pairs of a clicked and an unclicked reply."""

from collections.abc import Sequence
from itertools import product
from typing import TYPE_CHECKING

import torch.nn.functional as F
from torch import Tensor

from offrl.corpus.dialogue import GOLD, Candidate
from offrl.methods.method import Method
from offrl.models.network import Outputs, Request
from offrl.tokens.packing import Pack, Turn
from offrl.tokens.tree import Ids
from offrl.training.objective import Totals

if TYPE_CHECKING:
    from offrl.config import methods as config  # noqa: F401


def dpo_loss(log_ratios: Tensor, beta: float) -> Tensor:
    """From [pairs, 2] summed log-ratios to the base model, the winner's first."""
    return -F.logsigmoid(beta * (log_ratios[:, 0] - log_ratios[:, 1]))


class Dpo(Method["config.Dpo"]):
    def rows(self, context: Ids, candidates: list[Candidate]) -> Turn:
        """Winners and losers alternate. A reply that is in several pairs still has one branch of the tree."""
        distinct, score = {c.text.strip(): c for c in reversed(candidates)}.values(), self.rule.score
        clicked = [c for c in distinct if c.rank == GOLD or score(c) > self.rule.threshold]
        pairs = [(w, x) for w, x in product(clicked, distinct) if x not in clicked and score(w) > score(x)]
        pairs.sort(key=lambda pair: score(pair[1]) - score(pair[0]))
        rendered = (self.fitting(self.row(context, c) for c in pair) for pair in pairs[: self.settings.pairs])
        return [row for rows in rendered if len(rows) == 2 for row in rows]

    def totals(self, turns: Sequence[Turn]) -> Totals:
        return {"units": sum(map(len, turns)) // 2}

    def loss(self, outputs: Outputs, pack: Pack, totals: Totals) -> dict[str, Tensor]:
        log_ratios = pack.row_sums(outputs["logprobs"] - self.reference(pack, Request())["logprobs"]).view(-1, 2)
        return {"loss": dpo_loss(log_ratios, self.settings.beta), "pair_accuracy": (log_ratios.diff() < 0).float()}
