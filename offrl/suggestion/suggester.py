"""Suggestions for the next agent turn."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from offrl.config.data import Reading
from offrl.corpus.dialogue import Message
from offrl.corpus.formats.messages import parse_messages
from offrl.corpus.formats.names import Reader
from offrl.errors import UserError
from offrl.generation.decoding import Decoding, Prompt
from offrl.models.card import Card
from offrl.storage.folder import Folder

MAX_SUGGESTIONS = 32


def check_count(k: int) -> None:
    if not isinstance(k, int) or not 1 <= k <= MAX_SUGGESTIONS:
        raise UserError(f"k must be a whole number from 1 to {MAX_SUGGESTIONS}, not {k!r}.")


class Suggester:
    def __init__(self, model: str | os.PathLike[str]) -> None:
        folder = Folder.at(model)
        self._cleaning = Card.read(folder).cleaning  # a wrong folder fails before torch is imported
        from offrl.generation.tree_decoder import TreeDecoder
        from offrl.models.hardware import Hardware

        with folder.on_disk() as path:
            self._policy = TreeDecoder(path, Hardware.detect())

    def suggest(self, messages: Sequence[Mapping[str, Any]], k: int = 3) -> list[dict[str, Any]]:
        """Up to `k` different replies, each as `{"text": …}`. The first is the model's greedy reply."""
        return self._suggest_all([parse_messages(messages, "messages", Reader(Reading()))], k)[0]

    def _suggest_all(self, chats: Sequence[Sequence[Message]], k: int) -> list[list[dict[str, Any]]]:
        check_count(k)
        renderer = self._policy.renderer
        prompts = [
            Prompt("", renderer.prompt(renderer.contexts(self._cleaning.messages(messages))[-1])) for messages in chats
        ]
        # Spare beams, since one usually repeats the greedy reply and some differ only in spacing.
        decodings = [Decoding(), *([Decoding("beam", k + 2)] if k > 1 else [])]
        found = (
            dict.fromkeys(renderer.decode(ids).strip() for ids in r) for r in self._policy.generate(prompts, decodings)
        )
        return [[{"text": text} for text in texts if text][:k] for texts in found]
