"""Which conversations get what, in a pilot or a split."""

from dataclasses import dataclass

from offrl.core.storage.stage import stable_seed

SUGGESTED = "suggested"
WITHHELD = "withheld"


@dataclass(frozen=True)
class Trial:
    """How a server varies what conversations get, so that its log can compare them."""

    pilot: float = 0.0
    """The share that gets no suggestions."""
    split: float = 0.0
    """The share that gets the second model."""
    temperature: float | None = None
    """Of the lists, if they are drawn."""


def is_drawn(purpose: str, conversation: str, share: float) -> bool:
    """Whether a conversation is in the share, by a hash of its name, so every server agrees."""
    return stable_seed(purpose, conversation) < share * 16**15


def group_of(conversation: str, share: float) -> str:
    return WITHHELD if is_drawn("pilot", conversation, share) else SUGGESTED


def model_group(model: str) -> str:
    return f"model {model}"
