"""The lists that a server has given, kept until their turn's feedback comes and they can be logged."""

import json
import threading
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import numpy as np

from offrl.core.storage.stage import fingerprint, stable_seed
from offrl.data.dialogue import ASSISTANT, BLANK, Message
from offrl.suggest.exploring import draw_list, prefix_probabilities, rank_weights
from offrl.suggest.request import SuggestRequest
from offrl.suggest.suggester import Suggester, Suggestions

_MOST_LISTS = 40
"""For one turn. Beyond that, the first and the latest are kept."""
_MOST_BYTES = 128 << 20


def turn_key(model: str, conversation: str | None, messages: Sequence[Message]) -> str:
    return fingerprint(model, conversation, [(message.role, message.content) for message in messages])


def served_list(
    model: Suggester, request: SuggestRequest, pool: Suggestions, temperature: float | None
) -> dict[str, Any]:
    """The list to show, as it is logged. With a `temperature` it is drawn, the same each time for one turn."""
    cleaning = model.cleaning
    texts = [each["text"] for each in pool]
    typed = request.typed
    if typed and (cleaning.mask or cleaning.patterns):  # a mask cannot know a card's number before its last digit
        typed = BLANK
        texts = [BLANK] * len(pool)
    entries = [
        {"text": cleaning.text(text, ASSISTANT), "confidence": each["confidence"]}
        for text, each in zip(texts, pool, strict=True)
    ]
    shown = list(range(min(request.k, len(pool))))
    probabilities = [1.0] * len(shown)
    if temperature:
        weights = rank_weights(len(pool), temperature)
        seed = stable_seed(turn_key(model.fingerprint, request.conversation, request.messages))
        shown = draw_list(weights, request.k, np.random.default_rng(seed))
        probabilities = prefix_probabilities(weights, shown)
        entries = [entry | {"weight": weight} for entry, weight in zip(entries, weights, strict=True)]
    return {
        "fingerprint": model.fingerprint,
        "typed": typed and (cleaning.text(typed, ASSISTANT) or BLANK),
        "fields": model.used_fields(request.fields),
        "brought": request.macros is not None or request.articles is not None,
        "k": request.k,
        "explored": bool(temperature),
        "pool": entries,
        "shown": shown,
        "probabilities": probabilities,
    }


def expected_loss(served: dict[str, Any]) -> float:
    """The clicks that a drawn list gives up against the best, by the model's own confidences."""
    misses = [1 - (each["confidence"] or 0) for each in served["pool"]]
    shown = served["shown"]
    return float(np.prod([misses[index] for index in shown]) - np.prod(misses[: len(shown)]))


class ServedLists:
    """The oldest turns give way. One that is forgotten, as after a restart, is logged without its lists."""

    def __init__(self) -> None:
        self._turns: OrderedDict[str, list[str]] = OrderedDict()
        self._bytes = 0
        self._lock = threading.Lock()

    def add(self, key: str, served: dict[str, Any]) -> None:
        text = json.dumps(served)
        with self._lock:
            lists = self._turns.setdefault(key, [])
            if text not in lists:
                lists.append(text)
                self._bytes += len(text)
            if len(lists) > _MOST_LISTS:
                self._bytes -= len(lists.pop(1))
            while self._bytes > _MOST_BYTES:
                self._bytes -= sum(map(len, self._turns.popitem(last=False)[1]))

    def of(self, *keys: str) -> list[dict[str, Any]]:
        """The lists of the first key that has any."""
        with self._lock:
            return [json.loads(text) for text in next(filter(None, map(self._turns.get, keys)), [])]
