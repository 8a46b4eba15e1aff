"""What a dataset's replies are like: their scores, lengths and duplicates, and the best and the worst."""

import heapq
from collections import Counter, defaultdict
from typing import Any

from offrl.cli.commands.inspect import TRACKED_REPLIES, as_sections, quoted, spread
from offrl.data.dialogue import GOLD, USER, Candidate, Example
from offrl.data.text.words import spaced, wording_key
from offrl.pipeline.datasets.view import DatasetView

_LISTED = 3
_COMMONEST = 5


def _mean(counts: Counter[float]) -> str:
    return f"{sum(value * count for value, count in counts.items()) / counts.total():.3f}"


def _shown(example: Example, reply: Candidate) -> str:
    earlier = example.dialogue.messages[: reply.turn]
    asked = next((message.content for message in reversed(earlier) if message.role == USER), "")
    lines = {"customer": asked, "agent": example.gold(reply), "reply": reply.text}
    place = f"{quoted(example.dialogue.id, 60)}, message {reply.turn + 1}"
    return place + "".join(f"\n    {name:>8}: {quoted(text, 200)}" for name, text in lines.items())


class _Tally:
    def __init__(self, view: DatasetView) -> None:
        self._view = view
        self.by = view.score_names[0] if view.score_names else None
        self.scores: dict[str, dict[str, Counter[float]]] = defaultdict(lambda: defaultdict(Counter))
        self.lengths: dict[str, Counter[int]] = defaultdict(Counter)
        self.replies = Counter[str]()
        self.counts = Counter[str]()
        self.refused: list[str] = []
        self.best: list[Any] = []
        self.worst: list[Any] = []

    def add(self, example: Example) -> None:
        for turn, candidates in example.by_turn().items():
            written = [reply for reply in candidates if reply.rank != GOLD]
            wordings = [wording_key(reply.text) for reply in written]
            self.counts["repeat another of their turn"] += len(wordings) - len(set(wordings))
            self.counts["equal the agent's reply"] += wordings.count(wording_key(example.gold(candidates[0])))
            self.replies.update(reply.text.strip() for reply in written)
            if not written and len(self.refused) < _COMMONEST:
                self.refused.append(f"{quoted(example.dialogue.id, 60)}, message {turn + 1}")
            for reply in candidates:
                self._add_numbers(reply, "the agents' replies" if reply.rank == GOLD else "all replies")
            if written and self.by:
                self._add_numbers(max(written, key=lambda reply: self._view.merit(reply, self.by)), "each turn's best")
        if len(self.replies) > TRACKED_REPLIES:  # the rare ones cannot become the commonest
            self.replies = Counter(dict(self.replies.most_common(TRACKED_REPLIES // 10)))
        if self.by:
            ranked = [(self._view.merit(c, self.by), example, c) for turn in example.generated() for c in turn]
            self.best = heapq.nlargest(_LISTED, self.best + ranked, lambda entry: entry[0])
            self.worst = heapq.nsmallest(_LISTED, self.worst + ranked, lambda entry: entry[0])

    def _add_numbers(self, reply: Candidate, whose: str) -> None:
        self.lengths[whose][len(spaced(reply.text).split())] += 1
        for name, value in self._view.scores(reply).items():
            if value is not None:
                self.scores[name][whose][float(f"{value:.4g}")] += 1


def inspect_dataset(view: DatasetView) -> str:
    tally = _Tally(view)
    for _, example in view.examples():
        tally.add(example)
    manifest = view.manifest
    total = max(1, manifest["counts"].get("candidates", 0))
    made = [f"model: {manifest['model']['path']}", *(f"{key}: {value}" for key, value in manifest["settings"].items())]
    scores = [
        f"{name}: "
        + "; ".join(f"{_mean(counts)} for {whose}" for whose, counts in by_whose.items())
        + f". From {min(by_whose['all replies']):.3g} to {max(by_whose['all replies']):.3g}"
        for name, by_whose in tally.scores.items()
        if "all replies" in by_whose
    ]
    return as_sections(
        {
            "Dataset" if manifest["complete"] else "Dataset, unfinished": [
                ", ".join(f"{count:,} {name}" for name, count in manifest["counts"].items()),
                *(quoted(line, 200) for line in made),
            ],
            "Mean scores": scores,
            "Words in a reply": [f"{whose}: {spread(lengths)}" for whose, lengths in tally.lengths.items()],
            "Duplicate replies": [f"{count / total:.1%} {what}" for what, count in tally.counts.items()]
            + [f"{count:>6,}  {quoted(text, 100)}" for text, count in tally.replies.most_common(_COMMONEST)],
            "First turns with no reply": tally.refused,
            f"Best by {tally.by or 'score'}": [f"{merit[0]:.3f}  {_shown(*place)}" for merit, *place in tally.best],
            f"Worst by {tally.by or 'score'}": [f"{merit[0]:.3f}  {_shown(*place)}" for merit, *place in tally.worst],
        }
    )
