"""Quark (Lu et al. 2022): DT on a pool that the model itself refills each round."""

from collections.abc import Sequence
from typing import ClassVar, Literal

import torch
from torch import Tensor

from offrl.core.config.parts import Candidates, Reward
from offrl.core.config.section import Count, Fraction, NotNegative
from offrl.core.config.training import SamplingSettings
from offrl.core.storage.folder import Folder
from offrl.data.shards import Shard
from offrl.models.decoding.interface import SamplingParams
from offrl.models.network import ForwardRequest, Network
from offrl.models.output_layer import VocabSample
from offrl.models.tokens import packing
from offrl.models.tokens.packing import Pack
from offrl.models.tokens.tree import Sample
from offrl.training.methods.dt import Binned, DtMethod
from offrl.training.methods.method import sampling_of
from offrl.training.methods.spec import MethodSpec
from offrl.training.objective import Loss, LossInputs


class Quark(Binned):
    """Quark: a Decision Transformer that samples new candidates each round."""

    narrows: ClassVar[bool] = True

    kind: Literal["quark"] = "quark"
    rounds: Count = 5
    warmup: Fraction = 0.1
    candidates: SamplingSettings = SamplingSettings()
    collect: SamplingSettings = SamplingSettings()
    pool: Literal["grow", "replace"] = "grow"
    gold: bool = False
    kl: NotNegative = 0.0
    entropy: NotNegative = 0.0

    @property
    def epoch_count(self) -> int:
        return self.rounds

    @property
    def needs_ref_model(self) -> bool:
        return bool(self.kl or self.entropy)


def kl_and_entropy(logits: Tensor, ref_logits: Tensor) -> Tensor:
    """[U, 2]: KL from the policy to the reference model, and the policy's entropy."""
    logprobs = logits.log_softmax(1)
    kl = (logprobs.exp() * (logprobs - ref_logits.log_softmax(1))).sum(1)
    return torch.stack([kl, -(logprobs.exp() * logprobs).sum(1)], 1)


class QuarkMethod(DtMethod[Quark]):
    """DT's loss, with an optional KL penalty and entropy bonus. Each round adds its own replies to its pool."""

    collects = True

    @classmethod
    def check(cls, settings: Quark, candidates: Candidates, reward: Reward) -> None:
        collect = candidates.but(settings.candidates).but(settings.collect)
        if not collect.count:
            raise ValueError("with no candidates, Quark needs a `collect.count`.")
        if collect.search == "logs":
            raise ValueError("Quark adds its own replies, so `collect.search` is beam or sample.")

    @classmethod
    def rollout_sampling(cls, settings: Quark, candidates: Candidates, seed: int) -> SamplingParams:
        return sampling_of(candidates.but(settings.candidates).but(settings.collect), seed)

    def pool(self, shards: Sequence[Shard], rounds: Sequence[Folder]) -> Sequence[Shard]:
        return [shard.plus(*rounds) if self.settings.pool == "grow" else shard.only(rounds[-1]) for shard in shards]

    def request(self, pack: Pack, vocab_sample: VocabSample | None, ref_model: Network | None) -> ForwardRequest:
        if ref_model is None:
            return ForwardRequest(vocab_sample=vocab_sample)
        # The reference model never sees a reward token, in its prompt or in its vocabulary.
        renderer = self.builder.renderer
        plain_samples = [Sample(renderer.without_rewards(sample.prompt), sample.reply) for sample in pack.samples]
        plain = packing.pack([plain_samples], pack.target.device)
        plain_state = torch.empty_like(pack.nodes).scatter_(0, pack.state, plain.state)
        shared = torch.arange(ref_model.lm.config.get_text_config().vocab_size, device=plain_state.device)
        shared = shared[~torch.isin(shared, shared.new_tensor(renderer.rewards))]
        ref_logits = ref_model.logits_of(plain)

        def reduce(logits: Tensor, states: slice) -> Tensor:
            return kl_and_entropy(logits[:, shared], ref_logits(plain_state[states])[:, shared])

        return ForwardRequest(reduce=reduce)

    def loss(self, inputs: LossInputs) -> Loss:
        nll = -inputs.predictions.logprobs
        if not self.settings.needs_ref_model:
            return Loss(nll)
        kl, entropy = inputs.predictions.reduced[inputs.pack.state].T
        return Loss(nll + self.settings.kl * kl - self.settings.entropy * entropy, {"kl": kl, "entropy": entropy})


SPECS = [
    MethodSpec("quark", Quark, QuarkMethod, "Quark, a Decision Transformer that adds its own new replies each round."),
]
