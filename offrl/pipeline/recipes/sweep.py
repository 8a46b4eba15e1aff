"""A sweep runs the job on dev for each combination of values, in folders that share stages, and picks the best."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from offrl.core.config.labels import BASE, BASELINES
from offrl.core.storage.folder import Folder
from offrl.core.storage.stage import RUN, fingerprint
from offrl.evaluation.report.labels import bears_on
from offrl.evaluation.schema import ByMetric, Results
from offrl.evaluation.statistics import holm
from offrl.pipeline.job import Job, Selection
from offrl.pipeline.job_file import sweep_changes, varied

_NOT_CHOSEN = ("reward", "evaluate", "data", "clean", "compute", "seed", "seeds")
"""Sections that change what is measured, or only its luck. The highest figure under them is no better a model."""


@dataclass(frozen=True)
class Point:
    """One combination of a sweep's values, as a job."""

    name: str
    values: tuple[Any, ...]
    job: Job | Selection


def _spelt(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, default=str)


def points_of(job: Job | Selection) -> list[Point]:
    """The sweep's points, each checked as a job so that a wrong key or value fails before any work."""
    if not job.sweep:
        return []
    points: dict[str, Point] = {}
    home = Folder.at(job.out) / "sweep"
    earlier = [(home / name).uri for name in home.children() if (home / name).has(RUN)]
    for changes in sweep_changes(job):
        name = " ".join(f"{key}={_spelt(value)}" for key, value in changes.items())
        readable = re.sub(r"[^A-Za-z0-9.]+", "-", " ".join(map(_spelt, changes.values())))[-40:].strip(".-")
        out = (home / f"{readable}-{fingerprint(name)[:6]}").uri
        reuse = [other for other in dict.fromkeys([job.out, *job.reuse, *earlier, *points]) if other != out]
        own: dict[str, Any] = {"out": out, "reuse": reuse, "sweep": {}, "evaluate.split": "dev"}
        if isinstance(job, Job):
            own |= {
                "suggest.models": [],
                "evaluate.replay": None,
                "evaluate.live": None,
                "seeds": job.seeds and job.seeds[:1],
            }
        points[out] = Point(name, tuple(changes.values()), varied(job, own | changes, f"sweep, with {name}"))
    return list(points.values())


def _rows(results: Results, metric: str) -> dict[str, dict[str, Any]]:
    """A point's methods and rankers on the sweep's metric, which need not be the point's own."""

    def section(entries: dict[str, ByMetric], gaps: dict[str, ByMetric], suffix: str = "") -> dict[str, dict[str, Any]]:
        return {
            label + suffix: {"value": entry[metric], "difference": gaps.get(label, {}).get(metric)}
            for label, entry in entries.items()
            if metric in entry and label not in (*BASELINES, "random", "oracle") and "." not in label
        }

    rows = section(results["methods"], results["differences"])
    if results["verdict"]["metric"] == metric:  # these are means over the seeds
        rows = {label: {"value": results["main"][label], "difference": results["tests"].get(label)} for label in rows}
    return rows | section(results.get("rankers", {}), results.get("ranker_differences", {}), " as a ranker")


def _chosen(keys: list[str], found: Sequence[tuple[Point, Results]]) -> dict[str, Any]:
    """The best model's values of the keys that all methods share, and with those, each method's best of its own."""
    if any(key.split(".")[0] in _NOT_CHOSEN for key in keys):
        return {}
    points = [(dict(zip(keys, point.values, strict=True)), _trained(point.job, results)) for point, results in found]
    shared = [key for key in keys if bears_on(key, "")]
    best = max(points, key=lambda point: max(point[1].values()))[0]
    alike = [point for point in points if all(point[0][key] == best[key] for key in shared)]
    return {
        key: best[key] if key in shared else max(alike, key=lambda point: point[1][key.split(".")[1]])[0][key]
        for key in keys
    }


def _trained(job: Job | Selection, results: Results) -> dict[str, float]:
    labels = [*job.methods, BASE] if isinstance(job, Job) else job.methods
    return {label: results["main"][label]["mean"] for label in labels}


def chosen_job(job: Job | Selection, found: Sequence[tuple[Point, Results]]) -> Job | Selection:
    """The job with the chosen values, which takes its models from the points that trained them."""
    reuse = [*job.reuse, *(point.job.out for point, _ in found)]
    return varied(job, _chosen(list(job.sweep), found) | {"reuse": reuse}, "sweep")


def _once_each(keys: list[str], metric: str, found: Sequence[tuple[Point, Results]]) -> list[dict[str, Any]]:
    """Each point's rows, less those of a model that an earlier point has, or that no key changes."""
    entries = [_rows(results, metric) for _, results in found]
    named = {key.split(".")[1] for key in keys if key.startswith("methods.")}
    same = {label for label, row in entries[0].items() if all(each.get(label) == row for each in entries)} - named
    seen = set()
    kept: list[dict[str, Any]] = [{} for _ in found]
    for (point, _), rows, own in zip(found, entries, kept, strict=True):
        for label, row in rows.items():
            model = (
                label,
                *(_spelt(value) for key, value in zip(keys, point.values, strict=True) if bears_on(key, label)),
            )
            if model not in seen and (label not in same or same == entries[0].keys()):
                own[label] = row
            seen.add(model)
    return kept


def summarise_sweep(job: Job | Selection, metric: str, found: Sequence[tuple[Point, Results]]) -> dict[str, Any]:
    """Tabulates the points, with Holm's correction over all."""
    entries = _once_each(list(job.sweep), metric, found)
    rows = [row for each in entries for row in each.values()]
    adjusted = holm({str(index): row["difference"]["p"] for index, row in enumerate(rows) if row["difference"]})
    for index, row in enumerate(rows):
        row["holm_p"] = adjusted.get(str(index))
    points = [
        {"values": list(map(_spelt, point.values)), "out": point.job.out, "methods": methods}
        for (point, _), methods in zip(found, entries, strict=True)
    ]
    chosen = {key: _spelt(value) for key, value in _chosen(list(job.sweep), found).items()}
    return {"keys": list(job.sweep), "points": points, "chosen": chosen}
