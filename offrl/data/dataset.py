"""A folder of regenerated candidates, as `offrl generate` stores it and `offrl run` reads it."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from offrl.core.errors import UserError
from offrl.core.storage.folder import WEB, Folder
from offrl.core.storage.stage import MANIFEST, read_versioned
from offrl.data.dialogue import Dialogue, Example
from offrl.data.shards import Shard, candidate_table

KIND = "candidates"
BERTSCORE_ALONE = {"bertscore": "encoder"}
"""The scores of a shard that names none. A dataset has one encoder, which its manifest describes."""
_SCORES = b"offrl_scores"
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

    def write(self, name: str, examples: Sequence[Example], scores: dict[str, str]) -> None:
        """Writes a shard's candidates. `scores` has the version of each score that they hold."""
        table = candidate_table(examples)
        for score in sorted(scores.keys() - table.column_names):
            values = [candidate.measures.get(score) for example in examples for candidate in example.candidates]
            table = table.append_column(score, pa.array(values, pa.float64(), from_pandas=True))
        about = table.schema.metadata | {_SCORES: json.dumps(scores)}
        self.folder.write_table(f"candidates/{name}", table.replace_schema_metadata(about))

    def scores(self, name: str) -> dict[str, str]:
        about = self.folder.read_table(f"candidates/{name}", ["rank"]).schema.metadata
        return dict(json.loads(about[_SCORES])) if _SCORES in about else BERTSCORE_ALONE

    def entry(self, name: str, examples: list[Example]) -> dict[str, Any]:
        """What the manifest says of a shard that has just been written."""
        turns = [turn for example in examples for turn in example.generated()]
        written = [candidate for turn in turns for candidate in turn]
        counts = {"dialogues": len(examples), "turns": len(turns), "candidates": len(written)}
        counts["turns refused"] = turns.count([])
        counts["empty"] = sum(not candidate.text.strip() and not candidate.cut_off for candidate in written)
        counts["cut off"] = sum(candidate.cut_off for candidate in written)
        return {"counts": counts, "files": self._files(name), "scores": self.scores(name)}

    def examples(self, name: str, files: dict[str, Any]) -> list[Example]:
        if self._files(name) != files:
            raise UserError(
                f"The shard {name} of {self.folder} does not match its checksum. Delete candidates/{name} there, and "
                "run the same `offrl generate` again. To filter a dataset, use `offrl export --where`."
            )
        return self.shard(name).read()

    def dialogues(self, name: str, files: dict[str, Any]) -> Iterator[Dialogue]:
        return map(Example.carrying_candidates, self.examples(name, files))
