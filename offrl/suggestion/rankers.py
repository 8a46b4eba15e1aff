"""A second model that orders a turn's pool: a selector, or a value model."""

from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING

from offrl.corpus.dialogue import ASSISTANT, GROUNDING, VALUE_AFTER, Candidate, Dialogue, Example, Message
from offrl.models.metadata import VALUE, SelectorMetadata, read_metadata, require_whole
from offrl.storage.folder import Folder

if TYPE_CHECKING:
    from offrl.models.hardware import Hardware
    from offrl.suggestion.pool import Chat

Ranker = Callable[["Chat", Sequence[Candidate]], list[float]]
"""A number from 0 to 1 for each reply."""


def check_ranker(folder: Folder) -> None:
    if read_metadata(folder)["method"] != VALUE:
        SelectorMetadata.read(folder)
    require_whole(folder)


def open_ranker(folder: Folder, hardware: "Hardware") -> Ranker:
    from offrl.models.value_model import ValueModel
    from offrl.selection.selector import Selector

    with folder.on_disk() as path:
        if not folder.has(VALUE):
            selector = Selector(path, hardware)
            return lambda chat, pool: selector.chances([(chat.messages, c.turn, c.text) for c in pool])
        model = ValueModel(path, hardware)

    def values(chat: "Chat", pool: Sequence[Candidate]) -> list[float]:
        dialogue = Dialogue("", (*chat.messages, Message(ASSISTANT, "")), {GROUNDING: asdict(chat.grounding)})
        (example,) = model.valued([Example(dialogue, tuple(pool))])
        return [candidate.measures[VALUE_AFTER] for candidate in example.candidates]

    return values
