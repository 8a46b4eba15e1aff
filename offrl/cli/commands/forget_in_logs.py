"""Forgets conversations in a feedback log: their own rows, and their words in other conversations' suggestions."""

from collections.abc import Collection, Iterator

from offrl.core.storage.feedback_log import FeedbackLog, Row
from offrl.core.storage.feedback_store import FeedbackStore
from offrl.data.scrubbing import scrubbed, terms_in


def _said(row: Row) -> Iterator[str]:
    """What the customer and the agent wrote, and the conversation's fields."""
    yield from (message["content"] for message in row.get("context", ()))
    yield from map(str, [row.get("sent_reply") or "", *row.get("fields", {}).values()])


def _without(row: Row, private: set[str]) -> Row:
    changed = row | {"suggestion": scrubbed(row.get("suggestion", ""), private)}
    if "lists" in row:
        changed["lists"] = [
            served | {"pool": [each | {"text": scrubbed(each["text"], private)} for each in served["pool"]]}
            for served in row["lists"]
        ]
    return changed


def forget_in_log(
    log: FeedbackLog | FeedbackStore, names: Collection[str], private: set[str], common: set[str]
) -> set[str]:
    """Returns the conversations that were there.

    `private` has their words from other places, and `common` the words that a guard knows many customers to use.
    """
    found = set()
    theirs = set(private)
    others = set(common)
    for row in log.rows():
        if row.get("conversation") in names:
            found.add(str(row["conversation"]))
            theirs |= terms_in(_said(row))
        else:
            others |= terms_in(_said(row))
    theirs -= others
    log.rewrite(lambda row: None if row.get("conversation") in names else _without(row, theirs), names)
    return found
