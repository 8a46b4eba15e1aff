"""The baseline that predicts clicks on the bank from a chat's words, with no language model."""

from collections.abc import Sequence
from functools import partial
from itertools import islice, pairwise
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from scipy import sparse
from sklearn.feature_extraction.text import TfidfVectorizer
from torch import Tensor, nn

from offrl.data.dialogue import ARTICLE, ASSISTANT, TICKET, Dialogue, Example, Message
from offrl.data.shards import Shard
from offrl.data.text.words import words
from offrl.rewards.click_labels import MOST_TURNS, ClickLabels, scored_turns
from offrl.suggest.click_head import ClickBank

_RECENT = 3
_LONGEST = 2000
_FEATURES = 20_000
_WIDTH = 128
_EPOCHS = 6
_FEWEST_STEPS = 200
_BATCH = 128
_RATE = 4e-3
_DROPOUT = 0.3

Chat = Sequence[Message]


def _terms(message: Message) -> list[str]:
    found = ["#" if word.isdigit() else word for word in words(message.content[:_LONGEST])]
    found += ["?"] * ("?" in message.content)
    return [f"{message.role} {term}" for term in ("", *found, *map(" ".join, pairwise(found)))]


def _recent(chat: Chat, back: int) -> list[str]:
    spoken = [message for message in chat if message.role not in (ARTICLE, TICKET)]
    return _terms(spoken[-back]) if len(spoken) >= back else ["start"]


def _whole(chat: Chat) -> list[str]:
    turn = min(20, sum(message.role == ASSISTANT for message in chat))
    return [f"turn {turn}", *(term for message in chat if message.role != ARTICLE for term in _terms(message))]


def _article(chat: Chat) -> list[str]:
    return next((_terms(message) for message in reversed(chat) if message.role == ARTICLE), ["none"])


class _Network(nn.Module):
    def __init__(self, features: int, labels: ClickLabels) -> None:
        super().__init__()
        self.words = nn.EmbeddingBag(features, _WIDTH, mode="sum", sparse=True, include_last_offset=True)
        nn.init.normal_(self.words.weight, std=0.02)
        self.bias = nn.Parameter(torch.zeros(_WIDTH))
        self.replies = nn.Linear(_WIDTH, len(labels.replies))
        self.replies.bias.data = labels.prior

    def forward(self, rows: Any) -> Tensor:
        columns, starts = (torch.from_numpy(part).long() for part in (rows.indices, rows.indptr))
        hidden = self.words(columns, starts, torch.from_numpy(rows.data)) + self.bias
        logits: Tensor = self.replies(F.dropout(F.relu(hidden), _DROPOUT, self.training))
        return logits


class WordClicks:
    """TF-IDF of each of the last few messages and of the whole chat, through one hidden layer."""

    def __init__(self, bank: Sequence[Shard], threshold: float, roles: Sequence[str], count: int, seed: int) -> None:
        """`roles` are those of the messages that the job's models see."""
        self._roles = roles
        self._count = count
        labels = ClickLabels.of(bank, threshold)
        self._chooser = ClickBank(labels.replies, labels.overlap, "clicks")
        chats = [self._chat(dialogue, turn) for _, dialogue, turn, _ in islice(scored_turns(bank), MOST_TURNS)]
        views = [*(partial(_recent, back=back + 1) for back in range(_RECENT)), _whole]
        self._vectorisers = [
            TfidfVectorizer(analyzer=view, sublinear_tf=True, max_features=_FEATURES, dtype=np.float32).fit(chats)
            for view in views + [_article] * (ARTICLE in roles)
        ]
        with torch.random.fork_rng([]):
            torch.manual_seed(seed)
            self._network = self._fit(self._vectors(chats), labels)

    def _chat(self, dialogue: Dialogue, turn: int) -> Chat:
        interleaved, _ = dialogue.grounding.interleaved(dialogue.messages[:turn])
        return [message for message in interleaved if message.role in self._roles]

    def _vectors(self, chats: Sequence[Chat]) -> Any:
        return sparse.hstack([vectoriser.transform(chats) for vectoriser in self._vectorisers], "csr")

    def _fit(self, vectors: Any, labels: ClickLabels) -> _Network:
        network = _Network(vectors.shape[1], labels)
        optimisers = [
            torch.optim.SparseAdam(network.words.parameters(), _RATE),
            torch.optim.Adam([network.bias, *network.replies.parameters()], _RATE),
        ]
        turns = vectors.shape[0]
        epochs = max(_EPOCHS, _FEWEST_STEPS // -(-turns // _BATCH))
        steps = [rows for _ in range(epochs) for rows in torch.randperm(turns).split(_BATCH)]
        for step, rows in enumerate(steps):
            network.zero_grad()
            logits = network(vectors[rows.numpy()])
            F.binary_cross_entropy_with_logits(logits, labels.training[rows], reduction="sum").backward()
            for optimiser in optimisers:
                optimiser.param_groups[0]["lr"] = _RATE * (1 - step / len(steps))
                with torch.sparse.check_sparse_tensor_invariants(False):  # said outright, or torch warns
                    optimiser.step()
        return network.eval()

    @torch.no_grad()
    def __call__(self, examples: list[Example]) -> list[Example]:
        chats = [self._chat(each.dialogue, turn) for each in examples for turn in each.dialogue.agent_turns]
        logits = iter(self._network(self._vectors(chats)) if chats else ())
        return [
            each.dialogue.answered(lambda turn: self._chooser.listed(turn, next(logits), self._count))
            for each in examples
        ]
