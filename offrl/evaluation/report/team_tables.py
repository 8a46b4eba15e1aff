"""The report's tables on what a team would gain: typing saved, clicks as served, outcomes, and the live model."""

from typing import Any

from offrl.evaluation.schema import Results
from offrl.evaluation.table import Cell, Table, estimate, number, tables_of


def savings(results: Results) -> list[Table]:
    use = results.get("usefulness")
    if not use:
        return []
    saved = {label: each["keystrokes_saved"]["mean"] for label, each in use["methods"].items()}
    share = use["boilerplate_share"]
    rows = {
        label: [
            f"{saved[label]:.1f}, or {saved[label] / use['keystrokes']:.1%}",
            estimate(each["boilerplate"]),
            estimate(each["substantive"]),
            estimate(each.get("surest_quarter")),
        ]
        for label, each in use["methods"].items()
    }
    header = [
        "Keystrokes saved a reply",
        f"Clicks, boilerplate ({share:.0%})",
        f"Clicks, substantive ({1 - share:.0%})",
        "Clicks, surest quarter",
    ]
    return tables_of("savings", "What the first suggestion would save an agent", header, rows)


def as_served(results: Results) -> list[Table]:
    shown = results.get("suggestions")
    if not shown:
        return []
    first = next(iter(shown.values()))
    where = f"{first['turns']:,} {first['split']} turns"
    if first["split"] == "dev":
        where += " that also calibrated them"
    best = {
        label: [*map(estimate, e["best_of"].values()), estimate(e["over_beams"], "+"), f"{e['guard_fires']['all']:.1%}"]
        for label, e in shown.items()
    }
    surest = {
        label: [f"{point['clicks']['mean']:.3f} from {point['confidence']:.2f}" for point in each["coverage"]]
        for label, each in shown.items()
    }
    header = ["First", "Best of 2", "Best of 3", "Over greedy and 2 beams", "With a blank"]
    shares = [f"{point['share']:.0%} of turns" for point in first["coverage"]]
    return tables_of("served", f"Clicks on suggestions as served, on {where}", header, best) + tables_of(
        "coverage", "Clicks on the surest first suggestions, and the confidence that selects them", shares, surest
    )


def macros(results: Results) -> list[Table]:
    found = results.get("macros")
    if not found or not found["turns"]:
        return []
    rows = {name: [estimate(each["first"]), estimate(each["among_three"])] for name, each in found["rankers"].items()}
    rows["difference"] = [estimate(found["difference"][key], "+") for key in ("first", "among_three")]
    title = f"The agent's own macro, on the {found['turns']:,} turns that have one"
    return tables_of("macros", title, ["Is first", "Is among three"], rows)


def typing(results: Results) -> list[Table]:
    found = results.get("typing") or {"saved": {}}
    rows = {
        label: [
            estimate(saved),
            estimate(found["differences"].get(label), "+"),
            estimate(found.get("after_reading", {}).get(label)),
            f"{found['offers_taken'][label]:.0%}",
        ]
        for label, saved in found["saved"].items()
    }
    header = [
        "Share of keystrokes saved",
        "Difference from ngram",
        "Less a key for each offer read",
        "Offers that were right",
    ]
    return tables_of("typing", "Completion, with the held-out replies typed key by key", header, rows)


def outcomes(results: Results) -> list[Table]:
    found = results.get("outcomes")
    if not found:
        return []
    aucs = {
        f"After the {moment} reply": [
            estimate(each["value"]),
            estimate(each["tfidf"]),
            estimate(each["difference"], "+"),
        ]
        for moment, each in found["auc"].items()
        if each["value"]
    }
    title = f"AUC for the outcomes of {found['conversations']:,} held-out conversations, {found['good']:,} of them good"
    values = {
        label: [estimate(value), estimate(found["differences"].get(label), "+")]
        for label, value in found["methods"].items()
    }
    ends = " to ".join(f"{end:g}" for end in found["scale"])
    about = f"The outcome after each model's reply, as estimated from logs; 0 to 1 stands for {ends}"
    return [
        *tables_of("outcome-auc", title, ["The value model", "TF-IDF", "Difference"], aucs),
        *tables_of("outcome-values", about, ["Estimated outcome", "Difference from tf"], values),
    ]


def favoured(results: Results) -> list[Table]:
    listed = results.get("outcomes", {}).get("favoured", [])
    rows = {" ".join(each["text"].split()): [number(each["advantage"], "+.3f"), str(each["turns"])] for each in listed}
    title = "The agents' recurring replies that the value model favours most, and least"
    return tables_of("favoured", title, ["Change in the estimated outcome", "Turns"], rows)


def replays(results: Results) -> list[Table]:
    rows = {
        label: [
            estimate(each.get("model")),
            estimate(each.get("difference"), "+"),
            number(each.get("unsupported_share"), ".0%"),
            each["verdict"] or each["text"],
        ]
        for label, each in results.get("replay", {}).items()
    }
    header = ["Estimated click rate", "Difference from live", "Not in the log", "Verdict"]
    return tables_of("replay", "Against the live model, on its log", header, rows)


def replay_details(found: dict[str, Any]) -> Table:
    rows: list[list[Cell]] = [
        ["The model's click rate, estimated", estimate(found["model"])],
        ["The live model's, without exploring", estimate(found["live"])],
        ["Difference", estimate(found["difference"], "+")],
        ["The click rate as logged", estimate(found["logged"])],
        ["What exploring cost", estimate(found["exploration_cost"], "+")],
        ["Suggestions that the log cannot speak for", f"{found['unsupported_share']:.1%}"],
        ["Effective sample size", f"{found['effective_sample_size']:,.0f}"],
        ["Mean and largest weight", f"{found['mean_weight']:.2f} and {found['largest_weight']:,.1f}"],
    ]
    title = f"{found['turns']:,} turns of {found['conversations']:,} conversations"
    return Table("replay", title, ["", "With its 95% interval"], rows)


def leaks(results: Results) -> list[Table]:
    found = results.get("leaks", {})
    rows: dict[str, list[Any]] = {
        label: [str(each[key]) for key in ("turns", "written", "shown")] for label, each in found.items()
    }
    header = ["Training turns asked again", "The model wrote a hidden word", "The guard passed it"]
    return tables_of("leaks", "Leak check, with each reply's rare words hidden from the chat", header, rows)
