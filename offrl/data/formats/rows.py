"""Tables with one message a row, grouped by conversation or linked by replies."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from typing import Any

from offrl.core.errors import UserError
from offrl.data import limits
from offrl.data.dialogue import ASSISTANT, USER, Dialogue
from offrl.data.formats.fields import ColumnFields
from offrl.data.formats.help_desks import EVENT, HelpDesk
from offrl.data.formats.json_files import Record
from offrl.data.formats.markup import as_text
from offrl.data.formats.names import CLOCKS, DAYS, Reader, desk_of, identifier, plain, usual_columns, usual_role
from offrl.data.formats.notes import NOTES, is_note, note_tests
from offrl.data.formats.ordering import in_order, is_newest_first, without_repeats
from offrl.data.formats.threads import Post, threads
from offrl.data.formats.times import counts_days, day_first_readings, has_numeric_date, is_clock, parse_time

PURPOSES = ("conversation", "speaker", "text", "time", "order", "author", "id", "parent")
_UNDATED = "timestamps ignored (to keep them, set data.dates=day-first or month-first)"
_EVENTS = "events, automatic and deleted messages dropped"
_UNTHREADED = "messages outside any thread dropped"
_ROUNDED = re.compile(r"\d(?:[.,]\d+)?[eE]\+\d+")


def is_message_table(header: Sequence[Any], reader: Reader) -> bool:
    def has(*purposes: str) -> bool:
        return all(reader.matches(header, purpose) for purpose in purposes)

    if desk_of(tuple(header)).thread:
        return has("text")
    return has("text", "speaker") and (
        has("conversation") or has("id") or reader.options.columns.conversation == "none"
    )


def cell_text(value: Any, where: str) -> str:
    """A spreadsheet stores the message 4471 as a number."""
    if value is None or value != value:
        return ""
    whole = isinstance(value, float) and value.is_integer()
    return limits.checked_text(
        value if isinstance(value, str | list | dict) else str(int(value) if whole else value), f"{where}: the text"
    )


def exact_id(value: Any, where: str) -> str:
    """A spreadsheet keeps 15 digits of a number, and may save only six. Different ids then become one."""
    name = identifier(value)
    if ("+" in name and _ROUNDED.fullmatch(name)) or (isinstance(value, float) and value >= 1e15):
        raise UserError(
            f"{where}: a spreadsheet has rounded the id {name}, so different ids may have merged. Export the file "
            "again, and open that column as text."
        )
    return name


class MessageTable:
    """Reads a table with one message in each row."""

    def __init__(
        self,
        header: Sequence[str],
        where: str,
        reader: Reader,
        ticket_desk: HelpDesk | None = None,
        people: dict[str, str] | None = None,
    ) -> None:
        """The last two are for the messages of one ticket: whose it is, and the roles that it states."""
        self._reader = reader
        self._people = people or {}
        self._is_ticket = ticket_desk is not None
        self._desk = ticket_desk or desk_of(tuple(header))
        if not self._is_ticket:
            reader.column(header, "note", where)  # a name that is wrong must not let the notes through
        if self._desk.thread and not reader.matches(header, "conversation"):
            header = [*header, self._desk.thread]
        self._columns = columns = {purpose: reader.column(header, purpose, where) for purpose in PURPOSES}
        self._linked = bool(columns["id"] and columns["parent"] and not columns["conversation"]) and not self._is_ticket
        self._guessed = False
        if self._is_ticket:
            columns["conversation"] = None
        elif not self._linked and not columns["conversation"] and reader.options.columns.conversation != "none":
            if not columns["id"] or plain(columns["id"]) != "id":
                raise self._no_conversation(where)
            self._guessed = True  # a bare `id` names the conversation
            columns |= {"conversation": columns["id"], "id": None}
        if not self._linked:
            columns["parent"] = None
        named = {plain(name): name for name in header}
        has_clock = plain(columns["time"] or "") in CLOCKS
        self._day = next((name for name in header if has_clock and plain(name) in DAYS), None)
        self._requester = named.get("requesterid") if plain(columns["speaker"] or "") == "authorid" else None
        self._spoken = {named[key]: values for key, values in self._desk.spoken.items() if key in named}
        self._events = {named[key]: values for key, values in self._desk.events.items() if key in named}
        has_two_speakers = self._desk.senders and not reader.options.columns.speaker
        self._sender = next(iter(usual_columns(header, "speaker")), None) if has_two_speakers else None
        spare_texts = self._desk.columns.get("text", ()) if not reader.options.columns.text else ()
        self._texts = list(dict.fromkeys([columns["text"] or "", *(named[key] for key in spare_texts if key in named)]))
        used = {*columns.values(), self._day, self._requester, self._sender, *self._spoken, *self._events, *self._texts}
        used.update(note_tests(tuple(header), reader.options.columns.note))
        others = [name for name in header if name not in used]
        has_fields = not (self._linked or self._is_ticket)
        self._fields = ColumnFields(name for name in others if has_fields and name.strip())
        reader.note_unused(name for name in others if not has_fields and name.strip())
        self._sizes: Counter[str] = Counter()

    @staticmethod
    def _no_conversation(where: str) -> UserError:
        return UserError(
            f"{where}: no column says which conversation a message belongs to. Name it with "
            "data.columns.conversation=NAME, or set that to `none` if each file is one conversation."
        )

    @property
    def layout(self) -> str:
        chosen = ", ".join(f"{purpose}: {name!r}" for purpose, name in self._columns.items() if name)
        kind = "reply-linked threads" if self._linked else "one message a row"
        return f"{self._desk.name}, {kind} ({chosen})" if self._desk.name else f"{kind} ({chosen})"

    def _text(self, row: dict[str, Any], where: str) -> str:
        for name in self._texts:
            text = cell_text(row.get(name), where)
            if text.strip():
                return as_text(text, self._desk.markup.get(plain(name)), self._reader)
        return ""

    def _role(self, row: dict[str, Any], where: str) -> str:
        column = self._columns["speaker"] or ""
        name = identifier(row.get(column))
        stated = self._desk.roles.get(name.lower()) or self._people.get(name)
        if self._sender:
            sender = identifier(row.get(self._sender))
            is_anothers = plain(sender) not in (self._desk.senders or ()) and usual_role(sender)
            if is_anothers or not (stated or usual_role(name)):
                return self._reader.role(sender, where, self._sender)
        if self._requester and not stated and identifier(row.get(self._requester)):
            stated = USER if name == identifier(row[self._requester]) else ASSISTANT
        return self._reader.role(name, where, column, stated)

    def _is_event(self, row: dict[str, Any]) -> bool:
        cells = {name: plain(identifier(row.get(name))) for name in (*self._spoken, *self._events)}
        is_unspoken = any(cells[name] not in values for name, values in self._spoken.items())
        return is_unspoken or any(cells[name] in values for name, values in self._events.items())

    def _said(self, row: dict[str, Any], where: str) -> tuple[str, str]:
        """A row's role and text. Both are empty if it is left out, and it is then counted."""
        reader = self._reader
        text = self._text(row, where)
        if self._desk.name and self._is_event(row):
            reason = _EVENTS
        elif not text.strip():
            reason = "blank messages dropped"
        elif self._desk.thread and self._columns["conversation"] and not row.get(self._columns["conversation"]):
            reason = _UNTHREADED
        elif is_note(row, where, reader):
            if reader.options.notes:
                return "system", text
            reason = NOTES
        else:
            role = self._role(row, where)
            if role != EVENT:
                return role, text
            reason = _EVENTS
        reader.counts[reason] += 1
        return "", ""

    def _stamp(self, row: dict[str, Any], where: str) -> Any:
        stamp = row.get(self._columns["time"] or "")
        if not self._columns["time"] or not identifier(stamp):
            return None
        if self._day and is_clock(stamp):
            day = row.get(self._day)
            if not identifier(day):
                raise UserError(f"{where}: the cell under {self._day!r} is empty.")
            return f"{day.date() if isinstance(day, datetime) else day} {stamp}"
        return stamp

    def _order(self, row: dict[str, Any], where: str) -> float:
        if not self._columns["order"]:
            return 0
        cell = row.get(self._columns["order"])
        try:
            order = float(identifier(cell) or "nan")
        except ValueError:
            order = float("nan")
        if order != order:
            raise UserError(f"{where}: {cell!r} is no turn number. To ignore it, set data.columns.order=none.")
        return order

    def _post(self, record: Record) -> Post | None:
        row, where = record.value, record.where
        if not isinstance(row, dict):
            raise UserError(f"{where}: expected an object with one message.")
        columns = self._columns
        role, text = self._said(row, where)
        own = columns["id" if self._linked else "conversation"]
        name = exact_id(row.get(own), where) if own else ""
        if not role and not (self._linked and name):  # in a thread it still links others
            return None
        if own and not name:
            raise UserError(f"{where}: the cell under {own!r} is empty.")
        parent = exact_id(row.get(columns["parent"]), where) if columns["parent"] else ""
        author = identifier(row.get(columns["author"])) if columns["author"] else ""
        row_id = identifier(row.get(columns["id"])) if columns["id"] else ""
        post = Post(where, role, text, self._stamp(row, where), self._order(row, where), name, parent, author, row_id)
        if not self._linked:
            self._sizes[name] += 1
            limits.check_messages(self._sizes[name], where)
            self._fields.add(name, row)
        return post

    def _timed(self, posts: list[Post], day_first: bool, days: bool) -> Iterator[Post]:
        for post in posts:
            try:
                yield post if post.time is None else post._replace(time=parse_time(post.time, day_first, days))
            except (ValueError, OverflowError):
                advice = "To keep the file's order, set data.columns.time=none."
                self._reader.bad_record(
                    UserError(f"{post.where}: {post.time!r:.50} is not a time. {advice}"), post.text
                )

    def _assembled(self, posts: list[Post], file: str, counts: Counter[str]) -> list[Dialogue]:
        if self._linked:
            return list(threads(posts, counts))
        groups: dict[str, list[Post]] = defaultdict(list)
        for post in posts:
            groups[post.id].append(post)
        if self._guessed and len(groups) == len(posts) > 1:  # those were message ids
            raise self._no_conversation(posts[0].where)
        distinct = {name: without_repeats(group, counts) for name, group in groups.items()}
        newest_first = is_newest_first(distinct.values())
        return [
            Dialogue(name or file, tuple(p.message() for p in in_order(group, newest_first)), self._fields.of(name))
            for name, group in distinct.items()
        ]

    def dialogues(self, records: Iterable[Record], file: str) -> Iterator[Dialogue]:
        reader = self._reader
        posts = [post for post in reader.each(records, self._post) if post]
        reader.note_unused(self._fields.varying)
        readings, unclear = day_first_readings([(post.where, post.time) for post in posts], reader.options.dates)
        if reader.options.dates and any(has_numeric_date(post.time) for post in posts):
            reader.applied.add("dates")
        days = counts_days(post.time for post in posts)
        timed = list(self._timed(posts, readings[0], days))
        dialogues = self._assembled(timed, file, reader.counts)
        if len(readings) > 1:
            readable = {post.where for post in timed}
            other = self._timed([post for post in posts if post.where in readable], readings[1], days)
            if self._assembled(list(other), file, Counter()) != dialogues:
                raise UserError(
                    f"{unclear} could have the day or the month first, and the messages' order depends on which. "
                    "Set data.dates=day-first or data.dates=month-first."
                )
            for dialogue in dialogues:
                reader.counts[_UNDATED] += sum(bool(m.extra.pop("time", None)) for m in dialogue.messages)
        yield from dialogues
