"""Advantage-weighted regression (Peng et al. 2019): the agents' replies, weighted by how much each helped."""

import math
from typing import Annotated, Literal

from pydantic import Field

from offrl.core.config.parts import Candidates, Reward
from offrl.core.config.section import Positive
from offrl.core.config.training import InEpochs, Supervised
from offrl.data.dialogue import VALUE_AFTER, VALUE_BEFORE, Candidate, Example
from offrl.models.tokens.packing import SampleGroup
from offrl.training.methods.method import Method
from offrl.training.methods.spec import MethodSpec, Stages
from offrl.training.objective import Loss, LossInputs


class Awr(Supervised, InEpochs):
    """Advantage-weighted regression on the agents' replies."""

    kind: Literal["awr"] = "awr"
    weights: Literal["value", "return", "success"] = "value"
    beta: Positive = 0.1
    cap: Annotated[float, Field(ge=1)] = 20.0


def advantage_weight(advantage: float, beta: float, cap: float) -> float:
    return math.exp(min(advantage / beta, math.log(cap)))


class AwrMethod(Method[Awr]):
    """Learns gold replies, weighted by a value model that did not train on their conversation."""

    @classmethod
    def check(cls, settings: Awr, candidates: Candidates, reward: Reward) -> None:
        if not reward.outcome:
            raise ValueError("awr learns from outcomes. Name their field with reward.outcome.")

    def _weight(self, reply: Candidate, returns: dict[int, float], outcome: float | None) -> float:
        """A reply's weight in the loss. Zero leaves it out."""
        settings = self.settings
        if settings.weights == "success":
            return outcome or 0.0
        gained = reply.measures[VALUE_AFTER] if settings.weights == "value" else returns.get(reply.turn)
        if gained is None:
            return 0.0
        return advantage_weight(gained - reply.measures[VALUE_BEFORE], settings.beta, settings.cap)

    def groups(self, example: Example) -> list[SampleGroup]:
        dialogue = example.dialogue
        assert self.rule.returns
        returns = self.rule.returns.of(dialogue)
        outcome = self.rule.returns.scale.of(dialogue)
        replies = example.candidates or dialogue.answered(lambda _: []).candidates
        weighted = ((reply, self._weight(reply, returns, outcome)) for reply in replies)
        return self.builder.separately(dialogue, ((reply, weight) for reply, weight in weighted if weight))

    def loss(self, inputs: LossInputs) -> Loss:
        weights = inputs.pack.rewards[inputs.pack.sample]
        return Loss(-weights * inputs.predictions.logprobs, {"weight": weights})


SPECS = [
    MethodSpec(
        "awr",
        Awr,
        AwrMethod,
        "advantage-weighted regression, trained most on the agents' replies that led to better outcomes.",
        Stages.OUTCOMES,
    ),
]
