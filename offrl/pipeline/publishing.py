"""A run's `models` folder: each model copied from its stage, with its cards."""

from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from offrl.config.job import SELECTOR, Selection
from offrl.models.card import CARD, SUGGESTIONS, Card, SelectorCard, read_card
from offrl.pipeline.plan import Plan
from offrl.pipeline.selecting import strategy_of
from offrl.pipeline.settings import cleaning_of
from offrl.pipeline.stages import Stages
from offrl.pipeline.tracking import TRACKER
from offrl.pipeline.work import TrainWork
from offrl.storage.folder import Folder
from offrl.storage.stage import RUN, read_versioned, write_versioned
from offrl.suggestion.choosing import Calibration


def _model_card(label: str, work: TrainWork, results: dict[str, Any]) -> str:
    from offrl.evaluation.metrics import NAMES

    pages = Environment(loader=PackageLoader("offrl.pipeline", "."), undefined=StrictUndefined, trim_blocks=True)
    entry = {NAMES[name]: value for name, value in results["methods"].get(label, {}).items() if name in NAMES}
    setup = results["setup"]
    start = setup["models"].get(work.kind, setup["model"])
    return pages.get_template("model_card.md").render(
        label=label, kind=work.kind, start=start, setup=setup, entry=entry, verdict=results["verdict"]["text"]
    )


def _publish(
    plan: Stages, label: str, work: TrainWork, results: dict[str, Any], card: Callable[[Folder], None]
) -> None:
    """The card goes last, so a folder that has one is whole."""
    out = Folder.at(plan.job.out)
    known, source, target = read_versioned(out, RUN).get("models", {}), work.model(), out / "models" / label
    identity, sizes = f"{work.stage.key}/{source.uri.rsplit('/', 1)[1]}", source.sizes()
    del sizes[CARD]
    if known.get(label) != identity or not sizes.items() <= target.sizes().items():
        target.remove("")
        source.copy_to(target, list(sizes))
    target.write("README.md", _model_card(label, work, results))
    card(target)
    write_versioned(out, RUN, {"models": known | {label: identity}})


def publish_selectors(plan: Stages, job: Selection, results: dict[str, Any]) -> None:
    for label, work in plan.models.items():
        changes: dict[str, Any] = {"strategy": strategy_of(job, job.methods[label]), "cleaning": cleaning_of(job)}
        _publish(plan, label, work, results, replace(SelectorCard.read(work.model()), **changes).write)


def publish_models(plan: Plan, calibrations: dict[str, Calibration], results: dict[str, Any]) -> None:
    job, encoder = plan.job, plan.encoder
    reward: dict[str, Any] = {"encoder": encoder.name, "layer": encoder.layer, "baseline": encoder.baseline}
    reward |= {"threshold": job.reward.threshold}
    for label, work in plan.models.items():

        def write_card(target: Folder, label: str = label, work: TrainWork = work) -> None:
            card = replace(Card.read(work.model()), reward=reward, cleaning=cleaning_of(job))
            if label in plan.suggesting:
                bank = plan.suggesting[label].bank.stage
                bank.folder.copy_to(target / SUGGESTIONS, list(bank.manifest()["files"]))
                card = replace(card, confidence=asdict(calibrations[label]))
            card.write(target)

        _publish(plan, label, work, results, write_card)
    if plan.selector:
        card = replace(SelectorCard.read(plan.selector.model()), cleaning=cleaning_of(job))
        _publish(plan, SELECTOR, plan.selector, results, card.write)
    if plan.tracking:
        saved = read_card(plan.tracking.model.model())
        _publish(plan, TRACKER, plan.tracking.model, results, lambda target: target.write_json(CARD, saved))
