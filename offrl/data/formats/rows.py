"""Tables with one message a row, grouped by conversation or linked by replies."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from typing import Any

from offrl.core.errors import UserError
from offrl.data import limits
from offrl.data.dialogue import ASSISTANT, CONTEXT_ONLY, USER, Dialogue, Message
from offrl.data.formats.customers import customer_field, customer_keys, first_customer
from offrl.data.formats.fields import ColumnFields
from offrl.data.formats.help_desks import AUTOMATIC_FLAGS, EVENT, OPENING, HelpDesk
from offrl.data.formats.json_files import Record
from offrl.data.formats.markup import as_text
from offrl.data.formats.names import (
    AUTOMATIC,
    CLOCKS,
    DAYS,
    EVENTS,
    Reader,
    desk_of,
    identifier,
    plain,
    usual_columns,
    usual_role,
)
from offrl.data.formats.notes import NOTES, is_note, note_tests
from offrl.data.formats.ordering import in_order, is_newest_first, without_repeats
from offrl.data.formats.own_words import own_words
from offrl.data.formats.threads import Post, customer_among, threads
from offrl.data.formats.times import counts_days, day_first_readings, has_numeric_date, is_clock, lacks_hour, parse_time
from offrl.data.formats.transcripts import is_transcript, transcript_messages

PURPOSES = ("conversation", "speaker", "text", "time", "order", "author", "id", "parent")
_UNDATED = "timestamps ignored (to keep them, set data.dates=day-first, month-first or year-first)"
_BLANK = "blank messages dropped"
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


def _has_match(row: dict[str, Any], patterns: dict[str, str]) -> bool:
    return any(re.fullmatch(pattern, plain(identifier(row.get(name))[:100])) for name, pattern in patterns.items())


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
            reader.column(header, "customer", where)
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
        self._events = {named[key]: pattern for key, pattern in self._desk.events.items() if key in named}
        automatic = AUTOMATIC_FLAGS | self._desk.automatic
        self._automatic = {name: automatic[plain(name)] for name in header if plain(name) in automatic}
        self._description = next((named[key] for key in self._desk.descriptions if key in named), None)
        unclaimed = tuple(name for name in header if name not in (columns["speaker"], columns["text"]))
        self._customers = customer_keys(unclaimed, reader.options.columns.customer)
        # A name or a letter in the author's column may be the same in every conversation.
        has_author_ids = bool(self._desk.name) or plain(columns["author"] or "").endswith(("id", "email"))
        self._authors_are_customers = has_author_ids and not reader.options.columns.customer
        has_two_speakers = self._desk.senders and not reader.options.columns.speaker
        self._sender = next(iter(usual_columns(header, "speaker")), None) if has_two_speakers else None
        spare_texts = self._desk.columns.get("text", ()) if not reader.options.columns.text else ()
        self._texts = list(dict.fromkeys([columns["text"] or "", *(named[key] for key in spare_texts if key in named)]))
        used = {*columns.values(), self._day, self._requester, self._sender, *self._spoken, *self._events, *self._texts}
        used.update(
            note_tests(tuple(header), reader.options.columns.note), self._automatic, (self._description, OPENING)
        )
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
        if row.get(OPENING):
            return str(row[OPENING])
        if self._desk.thread and _has_match(row, self._automatic):  # an app posts under a user's id of its own
            return ASSISTANT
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
        is_unspoken = any(plain(identifier(row.get(name))) not in values for name, values in self._spoken.items())
        return is_unspoken or _has_match(row, self._events)

    def _is_automatic(self, row: dict[str, Any]) -> bool:
        return _has_match(row, self._automatic) or self._reader.is_bot(row.get(self._columns["speaker"] or ""))

    def _is_transcript(self, row: dict[str, Any], text: str, where: str) -> bool:
        """Zendesk itself may file a chat as a private comment. One that an agent pasted into a note stays a note."""
        if not self._desk.has_transcripts or self._linked or not is_transcript(text):
            return False
        is_zendesks = (
            row.get("via.channel") == "chat_transcript" or identifier(row.get(self._columns["speaker"] or "")) == "-1"
        )
        return is_zendesks or not is_note(row, where, self._reader)

    def _customer(self, row: dict[str, Any], role: str, author: str) -> str:
        named = customer_field({key: row.get(key) for key in self._customers}, self._reader)
        if not named and role == USER and self._authors_are_customers and not self._reader.is_named(author):
            return first_customer([author])
        return next(iter(named.values()), "")

    def _said(self, row: dict[str, Any], where: str) -> list[Message]:
        """A row's messages. There is none if it is left out, and it is then counted."""
        reader = self._reader
        text = self._text(row, where)
        if self._desk.name and self._is_event(row):
            reason = EVENTS
        elif not text.strip():
            reason = _BLANK
        elif self._desk.thread and self._columns["conversation"] and not row.get(self._columns["conversation"]):
            reason = _UNTHREADED
        elif self._is_transcript(row, text, where):
            return list(transcript_messages(text, self._people, where, reader))
        elif is_note(row, where, reader):
            if reader.options.notes:
                return [Message("system", text)]
            reason = NOTES
        elif (role := self._role(row, where)) == EVENT:
            reason = EVENTS
        else:
            text, calls = own_words(role, text, reader)
            spoken = [Message(role, text)] if text else []
            if spoken or calls:
                return spoken + [Message("tool", call) for call in calls]
            reason = _BLANK
        reader.counts[reason] += 1
        return []

    def _stamp(self, row: dict[str, Any], where: str) -> Any:
        stamp = row.get(self._columns["time"] or "")
        if not self._columns["time"] or not identifier(stamp):
            return None
        if lacks_hour(stamp):
            raise UserError(
                f"{where}: a spreadsheet has cut the time to minutes and seconds ({stamp}). Export the file again, or "
                "keep the file's order with data.columns.time=none."
            )
        if self._day and is_clock(stamp):
            day = row.get(self._day)
            if not identifier(day):
                raise UserError(f"{where}: the cell under {self._day!r} is empty.")
            return f"{day.date() if isinstance(day, datetime) else day} {stamp}"
        return stamp

    def _order(self, row: dict[str, Any], where: str) -> float:
        if not self._columns["order"] or OPENING in row:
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
        said = self._said(row, where)
        role = said[0].role if said else ""
        own = columns["id" if self._linked else "conversation"]
        name = exact_id(row.get(own), where) if own else ""
        if not role and not (self._linked and name):  # in a thread it still links others
            return None
        if own and not name:
            raise UserError(f"{where}: the cell under {own!r} is empty.")
        parent = exact_id(row.get(columns["parent"]), where) if columns["parent"] else ""
        author = identifier(row.get(columns["author"])) if columns["author"] else ""
        row_id = identifier(row.get(columns["id"])) if columns["id"] else ""
        post = Post(
            where,
            role,
            "\n".join(message.content for message in (said[:1] if self._linked else said)),
            self._stamp(row, where),
            self._order(row, where),
            name,
            parent,
            author,
            row_id,
            customer=self._customer(row, role, author),
            is_automatic=role == ASSISTANT and (CONTEXT_ONLY in said[0].extra or self._is_automatic(row)),
            is_opening=OPENING in row,
            parts=tuple(said) if len(said) > 1 else (),
        )
        if not self._linked:
            self._sizes[name] += len(said)
            limits.check_messages(self._sizes[name], where)
            self._fields.add(name, row)
        return post

    def _with_descriptions(self, records: Iterable[Record]) -> Iterator[Record]:
        """Adds a row for each conversation's first message, where its rows only repeat that in a column."""
        conversation = self._columns["conversation"] or ""
        described = set()
        for record in records:
            row = record.value if isinstance(record.value, dict) else {}
            name = identifier(row.get(conversation))
            if name not in described and identifier(row.get(self._description)):
                described.add(name)
                opening = {conversation: row.get(conversation), self._texts[0]: row[self._description], OPENING: USER}
                yield record._replace(value=opening)
            yield record

    def _posts(self, records: Iterable[Record]) -> list[Post]:
        """A bot is the agent only in a table that has no other, and that is no help desk's."""
        rows = self._with_descriptions(records) if self._description else records
        posts = [post for post in self._reader.each(rows, self._post) if post]
        has_agents = any(post.role == ASSISTANT and not post.is_automatic for post in posts)
        if not (has_agents or self._desk.name or self._automatic):
            return [post._replace(is_automatic=False) for post in posts]
        self._reader.remarks.update(AUTOMATIC for post in posts if post.is_automatic and not post.parts)
        return posts

    def _timed(self, posts: list[Post], order: str, days: bool) -> Iterator[Post]:
        for post in posts:
            try:
                yield post if post.time is None else post._replace(time=parse_time(post.time, order, days))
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
        dialogues = []
        for name, group in distinct.items():
            ordered = in_order(group, newest_first)
            messages = tuple(message for post in ordered for message in post.messages())
            dialogues.append(Dialogue(name or file, messages, self._fields.of(name) | customer_among(ordered)))
        return dialogues

    def dialogues(self, records: Iterable[Record], file: str) -> Iterator[Dialogue]:
        reader = self._reader
        posts = self._posts(records)
        reader.note_unused(self._fields.varying)
        readings, unclear = day_first_readings([(post.where, post.time) for post in posts], reader.options.dates)
        if reader.options.dates and any(has_numeric_date(post.time) for post in posts):
            reader.applied.add("dates")
        days = counts_days(post.time for post in posts)
        timed = list(self._timed(posts, readings[0], days))
        dialogues = self._assembled(timed, file, reader.counts)
        if len(readings) > 1:
            readable = {post.where for post in timed}
            for reading in readings[1:]:
                other = self._timed([post for post in posts if post.where in readable], reading, days)
                if self._assembled(list(other), file, Counter()) != dialogues:
                    choices = " or ".join(f"the {each.removesuffix('-first')}" for each in readings)
                    raise UserError(
                        f"{unclear} could have {choices} first, and the messages' order depends on which. "
                        f"Set {' or '.join(f'data.dates={each}' for each in readings)}."
                    )
            for dialogue in dialogues:
                reader.counts[_UNDATED] += sum(bool(m.extra.pop("time", None)) for m in dialogue.messages)
        yield from dialogues
