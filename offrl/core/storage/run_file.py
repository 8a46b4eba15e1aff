"""run.json, which marks a run folder."""

import uuid
from dataclasses import asdict, dataclass, field

from offrl.core.storage.folder import Folder
from offrl.core.storage.stage import RUN, read_versioned, write_versioned

PLAN = "plan.json"
PROGRESS = "progress.json"
"""For `offrl status`: the stages in hand, and the last line of progress."""


@dataclass(frozen=True)
class Usage:
    """The names of all that a finished job uses."""

    stages: list[str]
    train: list[str]
    held_out: list[str]
    """With `train`, its dialogue shards."""
    models: list[str]
    untrained: list[str]
    """Those of the models that are a pretrained one as it came."""
    points: list[str]
    """The folders of its sweep."""
    dev: list[str] | None = None
    """Those of `held_out` that its models were tuned on."""


@dataclass
class RunFile:
    """What a run folder records beside its stages."""

    models: dict[str, str] = field(default_factory=dict)
    """For each folder under models/, the stage and export that it came from."""
    redone: dict[str, str] = field(default_factory=dict)
    """For each stage that `--redo` has replaced, the key of its successor."""
    usage: Usage | None = None
    """None while a job is unfinished."""
    forgotten: list[str] = field(default_factory=list)
    """Digests of the ids that `offrl forget` was given."""
    sized_for: int = 1
    """The number of GPU learners that its default batches were made for."""
    revisions: dict[str, list[str]] = field(default_factory=dict)
    """For each model from the hub, the commits that its stages were made with, oldest first."""

    @classmethod
    def read(cls, run: Folder) -> "RunFile":
        saved = read_versioned(run, RUN) if run.has(RUN) else {}
        usage = Usage(**saved["usage"]) if saved.get("usage") else None
        return cls(
            saved.get("models", {}),
            saved.get("redone", {}),
            usage,
            saved.get("forgotten", []),
            saved.get("sized_for", 1),
            saved.get("revisions", {}),
        )

    def write(self, run: Folder) -> None:
        write_versioned(run, RUN, asdict(self))

    def redo(self, key: str) -> None:
        """A new key also renews every stage that depends on this one, since their fingerprints hold it."""
        self.redone[key] = f"{key.rpartition('-')[0]}-{uuid.uuid4().hex[:20]}"
