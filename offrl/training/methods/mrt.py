"""Minimum risk training (Shen et al. 2016): the expected reward over a turn's distinct candidates."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from offrl.core.config.section import Count, Fraction, NotNegative, Positive
from offrl.core.config.training import Offline, Supervised
from offrl.data.dialogue import GOLD, Candidate
from offrl.models.tokens.packing import Pack, SampleGroup
from offrl.models.tokens.tree import Ids, Sample
from offrl.training.methods.method import Method
from offrl.training.methods.spec import MethodSpec
from offrl.training.objective import Loss, LossInputs


def expected_reward(logprobs: Tensor, rewards: Tensor, sharpness: float) -> Tensor:
    """[turns] expected rewards from [turns, replies], where padding has a log-probability of minus infinity."""
    return ((sharpness * logprobs).softmax(1) * rewards).sum(1)


@dataclass(frozen=True)
class _Anchor(Sample):
    """The reply whose likelihood is raised. It takes no part in the expected reward.

    That reward is relative to the list, so alone it lets probability drain to replies that are on no list.
    """


def _anchor_weights(sample: Sample) -> list[float]:
    weight = 1 / len(sample.reply) if isinstance(sample, _Anchor) else 0.0
    return [weight] * len(sample.reply)


def _by_group(pack: Pack, values: Tensor, padding: float = 0) -> Tensor:
    """[groups, most samples] from a value for each sample."""
    return pad_sequence(list(values.split([len(group) for group in pack.groups])), True, padding)


class Mrt(Supervised, Offline):
    """Minimum risk training."""

    kind: Literal["mrt"] = "mrt"
    epochs: Count = 1
    sharpness: Positive = 0.3
    blend: Fraction = 0.5
    anchor: NotNegative = 0.5


class MrtMethod(Method[Mrt]):
    """Moves probability among a turn's candidates toward those with more reward."""

    averages_groups = True

    def _blended(self, context: Ids, candidates: Sequence[Candidate]) -> SampleGroup:
        blend = self.settings.blend
        rewards = [(1 - blend) * self.rule.reward(c) + blend * max(0, self.rule.score(c)) for c in candidates]
        return self.builder.group(self.builder.sample(context, *pair) for pair in zip(candidates, rewards, strict=True))

    def samples(self, context: Ids, candidates: list[Candidate]) -> SampleGroup:
        """The turn's distinct generated replies, and then its anchor: the best of them, unless the gold is better."""
        distinct = list({c.text.strip(): c for c in reversed(candidates) if c.rank != GOLD}.values())
        listed = self._blended(context, distinct)
        if not listed:
            return []
        best = max(candidates, key=lambda c: (self.rule.reward(c), c.rank != GOLD, self.rule.score(c)))
        anchor = self._blended(context, [best])
        return [*listed, *(_Anchor(sample.prompt, sample.reply, sample.reward) for sample in anchor)]

    def loss(self, inputs: LossInputs) -> Loss:
        pack = inputs.pack
        logprobs = inputs.predictions.logprobs
        anchor_weights = pack.per_token(_anchor_weights)
        listed = pack.sample_sums(logprobs).masked_fill(pack.sample_sums(anchor_weights) > 0, -torch.inf)
        rewards = _by_group(pack, pack.rewards)
        reward = expected_reward(_by_group(pack, listed, -torch.inf), rewards, self.settings.sharpness)
        anchor_loss = _by_group(pack, pack.sample_sums(-logprobs * anchor_weights)).sum(1)
        return Loss(
            self.settings.anchor * anchor_loss - reward, {"expected_reward": reward, "anchor_loss": anchor_loss}
        )


SPECS = [
    MethodSpec(
        "mrt",
        Mrt,
        MrtMethod,
        "minimum risk training, which raises the expected reward over a turn's candidates.",
        version=2,
    ),
]
