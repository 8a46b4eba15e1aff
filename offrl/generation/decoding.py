"""What to ask of an engine, and what it answers."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from offrl.tokens.markup import Renderer
from offrl.tokens.tree import Ids, Row


@dataclass(frozen=True)
class Decoding:
    search: str = "greedy"
    """greedy, beam or sample."""
    count: int = 1
    temperature: float = 1.0
    seed: int = 0


@dataclass(frozen=True)
class Engine:
    name: str = "tree"
    """tree or vllm."""
    shares_device: bool = False
    devices: int = 1
    """The GPUs that vLLM splits each layer over."""
    beams: int = 0
    """The widest beam search that it will be asked for."""
    memory: float | None = None
    """The share of a GPU for vLLM. None sizes it from the weights."""
    options: dict[str, Any] = field(default_factory=dict)
    """Further arguments for `vllm.LLM`."""


def top_k(count: int) -> tuple[Decoding, ...]:
    """The paper's list: the greedy reply, then the beams."""
    return (Decoding(), Decoding("beam", count - 1)) if count > 1 else (Decoding(),)


@dataclass(frozen=True)
class Prompt:
    id: str
    """With the seed, it fixes the samples."""
    tokens: Ids


class Policy(Protocol):
    renderer: Renderer

    def generate(self, prompts: Sequence[Prompt], decodings: Sequence[Decoding]) -> list[list[Ids]]:
        """For each prompt, the replies of each decoding in turn. A reply has its end marker unless it was cut off."""

    def logprobs(self, rows: Sequence[Row]) -> list[list[float]]:
        """Of each reply token, at temperature 1."""

    def load_weights(self, path: Path) -> None:
        """From a model folder of the same shape, without a restart."""

    def checksum(self) -> int:
        """Of the weights that it holds now. It changes whenever any of them does."""
