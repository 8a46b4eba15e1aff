"""From a finished plan to its results, its report and its exported models."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import partial
from importlib.metadata import version
from itertools import accumulate, islice
from typing import Any

from offrl.core.config.labels import BASE, LIVE, NGRAM, PROMPTED
from offrl.core.redaction import redacted
from offrl.core.storage.folder import Folder
from offrl.core.storage.stage import fingerprint, read_versioned
from offrl.data.shards import Shard, examples_of
from offrl.data.text.words import ENGLISH
from offrl.evaluation.metrics.health import CandidateHealth, english_only
from offrl.evaluation.metrics.macros import macro_results
from offrl.evaluation.metrics.measuring import Measured
from offrl.evaluation.metrics.outcomes import CAVEAT, outcome_results
from offrl.evaluation.metrics.usefulness import typing_results
from offrl.evaluation.online.replay import learnt_conversations, read_draws, replay
from offrl.evaluation.report.page import write_report
from offrl.evaluation.schema import Results
from offrl.evaluation.turns import Turns
from offrl.pipeline.dev_check import dev_check
from offrl.pipeline.job import Job
from offrl.pipeline.recipes.select import SelectPlan
from offrl.pipeline.recipes.train import TrainPlan
from offrl.pipeline.results import (
    HeldOutReplies,
    SuggestionPools,
    reply_results,
    selection_results,
    tracking_results,
)
from offrl.pipeline.settings import rule_of
from offrl.pipeline.stages.call import CallStage
from offrl.pipeline.stages.export import export_models, export_selectors
from offrl.pipeline.stages.ingest import Data
from offrl.pipeline.stages.map import MapStage
from offrl.pipeline.stages.privacy import LEAKS
from offrl.pipeline.stages.train import TrainStage
from offrl.suggest.macros.ranker import MacroRanker
from offrl.suggest.suggester import Suggester

_COUNTED_DIALOGUES = 50_000
"""For the macros' baseline, which holds them in memory."""
_LEAKS = "Leak check of %s: at %d training turns with their rare words hidden, it wrote one at %d; the guard passed %d"


def report(plan: TrainPlan | SelectPlan, data: Data) -> tuple[Results, Callable[[Results], None]]:
    """Exports the models. Returns the results, and a function that writes them as the run's report."""
    results, turns = _of_selection(plan, data) if isinstance(plan, SelectPlan) else _of_training(plan, data)
    return results, partial(write_report, Folder.at(plan.job.out), turns=turns)


def _outputs(stages: dict[str, MapStage]) -> dict[str, list[Shard]]:
    return {label: stage.outputs for label, stage in stages.items()}


def _history(model: TrainStage, candidates: Sequence[MapStage] = ()) -> list[dict[str, float]]:
    """Compute counts the method's candidates and its training, and leaves out validation."""
    history = model.history()
    before = sum(stage.seconds() for stage in candidates)
    validating = accumulate(point.get("validation_seconds", 0) for point in history)
    return [
        point | {"compute_minutes": (before + point["seconds"] - aside) / 60}
        for point, aside in zip(history, validating, strict=True)
    ]


def _setup(plan: TrainPlan | SelectPlan, data: Data, turns: Turns) -> dict[str, Any]:
    job = plan.job
    splits = data.splits | {f"{name} with candidates": sample for name, sample in data.samples.items()}
    return {
        "source": redacted(job.data.place),
        "data": {
            name: {"dialogues": s.dialogues, "turns": s.turns, "fingerprint": s.key} for name, s in splits.items()
        },
        "split": job.evaluate.split,
        "turns": len(turns.about["dialogue"]),
        "dialogues": len(set(turns.about["dialogue"])),
        "model": job.model,
        "models": {key.removesuffix(".model").removeprefix("reward."): name for key, name in plan.pretrained.items()},
        "scoring": {"examples": turns.key},
        "resamples": job.evaluate.resamples,
        "seed": job.seed,
        "versions": {name: version(name) for name in ("offrl", "torch", "transformers")},
    }


def _scoring_versions(plan: TrainPlan, turns: Turns) -> dict[str, str]:
    """What two runs must share for a metric to be compared."""
    scoring = plan.scoring
    known = {name: value for name, value in scoring.versions.items() if name in (*turns.columns[BASE], "encoder")}
    if "reward" in turns.columns[BASE]:
        known["reward"] = [rule_of(plan.job).terms, [scoring.versions[reward.name] for reward in scoring.rewards]]
    return {name: fingerprint(value) for name, value in known.items()}


def _of_macros(job: Job, stage: CallStage, data: Data) -> dict[str, Any]:

    with stage.store.folder.on_disk() as path:
        ranker = MacroRanker.load(path)
    train, held_out = (examples_of(data.shards_with_fields(split)) for split in ("train", job.evaluate.split))
    return macro_results(
        ranker, data.macros, islice(train, _COUNTED_DIALOGUES), held_out, (job.evaluate.resamples, job.seed)
    )


def _measured(job: Job, stages: dict[str, MapStage]) -> dict[str, Measured]:
    return {label: Measured.of(examples_of(stage.outputs), rule_of(job)) for label, stage in stages.items()}


def _replayed(plan: TrainPlan, log: str) -> dict[str, Any]:
    """Compares each exported model with the live one, on the conversations that none of them learnt from."""
    options = {"retriever": plan.job.grounding.retriever, "device": "cpu" if plan.job.compute.gpus == 0 else "auto"}
    models = Folder.at(plan.job.out) / "models"
    logged = read_draws(log, learnt=learnt_conversations(models / BASE) or ())
    return {label: replay(logged, Suggester((models / label).uri, **options)) for label in plan.repeats or [BASE]}


def _of_training(plan: TrainPlan, data: Data) -> tuple[Results, Turns]:
    job = plan.job
    pools = {
        label: SuggestionPools(stages.calibration.outputs, stages.held_out.outputs if stages.held_out else None)
        for label, stages in plan.suggestions.items()
    }
    held_out = HeldOutReplies(_outputs(plan.evaluated), _outputs(plan.ranked), pools, plan.repeats)
    results, turns, calibrations = reply_results(job, rule_of(job), held_out, data.shards("train"))
    if plan.tracking:
        tracked = _outputs(plan.tracking.tracked)
        results["tracking"] = tracking_results(tracked, plan.tracking.slots, job.evaluate.resamples, job.seed)
    for candidates in dict.fromkeys(model.candidates for model in plan.models.values() if model.candidates):
        results["warnings"] += CandidateHealth.of(candidates.outputs, job.reward.threshold).warnings()
    results["warnings"] += [warning for model in plan.models.values() for warning in model.warnings()]
    results["warnings"] += plan.scoring.warnings()
    if data.language != ENGLISH:
        results["warnings"].append(english_only(data.language))
    if plan.macros:
        results["macros"] = _of_macros(plan.job, plan.macros, data)
    resampling = job.evaluate.resamples, job.seed
    if plan.typing:
        results["typing"] = typing_results(_measured(job, plan.typing), NGRAM, resampling)
    if plan.outcomes and data.outcome_scale:
        train = examples_of(data.shards_with_fields("train"))
        valued = list(examples_of(plan.outcomes.held_out.outputs))
        results["outcomes"] = outcome_results(
            data.outcome_scale, train, valued, _measured(job, plan.valued), resampling
        )
        results["warnings"].append(CAVEAT)
    results["leaks"] = {}
    for label, stages in plan.suggestions.items():
        counts = results["leaks"][label] = read_versioned(stages.leaks.store.folder, LEAKS)["counts"]
        logging.getLogger(__name__).info(_LEAKS, label, counts["turns"], counts["written"], counts["shown"])
        if counts["shown"]:
            results["warnings"].append(f"{label} showed a rare word from its training chats. See the leak check.")
    results["dev"] = dev_check(plan, results["verdict"]["metric"])
    results["verdict"]["text"] = " ".join([results["verdict"]["text"], *results["dev"]["remarks"].values()])
    results["samples"] = {label: found for label in plan.repeats if (found := plan.models[label].last_samples())}
    results["missing"] = plan.scoring.missing
    results["seconds"] = {stage.title: stage.seconds() for stage in plan.graph.stages}
    results["training"] = {label: _history(model, model.candidate_stages()) for label, model in plan.models.items()}
    setup = _setup(plan, data, turns)
    setup |= {"top_k": job.evaluate.top_k, "ranked": job.evaluate.ranked, "threshold": job.reward.threshold}
    setup["kinds"] = {label: model.spec.kind for label, model in plan.models.items()}
    setup["kinds"] |= dict.fromkeys(job.prompted, PROMPTED)
    if job.evaluate.live:
        setup["kinds"][LIVE] = LIVE
        setup["models"][LIVE] = job.evaluate.live
    setup["models"] |= {label: writer.model for label, writer in job.prompted.items()}
    if plan.scoring.any_encoder:
        setup["encoder"] = asdict(plan.scoring.any_encoder)
    setup["models"] |= plan.scoring.metric_models()
    setup["scoring"] |= _scoring_versions(plan, turns) | {"threshold": job.reward.threshold}
    results["setup"] = setup
    export_models(plan, data, calibrations, results)
    if job.evaluate.replay:
        results["replay"] = _replayed(plan, job.evaluate.replay)
    return results, turns


def _of_selection(plan: SelectPlan, data: Data) -> tuple[Results, Turns]:
    minutes = {label: model.seconds() / 60 for label, model in plan.models.items()}
    results, turns, groups_key = selection_results(plan.job, _outputs(plan.evaluated), minutes, data.counts)
    results["seconds"] = {stage.title: stage.seconds() for stage in plan.graph.stages}
    results["training"] = {label: _history(model) for label, model in plan.models.items()}
    results["setup"] = _setup(plan, data, turns) | {"scoring": {"examples": groups_key}}
    export_selectors(plan, data, results)
    return results, turns
