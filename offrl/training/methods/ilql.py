"""Implicit language Q-learning (Snell et al. 2022). The critic is trained; the policy stays the base model."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean, pstdev
from typing import Annotated, Any, ClassVar, Literal, Self

import torch
from pydantic import Field
from safetensors.torch import save_file
from torch import Tensor

from offrl.core.config.section import Fraction, NotNegative, Share
from offrl.core.config.training import Beta, InEpochs, SamplingSettings, Supervised
from offrl.data.dialogue import GOLD, Example
from offrl.data.shards import Shard
from offrl.models.heads import CriticHeads
from offrl.models.metadata import CRITIC, CRITIC_HEADS, Guide, ModelMetadata
from offrl.models.network import ForwardRequest, Network, part
from offrl.models.output_layer import VocabSample
from offrl.models.tokens.packing import Pack, SampleGroup
from offrl.training.dataset import Dataset
from offrl.training.methods.method import Method
from offrl.training.methods.samples import measure_all
from offrl.training.methods.spec import MethodSpec
from offrl.training.methods.task import MethodTask
from offrl.training.objective import Gathered, Loss, LossInputs, Predictions
from offrl.training.trainer import Evaluation

_VALUE_WEIGHTS = (0.0, 8.0, 32.0, 128.0)
"""What V may be multiplied by, beside a log-probability. A critic that saw little data is mostly noise."""
_TARGET_LAGS = 50
"""How often the target heads must catch up in a run, since a reward moves back by about a token each time."""


class Ilql(Supervised, InEpochs):
    """Implicit language Q-learning."""

    usual_lr: ClassVar[float] = 2e-4

    kind: Literal["ilql"] = "ilql"
    candidates: SamplingSettings = SamplingSettings()
    warmup: Fraction = 0.1
    betas: tuple[Beta, Beta] = (0.9, 0.95)
    tau: Annotated[float, Field(gt=0, lt=1)] = 0.7
    gamma: Fraction = 1.0
    alpha: NotNegative = 0.0
    eta: NotNegative = 4.0
    polyak: Share | None = None
    regulariser: Literal["kl", "soft_cql", "cql"] = "kl"
    rank_by: Literal["blend", "v", "q"] = "blend"
    standardise: bool = False
    gold: bool | None = False

    @property
    def regularises_by_reference(self) -> bool:
        return bool(self.alpha) and self.regulariser != "cql"

    @property
    def needs_ref_model(self) -> bool:
        return self.rank_by == "blend" or self.regularises_by_reference

    def fitted(self, parameters: int, steps: int) -> Self:
        polyak = self.polyak or min(0.5, max(0.005, _TARGET_LAGS / max(1, steps)))
        return super().fitted(parameters, steps).model_copy(update={"polyak": polyak})


def q_loss(q: Tensor, values: Tensor, rewards: Tensor, last: Tensor, gamma: float) -> Tensor:
    """[T] squared TD errors, summed over the heads of `q` [2, T]. A sample's reward lands on its last token."""
    return ((q - torch.where(last, rewards, gamma * values.detach().roll(-1))) ** 2).sum(0)


def expectile_loss(target_q: Tensor, values: Tensor, tau: float) -> Tensor:
    gap = target_q.detach() - values
    return torch.where(gap < 0, 1 - tau, tau) * gap**2


def regulariser(mode: str, q: Tensor, ref_logits: Tensor | None, eta: float, log_weights: Tensor | float = 0) -> Tensor:
    """[U] penalties from Q and the reference logits [U, V]. For `cql`, the caller subtracts the action's Q."""
    if ref_logits is None:
        return (q + log_weights).logsumexp(1)
    ref_logprobs = (ref_logits + log_weights).log_softmax(1)
    expected_q = (ref_logprobs.exp() * q).sum(1)
    if mode == "kl":
        return (ref_logprobs + eta * q).logsumexp(1) - eta * expected_q
    return (q + log_weights).logsumexp(1) - expected_q


class IlqlMethod(Method[Ilql]):
    """Twin Q heads and a V head on a copy of the base model, which then steer or rank the base model's replies."""

    head: CriticHeads
    value_weight: float | None = None
    """For `rank_by: blend`, as the last validation chose it."""

    def begin(self, shards: Sequence[Shard]) -> None:
        self.head = CriticHeads(self.model.hidden_size, self.model.vocabulary)
        # Outside the network, so ZeRO leaves them whole, and in fp32, where a small Polyak step still registers.
        self.targets = copy.deepcopy(self.head.q).requires_grad_(False).to(self.model.lm.device)

    def prepare(self, shards: Sequence[Shard]) -> None:
        rewards = measure_all(shards, self.uses, self.rule.reward) if self.settings.standardise else [0.0]
        self._centre = fmean(rewards)
        self._scale = pstdev(rewards) or 1.0

    def request(self, pack: Pack, vocab_sample: VocabSample | None, ref_model: Network | None) -> ForwardRequest:
        if not self.settings.alpha:
            return ForwardRequest(logprobs=False)
        log_weights = 0 if vocab_sample is None else vocab_sample.log_weights
        ref_model = ref_model if self.settings.regularises_by_reference else None
        ref_logits_at = ref_model.logits_of(pack, vocab_sample) if ref_model else None

        def reduce(q: Tensor, states: slice) -> Tensor:
            ref_logits = ref_logits_at(states) if ref_logits_at else None
            return regulariser(self.settings.regulariser, q, ref_logits, self.settings.eta, log_weights)

        return ForwardRequest(logprobs=False, vocab_sample=vocab_sample, head_reduce=reduce)

    @torch.no_grad()
    def _target_q(self, pack: Pack, predictions: Predictions) -> Tensor:
        return torch.minimum(*(head(predictions.hidden.float(), pack)[0] for head in self.targets))

    def loss(self, inputs: LossInputs) -> Loss:
        settings = self.settings
        pack = inputs.pack
        predictions = inputs.predictions
        rewards = (pack.rewards[pack.sample] - self._centre) / self._scale
        of_q = q_loss(predictions.q, predictions.values, rewards, pack.last, settings.gamma)
        of_v = expectile_loss(self._target_q(pack, predictions), predictions.values, settings.tau)
        if not settings.alpha:
            return Loss(of_q + of_v, {"q_loss": of_q, "v_loss": of_v})
        penalties = predictions.regulariser
        if settings.regulariser == "cql":
            penalties = penalties - predictions.q
        penalty = penalties.sum(0)
        return Loss(of_q + of_v + settings.alpha * penalty, {"q_loss": of_q, "v_loss": of_v, "regulariser": penalty})

    @torch.no_grad()
    def after_step(self, gathered: Gathered) -> None:
        assert self.settings.polyak
        for target, online in zip(self.targets.parameters(), self.head.q.parameters(), strict=True):
            with gathered([online]):
                target.lerp_(online.float(), self.settings.polyak)

    def ranking_scores(self, pack: Pack, predictions: Predictions) -> Tensor:
        per_token = self._target_q(pack, predictions) if self.settings.rank_by == "q" else predictions.values
        return per_token[pack.last]

    def state(self) -> dict[str, Any]:
        return self.targets.state_dict()

    def restore(self, state: dict[str, Any]) -> None:
        self.targets.load_state_dict(state)

    def metadata(self, base: ModelMetadata) -> ModelMetadata:
        return replace(base, guide=Guide(self.settings.eta, self.settings.rank_by, self.value_weight))


class CriticTask(MethodTask):
    """Trains a critic, and leaves the policy as it was."""

    method: IlqlMethod

    def validate(self) -> Evaluation:
        """Validates it as a ranker, by the mean reward of the candidate that it puts first."""
        blends = self.method.settings.rank_by == "blend"
        rewards = dict.fromkeys(_VALUE_WEIGHTS if blends else (1.0,), 0.0)
        turns = 0
        dataset = Dataset.of_shards(self.dev, self._without_gold)
        for pack, predictions in self.learner.infer(dataset, ForwardRequest(logprobs=False), with_ref_logprobs=blends):
            values = self.method.ranking_scores(pack, predictions)
            logprobs = pack.sample_sums(predictions.ref_logprobs) if blends else 0
            turns += len(pack.groups)
            for weight in rewards:
                scores = (logprobs + weight * values).split([len(group) for group in pack.groups])
                picks = (group[int(own.argmax())] for group, own in zip(pack.groups, scores, strict=True))
                rewards[weight] += sum(pick.reward for pick in picks)
        sums = self.learner.workers.sum({"turns": turns, **{str(weight): total for weight, total in rewards.items()}})
        if not sums["turns"]:
            return Evaluation()
        best = max(rewards, key=lambda weight: sums[str(weight)])
        mean = sums[str(best)] / sums["turns"]
        self.method.value_weight = best if blends else None
        return Evaluation(mean, {"validation_pick_reward": mean, **({"value_weight": best} if blends else {})})

    def _without_gold(self, example: Example) -> list[SampleGroup]:
        return self.method.groups(Example(example.dialogue, tuple(c for c in example.candidates if c.rank != GOLD)))

    def export(self, weights: dict[str, Tensor], path: Path) -> None:
        self.load_start().save(path)
        self.model.save(path / CRITIC, part(weights, "lm."))
        heads = part(weights, "head.") | self.method.targets.state_dict(prefix="q.")
        save_file({name: value.cpu() for name, value in heads.items()}, path / CRITIC / CRITIC_HEADS)
        self.method.metadata(self.metadata).write(path)


SPECS = [
    MethodSpec(
        "ilql",
        Ilql,
        IlqlMethod,
        "implicit language Q-learning, in which a learned value steers the base model.",
        task=CriticTask,
        scorer=CRITIC,
    ),
]
