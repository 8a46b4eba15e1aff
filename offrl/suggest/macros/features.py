"""A chat and a macro as bags of hashed words, so that a ranker's files hold no customer's text."""

import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise

from offrl.core.config.macros import Macro
from offrl.data.dialogue import ASSISTANT, USER, Message
from offrl.data.formats.fields import flattened
from offrl.data.formats.names import identifier, plain
from offrl.data.text.words import words
from offrl.suggest.macros.templates import Fields, conditions, looked_up, recognised

BUCKETS = 1 << 16
BAGS = 7
SIGNS = 5
_MESSAGES = 40
_WORDS = 120
Bag = list[int]


def _hashed(kind: str, pieces: Iterable[str]) -> Bag:
    return [zlib.crc32(f"{kind} {piece}".encode()) % BUCKETS for piece in dict.fromkeys(pieces)]


@lru_cache(1 << 14)
def _words(text: str) -> list[str]:
    return ["#" if word.isdigit() else word for word in words(text[-20 * _WORDS :])[-_WORDS:]]


def _pieces(text: str) -> list[str]:
    return [*_words(text), *map(" ".join, pairwise(["^", *_words(text)])), *"?" * ("?" in text)]


def macro_bag(macro: Macro) -> Bag:
    return _hashed("macro", _pieces(macro.text))


def _look_ups(messages: Sequence[Message]) -> list[str]:
    pieces = []
    for message in (message for message in messages if message.role == "tool"):
        found = looked_up(message)
        pieces += [*found, *(f"{name}={value}"[:80] for name, value in found.items())] or _words(message.content)
    return pieces


@dataclass(frozen=True)
class TurnFeatures:
    """What a ranker reads of one agent turn."""

    bags: list[Bag]
    features: list[list[float]]
    """For each macro, how it stands to the chat so far."""

    @classmethod
    def of(cls, messages: Sequence[Message], fields: Fields, macros: Sequence[Macro]) -> "TurnFeatures":
        """Earlier macros are known by their text, which is all that a request has of them."""
        messages = messages[-_MESSAGES:]
        replies = [message.content for message in messages if message.role == ASSISTANT]
        asked = [message.content for message in messages if message.role == USER]
        used = [recognised(text, macros) for text in replies]
        names = [macro.name if macro else "" for macro in used]
        since = messages[max((i + 1 for i, m in enumerate(messages) if m.role == ASSISTANT), default=0) :]
        latest = " ".join(message.content for message in since if message.role == USER)
        matched = {plain(name) for macro in macros for name in conditions(macro)}
        given = ((plain(name), identifier(value).casefold()) for name, value in flattened(fields).items())
        state = [f"{name}={value}" for name, value in given if name in matched]
        state += [f"turn {min(len(replies), 12)}", f"roles {' '.join(m.role for m in messages[-2:])}"]
        state += [f"back {back} {name}" for back, name in enumerate(names[:-3:-1])]
        asked_words = [word for text in asked for word in _words(text)]
        replied_words = [word for text in replies for word in _words(text)]
        bags = [
            _hashed("latest", _pieces(latest)),
            _hashed("reply", _pieces(replies[-1]) if replies else []),
            _hashed("asked", asked_words),
            _hashed("replied", [*names, *replied_words]),
            _hashed("look-up", _look_ups(since)),
            _hashed("looked up", _look_ups(messages)),
            _hashed("state", state),
        ]
        spoken = (set(_words(latest)), set(asked_words), set(replied_words))

        def features(macro: Macro) -> list[float]:
            own = set(_words(macro.text))
            shares = [len(own & others) / max(1, len(own)) for others in spoken]
            return [float(macro.name in names), float([macro.name] == names[-1:]), *shares]

        return cls(bags, list(map(features, macros)))
