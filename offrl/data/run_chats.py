"""The chats that a finished run learnt from, for a later job to learn from again."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from offrl.core.errors import UserError
from offrl.core.storage.folder import Folder
from offrl.core.storage.run_file import RunFile
from offrl.data.dialogue import GROUNDING, Dialogue
from offrl.data.shards import read_dialogues


def learnt_shards(run: Folder) -> dict[str, list[str]]:
    """The names of its train and dev shards."""
    usage = RunFile.read(run).usage
    if usage is None:
        raise UserError(f"{run} does not say which chats its models learnt from. Run its job to the end first.")
    return {"train": usage.train, "dev": usage.dev or []}


def _given_fields(dialogue: Dialogue) -> dict[str, Any]:
    """A shard holds the fields that its model was shown as lines of text."""
    lines = (line.partition(": ") for line in dialogue.grounding.ticket.splitlines())
    others = {name: value for name, value in dialogue.fields.items() if name != GROUNDING}
    return {name: value for name, _, value in lines} | others


def run_dialogues(run: Folder, shards: Sequence[str]) -> Iterator[Dialogue]:
    """Each dialogue once. A run stores some again, as a sample or with further fields."""

    def stored() -> Iterator[Dialogue]:
        return (dialogue for name in shards for dialogue in read_dialogues(run / "dialogues", name))

    fields: dict[tuple[str, str], dict[str, Any]] = {}
    for dialogue in stored():
        fields.setdefault((dialogue.id, dialogue.key), {}).update(_given_fields(dialogue))
    for dialogue in stored():
        if (dialogue.id, dialogue.key) in fields:
            yield replace(dialogue, fields=fields.pop((dialogue.id, dialogue.key)))
