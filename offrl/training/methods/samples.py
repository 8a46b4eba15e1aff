"""From candidate replies to token samples."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np

from offrl.core.errors import UserError
from offrl.data.dialogue import Candidate, Dialogue
from offrl.data.shards import Shard, examples_of
from offrl.models.tokens.packing import SampleGroup
from offrl.models.tokens.prompt_format import Renderer
from offrl.models.tokens.tree import Ids, Sample


class SampleBuilder:
    """Renders replies after their contexts, and counts those that are too long for the model."""

    def __init__(self, renderer: Renderer) -> None:
        self.renderer = renderer
        self.dropped = 0

    def sample(self, context: Ids, candidate: Candidate, reward: float, reward_bin: int = -1) -> Sample | None:
        """Renders a reply after its context, or returns None if the reply alone fills the model."""
        reply = self.renderer.reply(candidate.text, candidate.tokens)
        return self.renderer.sample(self.renderer.prompt(context, reward_bin), reply, reward)

    def group(self, samples: Iterable[Sample | None]) -> SampleGroup:
        given = list(samples)
        self.dropped += given.count(None)
        return [sample for sample in given if sample]

    def separately(self, dialogue: Dialogue, rewarded: Iterable[tuple[Candidate, float]]) -> list[SampleGroup]:
        """A group of one for each reply in the dialogue."""
        contexts = self.renderer.contexts(dialogue.messages, dialogue.grounding)
        samples = (self.sample(contexts[reply.turn], reply, reward) for reply, reward in rewarded)
        return [[sample] for sample in self.group(samples)]


def measure_all(
    shards: Sequence[Shard], uses: Callable[[Candidate], bool], measure: Callable[[Candidate], float]
) -> list[float]:
    """A number for every stored or logged candidate that a method uses."""
    candidates = (candidate for example in examples_of(shards) for candidate in example.with_logged().candidates)
    return [measure(candidate) for candidate in candidates if uses(candidate)]


def quantile_edges(scores: Sequence[float], bins: int) -> tuple[float, ...]:
    """Bin edges at quantiles. One at the maximum moves down a score, or the top bin would be empty."""
    distinct = np.unique(scores)
    if len(distinct) < 2:
        raise UserError("Every reply has the same score, so there is nothing to tell good ones from bad by.")
    edges = np.quantile(scores, np.arange(1, bins) / bins)
    return tuple(np.unique(np.where(edges == distinct[-1], distinct[-2], edges)).tolist())
