"""What a run must say of a method that fell below the model it started from, or that collapsed."""

from typing import Any

import numpy as np

from offrl.core.config.labels import BASE
from offrl.data.shards import examples_of
from offrl.evaluation.metrics.catalogue import NAMES
from offrl.evaluation.metrics.measuring import Measured
from offrl.evaluation.statistics import Bootstrap, in_words
from offrl.pipeline.recipes.train import TrainPlan
from offrl.pipeline.settings import rule_of
from offrl.training.trainer import COLLAPSED


def dev_check(plan: TrainPlan, metric: str) -> dict[str, Any]:
    """Each method's gain on the dev dialogues that training validates on, and the `remarks` that it calls for."""
    if not plan.on_dev:
        return {"gains": {}, "remarks": {}}
    job = plan.job
    measured = {label: Measured.of(examples_of(stage.outputs), rule_of(job)) for label, stage in plan.on_dev.items()}
    values = {label: each.columns()[metric] for label, each in measured.items()}
    means = {method: np.mean([values[label] for label in labels], 0) for method, labels in plan.repeats.items()}
    bootstrap = Bootstrap(measured[BASE].dialogue_of_turn, job.evaluate.resamples, job.seed)
    gains = bootstrap.differences(means, dict.fromkeys(means, values[BASE]))
    remarks: dict[str, list[str]] = {method: [] for method in plan.repeats}
    for method, labels in plan.repeats.items():
        if gains[method]["mean"] < 0:
            remarks[method].append(
                f"On {bootstrap.dialogues} dev dialogue(s), {method} is worse than the model it started from "
                f"({NAMES[metric]} {in_words(gains[method])})."
            )
        for label in labels:
            last = plan.models[label].history()[-1]
            if last.get(COLLAPSED):
                remarks[method].append(
                    f"{label} collapsed to empty replies in round {last['epoch']}, so an earlier model was kept."
                )
    return {"gains": gains, "remarks": {method: " ".join(each) for method, each in remarks.items() if each}}
