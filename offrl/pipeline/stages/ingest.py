"""From a job's chats to the dialogue shards of its splits."""

import logging
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from offrl.config.job import Job, Selection
from offrl.corpus.reading import describe
from offrl.corpus.shards import Shard
from offrl.corpus.splits import Splitter
from offrl.corpus.storing import Split, store_splits
from offrl.pipeline.settings import cleaning_of, rule_of
from offrl.storage.folder import Folder

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Data:
    """A job's dialogues. They wait in a scratch folder until `store` copies them to the run folder."""

    folder: Folder
    splits: dict[str, Split]
    samples: dict[str, Split]
    """The train and dev dialogues that get candidates."""
    counts: Counter[str]
    overlap: Counter[str]

    def _stored(self, split: Split) -> list[Shard]:
        return [replace(shard, dialogues=self.folder) for shard in split.shards]

    def shards(self, split: str) -> list[Shard]:
        return self._stored(self.splits[split])

    def sampled_shards(self, split: str) -> list[Shard]:
        return self._stored(self.samples[split])

    def log_reading(self) -> None:
        log.info("Read %s", describe(self.counts))
        for pair, count in self.overlap.items():
            log.warning("%s dialogue(s) are in both %s, which flatters every model", f"{count:,}", pair)

    def store(self) -> None:
        stored = self.folder.sizes()
        for split in [*self.splits.values(), *self.samples.values()]:
            sizes = split.folder.sizes()
            split.folder.copy_to(self.folder, [s.name for s in split.shards if stored.get(s.name) != sizes[s.name]])


@contextmanager
def ingest(job: Job | Selection) -> Iterator[Data]:
    splitter = Splitter(job.data, cleaning_of(job))
    keeps_unanswered = isinstance(job, Job) and not rule_of(job).needs_gold
    with tempfile.TemporaryDirectory(prefix="offrl-") as scratch:
        limits = job.data.limit.identity()
        splits = store_splits(splitter, Folder(scratch), job.data.shard_size, limits, keeps_unanswered)
        samples = {}
        if isinstance(job, Job):
            samples = {name: splits[name].sample(job.candidates.share, job.seed) for name in ("train", "dev")}
        yield Data(Folder.at(job.out) / "dialogues", splits, samples, splitter.reader.counts, splitter.overlap)
