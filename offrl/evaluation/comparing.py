"""One report over several runs that were scored alike."""

from collections.abc import Sequence
from pathlib import PurePosixPath
from typing import Any

from offrl.config.job import BASELINES
from offrl.errors import UserError
from offrl.evaluation.report import write_report
from offrl.evaluation.results import Contest, summarise
from offrl.evaluation.turns import RESULTS, Turns, read_run
from offrl.storage.folder import Folder
from offrl.storage.stage import FORMAT

_ALIKE = {
    "examples": "on different examples",
    "encoder": "by different encoders",
    "threshold": "with different click thresholds",
}
_WRITTEN = {RESULTS, "report.html", "figures", "tables"}


def _names(runs: Sequence[Folder]) -> list[str]:
    """The shortest endings of their paths that tell them apart."""
    paths = [PurePosixPath(run.uri).parts for run in runs]
    if len(set(paths)) < len(paths):
        raise UserError("The same run is given twice.")
    depths = range(1, max(map(len, paths)) + 1)
    depth = next(depth for depth in depths if len({path[-depth:] for path in paths}) == len(paths))
    return ["/".join(path[-depth:]) for path in paths]


def compare(runs: Sequence[Folder], out: Folder) -> dict[str, Any]:
    """Every method is compared with the first run's base model. A metric counts only if all runs measured it alike."""
    found = dict(zip(_names(runs), map(read_run, runs), strict=True))
    (lead, (first, about)), setups = next(iter(found.items())), {name: each[0]["setup"] for name, each in found.items()}
    for name, setup in setups.items():
        for key, fault in _ALIKE.items():
            if setup["scoring"].get(key) != first["setup"]["scoring"].get(key):
                raise UserError(f"{lead} and {name} were scored {fault}, so their figures cannot be compared.")
    if _WRITTEN & set(out.children()) and not (out.has(RESULTS) and "runs" in out.read_json(RESULTS)):
        raise UserError(f"{out} holds files that a comparison would overwrite. Choose another --out.")
    scorings = [setup["scoring"] for setup in setups.values()]
    unlike = {key for each in scorings for key in each if any(other.get(key) != each[key] for other in scorings)}
    top_k, turns = min(setup.get("top_k", 1) for setup in setups.values()), Turns(about.about, {}, {})
    for name, (_, own) in found.items():
        for label in (label for label in own.columns if name == lead or label not in BASELINES):
            kept = (key for key in own.columns[label] if key.split("@")[0] not in unlike and _depth(key) <= top_k)
            turns.columns[f"{name}/{label}"] = {key: own.columns[label][key] for key in kept}
            turns.replies[f"{name}/{label}"] = own.replies[label]
    reference, tried = f"{lead}/{first['verdict']['reference']}", dict[str, list[str]]()
    for label in (label for label in turns.columns if label != reference and label.rsplit("/", 1)[1] not in BASELINES):
        run, _, own_label = label.rpartition("/")
        tried.setdefault(f"{run}/{own_label.split('.')[0]}", []).append(label)
    metric = "bertclick" if first["verdict"]["metric"] in unlike else first["verdict"]["metric"]
    contest = Contest(metric, reference, tried, first["setup"]["resamples"], first["setup"]["seed"])
    results = {
        "format": FORMAT,
        **summarise(turns, contest),
        "runs": setups,
        "setup": first["setup"] | {"top_k": top_k},
    }
    results["missing"] = dict.fromkeys(sorted(unlike), "the runs did not all measure it in the same way.")
    for key in ("training", "seconds"):
        results[key] = {f"{name}/{part}": v for name, (each, _) in found.items() for part, v in each[key].items()}
    write_report(out, results, turns)
    return results


def _depth(key: str) -> int:
    return int(key.partition("@")[2] or 1)
