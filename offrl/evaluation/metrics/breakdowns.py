"""Where the clicks are: by score, by context length and turn, and after the strict check."""

from itertools import pairwise
from typing import Any

import numpy as np

from offrl.evaluation.statistics import Bootstrap, MetricColumns
from offrl.evaluation.turns import Turns

_EDGES = np.linspace(-0.2, 1, 13).round(1)
_QUARTERS = (0, 0.25, 0.5, 0.75)


def histograms(columns: dict[str, MetricColumns]) -> dict[str, Any]:
    """The share of first replies in each band of BERTScore. The lowest band takes everything below it too."""
    scores = {label: each["bertscore"] for label, each in columns.items() if "bertscore" in each}
    shares = {label: np.histogram(v.clip(_EDGES[0], 1), _EDGES)[0] / len(v) for label, v in scores.items()}
    return {"edges": _EDGES.tolist(), "shares": {label: each.tolist() for label, each in shares.items()}}


def survival(columns: dict[str, MetricColumns], reference: str) -> dict[str, Any]:
    """The shares of each method's clicks, and of its gain, that are strict clicks too."""
    if "strict_click" not in columns[reference]:
        return {}
    counts = {label: np.array([c["strict_click"].sum(), c["bertclick"].sum()]) for label, c in columns.items()}

    def share(strict: float, clicks: float) -> float | None:
        return float(strict / clicks) if clicks > 0 else None

    return {label: {"clicks": share(*n), "gain": share(*(n - counts[reference]))} for label, n in counts.items()}


def slices(turns: Turns, values: MetricColumns, bootstrap: Bootstrap) -> dict[str, list[dict[str, Any]]]:
    """Each label's main metric in about four equal parts of the turns."""
    found = {}
    for name in ("context_words", "agent_turn"):
        sizes = np.array(turns.about[name])
        edges = [*np.unique(np.quantile(sizes, _QUARTERS, method="lower")).tolist(), int(sizes.max()) + 1]
        found[name] = [
            {"from": low, "to": high - 1, "turns": int(inside.sum()), "methods": bootstrap.among(inside, values)}
            for low, high in pairwise(edges)
            if (inside := (low <= sizes) & (sizes < high)).any()
        ]
    return found
