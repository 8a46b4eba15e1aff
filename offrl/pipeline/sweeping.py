"""A sweep runs the job once for each combination of values, in a folder of its own that reuses the others' stages."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

from offrl.config.job import BASELINES, Job, Selection
from offrl.config.loading import varied
from offrl.storage.folder import Folder
from offrl.storage.stage import RUN, fingerprint


@dataclass(frozen=True)
class Point:
    name: str
    values: tuple[Any, ...]
    job: Job | Selection


def _spelt(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, default=str)


def points_of(job: Job | Selection, look: bool = True) -> list[Point]:
    """Each is checked as a job, so that a wrong key or value fails before any work. `look` finds earlier points."""
    points: dict[str, Point] = {}
    home = Folder.at(job.out) / "sweep"
    earlier = [(home / name).uri for name in home.children() if (home / name).has(RUN)] if job.sweep and look else []
    for values in product(*job.sweep.values()) if job.sweep else ():
        changes = dict(zip(job.sweep, values, strict=True))
        name = " ".join(f"{key}={_spelt(value)}" for key, value in changes.items())
        readable = re.sub(r"[^A-Za-z0-9.]+", "-", " ".join(map(_spelt, values)))[-40:].strip(".-")
        out = (home / f"{readable}-{fingerprint(name)[:6]}").uri
        reuse = [other for other in dict.fromkeys([job.out, *job.reuse, *earlier, *points]) if other != out]
        own: dict[str, Any] = {"out": out, "reuse": reuse, "sweep": {}} | (
            {"suggest.models": []} if isinstance(job, Job) else {}
        )
        points[out] = Point(name, values, varied(job, own | changes, f"sweep, with {name}"))
    return list(points.values())


def _rows(results: dict[str, Any], metric: str) -> dict[str, dict[str, Any]]:
    """A point's methods and rankers on the sweep's metric, which need not be the point's own."""

    def section(entries: str, gaps: str, suffix: str = "") -> dict[str, dict[str, Any]]:
        return {
            label + suffix: {"value": entry[metric], "difference": results[gaps].get(label, {}).get(metric)}
            for label, entry in results.get(entries, {}).items()
            if metric in entry and label not in (*BASELINES, "random", "oracle") and "." not in label
        }

    rows = section("methods", "differences")
    if results["verdict"]["metric"] == metric:  # these are means over the seeds
        rows = {label: {"value": results["main"][label], "difference": results["tests"].get(label)} for label in rows}
    return rows | section("rankers", "ranker_differences", " as a ranker")


def summarise_sweep(job: Job | Selection, metric: str, found: Sequence[tuple[Point, dict[str, Any]]]) -> dict[str, Any]:
    """Holm's correction covers the whole sweep. A label whose result never changes is left out."""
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
