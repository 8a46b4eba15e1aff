"""What a bank's scores say of its replies: which are worth keeping, and each one's label at a turn."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice

import torch
from torch import Tensor

from offrl.core.errors import UserError
from offrl.data.bank import LEAST_CUSTOMERS
from offrl.data.dialogue import Candidate, Dialogue, by_conversation
from offrl.data.shards import Shard, examples_of

_SOFTNESS = 0.05
_LEAST_SHARE = 1 / 2000
"""Of the turns, on which a reply must be a click."""
MOST_TURNS = 50_000
"""Those that the bank's statistics come from. Their labels are held in memory."""

Scores = dict[str, float]
"""By reply. One that is missing is far from a click."""


def soft_click(score: float, threshold: float) -> float:
    """A near miss says more than a plain 0 would."""
    return (1 + math.tanh((score - threshold) / _SOFTNESS / 2)) / 2


def scores_of(candidates: Sequence[Candidate]) -> Scores:
    return {each.text: each.bertscore or 0.0 for each in candidates}


def scored_turns(shards: Sequence[Shard]) -> Iterator[tuple[int, Dialogue, int, Scores]]:
    """Yields each turn's conversation number, dialogue, index and scores."""
    for number, example in by_conversation(examples_of(shards)):
        for turn, candidates in zip(example.by_turn(), example.generated(), strict=True):
            yield number, example.dialogue, turn, scores_of(candidates)


@dataclass(frozen=True)
class ClickLabels:
    """The bank's replies that would be clicks in several conversations, commonest first."""

    replies: list[str]
    threshold: float
    turns: list[Scores]

    @classmethod
    def of(cls, shards: Sequence[Shard], threshold: float) -> "ClickLabels":
        clicks = Counter[str]()
        conversations: dict[str, set[int]] = defaultdict(set)
        turns = []
        for number, _, _, scores in islice(scored_turns(shards), MOST_TURNS):
            turns.append(scores)
            for text in (text for text, score in scores.items() if score > threshold):
                clicks[text] += 1
                conversations[text].add(number)
        replies = [
            text
            for text, count in clicks.most_common()
            if count >= _LEAST_SHARE * len(turns) and len(conversations[text]) >= LEAST_CUSTOMERS
        ]
        if not replies:
            raise UserError(
                f"No reply in the logs would be a click in {LEAST_CUSTOMERS} conversations, so there is no bank "
                "to predict clicks over. Add chats, or use another method."
            )
        return cls(replies, threshold, turns)

    @cached_property
    def _places(self) -> dict[str, int]:
        return {text: place for place, text in enumerate(self.replies)}

    def table(self, turns: Sequence[Scores]) -> Tensor:
        """[turns, replies] soft labels. One above a half is a click."""
        labels = torch.zeros(len(turns), len(self.replies))
        for row, scores in zip(labels, turns, strict=True):
            kept = [text for text in scores if text in self._places]
            values = [soft_click(scores[text], self.threshold) for text in kept]
            row[[self._places[text] for text in kept]] = torch.tensor(values)
        return labels

    @cached_property
    def training(self) -> Tensor:
        return self.table(self.turns)

    @cached_property
    def clicks_a_turn(self) -> float:
        return max(1.0, float(self.training.sum(1).mean()))

    @property
    def prior(self) -> Tensor:
        """Each reply's log-odds, before anything is known of the chat."""
        return torch.logit(self.training.mean(0), 1e-4)

    @property
    def overlap(self) -> Tensor:
        """[shown, other] the share of the other reply's clicks that the one shown earns too."""
        clicks = (self.training > 0.5).float()
        both = clicks.T @ clicks
        return both / both.diag().clamp(min=1)

    def codes(self, width: int) -> Tensor:
        """[replies, width] of unit length, and close for replies that win the same turns."""
        units = torch.nn.functional.normalize(self.training, dim=0)
        strengths, directions = torch.linalg.eigh((units.T @ units).double())
        codes = (directions * strengths.clamp(min=0).sqrt())[:, -width:].float()
        return torch.nn.functional.pad(
            torch.nn.functional.normalize(codes, dim=1), (0, width - codes.shape[1])
        ).contiguous()
