"""One report over several runs that were scored alike."""

from collections.abc import Sequence
from pathlib import PurePosixPath
from typing import Any

from offrl.core.config.labels import BASELINES
from offrl.core.errors import UserError
from offrl.core.storage.folder import Folder
from offrl.evaluation.report.page import write_report
from offrl.evaluation.report.results import Comparison, summarise
from offrl.evaluation.schema import Results
from offrl.evaluation.turns import RESULTS, Turns, read_run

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


def _check_alike(setups: dict[str, dict[str, Any]]) -> None:
    lead, first = next(iter(setups.items()))
    for name, setup in setups.items():
        for key, fault in _ALIKE.items():
            if setup["scoring"].get(key) != first["scoring"].get(key):
                raise UserError(f"{lead} and {name} were scored {fault}, so their figures cannot be compared.")


def _merged(runs: dict[str, Turns], unlike: set[str], top_k: int) -> Turns:
    """Every run's methods, and the first run's baselines, under labels that start with the run's name."""
    lead = next(iter(runs))
    merged = Turns(runs[lead].about, {}, {})
    for name, turns in runs.items():
        for label, columns in turns.columns.items():
            if name == lead or label not in BASELINES:
                kept = (key for key in columns if key.split("@")[0] not in unlike and _depth(key) <= top_k)
                merged.columns[f"{name}/{label}"] = {key: columns[key] for key in kept}
                merged.replies[f"{name}/{label}"] = turns.replies[label]
    return merged


def _contenders(turns: Turns, reference: str) -> dict[str, list[str]]:
    tried: dict[str, list[str]] = {}
    for label in turns.columns:
        run, _, own_label = label.rpartition("/")
        if label != reference and own_label not in BASELINES:
            tried.setdefault(f"{run}/{own_label.split('.')[0]}", []).append(label)
    return tried


def compare(runs: Sequence[Folder], out: Folder) -> Results:
    """Compares every method with the first run's base model, on the metrics that all runs measured alike."""
    found = dict(zip(_names(runs), map(read_run, runs), strict=True))
    each_run = {name: results for name, (results, _) in found.items()}
    setups = {name: results["setup"] for name, results in each_run.items()}
    _check_alike(setups)
    if _WRITTEN & set(out.children()) and not (out.has(RESULTS) and "runs" in out.read_json(RESULTS)):
        raise UserError(f"{out} holds files that a comparison would overwrite. Choose another --out.")
    scorings = [setup["scoring"] for setup in setups.values()]
    unlike = {key for each in scorings for key in each if any(other.get(key) != each[key] for other in scorings)}
    top_k = min(setup.get("top_k", 1) for setup in setups.values())
    turns = _merged({name: turns for name, (_, turns) in found.items()}, unlike, top_k)

    lead, first = next(iter(each_run.items()))
    reference = f"{lead}/{first['verdict']['reference']}"
    metric = "bertclick" if first["verdict"]["metric"] in unlike else first["verdict"]["metric"]
    setup = first["setup"]
    comparison = Comparison(metric, reference, _contenders(turns, reference), setup["resamples"], setup["seed"])
    results = summarise(turns, comparison)
    results["runs"] = setups
    results["setup"] = setup | {"top_k": top_k}
    results["missing"] = dict.fromkeys(sorted(unlike), "the runs did not all measure it in the same way.")
    results["training"] = {f"{name}/{k}": v for name, each in each_run.items() for k, v in each["training"].items()}
    results["seconds"] = {f"{name}/{k}": v for name, each in each_run.items() for k, v in each["seconds"].items()}
    write_report(out, results, turns)
    return results


def _depth(key: str) -> int:
    return int(key.partition("@")[2] or 1)
