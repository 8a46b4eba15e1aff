"""How a long context and a response are made to fit a cross-encoder (Ganhotra and Joshi 2021)."""

from collections.abc import Sequence
from dataclasses import dataclass

from offrl.data.dialogue import Message
from offrl.models.tokens.tree import Ids

_WINDOWED = ("hierarchical", "combined", "strides")


@dataclass(frozen=True)
class Strategy:
    """Which tokens of a long chat an encoder sees."""

    length: int
    """The most tokens in one input, special tokens included."""
    kind: str = "tail_only"
    head: int | None = None
    """The opening tokens that `hybrid` keeps; a quarter of the length by default."""
    drop: str = "newest"
    """The end of the context that `longest_first` shortens."""
    pool: str = "mean"
    combine: str = "max"
    windows: int = 8
    response: int | None = None
    """The tokens that a response is sure of; a quarter of the length by default."""

    def fit(self, context: Ids, response: Ids, special: int = 3) -> tuple[list[Ids], Ids]:
        """The context's windows, newest first, and the response that goes with each."""
        budget = self.length - special
        if len(context) + len(response) <= budget:
            return [context], response
        if self.kind == "longest_first":  # a tie costs the response
            response = response[: max(budget // 2, budget - len(context))]
            room = budget - len(response)
            return [context[:room] if self.drop == "newest" else context[-room:]], response
        response = response[: max(self.response or self.length // 4, budget - len(context))]
        room = budget - len(response)
        if len(context) <= room:
            return [context], response
        if self.kind in _WINDOWED:
            step = max(1, room // 2) if self.kind == "strides" else room
            ends = range(len(context), room - step, -step)[: self.windows]
            return [context[max(0, end - room) : end] for end in ends], response
        first = {"head_only": room, "hybrid": min(self.head or self.length // 4, room)}.get(self.kind, 0)
        return [context[:first] + context[len(context) - room + first :]], response


def concerning(messages: Sequence[Message], speaker: object) -> Sequence[Message]:
    """The messages by or to `speaker`; or all, if none is or the chat names no addressees (Gu et al. 2020)."""
    if speaker is None or not any("addressee" in message.extra for message in messages):
        return messages
    return [m for m in messages if speaker in (m.extra.get("author"), m.extra.get("addressee"))] or messages
