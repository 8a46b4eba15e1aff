"""A help desk's record of one whole ticket. Its messages are read as the rows of a small table."""

from typing import Any

from offrl.corpus import limits
from offrl.corpus.dialogue import ASSISTANT, USER, Dialogue
from offrl.corpus.formats.fields import flattened, record_fields
from offrl.corpus.formats.help_desks import HELP_DESKS, HelpDesk
from offrl.corpus.formats.json_files import Record
from offrl.corpus.formats.names import Reader, desk_of, identifier, usual_role
from offrl.corpus.formats.rows import MessageTable


def _at(value: Any, path: str) -> list[Any]:
    """All that lies at a path, through any lists on the way."""
    found = [value]
    for key in path.split("."):
        inner = [each[key] for each in found if isinstance(each, dict) and each.get(key) is not None]
        found = [item for each in inner for item in (each if isinstance(each, list) else [each])]
    return found


def _rows(record: dict[str, Any], desk: HelpDesk) -> list[dict[str, Any]]:
    rows = [message for path in desk.messages for message in _at(record, path) if isinstance(message, dict)]
    opening = {key: value for key, path in desk.opening.items() for value in _at(record, path)}
    if opening and len(opening) == len(desk.opening):
        return [opening | desk.opening_values, *rows]
    return rows


def _header(rows: list[dict[str, Any]]) -> list[str]:
    return list(dict.fromkeys(key for row in rows for key in row))


def ticket_desk(record: Any) -> HelpDesk | None:
    """The help desk whose ticket this is."""
    if not isinstance(record, dict):
        return None
    return next((desk for desk in HELP_DESKS if desk_of(tuple(_header(_rows(record, desk)))) is desk), None)


def _people(record: dict[str, Any], desk: HelpDesk, rows: list[dict[str, Any]]) -> dict[str, str]:
    """The role of each id that the ticket says anything about."""
    requesters = [identifier(value) for path in desk.requester for value in _at(record, path)]
    roles = {}
    if requesters:
        roles = {identifier(row.get("author_id")): ASSISTANT for row in rows}
        copied_in = _at(record, "email_cc_ids") + _at(record, "collaborator_ids")
        roles |= dict.fromkeys(map(identifier, copied_in), USER)
    for person in (person for path in desk.people for person in _at(record, path) if isinstance(person, dict)):
        role = usual_role(identifier(person.get("role") or person.get("type")))
        if role:
            roles[identifier(person.get("id"))] = role
    return roles | dict.fromkeys(requesters, USER)


def ticket_of(record: Record, desk: HelpDesk, file: str, reader: Reader) -> Dialogue:
    ticket = record.value
    rows = list(map(flattened, _rows(ticket, desk)))
    limits.check_messages(len(rows), record.where)
    table = MessageTable(_header(rows), record.where, reader, people=_people(ticket, desk, rows))
    records = (Record(f"{record.where}, message {number}", number, row) for number, row in enumerate(rows, 1))
    messages = next((dialogue.messages for dialogue in table.dialogues(records, file)), ())
    paths = (*desk.messages, *desk.people, *(path for path in desk.opening.values() if path != "created_at"))
    fields = record_fields(ticket, {"id", *(path.split(".")[0] for path in paths)}, reader)
    return Dialogue(identifier(ticket.get("id")) or f"{file}:{record.number}", messages, fields)
