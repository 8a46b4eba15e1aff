"""Internal notes, which agents write for each other and the customer never sees."""

import re
from collections.abc import Callable, Mapping
from functools import lru_cache, partial
from typing import Any

from offrl.core.errors import UserError
from offrl.data.formats.names import Reader, identifier, plain, truth

NOTES = "internal notes dropped"
Test = Callable[[Any], bool | None]
"""Whether a value marks a note. None if it cannot be read."""
_FLAG = re.compile(
    r"(?:is|comment|message|metadata)*"
    r"(?:(?P<public>public|published|visibletocustomer)|private|internal|(?<=is)note)"
    r"(?:note|case|commented|comment|message)*"
)
_ALWAYS_FLAGS = {"public", "ispublic", "ispublished", "private", "isprivate", "isinternal"}
"""Under another name, such as Published or Internal Note, a column may hold a date or text."""
_KINDS = {"parttype", "messagetype", "commenttype", "visibility", "recipients", "sendertype"}
_NOTE_KIND = re.compile(r"note(and.*)?|agents(only)?|whisper|(internal|private)(note|comment|message|users|only)?")
_IN_SPREADSHEETS = dict.fromkeys(("wahr", "vrai", "verdadero", "vero", "waar", "verdadeiro"), True)
_IN_SPREADSHEETS |= dict.fromkeys(("falsch", "faux", "falso", "onwaar"), False)


def _is_note_kind(value: Any) -> bool:
    return bool(_NOTE_KIND.fullmatch(plain(identifier(value)[:40])))


def _is_note_type(value: Any) -> bool:
    """Under a bare `type`, "private" is a kind of chat."""
    return _is_note_kind(value) and plain(identifier(value)) != "private"


def _says_note(value: Any) -> bool:
    return plain(identifier(value)[:40]) in ("note", "internalnote", "privatenote")


def _flagged(true_is_public: bool, strict: bool, value: Any) -> bool | None:
    word = identifier(value).lower()
    flag = _IN_SPREADSHEETS.get(word, truth(value))
    if flag is not None:
        return flag != true_is_public
    return _is_note_kind(value) or (None if strict and word not in ("", "public") else False)


@lru_cache(256)
def note_tests(keys: tuple[str, ...], given: str | None) -> dict[str, Test]:
    """For each key that can mark a note, the test of its value. `given` is data.columns.note."""
    tests: dict[str, Test] = {}
    if given == "none":
        return tests
    for key in keys:
        name = plain(key)
        flag = _FLAG.fullmatch(name)
        if flag:
            tests[key] = partial(_flagged, bool(flag["public"]), name in _ALWAYS_FLAGS)
        elif given and name == plain(given):
            tests[key] = partial(_flagged, bool(re.search("public|publish|visible|external", name)), False)
        elif name in _KINDS:
            tests[key] = _is_note_kind
        elif name in ("type", "kind"):
            tests[key] = _is_note_type
        elif name in ("channel", "source", "role", "speaker"):
            tests[key] = _says_note
    return tests


def is_note(message: Mapping[str, Any], where: str, reader: Reader) -> bool:
    for key, test in note_tests(tuple(message), reader.options.columns.note).items():
        verdict = test(message[key])
        if verdict is None:
            raise UserError(
                f"{where}: {message[key]!r:.40} under {key!r} is neither yes nor no, so this may be an internal note. "
                "If that does not mark notes, set data.columns.note=none."
            )
        if verdict:
            reader.applied.update(("notes", "columns.note"))
            return True
    return isinstance(message.get("metadata"), dict) and is_note(message["metadata"], where, reader)
