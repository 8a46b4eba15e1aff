"""A context and a response as a cross-encoder's input."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from offrl.data.dialogue import ASSISTANT, USER, Message
from offrl.models.tokens.prompt_format import plain_tokenizer
from offrl.models.tokens.tree import Ids
from offrl.models.tokens.truncation import Strategy, concerning

Window = tuple[Ids, int]
"""Token ids, and the place where the response's segment starts."""


@dataclass(frozen=True)
class Pair:
    """A chat and a reply, as an encoder's inputs."""

    windows: tuple[Window, ...]
    whole: int
    """The length before any cut."""
    cut: bool
    """The response was shortened."""
    label: float = 0.0

    @property
    def size(self) -> int:
        return sum(len(ids) for ids, _ in self.windows)


def spoken_before(messages: Sequence[Message], turn: int) -> list[Message]:
    return [message for message in messages[:turn] if message.role in (USER, ASSISTANT)]


class PairRenderer:
    """Turns chats and replies into an encoder's tokens."""

    def __init__(self, tokenizer: Any) -> None:
        self._text = plain_tokenizer(tokenizer)
        self._separator = tokenizer.sep_token_id
        self._encode = lru_cache(4096)(lambda text: tuple(self._text.encode(text, add_special_tokens=False).ids))
        # BERT has one separator between the two texts, and RoBERTa has two.
        self._start = tokenizer.cls_token_id
        self._middle = tokenizer.num_special_tokens_to_add(pair=True) - 2

    def _joined(self, messages: Sequence[Message]) -> Ids:
        return tuple(token for m in messages for token in (self._separator, *self._encode(m.content)))[1:]

    def pairs(self, strategy: Strategy, messages: Sequence[Message], turn: int, texts: Sequence[str]) -> list[Pair]:
        """Renders each of `texts` in the place of message `turn`, which may be the next one."""
        earlier = spoken_before(messages, turn)
        special = self._middle + 2
        found = []
        whole = kept = self._joined(earlier)
        if strategy.kind == "speaker_aware" and turn < len(messages):
            kept = self._joined(concerning(earlier, messages[turn].extra.get("author")))
        for response in map(self._encode, texts):
            length = len(whole) + len(response) + special
            contexts, shown = strategy.fit(whole if length <= strategy.length else kept, response, special)
            windows = (
                ((self._start, *c, *[self._separator] * self._middle, *shown, self._separator), len(c) + 2)
                for c in contexts
            )
            found.append(Pair(tuple(windows), length, shown != response))
        return found
