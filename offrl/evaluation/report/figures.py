"""The report's charts, as SVG. Each function gives none where the results hold nothing for it."""

import io
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from offrl.evaluation.metrics.catalogue import NAMES
from offrl.evaluation.schema import Results

Lines = dict[str, tuple[Sequence[Any], Sequence[float]]]
_STYLE = {"svg.fonttype": "none", "svg.hashsalt": "offrl", "text.parse_math": False}


@dataclass(frozen=True)
class Chart:
    """One figure of the report."""

    name: str
    title: str
    panels: dict[str, str]
    """SVG by file name. Each is small, so that they wrap on a narrow screen."""


def _panel(x_label: str, y_label: str, lines: Lines, ranges: dict[str, Any] | None = None) -> str:
    with rc_context(_STYLE):  # type: ignore[arg-type]
        figure = Figure((4.7, 3), layout="constrained")
        axes = figure.subplots()
        for label, (x, y) in lines.items():
            (line,) = axes.plot(x, y, marker="o", markersize=3.5, linewidth=1.3, label=label)
            if ranges:
                axes.vlines(x, *ranges[label], color=line.get_color(), alpha=0.4)
        if all(isinstance(value, int) for x, _ in lines.values() for value in x):
            axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.set(xlabel=x_label, ylabel=y_label)
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
        figure.legend(loc="outside upper center", frameon=False, ncols=3, fontsize=9)
        text = io.StringIO()
        figure.savefig(text, format="svg", metadata={"Date": None, "Creator": None})
    return text.getvalue()


def _chart(name: str, title: str, panels: dict[str, str]) -> list[Chart]:
    return [Chart(name, title, panels)] if panels else []


def top_k(results: Results) -> list[Chart]:
    counts = list(range(1, results["setup"].get("top_k", 1) + 1))
    entries = {label: entry for label, entry in results["methods"].items() if any("@" in name for name in entry)}
    listed = [name for name in NAMES if all({name, f"{name}@2"} <= entry.keys() for entry in entries.values())]
    panels = {}
    for metric in listed if entries else []:
        keys = [f"{metric}@{k}" if k > 1 else metric for k in counts]
        lines: Lines = {label: (counts, [entry[key]["mean"] for key in keys]) for label, entry in entries.items()}
        panels[f"top-k-{metric}"] = _panel("Suggestions shown, k", f"Best {NAMES[metric]} among k", lines)
    return _chart("top-k", "Showing more suggestions", panels)


def histograms(results: Results) -> list[Chart]:
    found = results["histograms"]
    middles = [edge + 0.05 for edge in found["edges"][:-1]]
    lines: Lines = {label: (middles, shares) for label, shares in found["shares"].items()}
    if not lines:
        return []
    base = found["shares"][results["verdict"]["reference"]]
    gaps: Lines = {label: (x, [a - b for a, b in zip(y, base, strict=True)]) for label, (x, y) in lines.items()}
    panels = {
        "histogram": _panel("BERTScore, in bands of 0.1", "Share of first replies", lines),
        "histogram-gaps": _panel("BERTScore, in bands of 0.1", f"Less {results['verdict']['reference']}'s share", gaps),
    }
    return _chart("histograms", "How scores are spread", panels)


def learning(results: Results) -> list[Chart]:
    panels = {}
    for name, x, y in (
        ("learning", "epoch", "validation_reward"),
        ("learning-by-compute", "compute_minutes", "validation_reward"),
        ("learning-loss", "epoch", "validation_loss"),
    ):
        points = {label: [p for p in history if y in p] for label, history in results.get("training", {}).items()}
        lines: Lines = {label: ([p[x] for p in each], [p[y] for p in each]) for label, each in points.items() if each}
        if any(len(along) > 1 for along, _ in lines.values()):
            along = "Round or epoch" if x == "epoch" else "Minutes of compute"
            panels[name] = _panel(along, y.replace("_", " ").capitalize(), lines)
    return _chart("learning", "Learning curves", panels)


def sweep(results: Results) -> list[Chart]:
    """Plots the sweep along its last key, with a line for each label and each value of the other keys."""
    found = results.get("sweep")
    if not found:
        return []
    series: dict[str, list[tuple[Any, ...]]] = {}
    for point in found["points"]:
        *others, last = map(str, point["values"])
        for label, entry in point["methods"].items():
            value = (last, *(entry["value"][key] for key in ("mean", "low", "high")))
            series.setdefault(" ".join([label, *others]), []).append(value)
    columns = {label: list(zip(*rows, strict=True)) for label, rows in series.items()}
    lines: Lines = {label: (each[0], each[1]) for label, each in columns.items()}
    ranges = {label: each[2:] for label, each in columns.items()}
    panel = _panel(found["keys"][-1], NAMES[results["verdict"]["metric"]], lines, ranges)
    return _chart("sweep", "The sweep, with 95% intervals", {"sweep": panel})
