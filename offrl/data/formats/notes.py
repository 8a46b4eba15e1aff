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
    r"(?:(?P<public>public|published|visibletocustomer)|private?|intern(?:al|e)?|(?<=is)note)"
    r"(?:notes?|notiz|case|commented|comment|message|only|flag)*"
)
_ALWAYS_FLAGS = {"public", "ispublic", "ispublished", "private", "isprivate", "internal", "isinternal"}
"""Under another name, such as Published or Internal Note, a column may hold a date or text."""
_KINDS = {"parttype", "messagetype", "commenttype", "visibility", "recipients", "sendertype"}
_NOTE_KIND = re.compile(r"note(and.*)?|agents(only)?|whisper|(internal|private)(note|comment|message|users|only)?")
_REPLY_KIND = re.compile(
    r"(public|external|customer)?(reply|message|comment|response)?|email|chat|all|na|nan|null|none"
)
_YES = "wahr vrai verdadero vero waar verdadeiro ja oui si sí sì sim tak да 是 はい checked on"
_NO = "falsch faux falso onwaar nein non nee nej não nie нет 否 いいえ unchecked off ☐ -"
_WORDS = dict.fromkeys(_YES.split(), True) | dict.fromkeys(_NO.split(), False)
_TICKS = ("x", "✓", "✔", "☑", "☒", "✅", "√")


def _is_note_kind(value: Any) -> bool:
    return bool(_NOTE_KIND.fullmatch(plain(identifier(value)[:40])))


def _is_note_type(value: Any) -> bool:
    """Whether a bare `type` marks a note. There, "private" is a kind of chat."""
    return _is_note_kind(value) and plain(identifier(value)) != "private"


def _says_note(value: Any) -> bool:
    return plain(identifier(value)[:40]) in ("note", "internalnote", "privatenote")


def _flagged(true_is_public: bool, strict: bool, value: Any) -> bool | None:
    """Unless the column is `strict`, it may hold a note's text or a date of publication, but no unknown mark."""
    word = identifier(value).lower().rstrip("\ufe0f")
    flag = _WORDS.get(word, truth(value))
    if flag is not None:
        return flag != true_is_public
    if word in _TICKS:  # where a tick means public, the notes are the blank cells, which look like any other
        return None if true_is_public else True
    if _is_note_kind(value):
        return True
    if not word or (plain(word) and _REPLY_KIND.fullmatch(plain(word))):
        return False
    is_mark = len(word.split()) == 1 and not (true_is_public and word[0].isdigit())
    return None if strict or is_mark else False


@lru_cache(256)
def note_tests(keys: tuple[str, ...], given: str | None) -> dict[str, Test]:
    """Maps each key that can mark a note to the test of its value. `given` is data.columns.note."""
    tests: dict[str, Test] = {}
    if given == "none":
        return tests
    for key in keys:
        name = plain(key)
        flag = _FLAG.fullmatch(name)
        if flag:
            tests[key] = partial(_flagged, bool(flag["public"]), name in _ALWAYS_FLAGS or name == plain(given or ""))
        elif given and name == plain(given):
            tests[key] = partial(_flagged, bool(re.search("public|publish|visible|external", name)), True)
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
