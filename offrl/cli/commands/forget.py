"""`offrl forget`: removing named conversations from runs, datasets and feedback logs."""

import json
import logging
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from pathlib import Path

import pyarrow as pa

from offrl.cli.commands.prune import remove_from_run
from offrl.core.errors import UserError
from offrl.core.storage.feedback_log import FeedbackLog, remove_conversations
from offrl.core.storage.feedback_store import FeedbackStore
from offrl.core.storage.folder import Folder
from offrl.core.storage.lease import lease
from offrl.core.storage.run_file import RunFile
from offrl.core.storage.stage import RUN, read_versioned, write_versioned
from offrl.data.dataset import StoredCandidates
from offrl.data.forgotten import conversation_names, digests_of
from offrl.data.shards import write_candidates
from offrl.evaluation.turns import RESULTS, TURNS
from offrl.models.metadata import CHECKSUMS, MACROS, METADATA, SUGGESTIONS, ModelMetadata
from offrl.pipeline.stages.dataset_manifest import UNSCORED, DatasetManifest
from offrl.pipeline.stages.ingest_dataset import QUARANTINE

log = logging.getLogger(__name__)
_QUOTING = ("report.html", TURNS, *(f"tables/favoured.{kind}" for kind in ("csv", "md", "tex")))


@dataclass
class Forgotten:
    """What was done in one place."""

    place: str
    found: set[str] = field(default_factory=set)
    models: list[str] = field(default_factory=list)
    """Those that learnt from a conversation that was found."""


def _named(ids: list[str], names: Collection[str]) -> set[str]:
    return {name for each in ids for name in conversation_names(each) if name in names}


def _drop_suggestions(model: Folder) -> None:
    """A click model's bank stays, as its weights do. Its wording is all shared by several conversations."""
    if model.has(SUGGESTIONS):
        if model.has(METADATA):
            replace(ModelMetadata.read(model), confidence=None).write(model)
        if model.has(CHECKSUMS):
            known = read_versioned(model, CHECKSUMS)["sha256"]
            kept = {name: digest for name, digest in known.items() if not name.startswith(f"{SUGGESTIONS}/")}
            write_versioned(model, CHECKSUMS, {"sha256": kept})
        model.remove(SUGGESTIONS)


def _drop_favoured_replies(run: Folder) -> None:
    results = read_versioned(run, RESULTS) if run.has(RESULTS) else {}
    if results.get("outcomes", {}).get("favoured"):
        results["outcomes"]["favoured"] = []
        write_versioned(run, RESULTS, results)


def _from_run(run: Folder, names: Collection[str]) -> Forgotten:
    """Whole shards of candidates go, and the next run makes them again without those conversations."""
    run_file = RunFile.read(run)
    run_file.forgotten = sorted({*run_file.forgotten, *digests_of(names)})
    run_file.write(run)
    result = Forgotten(str(run))
    shards = set()
    for shard in (name for name in (run / "dialogues").sizes() if name.endswith(".parquet")):
        found = _named((run / "dialogues").read_table(shard, ["id"])[0].to_pylist(), names)
        if found:
            result.found |= found
            shards.add(shard)
    if not shards:
        return result
    usage = run_file.usage
    stored = [f"stages/{name}" for name in (run / "stages").sizes()]
    doomed = [path for path in stored if path.rpartition("/")[2] in shards]
    if usage is None or not shards <= set(usage.held_out):
        # A training reply can be quoted in any other dialogue's candidates, and in any model's suggestions.
        doomed = [path for path in stored if path.endswith(".parquet")]
        doomed += [f"stages/{key}" for key in (run / "stages").children() if key.startswith("index-")]
        labels = (run / "models").children()
        for label in labels:
            _drop_suggestions(run / "models" / label)
        if usage is None or not shards.isdisjoint(usage.train):
            result.models = [
                f"{run}/models/{label}"
                for label in labels
                if not usage or label not in usage.untrained or (run / "models" / label).has(MACROS)
            ]
        earlier = {path.split("/")[1] for path in stored if "/model" in path} - set(usage.stages if usage else ())
        result.models += [f"{run}/stages/{key}" for key in sorted(earlier)]
    _drop_favoured_replies(run)
    # The dialogues go last, so that this can be run again if it is stopped.
    remove_from_run(run, [*_QUOTING, *doomed])
    for shard in shards:
        table = (run / "dialogues").read_table(shard)
        keep = [not _named([each], names) for each in table["id"].to_pylist()]
        (run / "dialogues").write_table(shard, table.filter(pa.array(keep, pa.bool_())))
    return result


def _from_shard(dataset: StoredCandidates, name: str, keep: list[bool], manifest: DatasetManifest) -> None:
    out = dataset.folder
    examples = dataset.shard(name).read() if out.has(f"candidates/{name}") else []
    dialogues = out.read_table(f"dialogues/{name}").filter(pa.array(keep))
    manifest.shards.pop(name, None)
    for part in ("candidates", UNSCORED):  # their rows are tied to the dialogues by position
        out.remove(f"{part}/{name}")
    if not any(keep):
        return out.remove(f"dialogues/{name}")
    out.write_table(f"dialogues/{name}", dialogues)
    if examples:
        kept = [example for example, stays in zip(examples, keep, strict=True) if stays]
        write_candidates(out / "candidates", name, kept)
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
    results = []
    for place in places:
        folder = Folder.at(place)
        if not folder.is_folder():
            results.append(Forgotten(place, remove_conversations(Path(place), names)))
            continue
        if not folder.has(RUN) and FeedbackStore(folder).exists:
            results.append(Forgotten(place, FeedbackStore(folder).remove_conversations(names)))
            continue
        with lease(folder):
            dataset = StoredCandidates.at(place)
            points = [folder / "sweep" / name for name in (folder / "sweep").children()]
            results += (
                [_from_dataset(dataset, names)] if dataset else [_from_run(run, names) for run in (folder, *points)]
            )
    return results
