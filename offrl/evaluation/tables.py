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


def _for_a_team(results: dict[str, Any]) -> list[Table]:
    use = results["usefulness"]
    rows = [
        [
            label,
            f"{each['keystrokes_saved']['mean']:.1f}, or {each['keystrokes_saved']['mean'] / use['keystrokes']:.1%}",
        ]
        + [_interval(each[kind]) for kind in ("boilerplate", "substantive")]
        for label, each in use["methods"].items()
    ]
    share = use["boilerplate_share"]
    header = [
        "",
        "Keystrokes saved a reply",
        f"Clicks, boilerplate ({share:.0%})",
        f"Clicks, substantive ({1 - share:.0%})",
    ]
    tables = [Table("What the first suggestion would save an agent", header, rows)]
    if shown := results["suggestions"]:
        split, turns = next((each["split"], each["turns"]) for each in shown.values())
        where = f"{turns:,} {split} turns" + " that also calibrated them" * (split == "dev")
        rows = [
            [
                label,
                *map(_interval, each["best_of"].values()),
                _interval(each["over_beams"], "+"),
                f"{each['guard_fires']['all']:.1%}",
            ]
            for label, each in shown.items()
        ]
        header = ["", "First", "Best of 2", "Best of 3", "Over greedy and 2 beams", "With a blank"]
        tables.append(Table(f"Clicks on suggestions as served, on {where}", header, rows))
        header = ["", *(f"{point['share']:.0%} of turns" for point in next(iter(shown.values()))["coverage"])]
        rows = [
            [label, *(f"{point['clicks']['mean']:.3f} from {point['confidence']:.2f}" for point in each["coverage"])]
            for label, each in shown.items()
        ]
        tables.append(
            Table("Clicks on the surest first suggestions, and the confidence that selects them", header, rows)
        )
    return tables


def details(results: dict[str, Any]) -> list[Table]:
    pairs, tables = results["pairs"], _for_a_team(results)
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
