"""What suggestions are worth to a team: typing saved, clicks on replies of substance, and how far to trust them."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from typing import Any

import numpy as np

from offrl.data.dialogue import CHANCE, CLICK_LOGIT, Candidate, Example, by_conversation
from offrl.data.text.words import spaced, wording_key
from offrl.evaluation.metrics.measuring import Measured
from offrl.evaluation.metrics.ranking import calibration_bands
from offrl.evaluation.statistics import Bootstrap, Interval, Values
from offrl.suggest.calibration import BLANKS, Calibration
from offrl.suggest.request import READING
from offrl.suggest.selecting import select

SHOWN = 3
TYPING_MEASURES = ("characters", "keys_saved", "offers", "offers_taken")
_COVERAGES = (1.0, 0.75, 0.5, 0.25, 0.1)


def _typed_words(text: str) -> list[str]:
    """Splits text into words, each with its trailing space in a script that has spaces."""
    return [piece + " " * (spaced(piece) == piece) for piece in spaced(text).split()]


def keystrokes_saved(suggestion: str, sent: str) -> int:
    """Typing `sent`, less one click, a key to remove each wrong run of words, and typing those that are missing."""
    offered = _typed_words(suggestion)
    wanted = _typed_words(sent)
    edits = [edit for edit in SequenceMatcher(None, offered, wanted, False).get_opcodes() if edit[0] != "equal"]
    cost = 1 + sum((end > start) + sum(map(len, wanted[low:high])) for _, start, end, low, high in edits)
    return max(0, len(" ".join(sent.split())) - cost)


def _among(owners: Sequence[int], values: Values, chosen: Any, resampling: tuple[int, int]) -> Interval | None:
    if not len(values[chosen]):
        return None
    return Bootstrap(np.array(owners)[chosen].tolist(), *resampling).intervals({"": values[chosen]})[""]


def usefulness(methods: dict[str, Measured], stock: Collection[str], resampling: tuple[int, int]) -> dict[str, Any]:
    """Keystrokes saved and clicks for each method's first reply. A gold reply is boilerplate if it is among `stock`."""
    first = next(iter(methods.values()))
    plain = set(map(wording_key, stock))
    owners = first.dialogue_of_turn
    boilerplate = np.array([wording_key(gold) in plain for gold in first.gold])
    typed = float(np.mean([len(" ".join(gold.split())) for gold in first.gold]))
    found = {}
    for label, measured in methods.items():
        clicks = np.array([(turn[0].bertscore or 0) > measured.rule.threshold for turn in measured.candidates], float)
        saved = clicks * [keystrokes_saved(*pair) for pair in zip(measured.replies, measured.gold, strict=True)]
        found[label] = {
            "keystrokes_saved": _among(owners, saved, slice(None), resampling),
            "boilerplate": _among(owners, clicks, boilerplate, resampling),
            "substantive": _among(owners, clicks, ~boilerplate, resampling),
        }
        if CLICK_LOGIT in measured.candidates[0][0].measures:
            surest = np.argsort(-measured.measure(CLICK_LOGIT)[:, 0], kind="stable")[: max(1, len(clicks) // 4)]
            found[label]["surest_quarter"] = _among(owners, clicks, surest, resampling)
    return {"keystrokes": typed, "boilerplate_share": float(boilerplate.mean()), "methods": found}


def typing_results(replayed: dict[str, Measured], baseline: str, resampling: tuple[int, int]) -> dict[str, Any]:
    """The share of all keys that completion saves. A long reply counts for more, so each character is a unit."""
    lengths = replayed[baseline].measure("characters")[:, 0].astype(int)
    bootstrap = Bootstrap(np.repeat(replayed[baseline].dialogue_of_turn, lengths).tolist(), *resampling)
    saved = {
        label: np.repeat(each.measure("keys_saved")[:, 0] / np.maximum(1, lengths), lengths)
        for label, each in replayed.items()
    }
    read = {
        label: np.repeat(each.measure("offers")[:, 0] / np.maximum(1, lengths), lengths)
        for label, each in replayed.items()
    }
    others = {label: saved[baseline] for label in saved if label != baseline}
    return {
        "saved": bootstrap.intervals(saved),
        "after_reading": bootstrap.intervals({label: saved[label] - READING * read[label] for label in saved}),
        "differences": bootstrap.differences(saved, others),
        "offers_taken": {
            label: float(each.measure("offers_taken").sum() / max(1, each.measure("offers").sum()))
            for label, each in replayed.items()
        },
    }


@dataclass(frozen=True)
class Pooled:
    """A model's scored pool for each turn of a split."""

    owners: list[int]
    pools: list[list[Candidate]]
    threshold: float

    @classmethod
    def of(cls, examples: Iterable[Example], threshold: float) -> "Pooled":
        turns = [(index, pool) for index, example in by_conversation(examples) for pool in example.generated()]
        return cls([index for index, _ in turns], [pool for _, pool in turns], threshold)

    def _click(self, reply: Candidate) -> bool:
        return (reply.bertscore or 0) > self.threshold

    @property
    def clicks(self) -> int:
        return sum(self._click(reply) for pool in self.pools for reply in pool)

    def calibration(self) -> Calibration:
        replies = [reply for pool in self.pools for reply in pool]
        return Calibration.fit([reply.measures for reply in replies], list(map(self._click, replies)))

    def _shown(self, pool: list[Candidate], calibration: Calibration) -> list[tuple[float, bool, float]]:
        shown = select(list(map(calibration.scored, pool)), SHOWN)
        found = [(reply.measures[CHANCE], self._click(reply), reply.measures[BLANKS]) for reply in shown]
        return found + [(0.0, False, 0.0)] * (SHOWN - len(found))

    def summary(
        self, calibration: Calibration, beam_clicks: Values | None, resampling: tuple[int, int]
    ) -> dict[str, Any]:
        """Measures the lists as served. `beam_clicks` marks turns where the greedy reply or two beams got a click."""
        chances, clicks, blanks = np.array([self._shown(pool, calibration) for pool in self.pools]).transpose(2, 0, 1)
        bootstrap = Bootstrap(self.owners, *resampling)
        surest = np.argsort(-chances[:, 0], kind="stable")
        best = {str(k): clicks[:, :k].max(1) for k in range(1, SHOWN + 1)}
        tops = [surest[: max(1, round(share * len(surest)))] for share in _COVERAGES]
        over_beams = None if beam_clicks is None else bootstrap.differences({"": clicks.max(1)}, {"": beam_clicks})[""]
        return {
            "turns": len(self.pools),
            "best_of": bootstrap.intervals(best),
            "over_beams": over_beams,
            "coverage": [
                {"share": share, "confidence": float(chances[top, 0].min())}
                | {"clicks": _among(self.owners, clicks[:, 0], top, resampling)}
                for share, top in zip(_COVERAGES, tops, strict=True)
            ],
            "calibration": calibration_bands(chances[chances > 0], clicks[chances > 0]),
            "guard_fires": {"first": float((blanks[:, 0] > 0).mean()), "all": float((blanks > 0).mean())},
        }
