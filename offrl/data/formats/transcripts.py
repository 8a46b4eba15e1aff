"""Zendesk keeps a whole chat in one comment, with lines such as `(10:15:32) Ina: Hello`."""

import re
from collections.abc import Iterator, Mapping

from offrl.data.dialogue import ASSISTANT, CONTEXT_ONLY, USER, Message
from offrl.data.formats.names import AUTOMATIC, EVENTS, Reader

_STAMP = re.compile(r"^\((?:[\d/-]{8,10}\s)?\d\d?:\d\d(?::\d\d)?(?:\s[AP]M)?\)\s", re.MULTILINE)
_SAID = re.compile(r"(?!\*\*\*)([^:\n]{1,100}?)(?<! uploaded):\s(.*)", re.DOTALL)
_VISITOR = re.compile(r"(?:(?:Web|Mobile App|iOS|Android) User|Visitor)\b")
_BOT = re.compile(r"bot$|^bot\b|\bAI agent\b|\bvirtual (?:agent|assistant)\b", re.IGNORECASE)


def is_transcript(text: str) -> bool:
    return bool(_STAMP.match(text.lstrip()) or (text.startswith("Chat started") and _STAMP.search(text)))


def _lines(text: str, reader: Reader) -> Iterator[tuple[str, str]]:
    """Each speaker and text, without lines such as "*** Bo joined the chat ***"."""
    for line in _STAMP.split(text)[1:]:
        said = _SAID.match(line)
        if said and said[2].strip():
            yield " ".join(said[1].split()), said[2].strip()
        else:
            reader.counts[EVENTS] += 1


def transcript_messages(text: str, people: Mapping[str, str], where: str, reader: Reader) -> Iterator[Message]:
    """`people` has the roles of the names that the ticket knows. Once one side is known, the rest are the other."""
    lines = list(_lines(text, reader))
    known = {name: USER if _VISITOR.match(name) else people.get(name) for name, _ in lines}
    others = ASSISTANT if USER in known.values() else USER if ASSISTANT in known.values() else None
    for name, said in lines:
        if not known[name] and _BOT.search(name) and not reader.is_named(name):
            reader.remarks[AUTOMATIC] += 1
            yield Message(ASSISTANT, said, {CONTEXT_ONLY: True})
        else:
            yield Message(reader.role(name, where, stated=known[name] or others), said)
