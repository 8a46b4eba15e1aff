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
from offrl.models.card import CARD, Card
from offrl.pipeline.planning import Plan
from offrl.pipeline.work import ShardWork, TrainWork, cleaning_of, rule_of
from offrl.storage.folder import Folder
from offrl.storage.stage import FORMAT, RUN, read_versioned, write_versioned

_BROWSED_DIALOGUES = 200


def _seconds(work: TrainWork | ShardWork) -> float:
    """Time spent working, without Ray's start-up. A data stage may hold more shards than this job uses."""
    facts = work.stage.manifest()
    if isinstance(work, TrainWork):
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


def _publish_models(plan: Plan, out: Folder) -> None:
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
        replace(Card.read(source), reward=reward, cleaning=cleaning_of(plan.job)).write(target)
        known[label] = identity
        write_versioned(out, RUN, {"models": known})


def publish_results(plan: Plan, out: Folder) -> dict[str, Any]:
    job, rule = plan.job, rule_of(plan.job)
    _publish_models(plan, out)
    methods, rankers = (
        {label: Measured.of(examples_of(work.outputs), rule) for label, work in works.items()}
        for works in (plan.evaluated, plan.rankers)
    )
    results = {"format": FORMAT, **summarise(methods, rankers, plan.repeats, job.evaluate.resamples, job.seed)}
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
