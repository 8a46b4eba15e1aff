"""Teacher forcing (TF), which is supervised fine-tuning, and its uses on scored candidates (Sodhi et al. 2023)."""

from collections.abc import Sequence
from typing import ClassVar, Literal

import numpy as np

from offrl.core.config.parts import Candidates, Reward
from offrl.core.config.section import Count, Fraction
from offrl.core.config.training import InEpochs, Offline, Supervised
from offrl.data.dialogue import GOLD, Candidate, Example
from offrl.data.shards import Shard
from offrl.models.tokens.packing import SampleGroup
from offrl.models.tokens.tree import Ids
from offrl.training.methods.method import Method
from offrl.training.methods.samples import measure_all
from offrl.training.methods.spec import MethodSpec, Stages


class Base(Supervised, InEpochs):
    """The base model: teacher forcing on the whole dialogues."""

    usual_lr: ClassVar[float] = 5e-4

    epochs: Count = 3


class Control(Supervised, InEpochs):
    """More teacher forcing, on the gold replies of every training dialogue."""

    usual_lr: ClassVar[float] = 2e-4

    kind: Literal["control"] = "control"
    epochs: Count = 1
    schedule: Literal["cosine", "linear", "constant"] = "linear"
    warmup: Fraction = 0.05


class TfAll(Supervised, Offline):
    """Teacher forcing on every candidate."""

    usual_lr: ClassVar[float] = 5e-6
    """Low, since fitting a turn's beams alike makes the likeliest no likelier than the rest."""

    kind: Literal["tf_all"] = "tf_all"
    epochs: Count = 1


class TfTop(Supervised, Offline):
    """Teacher forcing on the candidates with a high reward."""

    kind: Literal["tf_top"] = "tf_top"
    epochs: Count = 1
    threshold: float | None = None
    quantile: Fraction | None = None
    gold: bool = True


class TfMethod(Method[Base]):
    """Learns every token of the dialogues, for the base model."""

    def groups(self, example: Example) -> list[SampleGroup]:
        dialogue = example.dialogue
        samples = self.builder.group(self.builder.renderer.trunk(dialogue.messages, dialogue.grounding))
        return [[sample] for sample in samples]


class ControlMethod(Method[Control]):
    """Learns the gold replies alone, which shows what further training gains without any reward."""

    def groups(self, example: Example) -> list[SampleGroup]:
        dialogue = example.dialogue
        return self.builder.separately(dialogue, ((reply, 1.0) for reply in dialogue.answered(lambda _: []).candidates))


class TfTopMethod(Method[TfTop]):
    """Learns gold replies, and candidates above a threshold or at least at a quantile."""

    @classmethod
    def check(cls, settings: TfTop, candidates: Candidates, reward: Reward) -> None:
        if None not in (settings.threshold, settings.quantile):
            raise ValueError("give `threshold` or `quantile`, not both.")

    @classmethod
    def cuts(cls, settings: TfTop, threshold: float | None) -> tuple[float, ...]:
        threshold = threshold if settings.threshold is None else settings.threshold
        return () if settings.quantile is not None or threshold is None else (threshold,)

    def prepare(self, shards: Sequence[Shard]) -> None:
        if self.settings.quantile is None:
            self._cut = self.cut(shards)
        else:
            self._cut = float(np.quantile(measure_all(shards, self.uses, self.rule.score), self.settings.quantile))

    def passes(self, score: float) -> bool:
        return score > self._cut if self.settings.quantile is None else score >= self._cut

    def samples(self, context: Ids, candidates: list[Candidate]) -> SampleGroup:
        return super().samples(context, [c for c in candidates if c.rank == GOLD or self.passes(self.rule.score(c))])


SPECS = [
    MethodSpec(
        "tf",
        Base,
        TfMethod,
        "the base model, trained on the agents' own replies (teacher forcing).",
        Stages.OWN_SECTION,
    ),
    MethodSpec(
        "control",
        Control,
        ControlMethod,
        "the base model, trained further on the agents' replies, with no reward.",
        Stages.GOLD,
    ),
    MethodSpec(
        "tf_all",
        TfAll,
        Method,
        "the base model, trained further on the agents' replies and on all of its own candidates.",
    ),
    MethodSpec("tf_top", TfTop, TfTopMethod, "the base model, trained further on the replies that scored well."),
]
