"""Guesses at what greedy decoding will write, which a pass can check all at once."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from itertools import count

import torch
from torch import Tensor

from offrl.data.bank import LEAST_CUSTOMERS
from offrl.models.tokens.tree import Ids

_ORDER = 4
_START = -1
_MOST_DRAFTS = 24


def recurring_runs(*sources: Sequence[Sequence[Ids]]) -> Tensor:
    """A row for each run: its context padded on the left, the next token, the context's length, the count.

    A source has each dialogue's replies. A context takes its runs from the first source in which it recurs.
    """
    common: list[tuple[int, Ids]] = []
    for source in sources:
        counts = Counter[Ids]()
        known = {run[:-1] for _, run in common}
        for dialogue in source:
            padded = [(_START, *reply) for reply in dialogue]
            counts.update(
                {r[max(0, i - n) : i + 1] for r in padded for i in range(1, len(r)) for n in range(1, _ORDER + 1)}
            )
        common += sorted((-n, run) for run, n in counts.items() if n >= LEAST_CUSTOMERS and run[:-1] not in known)
    rows = [[0] * (_ORDER + 1 - len(run)) + [*run, len(run) - 1, -number] for number, run in common]
    return torch.tensor(rows, dtype=torch.int32).view(-1, _ORDER + 3)


def recurring_openings(replies: Sequence[Sequence[Ids]]) -> list[Ids]:
    """Cuts each reply to its longest opening that recurs across dialogues."""

    def openings(reply: Ids) -> Iterable[Ids]:
        return (reply[:length] for length in range(len(reply), 0, -1))

    counts = Counter(opening for dialogue in replies for opening in {o for reply in dialogue for o in openings(reply)})
    every = (reply for dialogue in replies for reply in dialogue)
    return [next((o for o in openings(reply) if counts[o] >= LEAST_CUSTOMERS), ()) for reply in every]


class Drafter:
    """Guesses the next tokens from the agents' n-grams, for the model to verify in one pass."""

    def __init__(self, runs: Tensor) -> None:
        self.tokens = runs[:, _ORDER].unique().long()
        """Those that recur in replies."""
        seen: dict[Ids, list[tuple[int, int]]] = defaultdict(list)
        for *context, token, length, number in runs.tolist():
            seen[tuple(context[_ORDER - length :])].append((token, number**2))
        # The chance that greedy decoding takes each token: sharper than the counts, and surer with a longer match.
        self._next_tokens = {
            context: [(token, (0.5 + 0.1 * len(context)) * n / sum(n for _, n in found)) for token, n in found[:4]]
            for context, found in seen.items()
        }

    def _likely(self, path: Ids, expected: dict[Ids, float]) -> dict[int, float]:
        padded = (_START, *path)
        contexts = (padded[-length:] for length in range(_ORDER, 0, -1))
        chances = dict(next(filter(None, map(self._next_tokens.get, contexts)), ()))
        following = Counter[int]()
        for reply, weight in expected.items():
            if reply[: len(path)] == path and len(reply) > len(path):
                following[reply[len(path)]] += weight**2  # type: ignore[assignment]
        total = following.total()
        if not total:
            return chances
        return {
            token: 0.3 * chances.get(token, 0) + 0.65 * following[token] / total for token in {*chances, *following}
        }

    def drafts(self, path: Ids, expected: dict[Ids, float], least: float, limit: int, end: int) -> list[Ids]:
        """Continuations of `path` that greedy decoding reaches with a chance of at least `least`, likeliest first."""
        found: list[Ids] = []
        order = count()
        frontier = [(-1.0, next(order), path)]
        while frontier and len(found) <= _MOST_DRAFTS:
            chance, _, node = heapq.heappop(frontier)
            found.append(node)
            if len(node) + 1 < limit:
                for token, share in self._likely(node, expected).items():
                    if token != end and -chance * share >= least:
                        heapq.heappush(frontier, (chance * share, next(order), (*node, token)))
        return found[1:]
