"""The logged replies that could be suggested again, and how each would have fared at every turn."""

from collections.abc import Sequence
from itertools import islice

from torch import Tensor

from offrl.data.bank import ReplyBank
from offrl.data.dialogue import Example
from offrl.data.guard_learning import MOST_DIALOGUES, learn_guard
from offrl.data.shards import Shard, examples_of
from offrl.data.text.contradiction import contradiction
from offrl.rewards.bertscore import BertScore
from offrl.rewards.stock import with_replies

_NEAR_MISS = 0.15
"""How far below the threshold a score is still kept."""


def bank_replies(train: Sequence[Shard], size: int) -> list[str]:
    dialogues = [example.dialogue for example in islice(examples_of(train), MOST_DIALOGUES)]
    return ReplyBank(dialogues).suggestible(size, learn_guard(dialogues))


def with_bank_scores(
    examples: Sequence[Example], replies: Sequence[str], metric: BertScore, threshold: float, rough: bool
) -> list[Example]:
    """Gives each turn the replies that would have been a strict click there, or nearly."""

    def near(gold: str, scores: Tensor) -> list[tuple[int, int]]:
        close = (scores > threshold - _NEAR_MISS).nonzero()[:, 0].tolist()
        return [(index, index) for index in close if not contradiction(replies[index], gold)]

    return with_replies(examples, replies, metric, near, rough)
