"""The tables of a report. Each function gives none where the results hold nothing for it."""

from typing import Any

from offrl.evaluation.metrics.catalogue import NAMES
from offrl.evaluation.report.labels import bears_on
from offrl.evaluation.report.team_tables import macros, outcomes, replays, typing
from offrl.evaluation.schema import ByMetric, Results, Verdict
from offrl.evaluation.table import Cell, Table, estimate, number, tables_of


def _compared(
    name: str, title: str, verdict: Verdict, entries: dict[str, ByMetric], gaps: dict[str, ByMetric], more: list[str]
) -> list[Table]:
    metric = verdict["metric"]
    others = [one for one in [*more, *NAMES] if one != metric and any(one in entry for entry in entries.values())]
    rows = {
        label: [estimate(entry[metric]), estimate(gaps.get(label, {}).get(metric), "+")]
        + [number(entry.get(one, {}).get("mean"), ".1f" if one == "perplexity" else ".3f") for one in others]
        for label, entry in entries.items()
    }
    names = [NAMES.get(one) or f"Best of {one.split('@')[1]}" for one in others]
    return tables_of(name, title, [NAMES[metric], f"Difference from {verdict['reference']}", *names], rows)


def methods(results: Results) -> list[Table]:
    best = f"{results['verdict']['metric']}@{results['setup'].get('top_k')}"
    return _compared("methods", "Methods", results["verdict"], results["methods"], results["differences"], [best])


def rankers(results: Results) -> list[Table]:
    title = f"Picks among tf's {results['setup'].get('ranked')} candidates"
    entries = results.get("rankers", {})
    return _compared("rankers", title, results["verdict"], entries, results.get("ranker_differences", {}), [])


def tests(results: Results) -> list[Table]:
    keys = ("p", "holm_p", "t_test_p")
    verdict = results["verdict"]
    rows = {
        label: [*(number(gain[key], ".2g") for key in keys), number(gain["detectable"])]
        for label, gain in results["tests"].items()
    }
    header = ["Bootstrap p", "After Holm's correction", "t-test p", "Smallest detectable difference"]
    return tables_of("tests", f"Tests of {NAMES[verdict['metric']]} against {verdict['reference']}", header, rows)


def pairs(results: Results) -> list[Table]:
    found = results["pairs"] if len(results["pairs"]) > 1 else {}
    rows = {one: [estimate(found[one][other], "+") if one != other else "" for other in found] for one in found}
    return tables_of("pairs", f"{NAMES[results['verdict']['metric']]}, row minus column", list(found), rows)


def seeds(results: Results) -> list[Table]:
    metric = results["verdict"]["metric"]
    rows = {
        label: [
            estimate(results["main"][label]),
            estimate(results["tests"].get(label), "+"),
            number(spread[metric]["sd"]),
            " ".join(map(number, spread[metric]["values"])),
        ]
        for label, spread in results["seeds"].items()
    }
    header = ["Mean", f"Difference from {results['verdict']['reference']}", "Standard deviation", "Each"]
    return tables_of("seeds", f"{NAMES[metric]} over seeds and dialogues", header, rows)


def search(results: Results) -> list[Table]:
    rows: list[list[Cell]] = [
        [
            trial["method"],
            " ".join(f"{key}={value}" for key, value in trial["settings"].items()) or "the job's own",
            number(trial["dev"]),
            "chosen" if trial["chosen"] else "stopped half-way" if trial["dev"] is None else "",
            number(trial["minutes"], ".1f"),
        ]
        for trial in results.get("search", {}).get("trials", ())
    ]
    header = ["", "Setting", f"{NAMES[results['verdict']['metric']]} on dev", "", "Minutes"]
    return [Table("search", "Search, on dev", header, rows)] if rows else []


def samples(results: Results) -> list[Table]:
    rows: list[list[Cell]] = [
        [label, ", ".join(f"{name} {value:.2f}" for name, value in sample["rewards"].items()), sample["text"]]
        for label, found in results.get("samples", {}).items()
        for sample in found
    ]
    title = "Replies from each method's last round, with rare words blanked"
    return [Table("samples", title, ["", "Rewards", "Reply"], rows)] if rows else []


def strict(results: Results) -> list[Table]:
    rows = {
        label: [
            estimate(results["methods"][label]["strict_click"]),
            estimate(results["differences"].get(label, {}).get("strict_click"), "+"),
            *(number(kept[key], ".0%") for key in ("clicks", "gain")),
        ]
        for label, kept in results["strict"].items()
    }
    header = ["Strict click", "Difference", "Clicks that survive", "Gain that survives"]
    return tables_of("strict", "Clicks that contradict no number, date, name or polarity", header, rows)


def sweep(results: Results) -> list[Table]:
    found: dict[str, Any] = results.get("sweep") or {"keys": [], "points": []}
    rows = [
        [
            *(
                str(value) if bears_on(key, label) else ""
                for key, value in zip(found["keys"], point["values"], strict=True)
            ),
            label,
            estimate(entry["value"]),
            estimate(entry["difference"], "+"),
            number(entry["holm_p"], ".2g"),
        ]
        for point in found["points"]
        for label, entry in point["methods"].items()
    ]
    verdict = results["verdict"]
    chosen = " ".join(f"{key}={value}" for key, value in found.get("chosen", {}).items())
    title = f"Sweep, on dev. Chosen, and then tested: {chosen}" if chosen else "Sweep, on dev"
    header = [*found["keys"], "", NAMES[verdict["metric"]], f"Difference from {verdict['reference']}", "Holm's p"]
    return [Table("sweep", title, header, rows)] if rows else []


def slices(results: Results) -> list[Table]:
    tables = []
    for key, words in {"context_words": "words of context", "agent_turn": "the agent's turn number"}.items():
        parts = results["slices"][key]
        header = [f"{part['from']} to {part['to']} ({part['turns']:,} turns)" for part in parts]
        rows = {label: [estimate(part["methods"][label]) for part in parts] for label in parts[0]["methods"]}
        tables += tables_of(f"by-{key}", f"{NAMES[results['verdict']['metric']]} by {words}", header, rows)
    return tables


def lengths(results: Results) -> list[Table]:
    parts = results.get("lengths", {})
    costs = results.get("cost", {})
    rows = {
        label: [
            *(estimate(part["methods"][label].get("r10_1")) for part in parts.values()),
            estimate(parts["long"]["differences"].get(label, {}).get("r10_1"), "+"),
            number(costs.get(label, {}).get("tokens"), ".0f"),
            number(costs.get(label, {}).get("training_minutes"), ".1f"),
        ]
        for label in (results["methods"] if parts else ())
    }
    header = [f"{name.title()} ({part['groups']:,} groups)" for name, part in parts.items()]
    header += [f"Long, less {parts.get('long', {}).get('against')}", "Tokens read for a pair", "Minutes of training"]
    return tables_of("lengths", "R10@1 on short and long dialogues, and cost", header, rows)


def by_length(results: Results) -> list[Table]:
    tables = []
    keys = ("r10_1", "r10_2", "r10_5", "mrr", "map", "p_1")
    header = [NAMES[key] for key in keys]
    for name, part in ({"all": results, **results["lengths"]} if "lengths" in results else {}).items():
        rows = {label: [estimate(entry.get(key)) for key in keys] for label, entry in part["methods"].items() if entry}
        tables += tables_of(f"groups-{name}", f"{name.title()} groups, with intervals", header, rows)
    return tables


def tracking(results: Results) -> list[Table]:
    found = results.get("tracking") or {"methods": {}, "turns": 0}
    rows = {
        label: [estimate(entry[key]) for key in ("joint", "categorical", "free")]
        + [estimate(found[key].get(label, {}).get("joint"), "+") for key in ("differences", "differences_from_tf")]
        for label, entry in found["methods"].items()
    }
    title = f"Joint goal accuracy with each model's replies, on {found['turns']:,} customer turns"
    return tables_of("tracking", title, ["All slots", "Categorical", "Not categorical", "Less empty", "Less tf"], rows)


def selector(results: Results) -> list[Table]:
    found = results.get("selector")
    if not found:
        return []
    rows = {
        number(band["confidence"]): [number(band["clicks"]), str(band["suggestions"])] for band in found["calibration"]
    }
    auc = number(found["auc"]) or "undefined"
    error = number(found["calibration_error"])
    title = f"The selector's mean chance of a click, by band: AUC {auc}, calibration error {error}"
    return tables_of("selector", title, ["Click rate", "Candidates"], rows)


def variety(results: Results) -> list[Table]:
    rows = {
        label: [
            f"{found['distinct_replies']:.1%}",
            f"{found['distinct_bigrams']:.1%}",
            f"{found['words']:.1f}",
            str(results["empty_replies"].get(label, "")),
        ]
        for label, found in results["diversity"].items()
    }
    header = ["Distinct replies", "Distinct word pairs", "Words in a reply", "Empty"]
    return tables_of("variety", "Variety of replies", header, rows)


def cost(results: Results) -> list[Table]:
    rows = {title: [f"{s / 60:.1f}"] for title, s in results.get("seconds", {}).items() if s >= 3}
    return tables_of("cost", "Cost by stage", ["Minutes"], rows)


def headline(results: Results) -> list[Table]:
    builds = methods, rankers, seeds, lengths, tracking, macros, typing, outcomes, replays, sweep, search
    return [table for build in builds for table in build(results)]
