"""Prompts for a model that offrl has not trained, and that so knows none of our markers."""

from dataclasses import dataclass
from typing import Any

from offrl.core.errors import UserError
from offrl.data.dialogue import ARTICLE, ASSISTANT, TICKET, USER, Message
from offrl.models.tokens.prompt_format import PromptFormat, Renderer
from offrl.models.tokens.tree import Ids

_SPEAKERS = {USER: "Customer", ASSISTANT: "Agent", "system": "Note", "tool": "Tool", TICKET: "Ticket", ARTICLE: "Help"}


@dataclass(frozen=True)
class ForeignFormat(PromptFormat):
    """The model's own chat template, or a plain transcript if it has none. No token is added to it."""

    @property
    def markers(self) -> list[str]:
        return []


class TranscriptRenderer(Renderer):
    """Writes a line for each message, such as `Customer: Hello`. A reply ends with its line."""

    def _reply_edges(self, tokenizer: Any) -> tuple[Ids, int]:
        start = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
        line_break = self._encode("a\n")[-1]
        if start is None or "\n" not in super().decode([line_break]):
            raise UserError("The model has no chat template, and no tokens to start a text and end a line with.")
        self._start = start
        return self._encode(f"{_SPEAKERS[ASSISTANT]}:"), line_break

    def _turn(self, message: Message) -> Ids:
        if message.role not in self.prompt_format.roles:
            return ()
        return (*self._encode(f"{_SPEAKERS[message.role]}: {' '.join(message.content.split())}"), self.end)

    def written(self, ids: Ids) -> tuple[str, bool]:
        line, line_break, _ = self.decode(ids).partition("\n")  # which other tokens than `end` may hold
        return line.strip(), not line_break
