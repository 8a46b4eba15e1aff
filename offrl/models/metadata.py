"""The small JSON file beside a model's weights: its prompt format, window and inference rule."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from offrl.corpus.cleaning import Cleaning
from offrl.errors import UserError
from offrl.storage.checksums import checksums, damaged_files
from offrl.storage.stage import read_versioned, write_versioned
from offrl.tokens.prompt_format import PromptFormat
from offrl.tokens.truncation import Strategy

if TYPE_CHECKING:
    from offrl.storage.folder import Folder

METADATA = "offrl.json"
CHECKSUMS = "checksums.json"
CRITIC = "critic"
MACROS = "macros"
GROUNDING_FOLDER = "grounding"
CLICKS = "clicks"
VALUE = "value"
SUGGESTIONS = "suggestions"


def read_metadata(folder: "Folder | Path") -> dict[str, Any]:
    if not ((folder / METADATA).is_file() if isinstance(folder, Path) else folder.has(METADATA)):
        exists = folder.is_dir() if isinstance(folder, Path) else folder.is_folder()
        cause = f"it has no {METADATA}" if exists else "there is no such folder"
        raise UserError(f"{folder} is not an offrl model: {cause}. A run puts its models in models/<label> as it ends.")
    return read_versioned(folder, METADATA)


def write_checksums(model: "Folder") -> None:
    """Of all but the files that a person may want to edit."""
    names = model.sizes().keys() - {METADATA, CHECKSUMS, "README.md", "generation_config.json"}
    write_versioned(model, CHECKSUMS, {"sha256": checksums(model, sorted(names))})


def damaged_in(model: "Folder") -> list[str]:
    """A model from the first release has no checksums."""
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

    @property
    def is_guided(self) -> bool:
        """Whether a critic steers its decoding."""
        return bool(self.guide and self.guide.eta)

    def write(self, folder: "Folder | Path") -> None:
        content = asdict(self)
        content["markup"] = content.pop("prompt_format")  # its name in format 1
        if self.prompt_format.reply_header != bool(self.prompt_format.template):
            del content["markup"]["reply_header"]  # a model's files are its fingerprint, so they keep their keys
        write_versioned(folder, METADATA, content)

    @classmethod
    def of_writer(cls, folder: "Folder | Path") -> "ModelMetadata":
        """For a model that is to write replies."""
        metadata = cls.read(folder)
        if metadata.method == VALUE:
            raise UserError(f"{folder} is a value model, which writes no replies. Give it with --ranker.")
        return metadata

    @classmethod
    def read(cls, folder: "Folder | Path") -> "ModelMetadata":
        saved = read_metadata(folder)
        if "markup" not in saved:
            raise UserError(f"{folder} is a {saved['method']}, which writes no replies. Give a model such as tf.")
        stored = saved["markup"] | {"roles": tuple(saved["markup"]["roles"])}
        prompt_format = PromptFormat(**{"template": False, "reply_header": not stored.get("template")} | stored)
        guide = Guide(**saved["guide"]) if saved["guide"] else None
        return cls(
            saved["method"],
            prompt_format,
            tuple(saved["edges"]),
            guide,
            saved["reward"],
            Cleaning(**saved.get("cleaning", {})),
            saved.get("confidence"),
        )


@dataclass(frozen=True)
class SelectorMetadata:
    """What a selector's folder says about how to use it."""

    strategy: Strategy
    offset: float = 0.0
    """Taken from the logit before it becomes a reward. Training on pairs fixes only differences."""
    cleaning: Cleaning = field(default_factory=Cleaning)

    def write(self, folder: "Folder | Path") -> None:
        write_versioned(folder, METADATA, {"method": "selector", **asdict(self)})

    @classmethod
    def read(cls, folder: "Folder | Path") -> "SelectorMetadata":
        saved = read_metadata(folder)
        if "strategy" not in saved:
            raise UserError(f"{folder} is not a selector. Train one with `task: select`, or a job's `selector`.")
        return cls(Strategy(**saved["strategy"]), saved["offset"], Cleaning(**saved["cleaning"]))
