"""A help desk's record of one whole ticket, whose messages are read as a small table; and an API's pages."""

from collections.abc import Iterable, Iterator
from typing import Any

from offrl.data import limits
from offrl.data.dialogue import ASSISTANT, CUSTOMER, USER, Dialogue
from offrl.data.formats.chats import record_id
from offrl.data.formats.customers import first_customer
from offrl.data.formats.fields import flattened, record_fields
from offrl.data.formats.help_desks import HELP_DESKS, OPENING, PAGES, HelpDesk
from offrl.data.formats.json_files import Record
from offrl.data.formats.names import Reader, desk_of, identifier, usual_role
from offrl.data.formats.rows import MessageTable

_OWNERS = ("ticket_id", "conversation_id", "ParentId")


def _at(value: Any, path: str) -> list[Any]:
    """Collects the values at a path, through any lists on the way."""
    found = [value]
    for key in path.split("."):
        inner = [each[key] for each in found if isinstance(each, dict) and each.get(key) is not None]
        found = [item for each in inner for item in (each if isinstance(each, list) else [each])]
    return found


def _objects(value: Any, path: str) -> list[dict[str, Any]]:
    """The objects at a path, but for any that only wraps a list of the same name."""
    return [each for each in _at(value, path) if isinstance(each, dict) and path not in each]


def _opening(record: dict[str, Any], desk: HelpDesk) -> list[dict[str, Any]]:
    for paths in desk.openings:
        message = {key: value for key, path in paths.items() for value in _at(record, path)}
        if next(iter(paths)) in message:
            return [message | {OPENING: ""} | desk.opening_values(record)]
    return []


def _rows(record: dict[str, Any], desk: HelpDesk) -> list[dict[str, Any]]:
    return [*_opening(record, desk), *(message for path in desk.messages for message in _objects(record, path))]


def _header(rows: list[dict[str, Any]]) -> list[str]:
    return list(dict.fromkeys(key for row in rows for key in row))


def _is_ticket(record: dict[str, Any], desk: HelpDesk) -> bool:
    rows = _rows(record, desk)
    if any(len({str(row[key]) for row in rows if key in row}) > 1 for key in _OWNERS):
        return False
    telling = [row for row in rows if not row.get(OPENING)]  # any record may have a description
    theirs = desk_of(tuple(_header(telling))) is desk
    return theirs or (any(marks <= record.keys() for marks in desk.ticket_marks) and not any("role" in r for r in rows))


def ticket_desk(record: Any) -> HelpDesk | None:
    """The help desk whose ticket this is."""
    return next((desk for desk in HELP_DESKS if _is_ticket(record, desk)), None) if isinstance(record, dict) else None


def page_items(record: Any) -> list[dict[str, Any]]:
    """The tickets or messages in one answer of a help desk's API. Empty for any other record."""
    if not isinstance(record, dict) or ticket_desk(record):
        return []
    for items in filter(None, (_objects(record, path) for path in PAGES)):
        if ticket_desk(items[0]):
            people = {"users": record["users"]} if "users" in record else {}  # Zendesk lists them once for a page
            return [people | item for item in items]
        if desk_of(tuple(items[0])).name and any(key in items[0] for key in _OWNERS):
            return items
    return []


def unpaged(records: Iterable[Record], reader: Reader) -> Iterator[Record]:
    for record in records:
        items = page_items(record.value)
        if ticket_desk(record.value):
            yield record
        elif not items:
            reader.counts["pages with no messages skipped"] += 1
        for number, item in enumerate(items, 1):
            yield record._replace(where=f"{record.where}, item {number}", value=item)


def _people(record: dict[str, Any], desk: HelpDesk, rows: list[dict[str, Any]]) -> dict[str, str]:
    """The role of each id and name that the ticket says anything about. Later sources are the surer ones."""

    def ids(*paths: str) -> list[str]:
        return [identifier(value) for path in paths for value in _at(record, path)]

    roles = {}
    if ids(*desk.requester):
        roles = {identifier(row.get("author_id")): ASSISTANT for row in rows}
        roles |= dict.fromkeys(ids("email_cc_ids", "collaborator_ids"), USER)
        roles |= dict.fromkeys(ids("assignee_id", "follower_ids"), ASSISTANT)
    for person in (person for path in desk.people for person in _objects(record, path)):
        role = usual_role(identifier(person.get("role") or person.get("type")))
        if identifier(person.get("id")) in ids(*desk.requester):
            role = USER
        elif not role and identifier(person.get("id")) in ids("assignee.id", "assignee_id"):
            role = ASSISTANT
        if role:
            roles |= {identifier(person[key]): role for key in ("id", "name") if person.get(key) is not None}
    return roles | dict.fromkeys(ids(*desk.requester), USER)


def ticket_of(record: Record, desk: HelpDesk, file: str, reader: Reader) -> Dialogue:
    ticket = record.value
    name, id_key = record_id(record, file)
    rows = list(map(flattened, _rows(ticket, desk)))
    if not rows:
        return Dialogue(name, ())
    limits.check_messages(len(rows), record.where)
    shortfall = desk.shortfall(ticket, sum(OPENING not in row for row in rows))
    if shortfall:
        reader.doubts[f"Some {desk.name} conversations {shortfall}"] = None
    table = MessageTable(_header(rows), record.where, reader, desk, _people(ticket, desk, rows))
    records = (Record(f"{record.where}, message {number}", number, row) for number, row in enumerate(rows, 1))
    dialogue = next(table.dialogues(records, file), Dialogue(name, ()))
    paths = (*desk.messages, *desk.people, *(next(iter(paths.values())) for paths in desk.openings))
    fields = record_fields(ticket, {id_key, *(path.split(".")[0] for path in paths)}, reader)
    customer = first_customer(value for path in (*desk.requester, *desk.customer) for value in _at(ticket, path))
    if customer and not reader.options.columns.customer:
        fields[CUSTOMER] = customer
    return Dialogue(name, dialogue.messages, dialogue.fields | fields)
