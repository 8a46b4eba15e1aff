"""Which dialogues a round draws replies for."""

from collections.abc import Sequence
from itertools import chain, count, islice

from offrl.data.dialogue import Example
from offrl.data.shards import Shard, examples_of
from offrl.models.tokens.prompt_format import Renderer
from offrl.models.tokens.tree import Sample
from offrl.training.dataset import Dataset

_PROBE_TURNS = 4


def prompts_for_round(dialogues: Dataset, seed: int, index: int, size: int) -> list[Example]:
    """Cycles through the training dialogues, `size` to a round, in a new order on each pass."""
    total = sum(dialogues.sizes)
    wanted = min(total, size)
    first_pass, start = divmod(index * wanted, total)
    passes = (dialogues.shuffled(seed, number) for number in count(first_pass))
    return [dialogues.get(*place) for place in islice(chain.from_iterable(passes), start, start + wanted)]


def sync_probe(shards: Sequence[Shard], renderer: Renderer) -> list[Sample]:
    """A few gold replies, on which the engine and the learner must agree after each sync."""
    dialogue = next(example.dialogue for example in examples_of(shards) if example.dialogue.agent_turns)
    contexts = renderer.contexts(dialogue.messages, dialogue.grounding)
    length = max(1, renderer.prompt_format.max_new_tokens - 1)
    return [
        Sample(renderer.prompt(contexts[turn]), renderer.reply(dialogue.messages[turn].content)[:length])
        for turn in dialogue.agent_turns[:_PROBE_TURNS]
    ]
