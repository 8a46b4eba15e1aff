"""What a model's logs say is likely next: the replies that followed similar states, and common runs of tokens."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import count
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch import Tensor

from offrl.corpus.batching import batches
from offrl.corpus.dialogue import Dialogue
from offrl.models.language_model import LanguageModel
from offrl.models.network import Network, Request
from offrl.storage.stage import read_versioned, write_versioned
from offrl.suggestion.facts import Guard, drafted_guard
from offrl.suggestion.recurring import LEAST_DIALOGUES, recurring_replies
from offrl.suggestion.wording import likeness, pieces, plainly
from offrl.tokens.tree import Ids, Row

_NEIGHBOURS = 64
_SAME_REPLY = 0.5
"""A rare reply at least this like a recurring one counts toward it."""
_ORDER = 4
_START = -1
_MOST_DRAFTS = 24
_MOST_REPLIES = 10_000


@dataclass(frozen=True)
class Neighbours:
    """The recurring replies that followed the most similar states, weighted among the nearest few and among all."""

    near: dict[str, float]
    wide: dict[str, float]

    def agreement(self, text: str) -> tuple[float, float]:
        alike = {reply: likeness(text, reply) ** 2 for reply in self.wide}
        near, wide = (sum(weight * alike[r] for r, weight in each.items()) for each in (self.near, self.wide))
        return near, wide


@dataclass(frozen=True)
class Bank:
    replies: dict[str, int]
    tensors: dict[str, Tensor]
    guard: Guard

    @classmethod
    def load(cls, path: Path) -> "Bank":
        saved, tensors = read_versioned(path, "bank.json"), load_file(path / "bank.safetensors")
        guard = Guard(saved["allowed"], frozenset(saved["ordinary"]))
        return cls(saved["replies"], tensors | {"keys": tensors["keys"].float()}, guard)

    def save(self, path: Path) -> None:
        save_file(self.tensors, path / "bank.safetensors")
        guard = {"allowed": list(self.guard.allowed), "ordinary": sorted(self.guard.ordinary or ())}
        write_versioned(path, "bank.json", {"replies": self.replies, **guard})

    @cached_property
    def _texts(self) -> list[str]:
        return list(self.replies)

    @cached_property
    def counts(self) -> dict[str, int]:
        return {plainly(text): number for text, number in self.replies.items()}

    def neighbours(self, state: Tensor) -> Neighbours:
        key = (state.float().cpu() - self.tensors["centre"]) / self.tensors["spread"]
        closeness = self.tensors["keys"] @ F.normalize(key, dim=0)
        values, places = closeness.topk(min(_NEIGHBOURS, len(closeness)))
        # Weights fall to zero at the last neighbour, so rounding that swaps two changes nothing.
        found = []
        for edge in (values[min(len(values) - 1, _NEIGHBOURS // 4)], values[-1]):
            weights = (values - edge).clamp(min=0) + 1e-3 * (values >= values[0] - 1e-4)
            totals: dict[str, float] = defaultdict(float)
            for reply, weight in zip(
                self.tensors["reply"][places].tolist(), (weights / weights.sum()).tolist(), strict=True
            ):
                if reply >= 0:
                    totals[self._texts[reply]] += weight
            found.append(dict(totals))
        return Neighbours(*found)

    @cached_property
    def _next_tokens(self) -> dict[Ids, list[tuple[int, float]]]:
        """The chance that greedy decoding takes each token: sharper than the logs, and surer with a longer match."""
        seen: dict[Ids, list[tuple[int, int]]] = defaultdict(list)
        for *context, token, length, number in self.tensors["runs"].tolist():
            seen[tuple(context[_ORDER - length :])].append((token, number**2))
        return {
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
        if not (total := following.total()):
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
            for token, share in self._likely(node, expected).items() if len(node) + 1 < limit else ():
                if token != end and -chance * share >= least:
                    heapq.heappush(frontier, (chance * share, next(order), (*node, token)))
        return found[1:]


def _states(model: LanguageModel, dialogues: Sequence[Dialogue]) -> Tensor:
    """[turns, D] where each agent turn is about to begin."""

    class Keep(torch.nn.Module):
        def forward(self, hidden: Tensor, pack: object, request: Request) -> dict[str, Tensor]:
            return {"hidden": hidden}

    renderer, network, parts = model.renderer, Network(model.lm, model.flat, Keep()), []
    for batch in batches(dialogues, 64):
        contexts = [renderer.contexts(dialogue.messages) for dialogue in batch]
        rows = [
            [Row(renderer.prompt(own[t]), (0,)) for t in d.agent_turns] for d, own in zip(batch, contexts, strict=True)
        ]
        parts += [out["hidden"][pack.state].float().cpu() for pack, out in network.over(rows, Request(logprobs=False))]
    return torch.cat(parts)


def _nearest_recurring(texts: list[str], recurring: list[str]) -> Tensor:
    from sklearn.feature_extraction.text import CountVectorizer

    if not recurring:
        return torch.full((len(texts),), -1)
    counter = CountVectorizer(analyzer=pieces)
    known, found = counter.fit_transform(recurring), []
    for batch in batches(texts, 1024):
        sizes = np.array([len(pieces(text)) for text in batch])[:, None] + np.asarray(known.sum(1)).T
        alike = 2 * (counter.transform(batch) @ known.T).toarray() / sizes
        found.append(np.where(alike.max(1) >= _SAME_REPLY, alike.argmax(1), -1))
    return torch.from_numpy(np.concatenate(found))


def _runs(replies: Iterable[Iterable[Ids]]) -> Tensor:
    """A row for each recurring run: its context padded on the left, the next token, the context's length, the count."""
    counts = Counter[Ids]()
    for dialogue in replies:
        padded = [(_START, *reply) for reply in dialogue]
        counts.update(
            {r[max(0, i - n) : i + 1] for r in padded for i in range(1, len(r)) for n in range(1, _ORDER + 1)}
        )
    common = sorted((-number, run) for run, number in counts.items() if number >= LEAST_DIALOGUES)
    rows = [[0] * (_ORDER + 1 - len(run)) + [*run, len(run) - 1, -number] for number, run in common]
    return torch.tensor(rows, dtype=torch.int32).view(-1, _ORDER + 3)


def build_bank(model: LanguageModel, dialogues: Sequence[Dialogue]) -> Bank:
    texts = [[dialogue.messages[turn].content for turn in dialogue.agent_turns] for dialogue in dialogues]
    length = model.renderer.markup.max_new_tokens
    fitting = ((t, n) for t, n in recurring_replies(dialogues).items() if len(model.renderer.reply(t)) <= length)
    replies = dict(list(fitting)[:_MOST_REPLIES])
    states = _states(model, dialogues)
    centre, spread = states.mean(0), states.std(0, correction=0) + 1e-3
    tensors = {
        "keys": F.normalize((states - centre) / spread, dim=1).half(),
        "centre": centre,
        "spread": spread,
        "reply": _nearest_recurring([text for own in texts for text in own], list(replies)),
        "runs": _runs([model.renderer.reply(text)[:length] for text in own] for own in texts),
    }
    return Bank(replies, tensors, drafted_guard(dialogues))
