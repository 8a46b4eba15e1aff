"""Each help desk's layout, as data. Column names are written without case, spaces or punctuation."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from offrl.data.dialogue import ASSISTANT, USER

EVENT = "event"
"""The role of a row that nobody wrote, such as "Ticket assigned"."""
OPENING = "offrl_opening"
"""Marks the row of a message that is kept on the ticket, and so comes first. It holds the role, if that is fixed."""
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
    "data",
)
"""Where an API's answer holds its tickets or messages."""
_OUR_OWN = {"role", "speaker"}
_SET = "(?!false$|0$|null$|none$).+"
_PLACEHOLDER = "(div.*)?conversationwith(web|ios|android|mobileapp)user.*"
_INTERCOM_PARTS = 500
_FRESHDESK_CONVERSATIONS = 10
AUTOMATIC_FLAGS = dict.fromkeys(("isbot", "frombot", "automated", "isautomated"), "true|yes|1")
"""What marks an automatic message in any table."""


def _intercom_shortfall(ticket: dict[str, Any], count: int) -> str | None:
    parts = ticket.get("conversation_parts")
    if parts is None:
        return "have no parts, which a list or a search leaves out. Retrieve each one by its id"
    total = parts.get("total_count") if isinstance(parts, dict) else None
    if count >= _INTERCOM_PARTS or (isinstance(total, int) and total > count):
        return f"lack their earlier parts, since its API gives only the last {_INTERCOM_PARTS}"
    return None


def _freshdesk_shortfall(ticket: dict[str, Any], count: int) -> str | None:
    advice = "Fetch them from /tickets/ID/conversations"
    if "conversations" not in ticket:
        return f"have no replies, which a list of tickets leaves out. {advice}"
    if count == _FRESHDESK_CONVERSATIONS:
        return f"have exactly ten replies and notes, which is where include=conversations stops. {advice}"
    return None


def _chatwoot_shortfall(ticket: dict[str, Any], count: int) -> str | None:
    if count == 1 and "last_non_activity_message" in ticket:
        return "have only their last message, as in a list. Fetch them from /conversations/ID/messages"
    return None


def _paged_shortfall(ticket: dict[str, Any], count: int) -> str | None:
    """Zendesk's Conversation Log and Salesforce say when another page follows."""
    meta = ticket.get("meta")
    comments = ticket.get("CaseComments")
    has_more = isinstance(meta, dict) and meta.get("has_more")
    if has_more or (isinstance(comments, dict) and comments.get("done") is False):
        return "go on in another page. Join each one's pages into one list"
    return None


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
    events: dict[str, str] = field(default_factory=dict)
    """A row is an event, or was deleted or never delivered, if a value matches its column's pattern."""
    automatic: dict[str, str] = field(default_factory=dict)
    """Likewise for what a bot or a rule sent. Values are matched without case, spaces or punctuation."""
    spoken: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """A row with any other value under one of these columns is an event."""
    markup: dict[str, str] = field(default_factory=dict)
    """The columns that hold `html`, or Slack's `mrkdwn`."""
    thread: str | None = None
    """The key that names a conversation, where a message that has none is no error."""
    descriptions: tuple[str, ...] = ()
    """The columns in which each row of a table repeats the customer's first message."""
    has_transcripts: bool = False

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
    customer: tuple[str, ...] = ()
    """Paths to the customer's id that say nothing of anyone else."""
    shortfall: Callable[[dict[str, Any], int], str | None] = lambda ticket, count: None
    """From a ticket and the length of its list of messages: how the vendor cut it short, if it did."""


HELP_DESKS = (
    HelpDesk(
        "Zendesk",
        marks=({"public", "authorid"},),
        columns={"text": ("body", "plainbody", "htmlbody")},
        markup={"htmlbody": "html"},
        roles={"-1": EVENT},
        events={"type": ".*voicecomment", "viasourcerel": "merge", "body": _PLACEHOLDER},
        automatic={"viachannel": "rule|answerbot.*"},
        has_transcripts=True,
        ticket_marks=({"comments", "requester"}, {"comments", "requester_id"}),
        messages=("comments",),
        people=("requester", "submitter", "assignee", "collaborator", "users"),
        requester=("requester.id", "requester_id"),
    ),
    HelpDesk(
        "Zendesk Conversation Log",
        marks=tuple(
            {key, *rest}
            for key in ("reference", "receivedat")
            for rest in (("author", "content"), ("authortype", "contenttype"))
        ),
        lacks=_OUR_OWN,
        columns={
            "speaker": ("authortype",),
            "text": ("contenttext", "contentbody"),
            "time": ("createdat", "receivedat"),
            "author": ("authorzensupportuserid", "authorzensuncouserid"),
        },
        roles={"system": EVENT, "business": ASSISTANT},
        events={"type": ".*voicecomment", "contentbody": _PLACEHOLDER},
        automatic={"authortype": "business"},
        markup={"contentbody": "html"},
        messages=("events",),
        shortfall=_paged_shortfall,
    ),
    HelpDesk(
        "Zendesk Apps",
        marks=({"author", "channel", "message", "timestamp"}, {"authorrole", "channelname", "messagecontent"}),
        lacks=_OUR_OWN,
        columns={"speaker": ("authorrole",), "text": ("messagecontent",), "author": ("authorid",)},
        roles={"admin": ASSISTANT},
        events={"channelname": "internal", "authorrole": "system|trigger|"},
        messages=("conversation",),
        customer=("requester.id",),
    ),
    HelpDesk(
        "Intercom",
        marks=({"parttype"},),
        roles={"lead": USER, "team": ASSISTANT},
        markup={"body": "html"},
        events={"parttype": "conversationsummary", "redacted": "true"},
        automatic={
            "authorfromaiagent": "true",
            "authorisaianswer": "true",
            "authoremail": "operator.*intercomio",
            "deliveredas": "automated|campaignsinitiated|operatorinitiated",
        },
        ticket_marks=({"conversation_parts"},),
        messages=("conversation_parts.conversation_parts", "conversation_parts"),
        openings=tuple(
            {key: f"{source}.{key}" for key in ("body", "author.type", "author.id", "author.email", "delivered_as")}
            | {"created_at": "created_at"}
            for source in ("source", "conversation_message")
        ),
        opening_values=lambda ticket: {"part_type": "comment"},
        customer=("contacts.contacts.id", "user.id"),
        shortfall=_intercom_shortfall,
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
        shortfall=_freshdesk_shortfall,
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
        events={"contentattributesdeleted": "true", "status": "failed|3"},
        automatic={
            "sendertype": "agentbot|captainassistant",
            "contentattributesautomationruleid": _SET,
            "additionalattributescampaignid": _SET,
        },
        ticket_marks=({"messages", "inbox_id"},),
        messages=("messages",),
        customer=("meta.sender.id",),
        shortfall=_chatwoot_shortfall,
    ),
    HelpDesk(
        "Gorgias",
        marks=({"fromagent", "createddatetime"}, {"fromagent", "strippedtext"}),
        lacks=_OUR_OWN,
        columns={"speaker": ("fromagent",), "text": ("strippedtext", "bodytext", "strippedhtml", "bodyhtml")},
        events={"faileddatetime": _SET, "deleteddatetime": _SET},
        automatic={"ruleid": _SET, "via": "rule", "senderemail": "bot658d6f54fbff9b7c6f2d0321"},  # its AI Agent
        markup={"strippedhtml": "html", "bodyhtml": "html"},
        messages=("messages",),
    ),
    HelpDesk(
        "LiveChat",
        marks=({"visibility", "authorid", "type"}, {"recipients", "authorid", "type"}),
        events={"type": "systemmessage|system|file|filledform|form|richmessage|custom"},
        automatic={"propertieslc2welcomemessage": "true", "propertieslc2greetingid": _SET},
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
        automatic={"botid": _SET, "botprofileid": _SET, "user": "uslackbot"},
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
        | dict.fromkeys(
            ("customersuccess", "powercustomersuccess", "cspliteportal", "selfservice", "powerpartner"), USER
        ),
        events={"isdeleted": "true|1"},
        descriptions=("parentdescription", "casedescription", "description"),
        ticket_marks=({"CaseComments"},),
        messages=("CaseComments.records",),
        openings=({"CommentBody": "Description", "CreatedDate": "CreatedDate"},),
        opening_values=lambda ticket: {OPENING: USER},
        shortfall=_paged_shortfall,
    ),
)
GENERIC = HelpDesk("", marks=())
