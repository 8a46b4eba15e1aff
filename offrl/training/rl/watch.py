"""What a policy's replies are like in each round: their curves, a few samples, and whether it has collapsed."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

from offrl.data.dialogue import Candidate, Example
from offrl.data.scrubbing import scrubbed, terms_in
from offrl.data.text.guard import Guard
from offrl.data.text.words import spaced, wording_key
from offrl.rewards.rule import RewardRule

VALIDATION = "validation"
_MOST_TURNS = 5000
_SAMPLES = 3
MOSTLY = 0.5
_FEWEST_TURNS = 20
"""Before a share of the replies says anything."""
_SHRUNK = 0.2
"""A share of the starting model's length or variety."""


def _parts(reply: Candidate, rule: RewardRule) -> dict[str, float]:
    return {term: replace(rule, terms={term: 1}).reward(reply) for term in rule.terms}


def reply_figures(turns: Sequence[list[Candidate]], rule: RewardRule) -> dict[str, float]:
    """Length, variety and each part of the reward. Variety counts one reply of each turn."""
    replies = [reply for turn in turns for reply in turn]
    parts = [_parts(reply, rule) for reply in replies]
    return {
        "words": fmean(len(spaced(reply.text).split()) for reply in replies),
        "empty": fmean(not re.search(r"\w", reply.text) for reply in replies),
        "distinct": len({wording_key(turn[0].text) for turn in turns}) / len(turns),
        **{f"reward_of_{term}": fmean(each[term] for each in parts) for term in rule.terms},
    }


class Watch:
    """Compares each round's replies with the starting model's on dev."""

    def __init__(self, rule: RewardRule, start: Iterable[Example], guard: Guard) -> None:
        self._rule = rule
        self._guard = guard
        turns = [turn for example in start for turn in example.generated()]
        self.start_reward = fmean(rule.reward(turn[0]) for turn in turns)
        self._start = reply_figures(turns[:_MOST_TURNS], rule)
        self._turns: dict[str, list[list[Candidate]]] = defaultdict(list)

    def begin_round(self) -> None:
        self._turns.clear()

    def add(self, purpose: str, example: Example) -> None:
        """`purpose` is VALIDATION for greedy replies on dev. Any others are drawn to train on."""
        turns = self._turns[VALIDATION if purpose == VALIDATION else "sampled"]
        turns += example.generated()[: _MOST_TURNS - len(turns)]

    def figures(self) -> dict[str, float]:
        found = {purpose: reply_figures(turns, self._rule) for purpose, turns in self._turns.items() if turns}
        return {f"{purpose}_{name}": value for purpose, each in found.items() for name, value in each.items()}

    def has_collapsed(self) -> bool:
        """Whether most replies are empty, where the starting model's were not."""
        shares = [reply_figures(turns, self._rule)["empty"] for turns in self._turns.values() if turns]
        return self._start["empty"] < MOSTLY / 2 and max(shares, default=0) > MOSTLY

    def warnings(self) -> list[str]:
        turns = self._turns.get(VALIDATION, [])
        if len(turns) < _FEWEST_TURNS:
            return []
        now = reply_figures(turns, self._rule)
        shrunk = {"words": "as long as", "distinct": "as varied as"}
        return [
            f"Its replies on dev are under a fifth {how} the starting model's. Check the reward, or lower `lr`."
            for name, how in shrunk.items()
            if now[name] < _SHRUNK * self._start[name]
        ]

    def samples(self) -> list[dict[str, Any]]:
        """A few replies with each part of their reward. Rare words are blanked, since these go to logs and trackers."""
        common = self._guard.common or frozenset()
        return [
            {
                "from": purpose,
                "text": scrubbed(turn[0].text, terms_in([turn[0].text]) - common),
                "rewards": _parts(turn[0], self._rule),
            }
            for purpose, turns in self._turns.items()
            for turn in turns[len(turns) // (2 * _SAMPLES) :: max(1, len(turns) // _SAMPLES)][:_SAMPLES]
        ]
