"""`offrl forget`: removing named conversations from runs, datasets and feedback logs."""

import json
import logging
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from pathlib import Path

import pyarrow as pa

from offrl.cli.commands.forget_in_logs import forget_in_log
from offrl.cli.commands.prune import remove_from_run
from offrl.core.errors import UserError
from offrl.core.storage.feedback_log import FeedbackLog
from offrl.core.storage.feedback_store import FeedbackStore
from offrl.core.storage.folder import Folder
from offrl.core.storage.lease import lease
from offrl.core.storage.run_file import RunFile
from offrl.core.storage.scratch import remove_abandoned_scratch
from offrl.core.storage.stage import MANIFEST, RUN, SAMPLES, StageFolder, read_versioned, write_versioned
from offrl.data.dataset import StoredCandidates
from offrl.data.dialogue import SHOWN, STORED, Dialogue
from offrl.data.forgotten import conversation_names, digest_of, digests_of
from offrl.data.guard_learning import learn_guard
from offrl.data.scrubbing import scrubbed, terms_in
from offrl.data.shards import dialogue_table, read_dialogues
from offrl.data.text.contacts import contacts_in
from offrl.data.text.guard import Guard
from offrl.evaluation.turns import RESULTS, TURNS
from offrl.models.endpoint.cache import forget_replies
from offrl.models.metadata import (
    CLICK_BANK,
    GUARD,
    MACROS,
    METADATA,
    SUGGESTIONS,
    ModelMetadata,
    read_metadata,
    write_checksums,
)
from offrl.pipeline.stages.dataset_manifest import UNSCORED, DatasetManifest
from offrl.pipeline.stages.ingest_dataset import QUARANTINE
from offrl.suggest.guard_file import remove_private_replies, stored_guard, training_dialogues, write_guard

log = logging.getLogger(__name__)
_QUOTING = (
    "report.html",
    TURNS,
    *(f"tables/{name}.{kind}" for name in ("favoured", "samples") for kind in ("csv", "md", "tex")),
)


@dataclass
class Forgotten:
    """What was done in one place."""

    place: str
    found: set[str] = field(default_factory=set)
    models: list[str] = field(default_factory=list)
    """Those that learnt from a conversation that was found."""
    private: set[str] = field(default_factory=set)
    """The words of those conversations."""
    common: set[str] = field(default_factory=set)
    """The words that many of the other customers there use."""


def _named(ids: list[str], names: Collection[str]) -> set[str]:
    return {name for each in ids for name in conversation_names(each) if name in names}


def _from_model(model: Folder, text: str, rest: Guard) -> None:
    """Leaves only the weights knowing `text`. The guard stays, and allows no more than it did."""
    if not model.has(METADATA) or "prompt_format" not in read_metadata(model):
        return
    guard = (stored_guard(model) or rest).without(text, rest)
    write_guard(guard, model / GUARD)
    remove_private_replies(model, guard)
    metadata = ModelMetadata.read(model)
    lost = set(contacts_in(text)).difference(contacts_in("\n".join(guard.allowed)))
    cleaning = replace(metadata.cleaning, keep=[each for each in metadata.cleaning.keep if each not in lost])
    replace(metadata, confidence=None, cleaning=cleaning).write(model)
    model.remove(SUGGESTIONS)
    write_checksums(model)


def _from_stored_banks(run: Folder, stored: list[str], guard: Guard) -> None:
    """A click model's stage holds its bank too."""
    for path in stored:
        if path.endswith(CLICK_BANK) and remove_private_replies(run / path.removesuffix(f"/{CLICK_BANK}"), guard):
            stage = StageFolder("", run / "stages" / path.split("/")[1])
            if stage.folder.has(MANIFEST):
                facts = {key: value for key, value in stage.manifest().items() if key != "format"}
                stage.publish(list(facts.pop("files")), **facts)


def _without_words(dialogue: Dialogue, private: set[str]) -> Dialogue:
    """Scrubs the suggestions that were logged or stored with it."""
    for message in dialogue.messages:
        for reply in (*message.extra.get(SHOWN, ()), *message.extra.get(STORED, ())):
            reply["text"] = scrubbed(reply["text"], private)
    return dialogue


def _drop_quoted_replies(run: Folder) -> None:
    results = read_versioned(run, RESULTS) if run.has(RESULTS) else {}
    if results.get("outcomes", {}).get("favoured") or results.get("samples"):
        results.get("outcomes", {})["favoured"] = []
        write_versioned(run, RESULTS, results | {"samples": {}})


def _from_run(run: Folder, names: Collection[str]) -> Forgotten:
    """Whole shards of candidates go, and the next run makes them again without those conversations."""
    run_file = RunFile.read(run)
    run_file.forgotten = sorted({*run_file.forgotten, *digests_of(names)})
    run_file.write(run)
    result = Forgotten(str(run))
    remove_from_run(run, [name for name in run.sizes() if name.endswith(".partial")])
    folder = run / "dialogues"
    every_shard = [name for name in folder.sizes() if name.endswith(".parquet")]
    shards = {shard for shard in every_shard if _named(folder.read_table(shard, ["id"])[0].to_pylist(), names)}
    if not shards:
        return result
    gone = [each for shard in shards for each in read_dialogues(folder, shard) if _named([each.id], names)]
    result.found = _named([each.id for each in gone], names)
    text = "\n".join(message.content for each in gone for message in each.messages)
    rest = learn_guard(each for each in training_dialogues(run) if not _named([each.id], names))
    result.common = set(rest.common or ())
    result.private = terms_in([text]) - result.common
    usage = run_file.usage
    stored = [f"stages/{name}" for name in (run / "stages").sizes()]
    doomed = [path for path in stored if path.rpartition("/")[2] in shards]
    if usage is None or not shards <= set(usage.held_out):
        # A training reply can be quoted in any other dialogue's candidates, and in any model's suggestions.
        doomed = [path for path in stored if path.endswith(".parquet")]
        doomed += [f"stages/{key}" for key in (run / "stages").children() if key.startswith(("index-", "guard-"))]
        labels = (run / "models").children()
        for label in labels:
            _from_model(run / "models" / label, text, rest)
        _from_stored_banks(run, stored, rest)
        if usage is None or not shards.isdisjoint(usage.train):
            result.models = [
                f"{run}/models/{label}"
                for label in labels
                if not usage or label not in usage.untrained or (run / "models" / label).has(MACROS)
            ]
        earlier = {path.split("/")[1] for path in stored if "/model" in path} - set(usage.stages if usage else ())
        result.models += [f"{run}/stages/{key}" for key in sorted(earlier)]
    samples = [path for path in stored if path.split("/")[2:3] == [SAMPLES]]
    doomed += [*samples, "tensorboard"] if samples else []  # whose files hold them too
    _drop_quoted_replies(run)
    # The dialogues go last, so that this can be run again if it is stopped.
    remove_from_run(run, [*_QUOTING, *doomed])
    for shard in sorted(every_shard, key=shards.__contains__):
        dialogues = read_dialogues(folder, shard)
        if shard in shards or any(each.logged for each in dialogues):
            kept = [_without_words(each, result.private) for each in dialogues if not _named([each.id], names)]
            folder.write_table(shard, dialogue_table(kept))
    return result


def _from_shard(dataset: StoredCandidates, name: str, keep: list[bool], manifest: DatasetManifest) -> None:
    out = dataset.folder
    examples = dataset.shard(name).read() if out.has(f"candidates/{name}") else []
    scores = dataset.scores(name) if examples else {}
    dialogues = out.read_table(f"dialogues/{name}").filter(pa.array(keep))
    manifest.shards.pop(name, None)
    for part in ("candidates", UNSCORED):  # their rows are tied to the dialogues by position
        out.remove(f"{part}/{name}")
    if not any(keep):
        return out.remove(f"dialogues/{name}")
    out.write_table(f"dialogues/{name}", dialogues)
    if examples:
        kept = [example for example, stays in zip(examples, keep, strict=True) if stays]
        dataset.write(name, kept, scores)
        manifest.shards[name] = dataset.entry(name, kept)
    return None


def _from_dataset(dataset: StoredCandidates, names: Collection[str]) -> Forgotten:
    out = dataset.folder
    stored = dataset.manifest()
    about = {key: value for key, value in stored.items() if key not in ("format", "complete", "counts", "shards")}
    about["forgotten"] = sorted({*stored.get("forgotten", ()), *digests_of(names)})
    manifest = DatasetManifest(out, about, stored["shards"])
    manifest.write(complete=False)
    result = Forgotten(str(out))
    for name in out.sizes():
        if name.endswith(".partial"):
            out.remove(name)
    for shard in (name for name in (out / "dialogues").sizes() if name.endswith(".parquet")):
        found = [_named([each], names) for each in out.read_table(f"dialogues/{shard}", ["id"])[0].to_pylist()]
        if any(found):
            result.found.update(*found)
            _from_shard(dataset, shard, [not each for each in found], manifest)
    if out.has(QUARANTINE):  # a bad row has no id that can be trusted, so any mention of the name counts
        spellings = [json.dumps(name)[1:-1] for name in names]
        lines = out.read(QUARANTINE).decode().splitlines(keepends=True)
        out.write(QUARANTINE, "".join(line for line in lines if not any(each in line for each in spellings)))
    manifest.write(stored["complete"], quarantined=stored["counts"].get("quarantined", 0))
    return result


def _check(place: str) -> None:
    if place.endswith(".jsonl") and Path(place).is_file():
        FeedbackLog(Path(place))  # refuses any other kind of file
    elif FeedbackStore(Folder.at(place)).exists:
        for name in FeedbackStore(Folder.at(place)).other_files:
            log.warning("%s in %s is not part of the store, and is left as it is. Name it with --from", name, place)
    elif not (Folder.at(place).is_folder() and (Folder.at(place).has(RUN) or StoredCandidates.at(place))):
        raise UserError(f"{place} is not a run folder, a dataset or a feedback log.")


def forget(names: Collection[str], places: list[str]) -> list[Forgotten]:
    for place in places:
        _check(place)
    remove_abandoned_scratch()
    forget_replies(list(map(digest_of, names)))
    logs = {place: log for place in places if (log := _log_at(place))}
    results = []
    for place in places:
        if place not in logs:
            folder = Folder.at(place)
            with lease(folder):
                dataset = StoredCandidates.at(place)
                runs = [folder, *(folder / "sweep" / name for name in (folder / "sweep").children())]
                results += [_from_dataset(dataset, names)] if dataset else [_from_run(run, names) for run in runs]
    private = {word for result in results for word in result.private}
    common = {word for result in results for word in result.common}
    return results + [Forgotten(place, forget_in_log(log, names, private, common)) for place, log in logs.items()]


def _log_at(place: str) -> FeedbackLog | FeedbackStore | None:
    folder = Folder.at(place)
    if not folder.is_folder():
        return FeedbackLog(Path(place))
    return FeedbackStore(folder) if not folder.has(RUN) and FeedbackStore(folder).exists else None
