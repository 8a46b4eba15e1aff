"""What to ask of an engine, and what it answers."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from offrl.models.tokens.prompt_format import Renderer
from offrl.models.tokens.tree import Ids, Sample

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class SamplingParams:
    """How replies are decoded."""

    search: str = "greedy"
    """greedy, beam or sample."""
    count: int = 1
    temperature: float = 1.0
    seed: int = 0
    top_p: float | None = None

    def identity(self) -> dict[str, Any]:
        """What goes into a fingerprint."""
        return {name: value for name, value in asdict(self).items() if value is not None}


@dataclass(frozen=True)
class EngineKind:
    """What one kind of inference engine can do."""

    name: str
    """As in `compute.engine`."""
    label: str
    reserves_memory: bool
    """It takes its share of a GPU at the start and holds it until its process ends, so a process has only one."""
    splits_models: bool
    is_fast_at_beams: bool


TREE = EngineKind("tree", "the tree decoder", reserves_memory=False, splits_models=False, is_fast_at_beams=True)
VLLM = EngineKind("vllm", "vLLM", reserves_memory=True, splits_models=True, is_fast_at_beams=False)


@dataclass(frozen=True)
class EngineConfig:
    """Which inference engine to open, and with what."""

    kind: EngineKind = TREE
    shares_device: bool = False
    devices: int = 1
    """The GPUs that vLLM splits each layer over."""
    beams: int = 0
    """The widest beam search that it will be asked for."""
    memory: float | None = None
    """The share of a GPU for vLLM. None sizes it from the weights."""
    options: dict[str, Any] = field(default_factory=dict)
    """Further arguments for `vllm.LLM`."""
    sleeps: bool = False
    """It gives its memory up between rollouts, to a learner on the same GPU."""
    keeps_logprobs: bool = False
    """It will be asked for those of the replies that it has just sampled."""


def logprob_tolerance(in_fp32: bool) -> float:
    """The largest mean gap in a token's log-probability between two runs of the same weights."""
    return 0.005 if in_fp32 else 0.25


def top_k(count: int) -> tuple[SamplingParams, ...]:
    """The paper's list: the greedy reply, then the beams."""
    return (SamplingParams(), SamplingParams("beam", count - 1)) if count > 1 else (SamplingParams(),)


@dataclass(frozen=True)
class Prompt:
    """The tokens to continue."""

    id: str
    """With the seed, it fixes the samples."""
    tokens: Ids


class InferenceEngine(Protocol):
    """Generates replies from one model."""

    renderer: Renderer

    def generate(self, prompts: Sequence[Prompt], samplings: Sequence[SamplingParams]) -> list[list[Ids]]:
        """For each prompt, the replies of each decoding in turn. A reply has its end marker unless it was cut off."""

    def logprobs(self, rows: Sequence[Sample]) -> list[list[float]]:
        """The log-probability of each reply token, at temperature 1."""

    def load_weights(self, path: Path) -> None:
        """Loads a model folder of the same shape, without a restart."""

    def load_tensors(self, changed: Mapping[str, "Tensor"], start: Mapping[str, "Tensor"]) -> None:
        """Loads the `changed` weights. `start` holds those of the last folder that it loaded."""

    def sleep(self) -> None:
        """Frees what it can of its device, until it next loads weights."""

    def checksum(self) -> int:
        """A checksum of the weights that it holds now."""
