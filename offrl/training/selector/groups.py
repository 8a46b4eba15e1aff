"""A turn's group: the candidates to choose among, each right or wrong."""

import random
from collections.abc import Iterable, Sequence
from itertools import islice

from offrl.core.errors import UserError
from offrl.core.storage.stage import stable_seed
from offrl.data.dialogue import GOLD, LOGGED, Candidate, Dialogue, Example
from offrl.data.text.words import folded

READ = "tokens_read"
WHOLE = "whole_length"
CUT = "response_cut"
"""What a selector notes of each candidate, beside its score."""
_POOL = 200_000
_TRIES = 50
"""Draws for each negative, before the whole pool is searched."""


def label_of(candidate: Candidate, threshold: float) -> float:
    if LOGGED in candidate.measures:
        return candidate.measures[LOGGED]
    return float(candidate.rank == GOLD or (candidate.bertscore or 0) > threshold)


class Distractors:
    """Fills each group up to one right response and `count` others, with gold replies from other dialogues."""

    def __init__(self, split: Iterable[Example], count: int, seed: int) -> None:
        replies = ((e.dialogue.group, e.dialogue.messages[t].content) for e in split for t in e.dialogue.agent_turns)
        self._pool = list(islice(replies, _POOL))
        self._count = count
        self._seed = seed

    def _filled(self, dialogue: Dialogue, group: list[Candidate]) -> list[Candidate]:
        turn = group[0].turn
        found = list(group)
        draw = random.Random(stable_seed(self._seed, dialogue.key, turn))
        seen = {folded(c.text) for c in group}
        for most in (_TRIES * self._count, len(self._pool)):
            for owner, text in draw.sample(self._pool, min(most, len(self._pool))):
                if len(found) > self._count:
                    return found
                if owner != dialogue.group and folded(text) not in seen:
                    seen.add(folded(text))
                    found.append(Candidate(turn, len(found) - 1, text, measures={LOGGED: 0.0}))
        if len(group) == 1 and len(found) <= self._count:
            raise UserError(
                f"Dialogue {dialogue.id} needs {self._count} wrong replies, and the rest of its split has "
                f"{len(found) - 1}. Add dialogues, or lower `negatives`."
            )
        return found

    def _grouped(self, dialogue: Dialogue) -> Example:
        groups = Example(dialogue, tuple(dialogue.logged)).by_turn()
        for turn in dialogue.agent_turns:
            gold = dialogue.messages[turn].content
            group = groups.get(turn, [])
            if all(candidate.text != gold for candidate in group):
                group.insert(0, Candidate(turn, GOLD, gold, measures={LOGGED: 1.0}))
            groups[turn] = self._filled(dialogue, group)
        return Example(dialogue, tuple(candidate for turn in sorted(groups) for candidate in groups[turn]))

    def __call__(self, examples: Sequence[Example]) -> list[Example]:
        return [self._grouped(example.dialogue) for example in examples]
