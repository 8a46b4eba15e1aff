"""What a reader gets: results.json, one HTML file that needs no network, and its tables and charts as files."""

import base64
import hashlib
from collections.abc import Callable, Sequence
from importlib.resources import files
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

from offrl.core.storage.folder import Folder
from offrl.evaluation.metrics.catalogue import NAMES
from offrl.evaluation.report import figures, tables, team_tables
from offrl.evaluation.report.figures import Chart
from offrl.evaluation.report.labels import meanings
from offrl.evaluation.schema import Results
from offrl.evaluation.table import Table
from offrl.evaluation.turns import RESULTS, Turns

_EXAMPLES = 20_000
"""The most turns that the page can search."""
_CONTEXT_MESSAGES = 4
_YES_OR_NO = ("bertclick", "strict_click", "r10_1")
_SECTIONS: Sequence[Callable[[Results], Sequence[Table | Chart]]] = (
    tables.methods,
    tables.lengths,
    tables.by_length,
    tables.tests,
    tables.seeds,
    tables.strict,
    figures.top_k,
    figures.histograms,
    tables.rankers,
    tables.selector,
    figures.learning,
    tables.samples,
    tables.search,
    figures.sweep,
    tables.sweep,
    tables.slices,
    tables.tracking,
    team_tables.savings,
    team_tables.as_served,
    team_tables.leaks,
    team_tables.typing,
    team_tables.macros,
    team_tables.outcomes,
    team_tables.favoured,
    team_tables.replays,
    tables.pairs,
    tables.variety,
    tables.cost,
)


def _disagreements(turns: Turns, labels: list[str], metric: str) -> tuple[list[dict[str, Any]], int]:
    """The turns at which `labels` differ on the metric, and their number. A lone model's are all listed."""
    columns = {label: turns.columns[label] for label in labels}
    scores = np.nan_to_num(np.array([each[metric] for each in columns.values()]))
    differing = np.flatnonzero(np.ptp(scores, axis=0))
    found = differing if len(differing) else np.arange(scores.shape[1])
    is_right = scores == 1 if metric in _YES_OR_NO else scores == scores.max(0)

    def reply(label: str, index: int) -> dict[str, Any]:
        known = {name: values[index] for name, values in columns[label].items()}
        hit = bool(is_right[labels.index(label), index])
        note = "right" if hit else ""
        if metric not in _YES_OR_NO:
            note = f"{NAMES[metric]} {known[metric]:.2f}"
        elif "bertscore" in known:
            note = f"BERTScore {known['bertscore']:.2f}" + (", a click" if hit else "")
        if known.get("bertclick") and not known.get("strict_click", 1):
            note += ", contradicts"
        return {"label": label, "text": turns.replies[label][index], "hit": hit, "note": note}

    return [
        {
            "context": turns.context(index)[-_CONTEXT_MESSAGES:],
            "gold": turns.about["gold"][index],
            "replies": [reply(label, index) for label in labels],
        }
        for index in found[:: -(-len(found) // _EXAMPLES) or 1]
    ], len(differing)


def _encoded(content: bytes) -> str:
    return base64.b64encode(content).decode()


def write_report(out: Folder, results: Results, turns: Turns) -> None:
    """Writes the report. results.json goes last, so a folder that has it has the rest."""
    sections = [section for build in _SECTIONS for section in build(results)]
    for folder in ("figures", "tables"):
        out.remove(folder)
    for section in sections:
        if isinstance(section, Table):
            named = {f"tables/{name}": text for name, text in section.files().items()}
        else:
            named = {f"figures/{name}.svg": svg for name, svg in section.panels.items()}
        for name, text in named.items():
            out.write(name, text)
    labels = [results["verdict"]["reference"], *results["tests"]]
    examples, disagreeing = _disagreements(turns, labels, results["verdict"]["metric"])
    script = files(__package__).joinpath("report.js").read_bytes()
    pages = Environment(
        loader=PackageLoader("offrl.evaluation.report", "."), autoescape=True, undefined=StrictUndefined
    )
    pages.filters["base64"] = lambda text: _encoded(text.encode())
    page = pages.get_template("report.html").render(
        results=results,
        names=NAMES,
        meanings=meanings(results),
        sections=sections,
        labels=labels,
        examples=examples,
        disagreeing=disagreeing,
        script=script.decode(),
        script_hash=_encoded(hashlib.sha256(script).digest()),
    )
    turns.write(out)
    out.write("report.html", page)
    out.write_json(RESULTS, results)
