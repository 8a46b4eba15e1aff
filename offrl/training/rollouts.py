"""A reply that the policy sampled, with what an on-policy update needs to know of it."""

from collections.abc import Sequence
from dataclasses import dataclass

from offrl.models.tokens.tree import Sample


@dataclass(frozen=True)
class Rollout(Sample):
    """A prompt, the tokens sampled after it, and their reward. Each sequence below has a value for each such token."""

    sampler_logprobs: Sequence[float] = ()
    """The engine's own, if it may have been a version behind."""
    old_logprobs: Sequence[float] = ()
    """The learner's, before the round's updates."""
    ref_logprobs: Sequence[float] = ()
    old_values: Sequence[float] = ()
    advantages: Sequence[float] = ()


RolloutGroup = list[Rollout]
"""The rollouts of one agent turn."""
