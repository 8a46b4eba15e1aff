"""From finished stages to a run's results."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from importlib.metadata import version
from itertools import accumulate, islice
from typing import Any

import numpy as np

from offrl.config.job import BASE, SELECTOR, Selection
from offrl.corpus.shards import examples_of
from offrl.evaluation.measuring import Measured, main_metric
from offrl.evaluation.metrics import NAMES, Perplexity
from offrl.evaluation.ranking import Groups, as_a_reward
from offrl.evaluation.results import Contest, summarise
from offrl.evaluation.statistics import Bootstrap
from offrl.evaluation.turns import Turns
from offrl.evaluation.usefulness import SHOWN, Pooled, usefulness
from offrl.pipeline.plan import Plan
from offrl.pipeline.publishing import publish_models, publish_selectors
from offrl.pipeline.selecting import TFIDF
from offrl.pipeline.settings import rule_of
from offrl.pipeline.stages import Stages, Work
from offrl.pipeline.work import ShardWork, TrainWork
from offrl.redaction import redacted
from offrl.rewards.bleurt import Bleurt
from offrl.selection.groups import CHANCE, CUT, READ, WHOLE
from offrl.storage.stage import FORMAT, fingerprint
from offrl.suggestion.choosing import Calibration
from offrl.suggestion.recurring import recurring_replies

_STOCK_DIALOGUES = 2000
"""Boilerplate is what recurs among this many, so that the word means the same for a large log."""


def _seconds(work: Work) -> float:
    """Time spent working, without Ray's start-up. A data stage may hold more shards than this job uses."""
    facts = work.stage.manifest()
    if not isinstance(work, ShardWork):
        return float(facts["seconds"])
    return float(facts["seconds"] * sum(shard.size for shard in work.inputs) / max(1, facts["timed_dialogues"]))


def _history(work: TrainWork, fed_by: Sequence[ShardWork] = ()) -> list[dict[str, float]]:
    """Compute counts the method's candidates and its training, and leaves out validation."""
    history, fed = work.stage.manifest()["history"], sum(map(_seconds, fed_by))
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


def _common(plan: Stages, turns: Turns, contest: Contest) -> dict[str, Any]:
    job, splits = plan.job, plan.splits | {f"{name} with candidates": sample for name, sample in plan.samples.items()}
    setup = {
        "source": redacted(job.data.path or str(job.data.name)),
        "data": {
            name: {"dialogues": s.dialogues, "turns": s.turns, "fingerprint": s.key} for name, s in splits.items()
        },
        "split": job.evaluate.split,
        "turns": len(turns.about["dialogue"]),
        "dialogues": len(set(turns.about["dialogue"])),
        "model": job.model,
        "models": {key.removesuffix(".model").removeprefix("reward."): name for key, name in plan.sources.items()},
        "scoring": {"examples": turns.key},
        "resamples": contest.resamples,
        "seed": job.seed,
        "versions": {name: version(name) for name in ("offrl", "torch", "transformers")},
    }
    seconds = {work.stage.title: _seconds(work) for work in plan.works}
    return {"format": FORMAT, **summarise(turns, contest), "seconds": seconds, "setup": setup}


def _rankers(plan: Plan, turns: Turns, bootstrap: Bootstrap) -> dict[str, Any]:
    rule, greedy = rule_of(plan.job), turns.columns[BASE]
    rankers = {label: Measured.of(examples_of(work.outputs), rule) for label, work in plan.rankers.items()}
    picks = {label: measured.picked() for label, measured in rankers.items()}
    picks |= next(iter(rankers.values())).reference_picks() if rankers else {}
    found: dict[str, Any] = {
        "rankers": {label: bootstrap.intervals(columns) for label, columns in picks.items()},
        "ranker_differences": {label: bootstrap.differences(columns, greedy) for label, columns in picks.items()},
    }
    if judged := rankers.get(SELECTOR):
        found[SELECTOR] = as_a_reward(judged.measure(CHANCE).ravel(), judged.scores["bertclick"].ravel())
        empty, cut = turns.about["context_words"].count(0), int(judged.measure(CUT).sum())
        found["counts"] = {"turns that the selector judged with no context": empty, "candidates that it cut": cut}
    return found


def _of_generation(plan: Plan) -> tuple[dict[str, Any], Turns]:
    job, rule, resampling = plan.job, rule_of(plan.job), (plan.job.evaluate.resamples, plan.job.seed)
    methods = {label: Measured.of(examples_of(work.outputs), rule) for label, work in plan.evaluated.items()}
    dialogues = enumerate(example.dialogue for example in examples_of(plan.evaluated[BASE].inputs))
    turns = Turns(
        Turns.describe((number, dialogue, turn) for number, dialogue in dialogues for turn in dialogue.agent_turns),
        {label: measured.columns() for label, measured in methods.items()},
        {label: measured.replies for label, measured in methods.items()},
    )
    contest = Contest(main_metric(rule), BASE, plan.repeats, *resampling)
    results = _common(plan, turns, contest) | _rankers(plan, turns, contest.bootstrap(turns))
    calibrations, results["suggestions"] = _suggestions(plan, methods)
    stock = recurring_replies(e.dialogue for e in islice(examples_of(plan.models[BASE].train), _STOCK_DIALOGUES))
    results |= {"usefulness": usefulness(methods, stock, resampling), "missing": plan.missing}
    results |= {"tracking": plan.tracking.results(*resampling)} if plan.tracking else {}
    results["training"] = {label: _history(work, plan.fed_by.get(label, [])) for label, work in plan.models.items()}
    setup, threshold = results["setup"], job.reward.threshold
    setup |= {"top_k": job.evaluate.top_k, "ranked": job.evaluate.ranked, "threshold": threshold}
    setup["encoder"] = asdict(plan.encoder)
    setup["models"] |= {judge.name: judge.source for judge in plan.metrics if isinstance(judge, Perplexity | Bleurt)}
    known = {name: value for name, value in plan.versions.items() if name in (*turns.columns[BASE], "encoder")}
    known |= (
        {"reward": [rule.terms, [plan.versions[j.name] for j in plan.judges]]} if contest.metric == "reward" else {}
    )
    setup["scoring"] |= {name: fingerprint(value) for name, value in known.items()} | {"threshold": threshold}
    publish_models(plan, calibrations, results)
    return results, turns


def _of_selection(plan: Stages, job: Selection, read: Counter[str]) -> tuple[dict[str, Any], Turns]:
    groups = {label: Groups.of(examples_of(work.outputs)) for label, work in plan.evaluated.items()}
    lead = next(iter(job.methods))
    first = groups[lead].checked(f"The {job.evaluate.split} split")
    columns = {label: each.columns() for label, each in groups.items()}
    turns = Turns(Turns.describe(first.turns), columns, {label: each.picks() for label, each in groups.items()})
    contest = Contest("r10_1", TFIDF, {label: [label] for label in job.methods}, job.evaluate.resamples, job.seed)
    results, bootstrap = _common(plan, turns, contest), contest.bootstrap(turns)
    results["lengths"], long = {}, first.of_positives(WHOLE) > job.length
    for name, inside in {"short": ~long, "long": long}.items():
        own = {
            label: {k: np.where(inside, v, np.nan) for k, v in c.items() if k in NAMES} for label, c in columns.items()
        }
        results["lengths"][name] = {
            "groups": int(inside.sum()),
            "methods": {label: bootstrap.intervals(each) for label, each in own.items()},
            "against": lead,
            "differences": {label: bootstrap.differences(c, own[lead]) for label, c in own.items() if label != lead},
        }
    results["cost"] = {
        label: {"tokens": float(groups[label].of_all(READ).mean()), "training_minutes": _seconds(work) / 60}
        for label, work in plan.models.items()
    }
    sizes = Counter(f"groups of {len(group)} ranked" for group in first.candidates)
    cut = {f"responses cut by {label}": int(groups[label].of_all(CUT).sum()) for label in job.methods}
    dropped = {name: count for name, count in read.items() if name.endswith("dropped")}
    results["counts"] = {
        name: count for name, count in (sizes | first.dropped | Counter(cut | dropped)).items() if count
    }
    results["training"] = {label: _history(work) for label, work in plan.models.items()}
    results["setup"]["scoring"]["examples"] = fingerprint(turns.key, [[c.text for c in g] for g in first.candidates])
    publish_selectors(plan, job, results)
    return results, turns


def gather_results(plan: Stages, read: Counter[str]) -> tuple[dict[str, Any], Turns]:
    """It also fills the run's `models`. `read` holds what the reading counted."""
    if isinstance(plan.job, Selection):
        return _of_selection(plan, plan.job, read)
    assert isinstance(plan, Plan)
    return _of_generation(plan)
