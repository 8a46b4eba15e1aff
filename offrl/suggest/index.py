"""What a model's logs say is likely next: the replies that followed similar states, and common runs of tokens."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch import Tensor

from offrl.core.batching import batches
from offrl.core.storage.stage import read_versioned, write_versioned
from offrl.data.bank import ReplyBank
from offrl.data.dialogue import Dialogue
from offrl.data.text.words import likeness, pieces, wording_key
from offrl.models.language_model import LanguageModel
from offrl.models.network import ForwardRequest, KeepStates, Network
from offrl.models.tokens.packing import padded
from offrl.models.tokens.tree import Ids, Sample
from offrl.suggest.drafting import Drafter, recurring_openings, recurring_runs

T = TypeVar("T")
_NEIGHBOURS = 64
_NEAR = 16
_SAME_REPLY = 0.5
"""A rare reply at least this like a recurring one counts toward it."""
_MOST_REPLIES = 10_000


@dataclass(frozen=True)
class Neighbours:
    """The recurring replies that followed the most similar states, weighted among the nearest few and among all."""

    near: dict[str, float]
    wide: dict[str, float]
    written: dict[Ids, float]
    """How the model's own replies began in such states."""

    def agreement(self, text: str) -> tuple[float, float]:
        alike = {reply: likeness(text, reply) ** 2 for reply in self.wide}
        near, wide = (sum(weight * alike[r] for r, weight in each.items()) for each in (self.near, self.wide))
        return near, wide


@dataclass(frozen=True)
class ReplyIndex:
    """The agents' frequent replies, indexed by the contexts that they were sent in."""

    replies: dict[str, int]
    tensors: dict[str, Tensor]

    @classmethod
    def load(cls, path: Path) -> "ReplyIndex":
        saved = read_versioned(path, "bank.json")
        tensors = load_file(path / "bank.safetensors")
        return cls(saved["replies"], tensors | {"keys": tensors["keys"].float()})

    def save(self, path: Path) -> None:
        save_file(self.tensors, path / "bank.safetensors")
        write_versioned(path, "bank.json", {"replies": self.replies})

    @cached_property
    def _texts(self) -> list[str]:
        return list(self.replies)

    @cached_property
    def counts(self) -> dict[str, int]:
        return {wording_key(text): number for text, number in self.replies.items()}

    @cached_property
    def drafter(self) -> Drafter:
        return Drafter(self.tensors["runs"])

    @cached_property
    def _written(self) -> list[Ids]:
        rows = self.tensors["written"].tolist() if "written" in self.tensors else []
        return [tuple(token for token in row if token >= 0) for row in rows]

    def neighbours(self, state: Tensor) -> Neighbours:
        key = (state.float().cpu() - self.tensors["centre"]) / self.tensors["spread"]
        closeness = self.tensors["keys"] @ F.normalize(key, dim=0)
        values, places = closeness.topk(min(_NEIGHBOURS, len(closeness)))
        replies = [self._texts[reply] if reply >= 0 else "" for reply in self.tensors["reply"][places].tolist()]
        near, wide = (_weighted(replies, values, nearest) for nearest in (_NEAR, _NEIGHBOURS))
        values, places = closeness[: len(self._written)].topk(min(_NEAR, len(self._written)))
        return Neighbours(near, wide, _weighted([self._written[place] for place in places.tolist()], values, _NEAR))


def _weighted(replies: Sequence[T], closeness: Tensor, nearest: int) -> dict[T, float]:
    """Weights fall to zero at the last neighbour, so rounding that swaps two changes nothing."""
    if not replies:
        return {}
    edge = closeness[min(len(closeness) - 1, nearest)]
    weights = (closeness - edge).clamp(min=0) + 1e-3 * (closeness >= closeness[0] - 1e-4)
    totals: dict[T, float] = defaultdict(float)
    for reply, weight in zip(replies, (weights / weights.sum()).tolist(), strict=True):
        if reply:
            totals[reply] += weight
    return dict(totals)


def _states(model: LanguageModel, dialogues: Sequence[Dialogue]) -> Tensor:
    """[turns, D] where each agent turn is about to begin."""
    renderer = model.renderer
    network = Network(model.lm, model.flat, KeepStates())
    parts = []
    for batch in batches(dialogues, 64):
        contexts = [renderer.contexts(dialogue.messages, dialogue.grounding) for dialogue in batch]
        rows = [
            [Sample(renderer.prompt(own[t]), (0,)) for t in d.agent_turns]
            for d, own in zip(batch, contexts, strict=True)
        ]
        parts += [
            out["hidden"][pack.state].float().cpu() for pack, out in network.over(rows, ForwardRequest(logprobs=False))
        ]
    return torch.cat(parts)


def _nearest_recurring(texts: list[str], recurring: list[str]) -> Tensor:
    from sklearn.feature_extraction.text import CountVectorizer

    if not recurring:
        return torch.full((len(texts),), -1)
    counter = CountVectorizer(analyzer=pieces)
    known = counter.fit_transform(recurring)
    found = []
    for batch in batches(texts, 1024):
        sizes = np.array([len(pieces(text)) for text in batch])[:, None] + np.asarray(known.sum(1)).T
        alike = 2 * (counter.transform(batch) @ known.T).toarray() / sizes
        found.append(np.where(alike.max(1) >= _SAME_REPLY, alike.argmax(1), -1))
    return torch.from_numpy(np.concatenate(found))


def build_index(model: LanguageModel, dialogues: Sequence[Dialogue], written: Sequence[Sequence[Ids]]) -> ReplyIndex:
    """`written` has the model's greedy replies in the first few dialogues. They foretell it better than the agents'."""
    texts = [[dialogue.messages[turn].content for turn in dialogue.agent_turns] for dialogue in dialogues]
    length = model.renderer.prompt_format.max_new_tokens
    bank = ReplyBank(dialogues)
    fitting = ((t, n) for t, n in bank.recurring.items() if len(model.renderer.reply(t)) <= length)
    replies = dict(list(fitting)[:_MOST_REPLIES])
    states = _states(model, dialogues)
    centre = states.mean(0)
    spread = states.std(0, correction=0) + 1e-3
    tensors = {
        "keys": F.normalize((states - centre) / spread, dim=1).half(),
        "centre": centre,
        "spread": spread,
        "reply": _nearest_recurring([text for own in texts for text in own], list(replies)),
        "runs": recurring_runs(written, [[model.renderer.reply(text)[:length] for text in own] for own in texts]),
        "written": padded(recurring_openings(written), torch.device("cpu")).int(),
    }
    return ReplyIndex(replies, tensors)
