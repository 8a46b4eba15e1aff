"""The logged replies that could be suggested again, and how each would have fared at every turn."""

import heapq
from collections import Counter
from collections.abc import Sequence
from itertools import islice

from torch import Tensor

from offrl.corpus.dialogue import Dialogue, Example
from offrl.corpus.shards import Shard, examples_of
from offrl.rewards.bertscore import BertScore
from offrl.rewards.contradiction import contradiction
from offrl.rewards.stock import with_replies
from offrl.storage.stage import stable_seed
from offrl.suggestion.facts import drafted_guard
from offrl.suggestion.recurring import LEAST_DIALOGUES, prune, recurring_replies
from offrl.suggestion.wording import pieces, plainly

_DIALOGUES = 20_000
_SHORT = 70
"""Characters. A longer reply that only one agent wrote seldom suits another chat."""
_NEAR_MISS = 0.15
"""How far below the threshold a score is still kept."""


def _shared_pieces(dialogues: Sequence[Dialogue]) -> set[str]:
    """The words and word pairs that agents wrote in several conversations."""
    counts = Counter[str]()
    for dialogue in dialogues:
        counts.update({piece for turn in dialogue.agent_turns for piece in pieces(dialogue.messages[turn].content)})
        prune(counts)
    return {piece for piece, count in counts.items() if count >= LEAST_DIALOGUES}


def bank_replies(train: Sequence[Shard], size: int) -> list[str]:
    """Those that recur, and then a sample of short ones.

    None holds a fact that only its own chat supports, or a word or word pair that only one customer saw.
    """
    dialogues = [example.dialogue for example in islice(examples_of(train), _DIALOGUES)]
    check = drafted_guard(dialogues).checker([])
    sent = {" ".join(each.messages[turn].content.split()) for each in dialogues for turn in each.agent_turns}
    short = heapq.nsmallest(4 * size, (text for text in sent if 0 < len(text) <= _SHORT), key=stable_seed)
    distinct: dict[str, str] = {}
    for text in [*recurring_replies(dialogues), *short]:
        if text and not check.blanked(text)[1]:
            distinct.setdefault(plainly(text), text)
    shared = _shared_pieces(dialogues)
    return [text for text in islice(distinct.values(), size) if pieces(text) <= shared]


def with_bank_scores(
    examples: Sequence[Example], replies: Sequence[str], metric: BertScore, threshold: float, rough: bool
) -> list[Example]:
    """Each turn gets the replies that would have been a strict click there, or nearly. All the others would not."""

    def near(gold: str, scores: Tensor) -> list[tuple[int, int]]:
        close = (scores > threshold - _NEAR_MISS).nonzero()[:, 0].tolist()
        return [(index, index) for index in close if not contradiction(replies[index], gold)]

    return with_replies(examples, replies, metric, near, rough)
