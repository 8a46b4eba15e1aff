"""Direct preference optimisation (Rafailov et al. 2023), on pairs of a clicked and an unclicked reply."""

from collections.abc import Sequence
from itertools import product
from typing import ClassVar, Literal

import torch.nn.functional as F
from torch import Tensor

from offrl.core.config.section import Count, Fraction, Positive
from offrl.core.config.training import Offline
from offrl.core.errors import UserError
from offrl.data.dialogue import GOLD, PAIR, Candidate, Example
from offrl.data.shards import Shard, examples_of
from offrl.models.tokens.packing import SampleGroup
from offrl.models.tokens.tree import Ids
from offrl.training.methods.method import Method
from offrl.training.methods.spec import MethodSpec
from offrl.training.objective import Loss, LossInputs, Totals


def dpo_loss(log_ratios: Tensor, beta: float) -> Tensor:
    """[pairs] losses from [pairs, 2] summed log-ratios to the reference model, the chosen reply's first."""
    return -F.logsigmoid(beta * (log_ratios[:, 0] - log_ratios[:, 1]))


class Dpo(Offline):
    """Direct preference optimisation."""

    usual_lr: ClassVar[float] = 2e-5

    kind: Literal["dpo"] = "dpo"
    epochs: Count = 1
    warmup: Fraction = 0.1
    beta: Positive = 0.1
    pairs: Count = 4
    gold: bool | None = False
    threshold: float | None = None

    @property
    def needs_ref_model(self) -> bool:
        return True


class DpoMethod(Method[Dpo]):
    """Raises each chosen reply above a rejected one, relative to the reference model."""

    needs_ref_logprobs = True

    @classmethod
    def cuts(cls, settings: Dpo, threshold: float | None) -> tuple[float, ...]:
        threshold = threshold if settings.threshold is None else settings.threshold
        return () if threshold is None else (threshold,)

    def prepare(self, shards: Sequence[Shard]) -> None:
        cut = self._cut = self.cut(shards)
        if not self.uses_gold and not any(map(self.groups, examples_of(shards))):
            self.fall_back_on_gold()
        if not any(map(self.groups, examples_of(shards))):
            raise UserError(
                f"There is nothing to train on: no turn has both a better reply and one that scores {cut:g} or less. "
                "Give the method a `threshold` within the reward's range, or raise candidates.count."
            )

    def groups(self, example: Example) -> list[SampleGroup]:
        """Leaves out generated replies at turns whose pair came with the data."""
        messages = example.dialogue.messages
        kept = (candidate for candidate in example.candidates if not messages[candidate.turn].extra.get(PAIR))
        return super().groups(Example(example.dialogue, tuple(kept)))

    def _pairs(self, candidates: list[Candidate]) -> list[tuple[Candidate, Candidate]]:
        """The chosen and rejected pairs with the widest gaps in score."""
        score = self.rule.score
        distinct = {c.text.strip(): c for c in reversed(candidates)}.values()
        chosen = [c for c in distinct if c.rank == GOLD or score(c) > self._cut]
        rejected = [c for c in distinct if c not in chosen]
        pairs = [(better, worse) for better, worse in product(chosen, rejected) if score(better) > score(worse)]
        pairs.sort(key=lambda pair: score(pair[1]) - score(pair[0]))
        return pairs[: self.settings.pairs]

    def samples(self, context: Ids, candidates: list[Candidate]) -> SampleGroup:
        """Alternates chosen and rejected replies. One that is in several pairs is still computed once."""
        group: SampleGroup = []
        for pair in self._pairs(candidates):
            rendered = super().samples(context, list(pair))
            if len(rendered) == 2:
                group += rendered
        return group

    def totals(self, groups: Sequence[SampleGroup]) -> Totals:
        return Totals(sum(map(len, groups)) // 2)

    def loss(self, inputs: LossInputs) -> Loss:
        predictions = inputs.predictions
        log_ratios = inputs.pack.sample_sums(predictions.logprobs - predictions.ref_logprobs).view(-1, 2)
        return Loss(dpo_loss(log_ratios, self.settings.beta), {"pair_accuracy": (log_ratios.diff() < 0).float()})


SPECS = [
    MethodSpec(
        "dpo", Dpo, DpoMethod, "direct preference optimisation, trained to prefer a clicked reply to an unclicked one."
    ),
]
