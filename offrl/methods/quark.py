"""Quark (Lu et al. 2022): DT on a pool that the model itself refills each round."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from offrl.corpus.dialogue import GOLD, Candidate
from offrl.methods.dt import Dt
from offrl.models.network import Outputs, Request
from offrl.models.output_layer import Columns
from offrl.tokens.packing import Pack, pack
from offrl.tokens.tree import Row
from offrl.training.objective import Totals

if TYPE_CHECKING:
    from offrl.config import methods as config  # noqa: F401


def kl_and_entropy(logits: Tensor, base_logits: Tensor) -> Tensor:
    """[U, 2]: KL from the policy to the base model, and the policy's entropy."""
    logprobs = logits.log_softmax(1)
    kl = (logprobs.exp() * (logprobs - base_logits.log_softmax(1))).sum(1)
    return torch.stack([kl, -(logprobs.exp() * logprobs).sum(1)], 1)


class Quark(Dt["config.Quark"]):
    def uses(self, candidate: Candidate) -> bool:
        return self.settings.gold or candidate.rank != GOLD

    def request(self, packed: Pack, columns: Columns | None) -> Request:
        if not (self.settings.kl or self.settings.entropy):
            return Request(columns=columns)
        # The base model never sees a reward token, in its prompt or in its vocabulary.
        rows = [Row(self.renderer.without_rewards(row.prompt), row.reply) for row in packed.rows]
        plain = pack([rows], packed.row.device)
        twin = torch.empty_like(packed.nodes).scatter_(0, packed.state, plain.state)
        kept = torch.arange(self.reference.lm.config.vocab_size, device=twin.device)
        kept = kept[~torch.isin(kept, kept.new_tensor(self.renderer.rewards))]
        base = self.reference.logits_of(plain)
        return Request(reduce=lambda logits, states: kl_and_entropy(logits[:, kept], base(twin[states])[:, kept]))

    def loss(self, outputs: Outputs, pack: Pack, totals: Totals) -> dict[str, Tensor]:
        nll = -outputs["logprobs"]
        if "reduced" not in outputs:
            return {"loss": nll}
        kl, entropy = outputs["reduced"][pack.state].T
        return {"loss": nll + self.settings.kl * kl - self.settings.entropy * entropy, "kl": kl, "entropy": entropy}
