"""A turn's group: the candidates to choose among, each right or wrong."""

import random
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import islice

from offrl.corpus.dialogue import GOLD, LOGGED, Candidate, Dialogue, Example
from offrl.errors import UserError
from offrl.storage.stage import stable_seed

CHANCE, READ, WHOLE, CUT = "chance", "tokens_read", "whole_length", "response_cut"
"""What a selector notes of each candidate, beside its score."""
_POOL = 200_000
_TRIES = 50
"""For each negative, before the whole pool is searched."""


def label_of(candidate: Candidate, threshold: float) -> float:
    if LOGGED in candidate.measures:
        return candidate.measures[LOGGED]
    return float(candidate.rank == GOLD or (candidate.bertscore or 0) > threshold)


def _plain(text: str) -> str:
    return " ".join(text.casefold().split())


class Distractors:
    """A turn that came with labelled candidates keeps them. Any other gets gold replies from other dialogues."""

    def __init__(self, split: Iterable[Example], count: int, seed: int) -> None:
        replies = ((e.dialogue.group, e.dialogue.messages[t].content) for e in split for t in e.dialogue.agent_turns)
        self._pool, self._count, self._seed = list(islice(replies, _POOL)), count, seed

    def _negatives(self, dialogue: Dialogue, turn: int) -> list[str]:
        draw, gold = random.Random(stable_seed(self._seed, dialogue.key, turn)), _plain(dialogue.messages[turn].content)
        found: dict[str, str] = {}
        for thorough in (False, True):
            tried = draw.sample(self._pool, len(self._pool) if thorough else min(len(self._pool), _TRIES * self._count))
            for owner, text in tried:
                if owner != dialogue.group and _plain(text) != gold:
                    found.setdefault(_plain(text), text)
                if len(found) == self._count:
                    return list(found.values())
        raise UserError(
            f"Dialogue {dialogue.id} needs {self._count} wrong replies, and the rest of its split has {len(found)}. "
            "Add dialogues, or lower `negatives`."
        )

    def _grouped(self, dialogue: Dialogue) -> Example:
        groups = Example(dialogue, tuple(dialogue.logged)).by_turn()
        for turn in dialogue.agent_turns:
            gold = Candidate(turn, GOLD, dialogue.messages[turn].content, measures={LOGGED: 1.0})
            if turn not in groups:
                wrong = enumerate(self._negatives(dialogue, turn))
                groups[turn] = [gold, *(replace(gold, rank=n, text=text, measures={LOGGED: 0.0}) for n, text in wrong)]
            elif all(candidate.text != gold.text for candidate in groups[turn]):
                groups[turn].insert(0, gold)
        return Example(dialogue, tuple(candidate for turn in sorted(groups) for candidate in groups[turn]))

    def __call__(self, examples: Sequence[Example]) -> list[Example]:
        return [self._grouped(example.dialogue) for example in examples]
