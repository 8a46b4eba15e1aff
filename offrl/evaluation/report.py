"""The report: one HTML file that needs no network."""

import base64
from collections.abc import Sequence
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from offrl.corpus.dialogue import Example
from offrl.evaluation.measuring import Measured
from offrl.evaluation.tables import details, headline

_EXAMPLES = 12
_CONTEXT_MESSAGES = 4


def disagreements(examples: Sequence[Example], methods: dict[str, Measured]) -> list[dict[str, Any]]:
    """The first turn of each dialogue at which some models get a click and others do not."""
    found: dict[int, dict[str, Any]] = {}
    first = next(iter(methods.values()))
    for index, owner in enumerate(first.dialogue_of_turn):
        replies = {label: measured.candidates[index][0] for label, measured in methods.items()}
        clicks = {label: (reply.bertscore or 0) > first.rule.threshold for label, reply in replies.items()}
        if owner < len(examples) and owner not in found and len(set(clicks.values())) > 1:
            context = examples[owner].dialogue.messages[: first.candidates[index][0].turn][-_CONTEXT_MESSAGES:]
            found[owner] = {"context": context, "gold": first.gold[index], "replies": replies, "clicks": clicks}
    return list(found.values())[:_EXAMPLES]


def render_report(results: dict[str, Any], charts: dict[str, str], examples: list[dict[str, Any]]) -> str:
    pages = Environment(loader=PackageLoader("offrl.evaluation", "."), autoescape=True, undefined=StrictUndefined)
    return pages.get_template("report.html").render(
        results=results,
        headline=headline(results),
        details=details(results),
        charts={name: base64.b64encode(svg.encode()).decode() for name, svg in charts.items()},
        examples=examples,
    )
