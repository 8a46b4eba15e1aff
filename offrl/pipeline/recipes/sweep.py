"""A sweep runs the job once for each combination of values, in a folder of its own that reuses the others' stages."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from offrl.core.config.labels import BASELINES
from offrl.core.storage.folder import Folder
from offrl.core.storage.stage import RUN, fingerprint
from offrl.evaluation.schema import ByMetric, Results
from offrl.pipeline.job import Job, Selection
from offrl.pipeline.job_file import sweep_changes, varied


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
        own: dict[str, Any] = {"out": out, "reuse": reuse, "sweep": {}}
        if isinstance(job, Job):
            own["suggest.models"] = []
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


def summarise_sweep(job: Job | Selection, metric: str, found: Sequence[tuple[Point, Results]]) -> dict[str, Any]:
    """Tabulates the points, with Holm's correction over all. Labels whose results never change are left out."""
    from offrl.evaluation.statistics import holm

    entries = [_rows(results, metric) for _, results in found]
    named = {key.split(".")[1] for key in job.sweep if key.startswith("methods.")}
    same = {label for label, row in entries[0].items() if all(each.get(label) == row for each in entries)} - named
    if same < entries[0].keys():
        entries = [{label: row for label, row in each.items() if label not in same} for each in entries]
    rows = [row for each in entries for row in each.values()]
    adjusted = holm({str(index): row["difference"]["p"] for index, row in enumerate(rows) if row["difference"]})
    for index, row in enumerate(rows):
        row["holm_p"] = adjusted.get(str(index))
    points = [
        {"values": list(map(_spelt, point.values)), "out": point.job.out, "methods": methods}
        for (point, _), methods in zip(found, entries, strict=True)
    ]
    return {"keys": list(job.sweep), "points": points}
