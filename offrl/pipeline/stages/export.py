"""A run's `models` folder: each model copied from its stage, with its metadata and its model card."""

from dataclasses import asdict, replace

from jinja2 import Environment, PackageLoader, StrictUndefined

from offrl.config.job import SELECTOR, TRACKER
from offrl.evaluation.metrics import NAMES
from offrl.evaluation.schema import Results
from offrl.models.metadata import METADATA, SUGGESTIONS, ModelMetadata, SelectorMetadata, read_metadata
from offrl.pipeline.recipes.select import SelectPlan, strategy_of
from offrl.pipeline.recipes.train import TrainPlan
from offrl.pipeline.settings import cleaning_of
from offrl.pipeline.stages.train import TrainStage
from offrl.storage.folder import Folder
from offrl.storage.run_file import RunFile
from offrl.suggestion.choosing import Calibration


def _model_card(label: str, kind: str, results: Results) -> str:
    pages = Environment(loader=PackageLoader("offrl.pipeline", "."), undefined=StrictUndefined, trim_blocks=True)
    entry = {NAMES[name]: value for name, value in results["methods"].get(label, {}).items() if name in NAMES}
    setup = results["setup"]
    start = setup["models"].get(kind, setup["model"])
    return pages.get_template("model_card.md").render(
        label=label, kind=kind, start=start, setup=setup, entry=entry, verdict=results["verdict"]["text"]
    )


def _copy_model(out: Folder, label: str, stage: TrainStage, results: Results) -> Folder:
    """All but its metadata, which the caller writes last, so that a folder that has it is whole."""
    run_file = RunFile.read(out)
    source = stage.model()
    target = out / "models" / label
    origin = f"{stage.key}/{source.uri.rsplit('/', 1)[1]}"
    sizes = source.sizes()
    del sizes[METADATA]
    if run_file.models.get(label) != origin or not sizes.items() <= target.sizes().items():
        target.remove("")
        source.copy_to(target, list(sizes))
        run_file.models[label] = origin
        run_file.write(out)
    target.write("README.md", _model_card(label, stage.spec.kind, results))
    return target


def export_selectors(plan: SelectPlan, results: Results) -> None:
    job = plan.job
    for label, stage in plan.models.items():
        metadata = SelectorMetadata.read(stage.model())
        metadata = replace(metadata, strategy=strategy_of(job, job.methods[label]), cleaning=cleaning_of(job))
        metadata.write(_copy_model(Folder.at(job.out), label, stage, results))


def export_models(plan: TrainPlan, calibrations: dict[str, Calibration], results: Results) -> None:
    job = plan.job
    out = Folder.at(job.out)
    encoder = plan.scoring.encoder
    reward = {"encoder": encoder.name, "layer": encoder.layer, "baseline": encoder.baseline}
    reward["threshold"] = job.reward.threshold
    for label, stage in plan.models.items():
        target = _copy_model(out, label, stage, results)
        metadata = replace(ModelMetadata.read(stage.model()), reward=reward, cleaning=cleaning_of(job))
        if label in plan.suggestions:
            bank = plan.suggestions[label].bank.store
            bank.folder.copy_to(target / SUGGESTIONS, list(bank.manifest()["files"]))
            metadata = replace(metadata, confidence=asdict(calibrations[label]))
        metadata.write(target)
    if plan.selector and plan.selector.stage:
        selector = replace(SelectorMetadata.read(plan.selector.stage.model()), cleaning=cleaning_of(job))
        selector.write(_copy_model(out, SELECTOR, plan.selector.stage, results))
    if plan.tracking:
        tracker = plan.tracking.model
        _copy_model(out, TRACKER, tracker, results).write_json(METADATA, read_metadata(tracker.model()))
