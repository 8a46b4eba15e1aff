"""A sweep runs the job once for each combination of values, in a folder of its own that reuses the others' stages."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

from offrl.config.job import Job, Selection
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


def points_of(job: Job | Selection) -> list[Point]:
    """Each is checked as a job, so that a wrong key or value fails before any work."""
    points: dict[str, Point] = {}
    home = Folder.at(job.out) / "sweep"
    earlier = [(home / name).uri for name in home.children() if (home / name).has(RUN)] if job.sweep else []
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


def summarise_sweep(job: Job | Selection, found: Sequence[tuple[Point, dict[str, Any]]]) -> dict[str, Any]:
    """Holm's correction covers the whole sweep. A label whose result never changes is left out."""
    from offrl.evaluation.statistics import holm

    points = []
    for point, results in found:
        metric, reference = results["verdict"]["metric"], results["verdict"]["reference"]
        methods = {
            label: {"value": results["methods"][label][metric], "difference": results["tests"].get(label)}
            for label in [reference, *results["tests"]]
        }
        points.append({"values": list(map(_spelt, point.values)), "out": point.job.out, "methods": methods})
    entries: list[dict[str, Any]] = [point["methods"] for point in points]  # type: ignore[misc]
    named = {key.split(".")[1] for key in job.sweep if key.startswith("methods.")}
    same = [
        label for label in entries[0] if label not in named and all(e.get(label) == entries[0][label] for e in entries)
    ]
    for methods in entries if len(same) < len(entries[0]) else ():
        for label in same:
            del methods[label]
    rows = dict(enumerate(entry for methods in entries for entry in methods.values()))
    adjusted = holm({str(index): row["difference"]["p"] for index, row in rows.items() if row["difference"]})
    for index, row in rows.items():
        row["holm_p"] = adjusted.get(str(index))
    return {"keys": list(job.sweep), "points": points}
