"""The report's charts, as SVG. Each function gives none where the results hold nothing for it."""

import io
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from offrl.evaluation.metrics.catalogue import NAMES
from offrl.evaluation.report.labels import bears_on
from offrl.evaluation.schema import Results

Lines = dict[str, tuple[Sequence[Any], Sequence[float]]]
_LEGEND_CHARACTERS = 62
_CURVES = {
    "learning-by-compute": ("compute_minutes", "validation_reward"),
    "learning": ("epoch", "validation_reward"),
    "learning-loss": ("epoch", "validation_loss"),
    "learning-length": ("epoch", "validation_words"),
    "learning-variety": ("epoch", "validation_distinct"),
    "learning-entropy": ("epoch", "reply_entropy"),
    "learning-judge": ("epoch", "judge_calls"),
}
_STYLE = {"svg.fonttype": "none", "svg.hashsalt": "offrl", "text.parse_math": False}


@dataclass(frozen=True)
class Chart:
    """One figure of the report."""

    name: str
    title: str
    panels: dict[str, str]
    """SVG by file name. Each is small, so that they wrap on a narrow screen."""


def _panel(
    results: Results,
    x_label: str,
    y_label: str,
    lines: Lines,
    ranges: dict[str, Any] | None = None,
    start: float | None = None,
) -> str:
    """A label has one colour in all of a report's charts. `start` is the starting model's level."""
    known = list(dict.fromkeys([*results["main"], *results["methods"], *lines]))
    columns = max(1, min(3, _LEGEND_CHARACTERS // (8 + max(map(len, lines)))))
    with rc_context(_STYLE):  # type: ignore[arg-type]
        figure = Figure((4.7, 2.8 + 0.2 * math.ceil(len(lines) / columns)), layout="constrained")
        axes = figure.subplots()
        for label, (x, y) in lines.items():
            cycle, colour = divmod(known.index(label), 10)
            style = {"color": f"C{colour}", "marker": "os^D"[cycle % 4], "markersize": 3.5, "linewidth": 1.3}
            axes.plot(x, y, label=label, **style)  # type: ignore[arg-type]
            if ranges and isinstance(x[0], str):
                axes.vlines(x, *ranges[label], color=f"C{colour}", alpha=0.4)
            elif ranges:
                axes.fill_between(x, *ranges[label], color=f"C{colour}", alpha=0.15, linewidth=0)
        if start is not None:
            axes.axhline(start, color="grey", linestyle="--", linewidth=1, label="the start")
        if all(isinstance(value, int) for x, _ in lines.values() for value in x):
            axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.set(xlabel=x_label, ylabel=y_label)
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
        figure.legend(loc="outside upper center", frameon=False, ncols=columns, fontsize=9)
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
        panels[f"top-k-{metric}"] = _panel(results, "Suggestions shown, k", f"Best {NAMES[metric]} among k", lines)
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
        "histogram": _panel(results, "BERTScore, in bands of 0.1", "Share of first replies", lines),
        "histogram-gaps": _panel(
            results, "BERTScore, in bands of 0.1", f"Less {results['verdict']['reference']}'s share", gaps
        ),
    }
    return _chart("histograms", "How scores are spread", panels)


def _over_seeds(histories: list[list[dict[str, float]]], x: str, y: str) -> tuple[Any, Any, Any]:
    """The mean curve, and its lowest and highest seed, for as many rounds as every seed has."""
    points = [[(point[x], point[y]) for point in history if y in point] for history in histories]
    shared = np.array([each[: min(map(len, points))] for each in points]).reshape(len(points), -1, 2)
    along = shared[:, :, 0].mean(0)
    values = shared[:, :, 1]
    return (
        along.astype(int).tolist() if x == "epoch" else along.tolist(),
        values.mean(0),
        (values.min(0), values.max(0)),
    )


def learning(results: Results) -> list[Chart]:
    """A band spans a method's seeds."""
    by_method: dict[str, list[list[dict[str, float]]]] = {}
    for label, history in results.get("training", {}).items():
        by_method.setdefault(re.sub(r"\.seed\d+$", "", label), []).append(history)
    points = [point for histories in by_method.values() for history in histories for point in history]
    parts = sorted({name for point in points for name in point if "_reward_of_" in name})
    curves = _CURVES | {re.sub(r"\W+", "-", f"learning-{name}"): ("epoch", name) for name in parts if parts[2:]}
    start = next((point["start_reward"] for point in points if "start_reward" in point), None)
    panels = {}
    for name, (x, y) in curves.items():
        found = {label: _over_seeds(histories, x, y) for label, histories in by_method.items()}
        lines: Lines = {label: (along, mean) for label, (along, mean, _) in found.items() if along}
        if any(len(along) > 1 for along, _ in lines.values()):
            bands = {label: found[label][2] for label in lines}
            along = "Round or epoch" if x == "epoch" else "Minutes of compute, with generating and scoring"
            level = start if y == "validation_reward" else None
            panels[name] = _panel(results, along, y.replace("_", " ").capitalize(), lines, bands, level)
    return _chart("learning", "Learning curves", panels)


def sweep(results: Results) -> list[Chart]:
    """Plots each label along the last key that bears on it, with a line for each value of its other keys."""
    found = results.get("sweep") or {"points": []}
    by_key: dict[str, dict[str, list[tuple[Any, ...]]]] = {}
    for point in found["points"]:
        for label, entry in point["methods"].items():
            own = [pair for pair in zip(found["keys"], point["values"], strict=True) if bears_on(pair[0], label)]
            if own:
                name = " ".join([label, *(f"{key.rpartition('.')[2]}={value}" for key, value in own[:-1])])
                value = (str(own[-1][1]), *(entry["value"][key] for key in ("mean", "low", "high")))
                by_key.setdefault(own[-1][0], {}).setdefault(name, []).append(value)
    panels = {}
    for number, (key, series) in enumerate(by_key.items()):
        columns = {label: list(zip(*rows, strict=True)) for label, rows in series.items()}
        lines: Lines = {label: (each[0], each[1]) for label, each in columns.items()}
        ranges = {label: each[2:] for label, each in columns.items()}
        name = f"sweep-{number + 1}" if number else "sweep"
        panels[name] = _panel(results, key, NAMES[results["verdict"]["metric"]], lines, ranges)
    return _chart("sweep", "The sweep on dev, with 95% intervals", panels)
