"""From a job's chats to the dialogue shards of its splits."""

import logging
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property

from offrl.config.job import Job, Selection
from offrl.config.loading import checked
from offrl.config.macros import Macro, MacroList
from offrl.corpus.reading import describe
from offrl.corpus.shards import Shard, examples_of
from offrl.corpus.splits import Splitter
from offrl.corpus.storing import Split, store_splits
from offrl.corpus.words import main_language
from offrl.macros.templates import as_cleaned, fields_used_by
from offrl.pipeline.settings import cleaning_of, rule_of
from offrl.storage.checksums import checksums, damaged_files
from offrl.storage.folder import Folder
from offrl.storage.run_file import RunFile

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Data:
    """A job's dialogues. They wait in a scratch folder until `store` copies them to the run folder."""

    folder: Folder
    splits: dict[str, Split]
    samples: dict[str, Split]
    """The train and dev dialogues that get candidates."""
    counts: Counter[str]
    warnings: list[str]
    macros: tuple[Macro, ...]
    with_fields: dict[str, Split]
    """The splits again, with the fields that the macros use. They are apart so that adding macros retrains nothing."""

    def _stored(self, split: Split) -> list[Shard]:
        return [replace(shard, dialogues=self.folder) for shard in split.shards]

    def shards(self, split: str) -> list[Shard]:
        return self._stored(self.splits[split])

    def sampled_shards(self, split: str) -> list[Shard]:
        return self._stored(self.samples[split])

    def shards_with_fields(self, split: str) -> list[Shard]:
        return self._stored(self.with_fields[split])

    def shard_names(self, split: str) -> list[str]:
        parts = [each[split] for each in (self.splits, self.samples, self.with_fields) if split in each]
        return list(dict.fromkeys(shard.name for part in parts for shard in part.shards))

    @cached_property
    def language(self) -> str:
        return main_language(example.dialogue for example in examples_of(self.splits["train"].shards))

    def log_reading(self) -> None:
        log.info("Read %s", describe(self.counts))
        for warning in self.warnings:
            log.warning("%s", warning)

    def store(self) -> None:
        for split in [*self.splits.values(), *self.samples.values(), *self.with_fields.values()]:
            wanted = checksums(split.folder, (shard.name for shard in split.shards))
            split.folder.copy_to(self.folder, damaged_files(self.folder, {}, wanted))


@contextmanager
def ingest(job: Job | Selection) -> Iterator[Data]:
    macros: tuple[Macro, ...] = ()
    if isinstance(job, Job) and job.suggest.macros:
        listed = checked(MacroList, {"macros": job.suggest.macros}, "suggest").macros
        macros = tuple(as_cleaned(macro, cleaning_of(job)) for macro in listed)
    forgotten = {digest for home in (job.out, *job.reuse) for digest in RunFile.read(Folder.at(home)).forgotten}
    splitter = Splitter(job.data, cleaning_of(job), forgotten, fields=())
    keeps_unanswered = isinstance(job, Job) and not rule_of(job).needs_gold
    with tempfile.TemporaryDirectory(prefix="offrl-") as scratch:
        limits = job.data.limit.identity()
        splits = store_splits(splitter, Folder(scratch), job.data.shard_size, limits, keeps_unanswered)
        samples = {}
        if isinstance(job, Job):
            samples = {name: splits[name].sample(job.candidates.share, job.seed) for name in ("train", "dev")}
        with_fields = {}
        if macros:
            again = Splitter(job.data, cleaning_of(job), forgotten, fields_used_by(macros))
            with_fields = store_splits(again, Folder(scratch), job.data.shard_size, limits, keeps_unanswered)
        warnings = splitter.reader.warnings()
        for pair, count in splitter.overlap.items():
            warnings.append(f"{count:,} dialogue(s) are in both {pair}, which flatters every model")
        if job.data.notes and "system" not in job.context.include:
            warnings.append("data.notes keeps notes as system messages. To show them, set context.include=[system]")
        yield Data(
            Folder.at(job.out) / "dialogues", splits, samples, splitter.reader.counts, warnings, macros, with_fields
        )
