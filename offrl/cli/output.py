"""What the command line prints for people."""

import logging
import re
import sys
from typing import Any

from offrl.core.redaction import redacted

_CONTROLS = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    """Without secrets, and without the control characters by which a file's text could drive the terminal."""
    return redacted(_CONTROLS.sub("", text))


class _ToStandardError(logging.Handler):
    """Looks the stream up each time, because a progress bar replaces it while it is drawn."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        print(prefix + printable(record.getMessage()), file=sys.stderr)


def log_to_terminal() -> None:
    logger = logging.getLogger("offrl")
    logger.handlers = [_ToStandardError()]
    logger.propagate = False
    logger.setLevel(logging.INFO)


def print_table(table: Any) -> None:
    rows = [list(map(printable, row)) for row in [table.header, *table.texts]]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    print(f"\n{printable(table.title)}")
    for row in rows:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def print_results(results: Any) -> None:
    if "shards" in results:
        print(", ".join(f"{count:,} {name}" for name, count in results["counts"].items()))
        return
    from offrl.evaluation.report.labels import meanings
    from offrl.evaluation.report.tables import headline

    for table in headline(results):
        print_table(table)
    explained = {label: text for label, text in meanings(results).items() if label in results["methods"]}
    print("", *(f"{label}: {text}" for label, text in explained.items()), "Brackets hold 95% intervals.", sep="\n")
    print(f"\n{results['verdict']['text']}")


def print_replay(found: dict[str, Any]) -> None:
    from offrl.evaluation.report.team_tables import replay_details

    if found["turns"]:
        print_table(replay_details(found))
        for cause, count in found["left_out"].items():
            print(f"Left out: {count:,} turn(s) {cause}.")
    print(f"\n{found['text']}")


def print_examples(turns: Any, labels: list[str]) -> None:
    """A few held-out turns, with those first at which the models differ."""
    replies = [turns.replies[label] for label in labels]
    order = sorted(range(len(replies[0])), key=lambda index: len({each[index] for each in replies}) == 1)
    places = list({turns.about["gold"][index]: index for index in order[:40]}.values())[:3]
    for index in places:
        lines = [*turns.context(index)[-3:], ("the agent", turns.about["gold"][index])]
        lines += [(label, each[index]) for label, each in zip(labels, replies, strict=True)]
        print("", *(f"{speaker:>10}: {printable(text)}" for speaker, text in lines), sep="\n")
