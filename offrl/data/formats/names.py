"""The usual names of columns and speakers, and the options that name unusual ones."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any, TypeVar

from offrl.core.errors import UserError
from offrl.data.dialogue import ASSISTANT, USER, Dialogue
from offrl.data.formats.help_desks import GENERIC, HELP_DESKS, HelpDesk

if TYPE_CHECKING:
    from offrl.core.config.data import Reading
    from offrl.data.formats.json_files import Record

T = TypeVar("T")
BAD_ROWS = "bad rows set aside"
EVENTS = "events, automatic and deleted messages dropped"
AUTOMATIC = "messages by bots and automations kept only as context"
UNDECIDED = "?"
"""Starts the role of a speaker who is known only by name, until data.opener settles it."""
_MOST_UNUSED = 200
_OPTIONS = "encoding key columns agent roles dates sheet quotes rating_scale opener notes html".split()  # noqa: SIM905
_FLAGS = ("inbound", "isinbound", "iscustomer", "fromcustomer", "isagent", "fromagent")
_LATER_FLAGS = ("incoming", "isincoming")
_GROUPS = ("conversation", "dialogue", "dialog", "chat", "ticket", "thread", "session", "case", "convo", "conv")
_PEOPLE = ("sender", "author", "speaker", "user", "participant", "actor")
LABEL_COLUMNS = ("label", "ktotag")
CLOCKS = ("time", "createdtime", "senttime", "timesent", "timecreated")
DAYS = ("date", "createddate", "sentdate", "datesent", "datecreated", "messagedate")
COLUMNS: dict[str, list[tuple[str, ...]]] = {
    "conversation": [*((f"{group}id", f"{group}number", f"{group}no") for group in _GROUPS), _GROUPS],
    "speaker": [
        ("role", *(f"{person}{kind}" for person in _PEOPLE for kind in ("role", "type"))),
        (*_FLAGS, "direction"),
        ("speaker",),
        ("from", "sender", "sentby", "who"),
        ("author", "participant", "party", "actor"),
        (*(f"{person}{kind}" for person in _PEOPLE for kind in ("name", "id")), "user", "name"),
        _LATER_FLAGS,
    ],
    "text": [
        ("text", "content", "body", "utterance", "messagetext", "messagebody", "messagecontent", "message", "msg"),
        ("comment", "value"),
        ("bodytext", "plainbody"),
        ("htmlbody", "bodyhtml"),
    ],
    "time": [
        ("timestamp", "sentat", "datetime", "messagetime"),
        ("createdat", "created", "createdon", "createddatetime", "senton", "sent", "ts"),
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
    "reward": [("reward", "used", "clicked", "accepted", "rating", "label"), ("ktotag",)],
    "sent": [("gold", "reference", "sentreply", "senttext", "finalreply")],
    "note": [],
    "question": [
        ("question", "instruction", "prompt"),
        ("query", "inquiry", "customermessage", "customerquery", "customerquestion", "usermessage"),
        ("input",),
    ],
    "answer": [
        ("answer", "response", "completion"),
        ("reply", "agentreply", "agentresponse", "agentmessage", "agentanswer"),
        ("output",),
    ],
    "chosen": [("chosen", "preferredoutput", "chosenresponse", "responsechosen")],
    "rejected": [("rejected", "nonpreferredoutput", "rejectedresponse", "responserejected"), ("rejectedmessages",)],
    "customer": [],
}
"""For each purpose, names in falling order of preference. Two columns of one rank are ambiguous."""

_SPEAKERS = {
    USER: "user customer human client visitor caller guest enduser requester contact consumer inbound incoming in",
    ASSISTANT: "assistant agent gpt ai model support operator staff rep representative advisor admin supportagent "
    "outbound outgoing out",
    "system": "system developer",
    "tool": "tool function functioncall toolcall toolresult toolresponse observation action api",
}
_BOTS = ("bot", "chatbot", "agentbot", "aiagent", "virtualagent", "automation", "autoreply", "autoresponder")
_ROLES = {name: role for role, names in _SPEAKERS.items() for name in names.split()} | dict.fromkeys(_BOTS, ASSISTANT)
_TRUTH = dict.fromkeys(("true", "yes", "y", "t", "1"), True) | dict.fromkeys(("false", "no", "n", "f", "0"), False)
_WHOLE_NUMBER = re.compile(r"^(\d+)[.,]00?$")


@lru_cache(4096)
def plain(name: str) -> str:
    """A name without its letter case, spaces or punctuation."""
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", name).casefold())


def identifier(value: Any) -> str:
    """Spreadsheets and pandas write the id 3 as 3.0. Leading zeros are kept."""
    text = "" if value is None or value != value else str(value).strip()
    return _WHOLE_NUMBER.sub(r"\1", text) if text.endswith((".0", ",0", ".00", ",00")) else text


def truth(value: Any) -> bool | None:
    return _TRUTH.get(identifier(value).lower())


def usual_role(name: str) -> str | None:
    return _ROLES.get(plain(name))


@lru_cache(256)
def desk_of(header: tuple[Any, ...]) -> HelpDesk:
    """The help desk whose messages have these columns."""
    names = {plain(name) for name in header if isinstance(name, str)}
    fitting = (desk for desk in HELP_DESKS if any(marks <= names for marks in desk.marks))
    return next((desk for desk in fitting if names.isdisjoint(desk.lacks)), GENERIC)


@lru_cache(4096)
def _matches(header: tuple[Any, ...], purpose: str, given: str | None) -> tuple[str, ...]:
    names = [name for name in header if isinstance(name, str)]
    if given is not None and given in names:
        return tuple(name for name in names if name == given)
    ranks: list[tuple[str, ...]] = [(plain(given or ""),)]
    if given is None:
        own = desk_of(header).columns.get(purpose, ())
        if own and purpose == "speaker":
            own = ("role", *own)
        ranks = [*((name,) for name in own), *COLUMNS[purpose]]
    found = next(filter(None, ([name for name in names if plain(name) in rank] for rank in ranks)), [])
    # An API may give one value twice, as `sender_id` and within `sender`.
    return tuple(name for name in found if "." not in name or name.replace(".", "_") not in found)


def usual_columns(header: Iterable[str], purpose: str) -> list[str]:
    """The columns with a usual name for this purpose, whatever any help desk or option says."""
    return next(filter(None, ([name for name in header if plain(name) in rank] for rank in COLUMNS[purpose])), [])


@dataclass
class Reader:
    """The options of one read, and what it has counted."""

    options: "Reading"
    counts: Counter[str] = field(default_factory=Counter)
    """What was read, and what was dropped."""
    layouts: Counter[str] = field(default_factory=Counter)
    """How each file was understood, in words."""
    remarks: Counter[str] = field(default_factory=Counter)
    """What was kept, but changed."""
    unused: dict[str, None] = field(default_factory=dict)
    """Columns and keys, in the order of their first appearance."""
    doubts: dict[str, None] = field(default_factory=dict)
    """Readings that may not be what was meant."""
    applied: set[str] = field(default_factory=set)
    """The options that had something to act on."""
    handles: dict[str, str] = field(default_factory=dict)
    """The names of a Slack export's users and channels, by id."""
    agent_seen: bool = False
    block: int = 0
    """The number of the block of lines that it has reached, in a file that several readers share."""
    reject: Callable[[UserError, Any], None] | None = None
    """Takes each bad record with its fault, where a bad record is not to end the reading."""
    _first_fault: str = ""

    @property
    def skips_bad_rows(self) -> bool:
        return self.reject is not None or self.options.bad_rows == "skip"

    def bad_record(self, error: UserError, record: Any) -> None:
        if not self.skips_bad_rows:
            advice = " To set such rows aside and count them, add data.bad_rows=skip."
            has_advice = "data." in str(error).partition(": ")[2] or "limit of" in str(error)
            raise error if has_advice else UserError(f"{error}{advice}")
        self.counts[BAD_ROWS] += 1
        self._first_fault = self._first_fault or str(error)
        if self.reject:
            self.reject(error, record)

    def each(self, records: Iterable["Record"], read: Callable[["Record"], T]) -> Iterator[T]:
        """What `read` makes of each record that is not bad."""
        for record in records:
            try:
                found = read(record)
            except UserError as error:
                self.bad_record(error, record.value)
            else:
                yield found

    def add(self, other: "Reader") -> None:
        """Takes in what another has counted, in another part of the same corpus."""
        self.counts.update(other.counts)
        self.doubts |= other.doubts
        self.applied |= other.applied
        self.agent_seen |= other.agent_seen
        self._first_fault = self._first_fault or other._first_fault

    def note_unused(self, names: Iterable[str]) -> None:
        for name in names:
            if len(self.unused) < _MOST_UNUSED:
                self.unused[name] = None

    def warnings(self) -> list[str]:
        """The warnings of a finished read: rows that were set aside, and options that had no effect."""
        given = self.options.model_dump(exclude_defaults=True, include=set(_OPTIONS))
        names = [name for name in given if name not in ("columns", "roles", "agent")]
        names += [f"columns.{purpose}" for purpose in given.get("columns", {})]
        idle = [f"data.{name}" for name in names if name not in self.applied]
        for option in ("roles", "agent"):
            unseen = [
                name for name in given.get(option, ()) if f"speaker {name.strip().casefold()}" not in self.applied
            ]
            idle += [f"`{name}` in data.{option}" for name in unseen]
        warnings = [*self.doubts] + [f"{option} has no effect on these files" for option in idle]
        if self._first_fault:
            warnings.append(f"{self.counts[BAD_ROWS]:,} {BAD_ROWS}. The first: {self._first_fault}")
        return warnings

    @cached_property
    def _named(self) -> dict[str, str]:
        named: dict[str, str] = {name.strip().casefold(): role for name, role in self.options.roles.items()}
        return named | {name.strip().casefold(): ASSISTANT for name in self.options.agent}

    def is_named(self, speaker: str) -> bool:
        """Whether data.agent or data.roles gives this speaker's role."""
        return speaker.casefold() in self._named

    def is_bot(self, speaker: Any) -> bool:
        name = identifier(speaker)
        return plain(name) in _BOTS and not self.is_named(name)

    def role(self, speaker: Any, where: str, column: str = "", stated: str | None = None) -> str:
        """`stated` is the role that the file gives this speaker elsewhere."""
        name = speaker if speaker in ("user", "assistant") else identifier(speaker)
        if not name:
            raise UserError(f"{where} has no speaker, so its role is unknown.")
        role = self._named.get(name.casefold())
        if role:
            self.agent_seen |= role == ASSISTANT
            self.applied.add(f"speaker {name.casefold()}")
            return role
        role = usual_role(name)
        # Once agents are named, a customer may well be called Ai or Rep.
        if role and not (
            role == ASSISTANT and self.options.agent and plain(name) not in ("assistant", "agent", *_BOTS)
        ):
            return role
        if plain(column) in (*_FLAGS, *_LATER_FLAGS) and truth(name) is not None:
            return ASSISTANT if truth(name) == plain(column).endswith("agent") else USER
        if stated and not (stated == ASSISTANT and self.options.agent):
            return stated
        if self.options.agent:
            return USER
        if self.options.opener:
            self.applied.add("opener")
            return UNDECIDED + name
        raise UserError(
            f"{where}: cannot tell the role of the speaker {name!r:.40}. Name the agents with data.agent=NAME,NAME and "
            "everyone else is a customer; give each role, as in data.roles.NAME=user; or, if whoever opens a chat is "
            "its customer, set data.opener=customer."
        )

    def with_opener(self, dialogue: Dialogue) -> Dialogue:
        """The first undecided speaker takes the role of data.opener, and the others take the opposite one."""
        undecided = [message.role for message in dialogue.messages if message.role.startswith(UNDECIDED)]
        own, other = (USER, ASSISTANT) if self.options.opener == "customer" else (ASSISTANT, USER)
        roles = dict.fromkeys(undecided, other) | dict.fromkeys(undecided[:1], own)
        return replace(dialogue, messages=tuple(replace(m, role=roles.get(m.role, m.role)) for m in dialogue.messages))

    def matches(self, header: Iterable[Any], purpose: str) -> tuple[str, ...]:
        """The columns that fit a purpose best. The option `none` turns a purpose off."""
        given = getattr(self.options.columns, purpose)
        names = tuple(header)
        if given == "none" and _matches(names, purpose, None):
            self.applied.add(f"columns.{purpose}")
        return _matches(names, purpose, given)

    def column(self, header: Iterable[Any], purpose: str, where: str) -> str | None:
        found = self.matches(header, purpose)
        given = getattr(self.options.columns, purpose)
        self.applied.add(f"columns.{purpose}")
        if len(found) > 1:
            choices = " and ".join(map(repr, found))
            raise UserError(f"{where}: both {choices} could be the {purpose}. Choose with data.columns.{purpose}=NAME.")
        if not found and given not in (None, "none"):
            raise UserError(f"{where}: there is no column {given!r}, which data.columns.{purpose} names.")
        return found[0] if found else None
