"""Which shards of a dataset of `offrl generate` are done."""

import logging
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from offrl.corpus.dataset import StoredCandidates
from offrl.corpus.dialogue import Example
from offrl.errors import UserError
from offrl.pipeline.stages.ingest_dataset import IDENTITY
from offrl.storage.folder import Folder
from offrl.storage.stage import MANIFEST, write_versioned

log = logging.getLogger(__name__)
UNSCORED = "unscored"
"""Shards wait here between the pools, so they outlive a crash and only their names travel."""


@dataclass
class DatasetManifest:
    """Which of a dataset's shards are done, as its manifest will say."""

    out: Folder
    about: dict[str, Any]
    shards: dict[str, Any] = field(default_factory=dict)
    unfinished: list[str] = field(default_factory=list)
    quarantined: int | None = None
    """None until all of the input has been read."""

    def write(self, complete: bool, **counts: int) -> dict[str, Any]:
        totals = sum((Counter(entry["counts"]) for entry in self.shards.values()), Counter())
        content = {"complete": complete, "counts": {**totals, **counts}, "shards": dict(sorted(self.shards.items()))}
        write_versioned(self.out, MANIFEST, self.about | content)
        return self.about | content

    def close(self) -> dict[str, Any]:
        assert self.quarantined is not None
        self.out.remove(UNSCORED)
        return self.write(complete=True, quarantined=self.quarantined)

    def unlisted(self) -> list[str]:
        """Shards of dialogues that are neither done nor known to be unfinished."""
        known = {*self.shards, *self.unfinished}
        return [name for name in (self.out / "dialogues").sizes() if name.endswith(".parquet") and name not in known]

    def survey(self) -> None:
        """Finds what earlier runs finished and what they did not. Damaged files are dropped."""
        dataset = StoredCandidates(self.out)
        listed = dataset.manifest()["shards"] if self.out.has(MANIFEST) else {}
        listed |= self.shards
        self.unfinished = []
        sizes = self.out.sizes()
        for path in sizes:
            part, _, name = path.partition("/")
            if part == "candidates" and f"dialogues/{name}" not in sizes:  # its rows would be there twice
                self.out.remove(path)
        for path in sizes:
            part, _, name = path.partition("/")
            if part != "dialogues" or not name.endswith(".parquet") or not self._has_dialogues(name):
                continue
            files = listed.get(name, {}).get("files", {})
            if files and all(sizes.get(f"{part}/{name}") == file["bytes"] for part, file in files.items()):
                self.shards[name] = listed[name]
            elif f"candidates/{name}" in sizes and (examples := self._readable(name, "candidates")):
                self.shards[name] = dataset.entry(name, examples)
            else:
                if f"{UNSCORED}/{name}" in sizes:
                    self._readable(name, UNSCORED)
                self.unfinished.append(name)

    def _has_dialogues(self, name: str) -> bool:
        with suppress(UserError):
            if len(self.out.read_table(f"dialogues/{name}", [IDENTITY])):
                return True
        log.warning("The shard %s is damaged, and is made again", name)
        for part in ("dialogues", UNSCORED, "candidates"):
            self.out.remove(f"{part}/{name}")
        return False

    def _readable(self, name: str, part: str) -> list[Example]:
        try:
            return StoredCandidates(self.out).shard(name).only(self.out / part).read()
        except UserError:
            log.warning("The shard %s/%s is damaged, and is made again", part, name)
            self.out.remove(f"{part}/{name}")
            return []
