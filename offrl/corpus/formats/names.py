"""The usual names of columns and speakers, and the options that name unusual ones."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any

from offrl.corpus.dialogue import ASSISTANT, USER
from offrl.errors import UserError

if TYPE_CHECKING:
    from offrl.config.data import Reading

_GROUPS = ("conversation", "dialogue", "dialog", "chat", "ticket", "thread", "session", "case", "convo", "conv")
_PEOPLE = ("sender", "author", "speaker", "user", "participant", "actor")
CLOCKS = ("time", "createdtime", "senttime", "timesent", "timecreated")
DAYS = ("date", "createddate", "sentdate", "datesent", "datecreated", "messagedate")
COLUMNS: dict[str, list[tuple[str, ...]]] = {
    "conversation": [*((f"{group}id", f"{group}number", f"{group}no") for group in _GROUPS), _GROUPS],
    "speaker": [
        ("role", *(f"{person}{kind}" for person in _PEOPLE for kind in ("role", "type"))),
        ("inbound", "isinbound", "iscustomer", "fromcustomer", "isagent", "fromagent", "direction"),
        ("speaker",),
        ("from", "sender", "sentby", "who"),
        ("author", "participant", "party", "actor"),
        (*(f"{person}{kind}" for person in _PEOPLE for kind in ("name", "id")), "user", "name"),
    ],
    "text": [
        ("text", "content", "body", "utterance", "messagetext", "messagebody", "messagecontent", "message", "msg"),
        ("comment", "value"),
    ],
    "time": [
        ("timestamp", "sentat", "datetime", "messagetime"),
        ("createdat", "created", "createdon", "senton", "sent", "ts"),
        CLOCKS,
        DAYS,
    ],
    "order": [("turn", "turnid", "turnindex", "turnnumber", "sequence", "seq", "position", "messageindex")],
    "author": [("authorid", "senderid", "userid"), ("author", "authorname", "sender", "sendername", "username")],
    "id": [("tweetid", "messageid", "postid", "commentid", "msgid"), ("id",)],
    "parent": [
        (
            "inresponsetotweetid",
            "inresponseto",
            "inreplyto",
            "inreplytoid",
            "replyto",
            "replytoid",
            "parentid",
            "parent",
        )
    ],
    "context": [("context", "history", "messages", "prompt")],
    "suggestion": [("suggestion", "suggestedreply", "generation", "candidate", "completion")],
    "reward": [("reward", "used", "clicked", "accepted", "rating", "label")],
    "sent": [("gold", "reference", "sentreply", "senttext", "finalreply")],
}
"""For each purpose, names in falling order of preference. Two columns of one rank are ambiguous."""

_SPEAKERS = {
    USER: "user customer human client visitor caller guest enduser requester contact consumer inbound incoming in",
    ASSISTANT: "assistant agent gpt bot ai model support operator staff rep representative advisor admin supportagent "
    "outbound outgoing out",
    "system": "system developer",
    "tool": "tool function functioncall toolcall toolresult toolresponse observation action api",
}
_ROLES = {name: role for role, names in _SPEAKERS.items() for name in names.split()}
_TRUTH = dict.fromkeys(("true", "yes", "y", "t", "1"), True) | dict.fromkeys(("false", "no", "n", "f", "0"), False)


@lru_cache(4096)
def plain(name: str) -> str:
    """A name without its letter case, spaces or punctuation."""
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", name).casefold())


def identifier(value: Any) -> str:
    """Spreadsheets and pandas write the id 3 as 3.0. Leading zeros are kept."""
    text = "" if value is None or value != value else str(value).strip()
    return re.sub(r"^(\d+)(\.0|,0)0?$", r"\1", text)


def truth(value: Any) -> bool | None:
    return _TRUTH.get(identifier(value).lower())


@dataclass
class Reader:
    """The options of one read, and what it has counted."""

    options: "Reading"
    counts: Counter[str] = field(default_factory=Counter)
    layouts: Counter[str] = field(default_factory=Counter)
    """How each file was understood, in words."""
    agent_seen: bool = False
    reject: Callable[[UserError, Any], None] | None = None
    """Takes each bad record with its fault, where a bad record is not to end the reading."""

    def bad_record(self, error: UserError, record: Any) -> None:
        if self.reject is None:
            raise error
        self.reject(error, record)

    @cached_property
    def _named(self) -> dict[str, str]:
        named: dict[str, str] = {name.strip().casefold(): role for name, role in self.options.roles.items()}
        return named | {name.strip().casefold(): ASSISTANT for name in self.options.agent}

    def role(self, speaker: Any, where: str, column: str = "") -> str:
        name = speaker if speaker in ("user", "assistant") else identifier(speaker)
        if not name:
            raise UserError(f"{where} has no speaker, so its role is unknown.")
        if role := self._named.get(name.casefold()):
            self.agent_seen |= role == ASSISTANT
            return role
        role = _ROLES.get(plain(name))
        # Once agents are named, a customer may well be called Ai or Rep.
        if role and not (role == ASSISTANT and self.options.agent and plain(name) not in ("assistant", "agent")):
            return role
        if column and (flag := truth(name)) is not None and plain(column) in COLUMNS["speaker"][1][:-1]:
            return ASSISTANT if flag == plain(column).endswith("agent") else USER
        if self.options.agent:
            return USER
        raise UserError(
            f"{where}: cannot tell the role of the speaker {name!r:.40}. Name the agents with data.agent=NAME,NAME and "
            "everyone else is a customer; or give each role, as in data.roles.NAME=user."
        )

    def matches(self, header: Iterable[Any], purpose: str) -> list[str]:
        """The columns that fit a purpose best. The option `none` turns a purpose off."""
        given = getattr(self.options.columns, purpose)
        names = [name for name in header if isinstance(name, str)]
        if given is not None and given in names:
            return [name for name in names if name == given]
        ranks = COLUMNS[purpose] if given is None else [(plain(given),)]
        return next(filter(None, ([name for name in names if plain(name) in rank] for rank in ranks)), [])

    def column(self, header: Iterable[Any], purpose: str, where: str) -> str | None:
        found = self.matches(header, purpose)
        given = getattr(self.options.columns, purpose)
        if len(found) > 1:
            choices = " and ".join(map(repr, found))
            raise UserError(f"{where}: both {choices} could be the {purpose}. Choose with data.columns.{purpose}=NAME.")
        if not found and given not in (None, "none"):
            raise UserError(f"{where}: there is no column {given!r}, which data.columns.{purpose} names.")
        return found[0] if found else None
