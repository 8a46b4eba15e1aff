"""Implicit language Q-learning (Snell et al. 2022). The critic is trained; the policy stays the base model."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean, pstdev
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from offrl.corpus.dialogue import GOLD, Example
from offrl.corpus.shards import Shard
from offrl.methods.method import Method
from offrl.models.card import Card, Guide
from offrl.models.critic import save_critic
from offrl.models.heads import CriticHeads
from offrl.models.network import Outputs, Request, part
from offrl.models.output_layer import Columns
from offrl.tokens.packing import Pack, Turn
from offrl.training.dataset import Dataset
from offrl.training.learner import Learner
from offrl.training.objective import Gathered, Totals

if TYPE_CHECKING:
    from offrl.config import methods as config  # noqa: F401


def q_loss(q: Tensor, values: Tensor, rewards: Tensor, last: Tensor, gamma: float) -> Tensor:
    """[T], summed over the heads of `q` [2, T]. A row's reward lands on its last token."""
    return ((q - torch.where(last, rewards, gamma * values.detach().roll(-1))) ** 2).sum(0)


def expectile_loss(target_q: Tensor, values: Tensor, tau: float) -> Tensor:
    gap = target_q.detach() - values
    return torch.where(gap < 0, 1 - tau, tau) * gap**2


def regulariser(mode: str, q: Tensor, base: Tensor | None, eta: float, log_weights: Tensor | float = 0) -> Tensor:
    """[U] from Q and the base model's logits [U, V]. `cql` lacks its last term, minus Q at the action taken."""
    if base is None:
        return (q + log_weights).logsumexp(1)
    logprobs = (base + log_weights).log_softmax(1)
    expected = (logprobs.exp() * q).sum(1)
    return (
        (logprobs + eta * q).logsumexp(1) - eta * expected
        if mode == "kl"
        else (q + log_weights).logsumexp(1) - expected
    )


class Ilql(Method["config.Ilql"]):
    def head(self) -> nn.Module:
        self.heads = CriticHeads(self.model.hidden_size, self.model.vocabulary)
        # Outside the network, so ZeRO leaves them whole, and in fp32, where a small Polyak step still registers.
        self.targets = copy.deepcopy(self.heads.q).requires_grad_(False).to(self.model.lm.device)
        return self.heads

    def prepare(self, shards: Sequence[Shard]) -> None:
        rewards = self.values(shards, self.rule.reward) if self.settings.standardise else [0.0]
        self._centre, self._scale = fmean(rewards), pstdev(rewards) or 1.0

    def request(self, pack: Pack, columns: Columns | None) -> Request:
        mode, weights = self.settings.regulariser, 0 if columns is None else columns.log_weights
        base = None if mode == "cql" else self.reference.logits_of(pack, columns)

        def reduce(q: Tensor, states: slice) -> Tensor:
            return regulariser(mode, q, base(states) if base else None, self.settings.eta, weights)

        return Request(logprobs=False, columns=columns, head_reduce=reduce)

    @torch.no_grad()
    def _target_q(self, outputs: Outputs, pack: Pack) -> Tensor:
        return torch.minimum(*(head(outputs["hidden"].float(), pack)[0] for head in self.targets))

    def loss(self, outputs: Outputs, pack: Pack, totals: Totals) -> dict[str, Tensor]:
        settings, q, values = self.settings, outputs["q"], outputs["value"]
        terms = {
            "q_loss": q_loss(
                q, values, (pack.rewards[pack.row] - self._centre) / self._scale, pack.last, settings.gamma
            ),
            "v_loss": expectile_loss(self._target_q(outputs, pack), values, settings.tau),
            "regulariser": (outputs["regulariser"] - q * (settings.regulariser == "cql")).sum(0),
        }
        return terms | {"loss": terms["q_loss"] + terms["v_loss"] + settings.alpha * terms["regulariser"]}

    @torch.no_grad()
    def after_step(self, gathered: Gathered) -> None:
        for target, online in zip(self.targets.parameters(), self.heads.q.parameters(), strict=True):
            with gathered([online]):
                target.lerp_(online.float(), self.settings.polyak)

    def validate(self, learner: Learner, shards: Sequence[Shard]) -> tuple[float | None, dict[str, float]]:
        """As a ranker: the mean reward of the candidate that it puts first."""

        def without_gold(example: Example) -> list[Turn]:
            return self.turns(Example(example.dialogue, tuple(c for c in example.candidates if c.rank != GOLD)))

        picks = []
        for pack, outputs in learner.infer(Dataset.of_shards(shards, without_gold), Request(logprobs=False)):
            scores = (outputs["value"] if self.settings.rank_by == "v" else self._target_q(outputs, pack))[pack.last]
            by_turn = zip(pack.turns, scores.split([len(turn) for turn in pack.turns]), strict=True)
            picks += [turn[int(own.argmax())].reward for turn, own in by_turn]
        sums = learner.group.sum({"reward": sum(picks), "turns": len(picks)})
        if not sums["turns"]:
            return None, {}
        return sums["reward"] / sums["turns"], {"validation_pick_reward": sums["reward"] / sums["turns"]}

    def state(self) -> dict[str, Any]:
        return self.targets.state_dict()

    def restore(self, state: dict[str, Any]) -> None:
        self.targets.load_state_dict(state)

    def export(self, weights: dict[str, Tensor], path: Path, card: Card) -> None:
        self.start.save(path)
        heads = part(weights, "head.") | self.targets.state_dict(prefix="q.")
        save_critic(path, self.model, part(weights, "lm."), heads)
        replace(card, guide=Guide(self.settings.eta, self.settings.rank_by)).write(path)
