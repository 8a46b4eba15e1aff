"""A stage's folder: named by a fingerprint, and finished only once its manifest is written."""

import hashlib
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from offrl.core.errors import UserError
from offrl.core.storage.checksums import checksums, damaged_files
from offrl.core.storage.migrations import format_of, migrated

if TYPE_CHECKING:  # the tensor code reads a model's metadata, and must run without PyArrow
    from offrl.core.storage.folder import Folder

FORMAT = 1
"""The format of tables, results and feedback logs. Each JSON file has its own, in `migrations`."""
MANIFEST = "manifest.json"
POINTER = "checkpoint.json"
RUN = "run.json"
SAMPLES = "samples"
"""In a training stage, the folder with a few replies of each round."""


def fingerprint(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:20]


def stable_seed(*parts: Any) -> int:
    """A 60-bit number that depends on the parts alone, in any process."""
    return int(fingerprint(*parts)[:15], 16)


def read_versioned(folder: "Folder | Path", name: str) -> dict[str, Any]:
    content = json.loads((folder / name).read_bytes()) if isinstance(folder, Path) else folder.read_json(name)
    if not isinstance(content, dict) or not isinstance(content.get("format"), int):
        raise UserError(f"{folder}/{name} was not written by offrl: it has no format version.")
    newest = format_of(name)
    if content["format"] > newest:
        raise UserError(f"{folder}/{name} has format {content['format']}; this offrl reads {newest}. Upgrade offrl.")
    return migrated(name, content)


def write_versioned(folder: "Folder | Path", name: str, content: dict[str, Any]) -> None:
    """Writes JSON with its format version. A plain path is for a folder that is not yet published."""
    content = {"format": format_of(name), **content}
    if isinstance(folder, Path):
        (folder / name).write_text(json.dumps(content, indent=1))
    else:
        folder.write_json(name, content)


@dataclass(frozen=True)
class StageFolder:
    """Where a stage keeps its result. Its manifest, written last, marks it finished."""

    title: str = field(compare=False)
    folder: "Folder"

    @property
    def key(self) -> str:
        return self.folder.uri.rsplit("/", 1)[-1]

    def manifest(self) -> dict[str, Any]:
        return read_versioned(self.folder, MANIFEST)

    def history(self) -> list[dict[str, float]]:
        """The figures of each epoch that a training stage has ended, whether or not it is finished."""
        if self.folder.has(MANIFEST):
            return list(self.manifest().get("history", ()))
        return list(read_versioned(self.folder, POINTER)["position"]["history"]) if self.folder.has(POINTER) else []

    def damaged(self) -> list[str]:
        """Published files that have since gone or changed."""
        if not self.folder.has(MANIFEST):
            return []
        manifest = self.manifest()
        return damaged_files(self.folder, manifest["files"], manifest.get("sha256", {}))

    def finished(self) -> bool:
        return self.folder.has(MANIFEST) and not self.damaged()

    def publish(self, files: list[str], **facts: Any) -> None:
        self.folder.sync(files)
        sizes = self.folder.sizes()
        content = {"files": {name: sizes[name] for name in files}, "sha256": checksums(self.folder, files)}
        write_versioned(self.folder, MANIFEST, facts | content)

    def withdraw(self, files: list[str]) -> None:
        """Removes some shards, and leaves the rest published."""
        if files and self.folder.has(MANIFEST):
            manifest = self.manifest()
            for name in files:
                manifest["files"].pop(name, None)
                manifest.get("sha256", {}).pop(name, None)
            write_versioned(self.folder, MANIFEST, manifest)
        for name in files:
            self.folder.remove(name)
