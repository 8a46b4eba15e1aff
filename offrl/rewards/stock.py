"""Candidates from the logs: the stock replies that could have stood for what an agent wrote.

Agents say one thing in many ways, so greedy decoding finds the likeliest wording and not the likeliest meaning.
Training on one stock reply for all those ways gathers their probability in the wording that most of them would click.
"""

from collections.abc import Callable, Iterable, Sequence
from itertools import islice

import torch
from torch import Tensor

from offrl.core.errors import UserError
from offrl.data.dialogue import Candidate, Example
from offrl.data.shards import Shard, examples_of
from offrl.data.text.contradiction import stands_for
from offrl.rewards.bertscore import BertScore

_SAMPLED = 3000
"""Replies that are compared with one another. The work grows with its square."""
Choose = Callable[[str, Tensor], Iterable[tuple[int, int]]]
"""From a gold reply and each reply's score against it, to the rank and index of those that become candidates."""


def _golds(example: Example) -> list[str]:
    return [example.dialogue.messages[turn].content.strip() for turn in example.dialogue.agent_turns]


def with_replies(
    examples: Sequence[Example], replies: Sequence[str], metric: BertScore, choose: Choose, rough: bool
) -> list[Example]:
    """Gives each turn some of `replies` as scored candidates. `rough` marks the scores as approximate."""
    golds = [gold for example in examples for gold in _golds(example)]
    columns = zip(golds, metric.table(replies, golds).T, strict=True)

    def candidates(turn: int) -> list[Candidate]:
        gold, scores = next(columns)
        return [
            Candidate(turn, rank, replies[index], bertscore=float(scores[index]), approximate=rough)
            for rank, index in choose(gold, scores)
        ]

    return [example.dialogue.answered(candidates).with_gold_scored() for example in examples]


def sampled_replies(shards: Sequence[Shard]) -> list[tuple[int, str]]:
    """Samples whole dialogues evenly through the logs, and returns their replies with each one's number."""
    stride = -(-sum(len(_golds(example)) for example in examples_of(shards)) // _SAMPLED)
    chosen = islice(examples_of(shards), 0, None, max(1, stride))
    return list(islice(((n, text) for n, example in enumerate(chosen) for text in _golds(example) if text), _SAMPLED))


class StockReplies:
    """The replies that serve more than one dialogue, as a click that adds no fact, by the turns that they serve."""

    def __init__(self, metric: BertScore, replies: Iterable[tuple[int, str]], threshold: float) -> None:
        said: dict[str, list[int]] = {}
        for dialogue, text in replies:
            said.setdefault(text, []).append(dialogue)
        texts = list(said)
        served = {}
        for text, scores in zip(texts, metric.table(texts, texts), strict=True):
            golds = (texts[index] for index in (scores > threshold).nonzero()[:, 0].tolist())
            served[text] = [dialogue for gold in golds if stands_for(text, gold) for dialogue in said[gold]]
        self.replies = sorted((t for t in texts if len(set(served[t])) > 1), key=lambda text: -len(served[text]))
        if not self.replies:
            raise UserError(
                "candidates.search: no reply in the logs would be a click in another dialogue. "
                "Raise candidates.share, or use `beam`."
            )
        self._metric = metric
        self._threshold = threshold

    def _best(self, gold: str, scores: Tensor, count: int) -> list[int]:
        """The replies that serve it, and then the nearest misses. DPO and DT need at least one of those."""
        clicked = scores > self._threshold
        clicks = (index for index in clicked.nonzero()[:, 0].tolist() if stands_for(self.replies[index], gold))
        misses = torch.argsort(scores, descending=True, stable=True)[int(clicked.sum()) :]
        return [*islice(clicks, max(1, count - 1)), *misses[:count].tolist()][:count]

    def offer(self, examples: Sequence[Example], count: int, rough: bool) -> list[Example]:
        def ranked(gold: str, scores: Tensor) -> Iterable[tuple[int, int]]:
            return enumerate(self._best(gold, scores, count))

        return with_replies(examples, self.replies, self._metric, ranked, rough)
