"""The chat that a request is about, from its `messages` or from a help desk's `ticket`."""

from dataclasses import dataclass, replace
from typing import Any

from offrl.core.config.data import Reading
from offrl.core.errors import UserError
from offrl.data.customers import Identity
from offrl.data.dialogue import CUSTOMER, Dialogue, Message
from offrl.data.formats.fields import flattened
from offrl.data.formats.json_files import Record
from offrl.data.formats.names import Reader, identifier
from offrl.data.formats.tickets import page_items, ticket_desk, ticket_of
from offrl.data.limits import checked_text
from offrl.data.text.cleaning import Cleaning
from offrl.serving.schema import Draft, Outcome, Question
from offrl.suggest.request import SuggestRequest, chat_of, check_json

_LATEST_CHARACTERS = 20_000
"""Of a chat, in an answer's id, which must fit in a request beside the chat itself."""


def _read_ticket(given: dict[str, Any]) -> tuple[str | None, Dialogue]:
    """Its id and its chat, read as a job reads an export."""
    check_json(given, "ticket")
    ticket = next(iter(page_items(given)), given)
    desk = ticket_desk(ticket)
    if not desk:
        raise UserError("ticket: it is in no help desk's layout that offrl knows, or has no messages.")
    return identifier(ticket.get("id")) or None, ticket_of(Record("ticket", 1, ticket), desk, "", Reader(Reading()))


@dataclass(frozen=True)
class GivenChat:
    """What a request says of its conversation."""

    conversation: str | None
    agent: str | None
    messages: list[Message]
    fields: dict[str, Any]
    ticket_fields: dict[str, Any]
    """The model may read these. The others are not logged, since nobody chose to send them."""

    @classmethod
    def of(cls, asked: Question | Draft | Outcome) -> "GivenChat":
        check_json([asked.fields], "fields")  # a log stores them a level down
        checked_text(asked.agent or "", "agent")
        if asked.ticket is None:
            if asked.messages is None:
                raise UserError("messages: Field required, unless there is a `ticket`.")
            return cls(asked.conversation, asked.agent, chat_of(asked.messages), asked.fields, {})
        if asked.messages is not None:
            raise UserError("Give `messages` or a `ticket`, not both.")
        name, dialogue = _read_ticket(asked.ticket)
        messages = [Message(message.role, message.content) for message in dialogue.messages]
        return cls(asked.conversation or name, asked.agent, messages, asked.fields, dialogue.fields)

    def request(self, asked: Question | Draft) -> SuggestRequest:
        wanted = asked.model_dump(include={"typed", "k", "sure", "macros", "articles"})
        fields = self.ticket_fields | self.fields
        bare = SuggestRequest.parsed([], conversation=self.conversation, fields=fields, **wanted)
        return replace(bare, messages=self.messages)

    def latest(self) -> "GivenChat":
        """Leaves out the early messages of a very long chat."""
        kept: list[Message] = []
        room = _LATEST_CHARACTERS
        for message in reversed(self.messages):
            if kept and len(message.content) > room:
                break
            kept.append(replace(message, content=message.content[-_LATEST_CHARACTERS:]))
            room -= len(message.content)
        return replace(self, messages=kept[::-1])

    def logged_fields(self, cleaning: Cleaning) -> dict[str, Any]:
        customer = {name: value for name, value in self.ticket_fields.items() if name == CUSTOMER}
        fields = flattened(self.fields)
        identity = Identity.of(Dialogue("", tuple(self.messages), customer))
        pseudonym = identity.pseudonym(cleaning.keep) if cleaning.mask else None
        return dict(cleaning.masked(customer | fields)) | ({CUSTOMER: pseudonym} if pseudonym else {})
