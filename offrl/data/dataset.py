"""A folder of regenerated candidates, as `offrl generate` stores it and `offrl run` reads it."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from offrl.core.errors import UserError
from offrl.core.storage.folder import WEB, Folder
from offrl.core.storage.stage import MANIFEST, read_versioned
from offrl.data.dialogue import STORED, Dialogue, Example
from offrl.data.shards import Shard

KIND = "candidates"
_PARTS = ("dialogues", "candidates")


@dataclass(frozen=True)
class StoredCandidates:
    """A dataset of scored candidates, as a job exported it."""

    folder: Folder

    @classmethod
    def at(cls, place: str) -> "StoredCandidates | None":
        if place.startswith(WEB):
            return None
        folder = Folder.at(place)
        if not folder.is_folder() or not folder.has(MANIFEST):
            return None
        content = folder.read_json(MANIFEST)
        return cls(folder) if isinstance(content, dict) and content.get("kind") == KIND else None

    def manifest(self) -> dict[str, Any]:
        return read_versioned(self.folder, MANIFEST)

    def finished_shards(self) -> dict[str, Any]:
        manifest = self.manifest()
        if not manifest["complete"]:
            raise UserError(f"{self.folder} is not finished. Run the same `offrl generate` again first.")
        return dict(manifest["shards"])

    def shard(self, name: str, size: int = 0) -> Shard:
        return Shard(name, size, self.folder / "dialogues", (self.folder / "candidates",))

    def _files(self, name: str) -> dict[str, Any]:
        contents = {part: self.folder.read(f"{part}/{name}") for part in _PARTS}
        return {part: {"bytes": len(c), "sha256": hashlib.sha256(c).hexdigest()} for part, c in contents.items()}

    def entry(self, name: str, examples: list[Example]) -> dict[str, Any]:
        """What the manifest says of a shard that has just been written."""
        turns = [turn for example in examples for turn in example.generated()]
        counts = {"dialogues": len(examples), "turns": len(turns), "candidates": sum(map(len, turns))}
        return {"counts": counts, "files": self._files(name)}

    def dialogues(self, name: str, files: dict[str, Any]) -> Iterator[Dialogue]:
        """Yields a shard's dialogues. Each agent turn carries its candidates through cleaning and splitting."""
        if self._files(name) != files:
            raise UserError(
                f"The shard {name} of {self.folder} does not match its checksum. Delete candidates/{name} there, and "
                "run the same `offrl generate` again."
            )
        for example in self.shard(name).read():
            messages = list(example.dialogue.messages)
            for turn in example.generated():
                stored = [
                    {"text": c.text, "cut_off": c.cut_off, "bertscore": c.bertscore, "approximate": c.approximate}
                    for c in turn
                ]
                message = messages[turn[0].turn]
                messages[turn[0].turn] = replace(message, extra=message.extra | {STORED: stored})
            yield replace(example.dialogue, messages=tuple(messages))
