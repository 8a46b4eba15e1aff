"""The small JSON file beside a model's weights: its prompt format, window and inference rule."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from offrl.core.errors import UserError
from offrl.core.storage.checksums import checksums, damaged_files
from offrl.core.storage.migrations import format_of
from offrl.core.storage.stage import read_versioned, write_versioned
from offrl.data.text.cleaning import Cleaning
from offrl.models.tokens.prompt_format import PromptFormat
from offrl.models.tokens.truncation import Strategy

if TYPE_CHECKING:
    from offrl.core.storage.folder import Folder

METADATA = "offrl.json"
CHECKSUMS = "checksums.json"
CRITIC = "critic"
MACROS = "macros"
CLICKS = "clicks"
CLICK_BANK = f"{CLICKS}/clicks.json"
GUARD = "guard"
LEARNT = "learnt/conversations.json"
"""Digests of the conversations that a model was trained or tuned on."""
VALUE = "value"
LOG_PROBABILITY = "log-probability"
CLICK_HEAD = "click-head"
SELECTOR = "selector"
CALIBRATED = (CLICK_HEAD, SELECTOR, VALUE)
"""The scorers whose scores are chances."""
CRITIC_HEADS = "heads.safetensors"
SUGGESTIONS = "suggestions"


def read_metadata(folder: "Folder | Path") -> dict[str, Any]:
    if not ((folder / METADATA).is_file() if isinstance(folder, Path) else folder.has(METADATA)):
        exists = folder.is_dir() if isinstance(folder, Path) else folder.is_folder()
        cause = f"it has no {METADATA}" if exists else "there is no such folder"
        raise UserError(f"{folder} is not an offrl model: {cause}. A run puts its models in models/<label> as it ends.")
    return read_versioned(folder, METADATA)


def scorer_of(folder: "Folder | Path") -> str:
    """How a model scores a given reply."""
    saved = read_metadata(folder)
    if "scorer" not in saved:
        raise UserError(f"{folder} is a {saved['method']}, which scores no replies.")
    return str(saved["scorer"])


def write_metadata(folder: "Folder | Path", content: dict[str, Any]) -> None:
    """Leaves a file that says the same untouched, since feedback logs know a model by a hash of its files."""
    wanted = json.loads(json.dumps(content)) | {"format": format_of(METADATA)}
    if isinstance(folder, Path) or not folder.has(METADATA) or read_metadata(folder) != wanted:
        write_versioned(folder, METADATA, wanted)


def write_checksums(model: "Folder") -> None:
    """Records a checksum of every file but those that a person may want to edit."""
    names = model.sizes().keys() - {METADATA, CHECKSUMS, "README.md", "generation_config.json"}
    write_versioned(model, CHECKSUMS, {"sha256": checksums(model, sorted(names))})


def damaged_in(model: "Folder") -> list[str]:
    """The files that do not match their checksums. Format 1 allows a model without any."""
    return damaged_files(model, {}, read_versioned(model, CHECKSUMS)["sha256"]) if model.has(CHECKSUMS) else []


def require_whole(model: "Folder") -> None:
    damaged = damaged_in(model)
    if damaged:
        raise UserError(
            f"{model}/{damaged[0]} is damaged: it does not match its checksum. Copy the model again, or run its job "
            f"again. If you changed the file on purpose, delete {CHECKSUMS}."
        )


@dataclass(frozen=True)
class Guide:
    """How the critic in the model's `critic` folder steers and ranks."""

    eta: float
    rank_by: str
    value_weight: float | None = None
    """For `blend`, what the value is multiplied by before the log-probability is added."""


@dataclass(frozen=True)
class ModelMetadata:
    """What a model folder says about how to prompt and decode it."""

    method: str
    prompt_format: PromptFormat
    edges: tuple[float, ...] = ()
    """The scores that separate the reward bins."""
    guide: Guide | None = None
    reward: dict[str, Any] = field(default_factory=dict)
    """The job's encoder and threshold, so that a later evaluation scores as the job did."""

    cleaning: Cleaning = field(default_factory=Cleaning)
    confidence: dict[str, Any] | None = None
    """The calibration of suggestions. A model that has one has a `suggestions` folder too."""
    scorer: str = LOG_PROBABILITY
    """How it scores a given reply."""

    @property
    def is_guided(self) -> bool:
        """Whether a critic steers its decoding."""
        return bool(self.guide and self.guide.eta)

    def write(self, folder: "Folder | Path") -> None:
        write_metadata(folder, asdict(self))

    @classmethod
    def of_writer(cls, folder: "Folder | Path") -> "ModelMetadata":
        """Reads the metadata, and refuses a model that writes no replies."""
        metadata = cls.read(folder)
        if metadata.method == VALUE:
            raise UserError(f"{folder} is a value model, which writes no replies. Give it with --ranker.")
        return metadata

    @classmethod
    def read(cls, folder: "Folder | Path") -> "ModelMetadata":
        saved = read_metadata(folder)
        if "prompt_format" not in saved:
            raise UserError(f"{folder} is a {saved['method']}, which writes no replies. Give a model such as tf.")
        return cls(
            saved["method"],
            PromptFormat(**saved["prompt_format"] | {"roles": tuple(saved["prompt_format"]["roles"])}),
            tuple(saved["edges"]),
            Guide(**saved["guide"]) if saved["guide"] else None,
            saved["reward"],
            Cleaning(**saved["cleaning"]),
            saved["confidence"],
            saved["scorer"],
        )


@dataclass(frozen=True)
class SelectorMetadata:
    """What a selector's folder says about how to use it."""

    strategy: Strategy
    offset: float = 0.0
    """Taken from the logit before it becomes a reward. Training on pairs fixes only differences."""
    cleaning: Cleaning = field(default_factory=Cleaning)

    def write(self, folder: "Folder | Path") -> None:
        write_metadata(folder, {"method": SELECTOR, "scorer": SELECTOR, **asdict(self)})

    @classmethod
    def read(cls, folder: "Folder | Path") -> "SelectorMetadata":
        saved = read_metadata(folder)
        if "strategy" not in saved:
            raise UserError(f"{folder} is not a selector. Train one with `task: select`, or a job's `selector`.")
        return cls(Strategy(**saved["strategy"]), saved["offset"], Cleaning(**saved["cleaning"]))
