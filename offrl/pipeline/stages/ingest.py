"""From a job's chats to the dialogue shards of its splits."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial

from offrl.core.config.data import Reading
from offrl.core.config.loading import checked
from offrl.core.config.macros import Macro, MacroList
from offrl.core.config.parts import Grounding
from offrl.core.errors import UserError
from offrl.core.storage.checksums import checksums, damaged_files
from offrl.core.storage.folder import WEB, Folder
from offrl.core.storage.run_file import RunFile
from offrl.core.storage.scratch import chat_scratch
from offrl.data.dialogue import OUTCOME, Dialogue
from offrl.data.formats.names import Reader, plain
from offrl.data.grounding.articles import Article, read_articles
from offrl.data.grounding.grounder import Grounder
from offrl.data.outcomes import Outcomes, OutcomeScale
from offrl.data.reading import describe
from offrl.data.shards import Shard, examples_of
from offrl.data.splits import Read, Splitter, cleaning_of
from offrl.data.storing import Split, store_splits
from offrl.data.text.cleaning import Cleaning
from offrl.data.text.words import main_language
from offrl.models.sources import our_model
from offrl.pipeline.job import Job, Selection
from offrl.pipeline.settings import rule_of
from offrl.rewards.functions import RewardFunction
from offrl.suggest.macros.templates import as_cleaned, fields_used_by

log = logging.getLogger(__name__)

Finish = Callable[[Dialogue], Dialogue]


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
    """The splits again, with outcomes and the fields that macros use, so that adding those retrains nothing."""
    grounder: Grounder
    outcome_scale: OutcomeScale | None
    cleaning: Cleaning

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


def _macros(job: Job | Selection) -> tuple[Macro, ...]:
    if not (isinstance(job, Job) and job.suggest.macros):
        return ()
    listed = checked(MacroList, {"macros": job.suggest.macros}, "suggest").macros
    return tuple(as_cleaned(macro, cleaning_of(job)) for macro in listed)


def _side_reader(data: Reading) -> Reader:
    return Reader(Reading(encoding=data.encoding))


def grounder_of(settings: Grounding, data: Reading, folders: tuple[str, ...]) -> Grounder:
    articles: Sequence[Article] = ()
    if settings.articles and (model := our_model(settings.articles)):
        articles = Grounder.of_model(model).articles
    elif settings.articles:
        articles = read_articles(settings.articles, _side_reader(data))
    return Grounder(settings.fields, articles, settings.retriever, settings.count, settings.words, folders)


def _finisher(job: Job | Selection, grounder: Grounder, folders: tuple[str, ...]) -> tuple[set[str] | None, Finish]:
    """The plain names of the fields that reach `finish`, or None for all; and `finish`, which grounds a dialogue."""
    shown = set(map(plain, grounder.fields))
    if not isinstance(job, Job):
        return shown, grounder.grounded
    if any(RewardFunction.named(name, folders, 1).reads_fields for name in rule_of(job).functions):
        hidden = plain(job.reward.outcome.field) if job.reward.outcome else None
        return None, lambda dialogue: grounder.grounded(
            dialogue, {plain(n) for n in dialogue.fields if plain(n) != hidden}
        )
    judged = set(map(plain, job.reward.judge.fields if job.reward.judge else ()))
    return shown | judged, partial(grounder.grounded, keep=judged)


def _check_grounding(grounder: Grounder, train: Split) -> None:
    """A model would otherwise accept at serving what it has never seen."""
    unseen = set(grounder.fields)
    has_article = not grounder.retrieves
    for example in examples_of(train.shards):
        grounding = example.dialogue.grounding
        unseen = {name for name in unseen if f"\n{name}: " not in f"\n{grounding.ticket}"}
        has_article = has_article or bool(grounding.passages)
        if has_article and not unseen:
            return
    if unseen:
        raise UserError(
            f"grounding.fields: no training dialogue has `{min(unseen)}`. `offrl inspect` lists the fields."
        )
    raise UserError("grounding: no article was retrieved for any training dialogue.")


def _with_outcome(dialogue: Dialogue, outcomes: Outcomes | None, finish: Finish) -> Dialogue:
    outcome = outcomes.of(dialogue) if outcomes else None
    finished = finish(dialogue)
    return finished if outcome is None else replace(finished, fields=finished.fields | {OUTCOME: outcome})


def forgotten_by(job: Job | Selection) -> set[str]:
    """Digests of the conversations that its run, or any that it draws on, was told to forget."""
    listed = (place for place in job.data.paths if not place.startswith(WEB) and Folder.at(place).is_folder())
    return {digest for home in (job.out, *job.reuse, *listed) for digest in RunFile.read(Folder.at(home)).forgotten}


@contextmanager
def ingest(job: Job | Selection, folders: tuple[str, ...], read: Read | None = None) -> Iterator[Data]:
    """`folders` may hold the module of a retriever. `read` gives the chats, if they have been read already."""
    macros = _macros(job)
    grounder = grounder_of(job.grounding, job.data, folders) if isinstance(job, Job) else Grounder()
    outcome = job.reward.outcome if isinstance(job, Job) else None
    outcomes = Outcomes(outcome, _side_reader(job.data)) if isinstance(job, Job) and outcome else None
    forgotten = forgotten_by(job)
    shown = set(map(plain, grounder.fields))
    splitter = Splitter(job.data, cleaning_of(job), forgotten, *_finisher(job, grounder, folders), read)
    keeps_unanswered = isinstance(job, Job) and not rule_of(job).needs_gold
    with chat_scratch() as scratch:
        limits = job.data.limit.identity()
        splits = store_splits(splitter, Folder(scratch), job.data.shard_size, limits, keeps_unanswered)
        _check_grounding(grounder, splits["train"])
        samples = {}
        if isinstance(job, Job):
            shares = {"train": job.candidates.share, "dev": job.candidates.dev_share or job.candidates.share}
            samples = {name: splits[name].sample(share, job.seed) for name, share in shares.items()}
        with_fields = {}
        if macros or outcome:
            kept = fields_used_by(macros)
            needed = shown | kept | ({plain(outcome.field), plain(OUTCOME)} if outcome else set())
            finish = partial(_with_outcome, outcomes=outcomes, finish=partial(grounder.grounded, keep=kept))
            again = Splitter(job.data, cleaning_of(job), forgotten, needed, finish, read)
            with_fields = store_splits(again, Folder(scratch), job.data.shard_size, limits, keeps_unanswered)
        scale = outcomes.scale(e.dialogue for e in examples_of(with_fields["train"].shards)) if outcomes else None
        warnings = splitter.reader.warnings()
        for pair, count in splitter.overlap.items():
            warnings.append(f"{count:,} dialogue(s) are in both {pair}, which flatters every model")
        if job.data.notes and "system" not in job.context.include:
            warnings.append("data.notes keeps notes as system messages. To show them, set context.include=[system]")
        folder = Folder.at(job.out) / "dialogues"
        counts = splitter.reader.counts
        yield Data(folder, splits, samples, counts, warnings, macros, with_fields, grounder, scale, splitter.cleaning)
