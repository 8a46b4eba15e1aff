"""Quark (Lu et al. 2022): DT on a pool that the model itself refills each round."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from offrl.methods.dt import DtMethod
from offrl.models.network import ForwardRequest, Network
from offrl.models.output_layer import VocabSample
from offrl.tokens import packing
from offrl.tokens.packing import Pack
from offrl.tokens.tree import Sample
from offrl.training.objective import Loss, LossInputs

if TYPE_CHECKING:
    from offrl.config import methods as config  # noqa: F401


def kl_and_entropy(logits: Tensor, ref_logits: Tensor) -> Tensor:
    """[U, 2]: KL from the policy to the reference model, and the policy's entropy."""
    logprobs = logits.log_softmax(1)
    kl = (logprobs.exp() * (logprobs - ref_logits.log_softmax(1))).sum(1)
    return torch.stack([kl, -(logprobs.exp() * logprobs).sum(1)], 1)


class QuarkMethod(DtMethod["config.Quark"]):
    """DT's loss, with an optional KL penalty and entropy bonus. The RL loop refills its pool."""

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
