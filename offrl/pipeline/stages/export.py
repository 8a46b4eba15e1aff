"""A run's `models` folder: each model linked from its stage, with its metadata and its model card."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

import yaml
from jinja2 import Environment, PackageLoader, StrictUndefined

from offrl.core.config.labels import BASE, SELECTOR, TRACKER, VALUE
from offrl.core.storage.checksums import checksums
from offrl.core.storage.folder import Folder
from offrl.core.storage.run_file import RunFile
from offrl.core.storage.stage import read_versioned, write_versioned
from offrl.data.forgotten import digests_of
from offrl.data.grounding.grounder import GROUNDING_FOLDER, Grounder
from offrl.data.shards import examples_of
from offrl.evaluation.metrics.catalogue import NAMES
from offrl.evaluation.schema import Results
from offrl.models.hub import name_and_revision
from offrl.models.metadata import (
    CHECKSUMS,
    CRITIC,
    GUARD,
    LEARNT,
    MACROS,
    METADATA,
    SUGGESTIONS,
    ModelMetadata,
    SelectorMetadata,
    damaged_in,
    read_metadata,
    write_checksums,
    write_metadata,
)
from offrl.models.sources import folder_of
from offrl.pipeline.graph import Stage
from offrl.pipeline.job import Job, Selection
from offrl.pipeline.recipes.select import SelectPlan, strategy_of
from offrl.pipeline.recipes.train import TrainPlan
from offrl.pipeline.stages.ingest import Data
from offrl.pipeline.stages.train import TrainStage
from offrl.suggest.calibration import Calibration
from offrl.suggest.guard_file import read_guard, remove_private_replies
from offrl.training.methods.registry import METHODS


def _model_card(label: str, kind: str, results: Results) -> str:
    pages = Environment(loader=PackageLoader("offrl.pipeline", "."), undefined=StrictUndefined, trim_blocks=True)
    entry = {NAMES[name]: value for name, value in results["methods"].get(label, {}).items() if name in NAMES}
    setup = results["setup"]
    start = setup["models"].get(kind, setup["model"])
    about: dict[str, Any] = {"library_name": "transformers", "tags": ["offrl", "customer-service", kind]}
    if kind not in (SELECTOR, TRACKER, VALUE):
        about["pipeline_tag"] = "text-generation"
    if not folder_of(start):
        about["base_model"] = name_and_revision(start)[0]
    return pages.get_template("model_card.md").render(
        about=yaml.safe_dump(about),
        label=label,
        kind=kind,
        start=start,
        setup=setup,
        entry=entry,
        verdict=results["verdict"]["text"],
        remark=results.get("dev", {}).get("remarks", {}).get(label.partition(".")[0]),
    )


def _is_whole(model: Folder, sizes: dict[str, int]) -> bool:
    return not damaged_in(model) if model.has(CHECKSUMS) else sizes.items() <= model.sizes().items()


def _place_model(
    out: Folder,
    label: str,
    stage: TrainStage,
    results: Results,
    parts: dict[str, Stage] | None = None,
    grounder: Grounder | None = None,
    learnt: Sequence[str] = (),
) -> Folder:
    """Puts a model in `models`, but for its metadata, which the caller writes last to mark it whole.

    `parts` are other stages' results, by the folder that each goes to.
    """
    run_file = RunFile.read(out)
    source = stage.model()
    target = out / "models" / label
    origin = f"{stage.key}/{source.uri.rsplit('/', 1)[1]}"
    sizes = source.sizes()
    del sizes[METADATA]
    if run_file.models.get(label) != origin or not _is_whole(target, sizes):
        target.remove("")
    weights = [name for name in sizes if name.endswith(".safetensors")]
    source.link_to(target, weights)
    source.copy_to(target, list(sizes.keys() - weights - target.sizes().keys()))  # so an edit leaves the stage whole
    run_file.models[label] = origin
    run_file.write(out)
    for name in (SUGGESTIONS, GUARD, MACROS, GROUNDING_FOLDER):
        target.remove(name)
    if grounder:
        grounder.save(target)
    for name, part in (parts or {}).items():
        part.store.folder.link_to(target / name, list(part.store.manifest()["files"]))
    if target.has(GUARD):
        remove_private_replies(target, read_guard(target / GUARD))
    write_versioned(target, LEARNT, {"conversations": learnt})
    write_checksums(target)
    target.write("README.md", _model_card(label, stage.spec.kind, results))
    return target


def _share_with_base(stage: TrainStage, base: TrainStage) -> None:
    """A model with a critic holds the base model's weights, unchanged."""
    if METHODS[stage.spec.kind].scorer == CRITIC:
        own, theirs = (checksums(each.model(), each.model().sizes()) for each in (stage, base))
        same = [name for name in own if name.endswith(".safetensors") and own[name] == theirs.get(name)]
        base.model().link_to(stage.model(), same)


def _learnt(job: Job | Selection, data: Data) -> list[str]:
    """Digests of the train and dev conversations, and of those that the job's starting model learnt from."""
    dialogues = (example.dialogue for example in examples_of(data.shards("train") + data.shards("dev")))
    parent = folder_of(job.model)
    inherited = read_versioned(parent, LEARNT)["conversations"] if parent and parent.has(LEARNT) else []
    return sorted({*inherited, *digests_of([dialogue.id for dialogue in dialogues])})


def export_selectors(plan: SelectPlan, data: Data, results: Results) -> None:
    job = plan.job
    learnt = _learnt(job, data)
    for label, stage in plan.models.items():
        metadata = SelectorMetadata.read(stage.model())
        metadata = replace(metadata, strategy=strategy_of(job, job.methods[label]), cleaning=data.cleaning)
        metadata.write(_place_model(Folder.at(job.out), label, stage, results, learnt=learnt))


def export_models(plan: TrainPlan, data: Data, calibrations: dict[str, Calibration], results: Results) -> None:
    job = plan.job
    out = Folder.at(job.out)
    reward: dict[str, Any] = {}
    if encoder := plan.scoring.any_encoder:
        reward = {"encoder": encoder.name, "layer": encoder.layer, "baseline": encoder.baseline}
        reward["threshold"] = job.reward.threshold
    learnt = _learnt(job, data)
    for label, stage in plan.models.items():
        _share_with_base(stage, plan.models[BASE])
        parts: dict[str, Stage] = {GUARD: plan.guard} | ({MACROS: plan.macros} if plan.macros else {})
        if label in plan.suggestions:
            parts[SUGGESTIONS] = plan.suggestions[label].bank
        target = _place_model(out, label, stage, results, parts, data.grounder, learnt)
        metadata = replace(ModelMetadata.read(stage.model()), reward=reward, cleaning=data.cleaning)
        if label in plan.suggestions:
            metadata = replace(metadata, confidence=asdict(calibrations[label]))
        metadata.write(target)
    if plan.selector and plan.selector.stage:
        selector = replace(SelectorMetadata.read(plan.selector.stage.model()), cleaning=data.cleaning)
        selector.write(_place_model(out, SELECTOR, plan.selector.stage, results, learnt=learnt))
    if plan.outcomes:
        value = replace(ModelMetadata.read(plan.outcomes.value.model()), cleaning=data.cleaning)
        value.write(_place_model(out, VALUE, plan.outcomes.value, results, learnt=learnt))
    if plan.tracking:
        tracker = plan.tracking.model
        write_metadata(_place_model(out, TRACKER, tracker, results), read_metadata(tracker.model()))
