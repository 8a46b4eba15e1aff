"""Which conversations get what, in a pilot or a split."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Final, Literal

from offrl.core.errors import UserError
from offrl.core.storage.stage import stable_seed

SUGGESTED = "suggested"
WITHHELD = "withheld"
AGENT: Final = "agent"
Unit = Literal["conversation", "agent"]


@dataclass(frozen=True)
class Trial:
    """How a server varies what conversations get, so that its log can compare them."""

    pilot: float = 0.0
    """The share that gets no suggestions."""
    split: float = 0.0
    """The share that gets the second model."""
    temperature: float | None = None
    """Of the lists, if they are drawn."""
    by: Unit = "conversation"
    """What the shares are of."""

    def assigned(
        self, conversation: str | None, agent: str | None, models: Sequence[str]
    ) -> tuple[str | None, str | None]:
        """The model that a request must get, if any, and its group. Both follow a hash, so every server agrees."""
        if not (self.pilot or self.split):
            return None, None
        if not conversation:
            raise UserError("A pilot or a split needs each request's `conversation`, which under /v1 is `user`.")
        unit = agent if self.by == AGENT else conversation
        if not unit:
            raise UserError("This trial is by agent, so it needs each request's `agent`.")
        if self.pilot:
            return None, WITHHELD if _is_drawn("pilot", unit, self.pilot) else SUGGESTED
        model = models[_is_drawn("split", unit, self.split)]
        return model, f"model {model}"


def _is_drawn(purpose: str, name: str, share: float) -> bool:
    return stable_seed(purpose, name) < share * 16**15
