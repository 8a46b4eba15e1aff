"""Results as tables of text, shared by the terminal and the report."""

from dataclasses import dataclass
from typing import Any

from offrl.evaluation.results import NAMES
from offrl.evaluation.statistics import Interval


@dataclass(frozen=True)
class Table:
    title: str
    header: list[str]
    rows: list[list[str]]


def _interval(value: Interval | None, sign: str = "") -> str:
    return f"{value['mean']:{sign}.3f} [{value['low']:{sign}.3f}, {value['high']:{sign}.3f}]" if value else ""


def _compared(title: str, entries: dict[str, Any], gaps: dict[str, Any], metric: str, others: list[str]) -> Table:
    names = [NAMES.get(other) or f"Best of {other.split('@')[1]}" for other in others]
    rows = [
        [label, _interval(entry[metric]), _interval(gaps.get(label, {}).get(metric), "+")]
        + [f"{entry[other]['mean']:.3f}" for other in others]
        for label, entry in entries.items()
    ]
    return Table(title, ["", NAMES[metric], "Difference from tf", *names], rows)


def headline(results: dict[str, Any]) -> list[Table]:
    metric, count = results["verdict"]["metric"], results["setup"]["top_k"]
    others = [name for name in NAMES if name != metric and name in results["methods"]["tf"]]
    best = [f"{metric}@{count}"] if count > 1 else []
    tables = [_compared("Methods", results["methods"], results["differences"], metric, [*best, *others])]
    if results["rankers"]:
        title, scored = (
            f"Picks among tf's {results['setup']['ranked']} candidates",
            [name for name in others if name.startswith("bert")],
        )
        tables.append(_compared(title, results["rankers"], results["ranker_differences"], metric, scored))
    if results["seeds"]:
        spreads = {label: entry[metric] for label, entry in results["seeds"].items()}
        rows = [
            [label, f"{s['mean']:.3f}", f"{s['sd']:.3f}", " ".join(f"{v:.3f}" for v in s["values"])]
            for label, s in spreads.items()
        ]
        tables.append(Table(f"{NAMES[metric]} over seeds", ["", "Mean", "Standard deviation", "Each"], rows))
    return tables


def details(results: dict[str, Any]) -> list[Table]:
    pairs, tables = results["pairs"], []
    if len(pairs) > 1:
        rows = [[one, *(_interval(pairs[one][other], "+") if one != other else "" for other in pairs)] for one in pairs]
        tables.append(Table(f"{NAMES[results['verdict']['metric']]}, row minus column", ["", *pairs], rows))
    varied = [
        [label, f"{found['distinct_replies']:.1%}", f"{found['distinct_bigrams']:.1%}", f"{found['words']:.1f}"]
        for label, found in results["diversity"].items()
    ]
    costs = [[title, f"{seconds / 60:.1f}"] for title, seconds in results["seconds"].items() if seconds >= 3]
    return [
        *tables,
        Table("Variety of replies", ["", "Distinct replies", "Distinct word pairs", "Words in a reply"], varied),
        *([Table("Cost by stage", ["", "Minutes"], costs)] if costs else []),
    ]
