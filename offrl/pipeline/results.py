"""From the shards that a job's last stages wrote to its results."""

from collections import Counter
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np

from offrl.core.config.labels import BASE, BASELINES, EMPTY_STATE, LIVE, REAL_DIALOGUES, SELECTOR, TFIDF
from offrl.core.storage.stage import fingerprint
from offrl.data.bank import ReplyBank
from offrl.data.dialogue import CHANCE, by_conversation
from offrl.data.shards import Shard, examples_of
from offrl.evaluation.metrics.catalogue import NAMES
from offrl.evaluation.metrics.health import few_clicks
from offrl.evaluation.metrics.measuring import Measured, main_metric
from offrl.evaluation.metrics.ranking import Groups, as_a_reward
from offrl.evaluation.metrics.usefulness import SHOWN, Pooled, usefulness
from offrl.evaluation.report.results import Comparison, summarise
from offrl.evaluation.schema import Results
from offrl.evaluation.statistics import Bootstrap, MetricColumns
from offrl.evaluation.turns import Turns
from offrl.pipeline.job import Job, Selection
from offrl.rewards.rule import RewardRule
from offrl.suggest.calibration import Calibration
from offrl.training.selector.groups import CUT, READ, WHOLE
from offrl.training.tracker.slots import Slot, joint_goal, states_of

_STOCK_DIALOGUES = 2000
"""Boilerplate is what recurs among this many, so that the word means the same for a large log."""
ByLabel = dict[str, list[Shard]]


@dataclass(frozen=True)
class SuggestionPools:
    """A model's scored pools of suggestions: on dev to calibrate, and on the held-out split if the job asks."""

    calibration: list[Shard]
    held_out: list[Shard] | None


@dataclass(frozen=True)
class HeldOutReplies:
    """All that the main job has scored, by label."""

    evaluated: ByLabel
    ranked: ByLabel
    suggestions: dict[str, SuggestionPools]
    repeats: dict[str, list[str]]
    """For each method, its label under each seed."""


def reply_results(
    job: Job, rule: RewardRule, replies: HeldOutReplies, train: list[Shard]
) -> tuple[Results, Turns, dict[str, Calibration]]:
    """Returns the results, each held-out turn, and the calibration of each model's confidences."""
    resampling = job.evaluate.resamples, job.seed
    methods = {label: Measured.of(examples_of(shards), rule) for label, shards in replies.evaluated.items()}
    held_out = by_conversation(examples_of([shard.only() for shard in replies.evaluated[BASE]]))
    turns = Turns(
        Turns.describe((number, e.dialogue, turn) for number, e in held_out for turn in e.dialogue.agent_turns),
        {label: measured.columns() for label, measured in methods.items()},
        {label: measured.replies for label, measured in methods.items()},
    )
    reference, tried = (LIVE, replies.repeats | {BASE: [BASE]}) if job.evaluate.live else (BASE, replies.repeats)
    comparison = Comparison(main_metric(rule, bool(job.reward.encoder)), reference, tried, *resampling)
    results = summarise(turns, comparison)
    rankers = {label: Measured.of(examples_of(shards), rule) for label, shards in replies.ranked.items()}
    results.update(_ranker_results(rankers, turns, comparison.bootstrap(turns)))

    if comparison.metric in ("bertclick", "strict_click"):
        most = max(int(methods[label].clicks_among(1).sum()) for label in methods if label not in BASELINES)
        results["warnings"] += few_clicks(most, "The best model", "the comparison says little")

    calibrations = {}
    results["suggestions"] = {}
    for label, pools in replies.suggestions.items():
        calibrations[label], results["suggestions"][label] = _suggestion_results(job, pools, methods[label])
        clicks = results["suggestions"][label]["calibration_clicks"]
        results["warnings"] += few_clicks(clicks, f"On dev, {label}'s suggestions", "their confidences mean little")
    if job.reward.encoder:
        stock = ReplyBank(example.dialogue for example in islice(examples_of(train), _STOCK_DIALOGUES)).recurring
        results["usefulness"] = usefulness(methods, stock, resampling)
    return results, turns, calibrations


def _ranker_results(rankers: dict[str, Measured], turns: Turns, bootstrap: Bootstrap) -> Results:
    picks = {label: measured.picked() for label, measured in rankers.items()}
    if rankers:
        picks |= next(iter(rankers.values())).reference_picks()
    greedy = turns.columns[BASE]
    results = Results(
        rankers={label: bootstrap.intervals(columns) for label, columns in picks.items()},
        ranker_differences={label: bootstrap.differences(columns, greedy) for label, columns in picks.items()},
    )
    if SELECTOR in rankers:
        selected = rankers[SELECTOR]
        results["selector"] = as_a_reward(selected.measure(CHANCE).ravel(), selected.scores["bertclick"].ravel())
        results["counts"] = {
            "turns that the selector judged with no context": turns.about["context_words"].count(0),
            "candidates that it cut": int(selected.measure(CUT).sum()),
        }
    return results


def _suggestion_results(job: Job, pools: SuggestionPools, replies: Measured) -> tuple[Calibration, dict[str, Any]]:
    """A model's calibration, and how its suggestions fare: on the held-out split if asked, and otherwise on dev."""
    pooled = Pooled.of(examples_of(pools.calibration), job.reward.threshold)
    calibration = pooled.calibration()
    clicks = pooled.clicks
    beam_clicks = None
    if pools.held_out:
        pooled = Pooled.of(examples_of(pools.held_out), job.reward.threshold)
        beam_clicks = replies.clicks_among(SHOWN) if job.evaluate.top_k >= SHOWN else None
    summary = pooled.summary(calibration, beam_clicks, (job.evaluate.resamples, job.seed))
    return calibration, summary | {
        "split": job.evaluate.split if pools.held_out else "dev",
        "calibration_clicks": clicks,
    }


def tracking_results(tracked: ByLabel, slots: tuple[Slot, ...], resamples: int, seed: int) -> dict[str, Any]:
    examples = {label: list(examples_of(shards)) for label, shards in tracked.items()}
    turns = [
        (n, states_of(e.dialogue)[c.turn]) for n, e in by_conversation(examples[REAL_DIALOGUES]) for c in e.candidates
    ]
    rows = {label: [c.measures for e in each for c in e.candidates] for label, each in examples.items()}
    rows[EMPTY_STATE] = [joint_goal({}, gold, slots) for _, gold in turns]
    columns = {label: {key: np.array([row[key] for row in each]) for key in each[0]} for label, each in rows.items()}
    bootstrap = Bootstrap([number for number, _ in turns], resamples, seed)

    def against(reference: str) -> dict[str, Any]:
        if reference not in columns:
            return {}
        others = (label for label in columns if label != reference)
        return {label: bootstrap.differences(columns[label], columns[reference]) for label in others}

    return {
        "turns": len(turns),
        "dialogues": bootstrap.dialogues,
        "methods": {label: bootstrap.intervals(each) for label, each in columns.items()},
        "differences": against(EMPTY_STATE),
        "differences_from_tf": against(BASE),
    }


def selection_results(
    job: Selection, evaluated: ByLabel, training_minutes: dict[str, float], read: Counter[str]
) -> tuple[Results, Turns, str]:
    """`read` holds what the reading counted. Also returns each held-out turn, and a fingerprint of the groups."""
    groups = {label: Groups.of(examples_of(shards)) for label, shards in evaluated.items()}
    lead = next(iter(job.methods))
    first = groups[lead].checked(f"The {job.evaluate.split} split")
    columns = {label: each.columns() for label, each in groups.items()}
    turns = Turns(Turns.describe(first.turns), columns, {label: each.picks() for label, each in groups.items()})
    comparison = Comparison("r10_1", TFIDF, {label: [label] for label in job.methods}, job.evaluate.resamples, job.seed)
    results = summarise(turns, comparison)

    is_long = first.of_positives(WHOLE) > job.length
    bootstrap = comparison.bootstrap(turns)
    results["lengths"] = {
        "short": _among(~is_long, columns, lead, bootstrap),
        "long": _among(is_long, columns, lead, bootstrap),
    }
    results["cost"] = {
        label: {"tokens": float(groups[label].of_all(READ).mean()), "training_minutes": minutes}
        for label, minutes in training_minutes.items()
    }
    counts = Counter(f"groups of {len(group)} ranked" for group in first.candidates) + first.dropped
    counts.update({f"responses cut by {label}": int(groups[label].of_all(CUT).sum()) for label in job.methods})
    counts.update({name: count for name, count in read.items() if name.endswith("dropped")})
    results["counts"] = {name: count for name, count in counts.items() if count}
    return results, turns, fingerprint(turns.key, [[c.text for c in group] for group in first.candidates])


def _among(chosen: Any, columns: dict[str, MetricColumns], lead: str, bootstrap: Bootstrap) -> dict[str, Any]:
    own = {
        label: {name: np.where(chosen, values, np.nan) for name, values in each.items() if name in NAMES}
        for label, each in columns.items()
    }
    return {
        "groups": int(chosen.sum()),
        "methods": {label: bootstrap.intervals(each) for label, each in own.items()},
        "against": lead,
        "differences": {label: bootstrap.differences(each, own[lead]) for label, each in own.items() if label != lead},
    }
