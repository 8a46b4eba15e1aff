"""Masks personal data, and takes out handles and signatures. It looks at one message at a time, as a server must."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import regex

from offrl.core.errors import UserError
from offrl.core.storage.stage import fingerprint
from offrl.data.dialogue import ASSISTANT, MARKS, SHOWN, STORED, Message
from offrl.data.text.contacts import PERSONAL, contact_key, personal_data

_HANDLE = r"(?<![\w.@])@\w{1,64}\b(?!\.\w)"
_NAME = r"[A-ZÀ-Þ][\w'.]{0,20}(?: [A-ZÀ-Þ][\w'.]{0,20}){0,2}"
_FAREWELL = r"(?i:(?:(?:best|kind|warm|warmest) )?(?:regards|wishes)|best|cheers|sincerely|(?:many )?thanks)"
_SIGNATURE = re.compile(
    rf"(?:\s\^\s?\w{{1,20}}\.?|\s[/*~][A-Z]{{2,3}}|(?<=[.!?)])\s\*{_NAME}"  # ^ab, /AB, *Sam
    rf"|(?<=[.!?)\u2600-\u27bf\ufe0f\U0001f000-\U0001faff])\s{{1,4}}[-–—~]{{1,2}} ?{_NAME}"  # - Sam, after a sentence
    rf"|\s[-–—~]{{1,2}}{_NAME}"  # -Sam, after anything, since a dash within a sentence has a space on both sides
    rf"|(?:(?<=[.!?)])\s|\n)\s{{0,3}}{_FAREWELL},?\s{{0,3}}\n\s{{0,3}}{_NAME}(?:\r?\n{_NAME})?)"
    r"(?=(?:\s+(?:https?://|www\.)\S+|\s+\(?\d/\d\)?)*\s*\Z)"  # a link or a page number may follow
)
_BULLET = re.compile(r"^[ \t]*[-–—*] ", re.MULTILINE)
_LEAST_PERSONAL_NUMBER = 1_000_000
"""Smaller ones, such as ratings and amounts, stay numbers whatever the patterns are."""
_SIGNATURE_ROOM = 200
_PATTERN_SECONDS = 1


def _replaced(name: str, pattern: str, text: str) -> str:
    """A pattern with nested repeats can backtrack for hours, and only `regex` can be told to give up."""
    try:
        return str(regex.sub(pattern, f"[{name}]", text, timeout=_PATTERN_SECONDS))
    except TimeoutError as error:
        raise UserError(
            f"clean.patterns.{name} took more than {_PATTERN_SECONDS} second on one message. Take out any repeat "
            "within a repeat, such as (\\w+ ?)+, which could be (\\w+ ){1,4}."
        ) from error


def _unsigned(text: str) -> str:
    found = _SIGNATURE.search(text, max(0, len(text) - _SIGNATURE_ROOM))
    if not found or (_BULLET.search(found[0]) and _BULLET.search(text[: found.start()])):  # a list's last item
        return text
    return (text[: found.start()].rstrip() + text[found.end() :]).rstrip()


@dataclass(frozen=True)
class Cleaning:
    """It is saved with the model."""

    handles: bool = False
    signatures: bool = False
    mask: Sequence[str] = ()
    region: str | None = None
    patterns: dict[str, str] = field(default_factory=dict)
    keep: Sequence[str] = ()
    """The team's own addresses and phone numbers, which are not masked."""
    masks_logs: bool = False
    """For a model from before masking was the default: it reads chats as it learnt them, and its log is masked."""

    @property
    def for_logs(self) -> "Cleaning":
        return replace(self, mask=PERSONAL, region=None) if self.masks_logs else self

    def __bool__(self) -> bool:
        return bool(self.handles or self.signatures or self.mask or self.patterns)

    def masked(self, value: Any) -> Any:
        """Masks personal data in all the text of any JSON value."""
        if isinstance(value, dict):
            return {key: self.masked(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(self.masked, value))
        if isinstance(value, int | float) and abs(value) >= _LEAST_PERSONAL_NUMBER and value % 1 == 0:
            digits = str(int(value))  # as a spreadsheet stores a phone number
            return value if (masked := self._masked_text(digits)) == digits else masked
        return self._masked_text(value) if isinstance(value, str) else value

    def _masked_text(self, text: str) -> str:
        for name, pattern in self.patterns.items():
            text = _replaced(name, pattern, text)
        for kind in (kind for kind in PERSONAL if kind in self.mask):
            spans = list(personal_data(kind, text, self.region))
            if spans and kind != "card":
                own = set(map(contact_key, self.keep))
                spans = [(start, end) for start, end in spans if contact_key(text[start:end]) not in own]
            kept = zip([0, *(end for _, end in spans)], [*(start for start, _ in spans), None], strict=True)
            text = f"[{kind}]".join(text[start:end] for start, end in kept)
        return text

    def text(self, text: str, role: str) -> str:
        text = self._masked_text(text)
        if self.handles:
            text = re.sub(_HANDLE, "[handle]", re.sub(rf"\A\s*(?:{_HANDLE}[\s,:]*)+", "", text))
        return _unsigned(text) if self.signatures and role == ASSISTANT else text

    def _message(self, message: Message) -> Message:
        extra = {
            key: value if key in MARKS or key == "time" else self.masked(value) for key, value in message.extra.items()
        }
        for key in extra.keys() & {"author", "addressee"}:
            if self.handles:
                del extra[key]
            elif extra[key] != message.extra[key]:  # a selector must still tell two masked addresses apart
                extra[key] = fingerprint(message.extra[key])[:5]
        for key in extra.keys() & {SHOWN, STORED}:
            extra[key] = [reply | {"text": self.text(reply["text"], ASSISTANT)} for reply in extra[key]]
        return replace(message, content=self.text(message.content, message.role), extra=extra)

    def messages(self, messages: Sequence[Message]) -> tuple[Message, ...]:
        """Cleans the messages, and drops those that it leaves blank."""
        return tuple(m for m in map(self._message, messages) if m.content.strip()) if self else tuple(messages)
