"""From a round's scored replies to the rollouts that an update trains on."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import chain
from statistics import fmean
from typing import Any

from offrl.data.dialogue import Example
from offrl.models.tokens.tree import Sample
from offrl.training.dataset import Dataset
from offrl.training.learner import Learner
from offrl.training.methods.on_policy import OnPolicyMethod, Rollout, RolloutGroup

Experience = list[list[RolloutGroup]]
"""For each dialogue, a group of rollouts for each of its agent turns."""


def rollouts_of(
    method: OnPolicyMethod[Any], example: Example, sampled: Mapping[Sample, Sequence[float]]
) -> list[RolloutGroup]:
    """A dialogue's rollouts. `sampled` has the sampler's log-probabilities, if the round needs them."""

    def rollout(sample: Sample) -> Rollout:
        logprobs = sampled[Sample(sample.prompt, sample.reply)] if sampled else ()
        return Rollout(sample.prompt, sample.reply, sample.reward, logprobs)

    return [list(map(rollout, group)) for group in method.groups(example)]


def _regrouped(like: Sequence[list[RolloutGroup]], rollouts: Sequence[Rollout]) -> Experience:
    stream = iter(rollouts)
    return [[[next(stream) for _ in group] for group in groups] for groups in like]


def with_old_logprobs(learner: Learner, experience: Experience) -> Experience:
    """Adds what the policy, its value head and the reference model make of each rollout. The workers share the work."""
    mine: list[Rollout] = []
    for pack, predictions in learner.infer(Dataset.in_memory(experience), with_ref_logprobs=True):
        logprobs = pack.by_sample(predictions.logprobs)
        ref_logprobs = pack.by_sample(predictions.ref_logprobs)
        values = pack.by_sample(predictions.values) if len(predictions.values) else [[] for _ in pack.samples]
        for rollout, old, ref, value in zip(pack.samples, logprobs, ref_logprobs, values, strict=True):
            assert isinstance(rollout, Rollout)
            mine.append(replace(rollout, old_logprobs=old, ref_logprobs=ref, old_values=value))
    whole = list(experience)
    for rank, rollouts in enumerate(learner.workers.gather(mine)):
        share = slice(rank, None, learner.workers.size)  # as `Learner.share` deals them
        whole[share] = _regrouped(experience[share], rollouts)
    return whole


def with_advantages(method: OnPolicyMethod[Any], experience: Experience) -> tuple[Experience, dict[str, float]]:
    """Adds advantages, and returns the round's metrics: none if no dialogue had a gold reply to score."""
    groups = list(chain.from_iterable(experience))
    rollouts = list(chain.from_iterable(groups))
    if not rollouts:
        return experience, {}
    kl = fmean(sum(rollout.old_logprobs) - sum(rollout.ref_logprobs) for rollout in rollouts)
    advantages = method.compute_advantages(groups, kl)
    metrics = {
        "reward": fmean(rollout.reward for rollout in rollouts),
        "reply_kl": kl,
        "cut_off": fmean(rollout.reply[-1] != method.builder.renderer.end for rollout in rollouts),
    }
    return _regrouped(experience, list(chain.from_iterable(advantages.groups))), metrics | advantages.metrics
