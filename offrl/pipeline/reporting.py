"""The top of a run folder, made from finished stages: models, results and the report."""

from dataclasses import asdict, replace
from importlib.metadata import version
from itertools import accumulate, islice
from typing import Any

from offrl.config.job import BASE
from offrl.corpus.shards import examples_of
from offrl.evaluation.figures import figures
from offrl.evaluation.measuring import Measured
from offrl.evaluation.report import disagreements, render_report
from offrl.evaluation.results import summarise
from offrl.evaluation.usefulness import SHOWN, Pooled, usefulness
from offrl.models.card import CARD, SUGGESTIONS, Card
from offrl.pipeline.planning import Plan, Work
from offrl.pipeline.work import ShardWork, cleaning_of, rule_of
from offrl.storage.folder import Folder
from offrl.storage.stage import FORMAT, RUN, read_versioned, write_versioned
from offrl.suggestion.choosing import Calibration
from offrl.suggestion.recurring import recurring_replies

_BROWSED_DIALOGUES = 200
_STOCK_DIALOGUES = 2000
"""Boilerplate is what recurs among this many, so that the word means the same for a large log."""


def _seconds(work: Work) -> float:
    """Time spent working, without Ray's start-up. A data stage may hold more shards than this job uses."""
    facts = work.stage.manifest()
    if not isinstance(work, ShardWork):
        return float(facts["seconds"])
    return float(facts["seconds"] * sum(shard.size for shard in work.inputs) / max(1, facts["timed_dialogues"]))


def _history(plan: Plan, label: str) -> list[dict[str, float]]:
    """Compute counts the method's candidates and its training, and leaves out validation."""
    history, fed = plan.models[label].stage.manifest()["history"], sum(map(_seconds, plan.fed_by.get(label, [])))
    aside = accumulate(point.get("validation_seconds", 0) for point in history)
    return [
        point | {"compute_minutes": (fed + point["seconds"] - less) / 60}
        for point, less in zip(history, aside, strict=True)
    ]


def _suggestions(plan: Plan, methods: dict[str, Measured]) -> tuple[dict[str, Calibration], dict[str, Any]]:
    """Each model's calibration, and how its suggestions fare: on the held-out split if asked, and otherwise on dev."""
    job, calibrations, figures = plan.job, {}, {}
    for label, works in plan.suggesting.items():
        pooled, paper = Pooled.of(examples_of(works.calibration.outputs), job.reward.threshold), None
        calibrations[label] = pooled.calibration()
        if works.held_out:
            pooled = Pooled.of(examples_of(works.held_out.outputs), job.reward.threshold)
            paper = methods[label].clicks_among(SHOWN) if job.evaluate.top_k >= SHOWN else None
        figures[label] = pooled.summary(calibrations[label], paper, (job.evaluate.resamples, job.seed))
        figures[label]["split"] = job.evaluate.split if works.held_out else "dev"
    return calibrations, figures


def _publish_models(plan: Plan, out: Folder, calibrations: dict[str, Calibration]) -> None:
    """The card goes last, so a folder that has one is whole."""
    known = read_versioned(out, RUN).get("models", {})
    reward: dict[str, Any] = {
        "encoder": plan.encoder.name,
        "layer": plan.encoder.layer,
        "baseline": plan.encoder.baseline,
    }
    reward |= {"threshold": plan.job.reward.threshold}
    for label, work in plan.models.items():
        source, target = work.model(), out / "models" / label
        identity, sizes = f"{work.stage.key}/{source.uri.rsplit('/', 1)[1]}", source.sizes()
        del sizes[CARD]
        if known.get(label) != identity or not sizes.items() <= target.sizes().items():
            target.remove("")
            source.copy_to(target, list(sizes))
        card = replace(Card.read(source), reward=reward, cleaning=cleaning_of(plan.job))
        if label in plan.suggesting:
            bank = plan.suggesting[label].bank.stage
            bank.folder.copy_to(target / SUGGESTIONS, list(bank.manifest()["files"]))
            card = replace(card, confidence=asdict(calibrations[label]))
        card.write(target)
        known[label] = identity
        write_versioned(out, RUN, {"models": known})


def publish_results(plan: Plan, out: Folder) -> dict[str, Any]:
    job, rule = plan.job, rule_of(plan.job)
    methods, rankers = (
        {label: Measured.of(examples_of(work.outputs), rule) for label, work in works.items()}
        for works in (plan.evaluated, plan.rankers)
    )
    results = {"format": FORMAT, **summarise(methods, rankers, plan.repeats, job.evaluate.resamples, job.seed)}
    calibrations, results["suggestions"] = _suggestions(plan, methods)
    _publish_models(plan, out, calibrations)
    stock = recurring_replies(e.dialogue for e in islice(examples_of(plan.models[BASE].train), _STOCK_DIALOGUES))
    results["usefulness"] = usefulness(methods, stock, (job.evaluate.resamples, job.seed))
    results["training"] = {label: _history(plan, label) for label in plan.models}
    results["seconds"] = {work.stage.title: _seconds(work) for work in plan.works}
    splits = plan.splits | {f"{name} with candidates": sample for name, sample in plan.samples.items()}
    results["setup"] = {
        "data": {
            name: {"dialogues": s.dialogues, "turns": s.turns, "fingerprint": s.key} for name, s in splits.items()
        },
        "split": job.evaluate.split,
        "top_k": job.evaluate.top_k,
        "ranked": job.evaluate.ranked,
        "model": job.model,
        "encoder": asdict(plan.encoder),
        "threshold": job.reward.threshold,
        "seed": job.seed,
        "versions": {name: version(name) for name in ("offrl", "torch", "transformers")},
    }
    charts = figures(results)
    out.remove("figures")
    for name, svg in charts.items():
        out.write(f"figures/{name}.svg", svg)
    browsed = list(islice(examples_of(plan.evaluated[BASE].inputs), _BROWSED_DIALOGUES))
    examples = disagreements(browsed, {label: methods[label] for label in plan.models})
    out.write("report.html", render_report(results, charts, examples))
    out.write_json("results.json", results)
    return results
