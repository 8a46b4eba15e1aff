"""Each help desk's layout, as data. Column names are written without case, spaces or punctuation."""

from dataclasses import dataclass, field
from typing import Any

from offrl.corpus.dialogue import ASSISTANT, USER

EVENT = "event"
"""The role of a row that nobody wrote, such as "Ticket assigned"."""


@dataclass(frozen=True)
class HelpDesk:
    """Where a vendor's export departs from the usual names. A path has dots between its keys."""

    name: str
    marks: tuple[set[str], ...]
    """Its messages have all the columns of one of these sets."""
    columns: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """For each purpose, the names to try before the usual ones."""
    roles: dict[str, str] = field(default_factory=dict)
    """What the values under the speaker's column mean."""
    spoken: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """A row with any other value under one of these columns is an event."""
    markup: dict[str, str] = field(default_factory=dict)
    """The columns that hold `html`, or Slack's `mrkdwn`."""
    thread: str | None = None
    """The key that names a conversation, where a message that has none is no error."""

    messages: tuple[str, ...] = ()
    """In a record of a whole ticket: the paths to its lists of messages."""
    opening: dict[str, str] = field(default_factory=dict)
    """For a first message that is kept on the ticket: the path to each of its keys."""
    opening_values: dict[str, Any] = field(default_factory=dict)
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
        messages=("comments",),
        people=("requester", "submitter", "assignee", "collaborator", "users"),
        requester=("requester.id", "requester_id"),
    ),
    HelpDesk(
        "Intercom",
        marks=({"parttype"},),
        roles={"lead": USER, "team": ASSISTANT},
        markup={"body": "html"},
        messages=("conversation_parts.conversation_parts",),
        opening={
            "body": "source.body",
            "author.type": "source.author.type",
            "author.id": "source.author.id",
            "created_at": "created_at",
        },
        opening_values={"part_type": "comment"},
    ),
    HelpDesk(
        "Freshdesk",
        marks=({"incoming", "private"}, {"incoming", "bodytext"}),
        columns={"speaker": ("incoming",), "text": ("bodytext", "body")},
        markup={"body": "html"},
        messages=("conversations",),
        opening={"body_text": "description_text", "user_id": "requester_id", "created_at": "created_at"},
        opening_values={"incoming": True},
    ),
    HelpDesk(
        "Chatwoot",
        marks=({"messagetype", "private", "content"}, {"messagetype", "inboxid"}),
        columns={"speaker": ("messagetype",)},
        roles={"0": USER, "1": ASSISTANT, "2": EVENT, "3": EVENT, "activity": EVENT, "template": EVENT},
        messages=("messages",),
    ),
    HelpDesk(
        "LiveChat",
        marks=({"visibility", "authorid", "type"}, {"recipients", "authorid", "type"}),
        spoken={"type": ("message", "")},
        messages=("thread.events", "threads.events"),
        people=("users",),
    ),
    HelpDesk(
        "Slack",
        marks=({"ts", "threadts"}, {"ts", "user", "type"}, {"ts", "subtype"}),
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
    ),
)
GENERIC = HelpDesk("", marks=())
