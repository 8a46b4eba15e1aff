"""Which dialogues a round draws replies for."""

from collections.abc import Sequence
from itertools import chain, count, islice

from offrl.data.dialogue import Example
from offrl.data.shards import Shard, examples_of
from offrl.models.tokens.prompt_format import Renderer
from offrl.models.tokens.tree import Sample
from offrl.training.dataset import Dataset

_PROBE_TURNS = 4


class PromptSource:
    """Goes round and round the training dialogues, in a new order each lap."""

    def __init__(self, shards: Sequence[Shard], seed: int) -> None:
        self._dataset = Dataset.of_shards(shards, lambda example: example)
        self._seed = seed

    def for_round(self, index: int, dialogues: int) -> list[Example]:
        total = sum(self._dataset.sizes)
        wanted = min(total, dialogues)
        first_lap, start = divmod(index * wanted, total)
        laps = (self._dataset.shuffled(self._seed, lap) for lap in count(first_lap))
        return [self._dataset.get(*place) for place in islice(chain.from_iterable(laps), start, start + wanted)]


def sync_probe(shards: Sequence[Shard], renderer: Renderer) -> list[Sample]:
    """A few gold replies, on which the engine and the learner must agree after each sync."""
    dialogue = next(example.dialogue for example in examples_of(shards) if example.dialogue.agent_turns)
    contexts = renderer.contexts(dialogue.messages, dialogue.grounding)
    length = max(1, renderer.prompt_format.max_new_tokens - 1)
    return [
        Sample(renderer.prompt(contexts[turn]), renderer.reply(dialogue.messages[turn].content)[:length])
        for turn in dialogue.agent_turns[:_PROBE_TURNS]
    ]
