"""From a dataset's turns to the rows that TRL's trainers take."""

import operator
import re
import sqlite3
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

from offrl.core.errors import UserError
from offrl.core.storage.stage import fingerprint
from offrl.data.briefing import USUAL_SYSTEM
from offrl.data.dialogue import ASSISTANT, CUSTOMER, GOLD, GROUNDING, ROLES, Candidate, Dialogue, Example, Message
from offrl.data.text.words import wording_key
from offrl.pipeline.datasets.view import REWARD, DatasetView

Row = dict[str, Any]

KINDS = ("sft", "preference", "unpaired", "chats")
_SIGNS: dict[str, Callable[[float, float], bool]] = {
    ">=": operator.ge,
    "<=": operator.le,
    "!=": operator.ne,
    "==": operator.eq,
    ">": operator.gt,
    "<": operator.lt,
    "=": operator.eq,
}
_CONDITION = re.compile(rf"\s*([^<>=!]+?)\s*({'|'.join(_SIGNS)})\s*([-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?)\s*")
_CLICKS = ({"bertclick": 1}, {"strict_click": 1})


@dataclass(frozen=True)
class Choice:
    """Which replies to export, and as what."""

    kind: str
    where: Sequence[str] = ()
    by: str | None = None
    best: int | None = None
    threshold: float | None = None
    max_repeats: int | None = None


def _said(reply: Candidate) -> list[dict[str, str]]:
    return [{"role": ASSISTANT, "content": reply.text.strip()}]


def _prompt(chat: Sequence[Message]) -> list[dict[str, str]]:
    """No template takes an empty chat, so one that the agent opens gets a system prompt."""
    shown = chat or [Message("system", USUAL_SYSTEM)]
    return [{"role": m.role if m.role in ROLES else "system", "content": m.content} for m in shown]


class RowMaker:
    """Filters, ranks and deduplicates. What it has seen is kept on disk, so its memory does not grow."""

    def __init__(self, view: DatasetView, choice: Choice) -> None:
        if choice.kind not in KINDS:
            raise UserError(f"--as: `{choice.kind}` is not one of {', '.join(KINDS)}.")
        self._view = view
        self._choice = choice
        self._conditions = list(map(self._condition, choice.where))
        needs_score = choice.kind in ("preference", "unpaired") or choice.best
        usual = view.score_names[0] if view.score_names else REWARD if needs_score else None
        self._by = choice.by or usual
        if self._by:
            view.checked_score(self._by)
        self._cut = self._label_cut() if choice.kind == "unpaired" else 0.0
        self.left_out = Counter[str]()
        self._seen = sqlite3.connect("")  # a temporary file
        self._seen.execute("pragma journal_mode = off")
        self._seen.execute("create table seen (key text primary key, n integer) without rowid")

    def _condition(self, text: str) -> Callable[[dict[str, float | None]], bool]:
        found = _CONDITION.fullmatch(text)
        if not found:
            raise UserError(f"--where: `{text}` is not a score, a sign and a number, such as 'judge>=0.75'.")
        name = self._view.checked_score(found[1])
        return lambda scores: (value := scores[name]) is not None and _SIGNS[found[2]](value, float(found[3]))

    def _label_cut(self) -> float:
        """A good reply is a click, or else one above the mean of the training replies."""
        view = self._view
        if self._choice.threshold is not None:
            return self._choice.threshold
        if self._by == "bertscore":
            return view.rule.threshold
        if (view.rule.terms if self._by == REWARD else {self._by: 1}) in _CLICKS:
            return 0.5
        replies = (c for split, e in view.examples() if split == "train" for turn in e.generated() for c in turn)
        scores = (view.scores(reply)[str(self._by)] for reply in replies)
        try:
            return fmean(score for score in scores if score is not None)
        except ValueError as error:
            raise UserError("No training reply has that score, so give a --threshold.") from error

    def _times_seen(self, *parts: Any) -> int:
        count = "insert into seen values (?, 1) on conflict do update set n = n + 1 returning n"
        return int(self._seen.execute(count, (fingerprint(*parts),)).fetchone()[0])

    def _ranked(self, replies: Sequence[Candidate]) -> list[Candidate]:
        """A turn's whole and distinct replies, the best first."""
        distinct: dict[str, Candidate] = {}
        for reply in sorted(replies, key=lambda reply: self._view.merit(reply, self._by), reverse=True):
            if reply.cut_off or not reply.text.strip():
                self.left_out["cut off or empty"] += 1
            elif self._by and self._view.scores(reply)[self._by] is None:
                self.left_out["unrated"] += 1
            elif distinct.setdefault(wording_key(reply.text), reply) is not reply:
                self.left_out["duplicates"] += 1
        return list(distinct.values())

    def _chosen(self, split: str, prompt: Any, ranked: list[Candidate]) -> list[Candidate]:
        choice = self._choice
        passing = [reply for reply in ranked if all(holds(self._view.scores(reply)) for holds in self._conditions)]
        self.left_out["filtered out"] += len(ranked) - len(passing)
        most = choice.best or (1 if choice.kind in ("sft", "preference") else None)
        kept = []
        for reply in passing[:most]:
            wording = wording_key(reply.text)
            if choice.kind != "chats" and self._times_seen(split, prompt, wording) > 1:
                self.left_out["duplicates"] += 1
            elif choice.max_repeats and split == "train" and self._times_seen(wording) > choice.max_repeats:
                self.left_out["past --max-repeats"] += 1
            else:
                kept.append(reply)
        return kept

    def _forms(self, chosen: list[Candidate], ranked: list[Candidate]) -> Iterator[Row]:
        view = self._view
        for reply in chosen:
            scores = view.scores(reply)
            if self._choice.kind == "preference":
                worst = ranked[-1]
                if view.merit(reply, self._by)[0] <= view.merit(worst, self._by)[0]:
                    self.left_out["with no worse reply"] += 1
                    continue
                pair = {"chosen": _said(reply), "rejected": _said(worst)}
                yield pair | {"chosen_scores": scores, "rejected_scores": view.scores(worst)}
                continue
            row: Row = {"completion": _said(reply)}
            if self._choice.kind == "unpaired":
                row["label"] = view.merit(reply, self._by)[0] > self._cut
            yield row | ({"scores": scores} if scores else {})

    def rows(self, split: str, example: Example) -> Iterator[Row]:
        dialogue = example.dialogue
        chats = self._view.briefing.chats(dialogue)
        kept = []
        for turn, candidates in example.by_turn().items():
            prompt = _prompt(chats[turn])
            ranked = self._ranked([reply for reply in candidates if reply.rank != GOLD])
            chosen = self._chosen(split, prompt, ranked)
            kept += [candidates[0], *chosen]
            if self._choice.kind != "chats":
                about = {"id": f"{dialogue.id}/{turn}", CUSTOMER: _customer(dialogue), "prompt": prompt}
                yield from (about | form for form in self._forms(chosen, ranked))
        if self._choice.kind == "chats":
            fields = {name: value for name, value in dialogue.fields.items() if name != GROUNDING}
            yield Example(replace(dialogue, fields=fields), tuple(kept)).carrying_candidates().as_dict()


def _customer(dialogue: Dialogue) -> str:
    """So that a job which reads the rows back still counts each customer once."""
    return f"c{fingerprint(dialogue.customer or dialogue.key)}"
