"""Internal notes, which agents write for each other and the customer never sees."""

from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

from offrl.corpus.formats.names import Reader, identifier, plain, truth

NOTES = "internal notes dropped"
_PRIVATE = {"private", "isprivate", "internal", "isinternal", "isnote", "isinternalnote", "isprivatenote"}
_PUBLIC = {"public", "ispublic", "ispublished", "published", "visibletocustomer"}
_KINDS = {"parttype", "type", "kind", "messagetype", "commenttype", "visibility", "recipients", "sendertype"}
_NOTE_KINDS = {"note", "internal", "private", "internalnote", "privatenote", "agents", "agentsonly", "whisper"}


def _is_false(value: Any) -> bool:
    return truth(value) is False


def _names_a_note(value: Any) -> bool:
    kind = plain(identifier(value)[:40])
    return kind in _NOTE_KINDS or kind.startswith("noteand")  # Intercom's note_and_reopen


@lru_cache(256)
def note_tests(keys: tuple[str, ...], given: str | None) -> dict[str, Callable[[Any], Any]]:
    """For each key that can mark a note, the test of its value. `given` is data.columns.note."""
    tests: dict[str, Callable[[Any], Any]] = {}
    for key in keys if given != "none" else []:
        name = plain(key)
        if name in _PUBLIC:
            tests[key] = _is_false
        elif name in _PRIVATE:
            tests[key] = truth
        elif given and name == plain(given):
            tests[key] = lambda value: truth(value) or _names_a_note(value)
        elif name in _KINDS:
            tests[key] = _names_a_note
    return tests


def is_note(message: Mapping[str, Any], reader: Reader) -> bool:
    for key, test in note_tests(tuple(message), reader.options.columns.note).items():
        if test(message[key]):
            reader.applied.update(("notes", "columns.note"))
            return True
    return False
