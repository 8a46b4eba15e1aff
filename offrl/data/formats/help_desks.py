"""Each help desk's layout, as data. Column names are written without case, spaces or punctuation."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from offrl.data.dialogue import ASSISTANT, USER

EVENT = "event"
"""The role of a row that nobody wrote, such as "Ticket assigned"."""
PAGES = (
    "tickets",
    "ticket",
    "conversations",
    "chats",
    "payload",
    "data.payload",
    "messages",
    "records",
    "result.records",
)
"""Where an API's answer holds its tickets or messages."""
_OUR_OWN = {"role", "speaker"}


@dataclass(frozen=True)
class HelpDesk:
    """Where a vendor's export departs from the usual names. A path has dots between its keys."""

    name: str
    marks: tuple[set[str], ...]
    """Its messages have all the columns of one of these sets."""
    lacks: set[str] = field(default_factory=set)
    """And none of these, where other tables could have those by chance."""
    columns: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """For each purpose, the names to try before the usual ones."""
    roles: dict[str, str] = field(default_factory=dict)
    """What the values under the speaker's column mean."""
    senders: tuple[str, ...] | None = None
    """What it writes under the usual column for a speaker. Any other role there overrules its own column."""
    events: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """A row with one of these values is an event, or has been deleted."""
    spoken: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """A row with any other value under one of these columns is an event."""
    markup: dict[str, str] = field(default_factory=dict)
    """The columns that hold `html`, or Slack's `mrkdwn`."""
    thread: str | None = None
    """The key that names a conversation, where a message that has none is no error."""

    ticket_marks: tuple[set[str], ...] = ()
    """Keys that tell a record of a whole ticket, even one with no messages."""
    messages: tuple[str, ...] = ()
    """The paths to its lists of messages."""
    openings: tuple[dict[str, str], ...] = ()
    """The ways in which a first message may be kept on the ticket: the path to each of its keys, the text's first."""
    opening_values: Callable[[dict[str, Any]], dict[str, Any]] = dict
    people: tuple[str, ...] = ()
    """Paths to objects with an `id`, and a `role` or `type`."""
    requester: tuple[str, ...] = ()
    """Paths to the customer's id. Anyone else who is not among `people` is then an agent."""


HELP_DESKS = (
    HelpDesk(
        "Zendesk",
        marks=({"public", "authorid"},),
        columns={"text": ("body", "plainbody", "htmlbody")},
        markup={"htmlbody": "html"},
        roles={"-1": EVENT},
        ticket_marks=({"comments", "requester"}, {"comments", "requester_id"}),
        messages=("comments",),
        people=("requester", "submitter", "assignee", "collaborator", "users"),
        requester=("requester.id", "requester_id"),
    ),
    HelpDesk(
        "Intercom",
        marks=({"parttype"},),
        roles={"lead": USER, "team": ASSISTANT},
        markup={"body": "html"},
        events={"parttype": ("conversationsummary",), "redacted": ("true",)},
        ticket_marks=({"conversation_parts"},),
        messages=("conversation_parts.conversation_parts", "conversation_parts"),
        openings=tuple(
            {key: f"{source}.{key}" for key in ("body", "author.type", "author.id")} | {"created_at": "created_at"}
            for source in ("source", "conversation_message")
        ),
        opening_values=lambda ticket: {"part_type": "comment"},
    ),
    HelpDesk(
        "Freshdesk",
        marks=({"incoming", "private"}, {"incoming", "bodytext"}),
        columns={"speaker": ("incoming",), "text": ("bodytext", "body")},
        markup={"body": "html"},
        messages=("conversations",),
        openings=(
            {"body_text": "description_text", "user_id": "requester_id", "created_at": "created_at"},
            {"body": "description", "user_id": "requester_id", "created_at": "created_at"},
        ),
        opening_values=lambda ticket: {"incoming": ticket.get("source") != 10},  # 10 is an e-mail that an agent sent
    ),
    HelpDesk(
        "Chatwoot",
        marks=(
            {"messagetype", "private", "content"},
            {"messagetype", "sendertype", "content"},
            {"messagetype", "inboxid"},
        ),
        lacks=_OUR_OWN,
        columns={"speaker": ("messagetype",)},
        roles={"0": USER, "1": ASSISTANT, "2": EVENT, "3": EVENT, "activity": EVENT, "template": EVENT},
        senders=("", "user", "contact", "agentbot", "captainassistant"),
        events={"contentattributesdeleted": ("true",)},
        ticket_marks=({"messages", "inbox_id"},),
        messages=("messages",),
    ),
    HelpDesk(
        "LiveChat",
        marks=({"visibility", "authorid", "type"}, {"recipients", "authorid", "type"}),
        events={"type": ("systemmessage", "system", "file", "filledform", "form", "richmessage", "custom")},
        ticket_marks=({"users", "thread"}, {"users", "threads"}),
        messages=("thread.events", "threads.events"),
        people=("users",),
    ),
    HelpDesk(
        "Slack",
        marks=({"ts", "threadts"}, {"ts", "user", "type"}, {"ts", "subtype"}),
        lacks=_OUR_OWN | {"conversationid", "chatid", "ticketid", "sessionid", "threadid"},
        columns={"conversation": ("threadts",), "speaker": ("user",), "author": ("user",), "time": ("ts",)},
        spoken={"subtype": ("", "threadbroadcast", "fileshare", "memessage")},
        markup={"text": "mrkdwn"},
        thread="thread_ts",
    ),
    HelpDesk(
        "Salesforce",
        marks=({"commentbody"},),
        columns={
            "conversation": ("parentid",),
            "speaker": ("createdbyusertype", "createdbyname", "creatorname", "createdbyid"),
            "author": ("createdbyid",),
            "text": ("commentbody",),
        },
        roles={"standard": ASSISTANT, "automatedprocess": EVENT}
        | dict.fromkeys(("customersuccess", "powercustomersuccess", "cspliteportal", "selfservice"), USER),
        events={"isdeleted": ("true", "1")},
        ticket_marks=({"CaseComments"},),
        messages=("CaseComments.records",),
    ),
)
GENERIC = HelpDesk("", marks=())
