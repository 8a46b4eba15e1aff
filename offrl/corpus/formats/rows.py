"""Tables with one message a row, grouped by conversation or linked by replies."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from datetime import datetime
from typing import Any

from offrl.corpus import limits
from offrl.corpus.dialogue import Dialogue
from offrl.corpus.formats.json_files import Record
from offrl.corpus.formats.names import CLOCKS, DAYS, Reader, identifier, plain
from offrl.corpus.formats.threads import Post, dialogue_of, threads
from offrl.corpus.formats.times import counts_days, day_first_readings, is_clock, parse_time
from offrl.errors import UserError

_PURPOSES = ("conversation", "speaker", "text", "time", "order", "author", "id", "parent")
_UNDATED = "timestamps ignored (to keep them, set data.dates=day-first or month-first)"


def is_message_table(header: Sequence[Any], reader: Reader) -> bool:
    def has(*purposes: str) -> bool:
        return all(reader.matches(header, purpose) for purpose in purposes)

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


class MessageTable:
    """Reads a table with one message in each row."""

    def __init__(self, header: Sequence[str], where: str, reader: Reader) -> None:
        self._reader = reader
        self._columns = {purpose: reader.column(header, purpose, where) for purpose in _PURPOSES}
        columns = self._columns
        self._linked = bool(columns["id"] and columns["parent"] and not columns["conversation"])
        if not self._linked:  # a bare `id` then names the conversation
            bare = columns["id"] and plain(columns["id"]) == "id" and reader.options.columns.conversation is None
            self._guessed = bool(bare and not columns["conversation"])
            columns |= {
                "conversation": columns["id"] if self._guessed else columns["conversation"],
                "id": None,
                "parent": None,
            }
        if not (self._linked or columns["conversation"] or reader.options.columns.conversation == "none"):
            raise self._no_conversation(where)
        clock = plain(columns["time"] or "") in CLOCKS
        self._day = next((name for name in header if clock and plain(name) in DAYS), None)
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
        return f"{'reply-linked threads' if self._linked else 'one message a row'} ({chosen})"

    def _post(self, record: Record) -> Post | None:
        if not isinstance(record.value, dict):
            raise UserError(f"{record.where}: expected an object with one message.")
        cells = {purpose: record.value.get(name) for purpose, name in self._columns.items()}
        text = cell_text(cells["text"], record.where)
        if not text.strip():
            self._reader.counts["blank messages dropped"] += 1
            if not (self._linked and identifier(cells["id"])):  # in a thread it still links others
                return None
        own = "id" if self._linked else "conversation"
        if self._columns[own] and not identifier(cells[own]):
            raise UserError(f"{record.where}: the cell under {self._columns[own]!r} is empty.")
        role = self._reader.role(cells["speaker"], record.where, self._columns["speaker"] or "") if text.strip() else ""
        stamp = cells["time"] if identifier(cells["time"]) else None
        if self._day and is_clock(stamp):
            if not identifier(day := record.value.get(self._day)):
                raise UserError(f"{record.where}: the cell under {self._day!r} is empty.")
            stamp = f"{day.date() if isinstance(day, datetime) else day} {stamp}"
        try:
            order = float(identifier(cells["order"]) or "nan") if self._columns["order"] else 0
        except ValueError:
            order = float("nan")
        if order != order:
            raise UserError(
                f"{record.where}: {cells['order']!r} is no turn number. To ignore it, set data.columns.order=none."
            )
        ids = (identifier(cells[purpose]) for purpose in (own, "parent", "author"))
        post = Post(record.where, role, text, stamp, order, *ids)
        if not self._linked:
            self._sizes[post.id] += 1
            limits.check_messages(self._sizes[post.id], record.where)
        return post

    def _timed(self, post: Post, day_first: bool, days: bool) -> Post:
        try:
            return post if post.time is None else replace(post, time=parse_time(post.time, day_first, days))
        except (ValueError, OverflowError) as error:
            raise UserError(
                f"{post.where}: {post.time!r:.50} is not a time. To keep the file's order, set data.columns.time=none."
            ) from error

    def _assembled(self, posts: list[Post], file: str) -> list[Dialogue]:
        if self._linked:
            return list(threads(posts, self._reader.counts))
        groups: dict[str, list[Post]] = defaultdict(list)
        for post in posts:
            groups[post.id].append(post)
        if self._guessed and len(groups) == len(posts) > 1:  # those were message ids
            raise self._no_conversation(posts[0].where)
        return [dialogue_of(name or file, group) for name, group in groups.items()]

    def dialogues(self, records: Iterable[Record], file: str) -> Iterator[Dialogue]:
        posts = list(filter(None, map(self._post, records)))
        readings, unclear = day_first_readings([(post.where, post.time) for post in posts], self._reader.options.dates)
        days = counts_days(post.time for post in posts)
        first, *other = (
            self._assembled([self._timed(post, reading, days) for post in posts], file) for reading in readings
        )
        if other and other[0] != first:
            raise UserError(
                f"{unclear} could have the day or the month first, and the messages' order depends on which. "
                "Set data.dates=day-first or data.dates=month-first."
            )
        for dialogue in first:
            if other:
                for message in dialogue.messages:
                    self._reader.counts[_UNDATED] += bool(message.extra.pop("time", None))
            yield dialogue
