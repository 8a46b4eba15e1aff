"""The report's charts, as SVG."""

import io
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from offrl.evaluation.results import NAMES

Lines = dict[str, tuple[list[float], list[float]]]


def _chart(y_label: str, *panels: tuple[str, Lines]) -> str:
    figure = Figure((1.6 + 3.8 * len(panels), 3.2), layout="constrained")
    for axes, (x_label, lines) in zip(
        figure.subplots(1, len(panels), sharey=True, squeeze=False)[0], panels, strict=True
    ):
        for label, (x, y) in lines.items():
            axes.plot(x, y, marker="o", markersize=4, label=label)
        axes.set_xlabel(x_label)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
    figure.axes[0].set_ylabel(y_label)
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside right upper", frameon=False)
    text = io.StringIO()
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "offrl"}):
        figure.savefig(text, format="svg", metadata={"Date": None, "Creator": None})
    return text.getvalue()


def figures(results: dict[str, Any]) -> dict[str, str]:
    """By file name, for the charts that this run has data for."""
    metric, charts = results["verdict"]["metric"], {}
    if len(counts := range(1, results["setup"]["top_k"] + 1)) > 1:
        lines: Lines = {
            label: (list(counts), [entry[f"{metric}@{k}" if k > 1 else metric]["mean"] for k in counts])
            for label, entry in results["methods"].items()
        }
        charts["top-k"] = _chart(f"Best {NAMES[metric]} among k", ("Suggestions shown, k", lines))
    key = "validation_reward"
    points = {label: [point for point in history if key in point] for label, history in results["training"].items()}

    def against(x: str) -> Lines:
        return {label: ([p[x] for p in found], [p[key] for p in found]) for label, found in points.items() if found}

    if any(points.values()):
        panels = ("Round or epoch", against("epoch")), ("Minutes of compute", against("compute_minutes"))
        charts["learning"] = _chart(f"Validation {NAMES[metric]}", *panels)
    return charts
