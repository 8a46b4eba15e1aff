"""Which split each dialogue belongs to."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from datetime import datetime, timedelta
from itertools import count

from offrl.core.config.data import Data, Days
from offrl.core.config.parts import Corpus
from offrl.core.errors import UserError
from offrl.core.storage.stage import stable_seed
from offrl.data.customers import Customers, Identity
from offrl.data.dialogue import CUSTOMER, GROUP, Dialogue
from offrl.data.files import sources
from offrl.data.forgotten import LEFT_OUT, is_forgotten
from offrl.data.formats.names import Reader, plain
from offrl.data.formats.times import aware, counts_days, day_first_readings, parse_time
from offrl.data.public import read_named
from offrl.data.reading import Found
from offrl.data.text.cleaning import Cleaning

_EMPTIED = "messages dropped as blank after cleaning"


def cleaned(dialogue: Dialogue, cleaning: Cleaning, counts: Counter[str]) -> Dialogue:
    if not cleaning:
        return dialogue
    messages = cleaning.messages(dialogue.messages)
    counts[_EMPTIED] += len(dialogue.messages) - len(messages)
    if messages and GROUP in dialogue.messages[0].extra:
        messages[0].extra[GROUP] = dialogue.messages[0].extra[GROUP]
    fields = cleaning.masked(dialogue.fields)
    if cleaning.mask and (pseudonym := Identity.of(dialogue).pseudonym(cleaning.keep)):
        fields[CUSTOMER] = pseudonym
    return replace(dialogue, messages=messages, fields=fields)


Cleaned = tuple[str | None, Dialogue, Dialogue]
"""The split that its file gives a dialogue, the dialogue as it was read, and the same after cleaning."""
Read = Callable[[Reader], Iterator[Cleaned]]


def with_cleaned(found: Found, cleaning: Cleaning) -> Iterator[Cleaned]:
    return ((split, dialogue, cleaned(dialogue, cleaning, Counter())) for split, dialogue in found)


class Splitter:
    """A name decides if there is one; then a date, if one is set; then a hash of the content."""

    def __init__(
        self,
        data: Data,
        cleaning: Cleaning,
        forgotten: Collection[str] = (),
        fields: Collection[str] | None = None,
        finish: Callable[[Dialogue], Dialogue] = lambda dialogue: dialogue,
        read: Read | None = None,
    ) -> None:
        """`fields` are the plain names of those to keep; None keeps all. `finish` gets each cleaned dialogue."""
        self._read = read or (lambda reader: with_cleaned(read_named(data, reader), cleaning))
        self._has_own_read = read is not None
        self._fields = fields
        self._finish = finish
        self._data = data
        self._forgotten = forgotten
        self.cleaning = cleaning
        """Once the chats have been read, it keeps the team's own contact details."""
        self.reader = Reader(data)
        self.place = data.place
        self._dates = {name: aware(day) for name, day in (("test", data.test_from), ("dev", data.dev_from)) if day}
        if len(self._dates) == 2 and self._dates["dev"] >= self._dates["test"]:
            raise UserError("data.dev_from must come before data.test_from.")
        self._is_mixed = False
        """Whether only some of a list's places name their splits. Those keep them, and the others are cut."""
        self._oldest: datetime | None = None
        self._first: dict[int, str] = {}
        self._ids: tuple[dict[int, str], dict[int, str]] = {}, {}
        """The splits of chats, and of feedback."""
        self._dated: dict[str, str | None] = {}
        self._ends = 1.0, 0.0
        self.duplicates = 0
        self.overlap: Counter[str] = Counter()
        """Dialogues that an earlier split holds too, by the pair of splits."""

    def _stamp(self, dialogue: Dialogue) -> datetime:
        """Raises ValueError if it has no time, or one that could be read two ways."""
        for message in dialogue.messages:
            keys = ["time"] if "time" in message.extra else self.reader.matches(message.extra, "time")
            if keys:
                stamp = message.extra[keys[0]]
                self.reader.applied.update(("dates", "columns.time"))
                (day_first,), _ = day_first_readings([(f"Dialogue {dialogue.id}", stamp)], self._data.dates)
                return parse_time(stamp, day_first, counts_days([stamp]))
        raise ValueError

    def _began(self, dialogue: Dialogue) -> datetime:
        try:
            return self._stamp(dialogue)
        except (ValueError, OverflowError) as error:
            raise UserError(
                f"Dialogue {dialogue.id} has no clear time, which splitting by date needs. Name the column with "
                "data.columns.time, and the order of day and month with data.dates."
            ) from error

    def _count_back(self, days: Days, named: set[str | None]) -> None:
        """Dates the splits back from the newest conversation, not today, so that the same files give the same run."""
        if named - {None}:
            raise UserError("data.days cuts the splits by date, but these files are already named after splits.")
        newest = max((self._began(each) for given, each in self._raw() if not given), default=None)
        if newest:
            test_from = newest - timedelta(days.test)
            self._dates = {"test": test_from, "dev": test_from - timedelta(days.dev)}
            self._oldest = self._dates["dev"] - timedelta(days.train)

    def _by_date(self, dialogue: Dialogue) -> str | None:
        began = self._began(dialogue)
        found = next((name for name, start in self._dates.items() if began >= start), None)
        return self._dated.setdefault(dialogue.group, found)

    def _cut(self, dialogue: Dialogue, named: set[str | None]) -> str:
        if self._dates and (name := self._by_date(dialogue)):
            return name
        place = stable_seed(dialogue.group) / 16**15
        given = named | self._dates.keys()
        if dialogue.agent_turns:
            self._ends = min(place, self._ends[0]), max(place, self._ends[1])
        if "test" not in given and place < self._data.test_share:
            return "test"
        return "dev" if "dev" not in given and place >= 1 - self._data.dev_share else "train"

    def split_of(self, dialogue: Dialogue, given: str | None, named: set[str | None]) -> str:
        """The split of one dialogue alone. `named` are those that the corpus gives."""
        return given if given and given != "train" else self._cut(dialogue, named)

    def minimal(self, names: Collection[str]) -> "Splitter":
        """A splitter that gives each of `names` one dialogue, for a small corpus that left them empty."""
        shares = {"test": self._ends[0] + 1e-12, "dev": 1 - self._ends[1] + 1e-12}
        changes = {f"{name}_share": share for name, share in shares.items() if name in names}
        data = self._data.model_copy(update=changes)
        return Splitter(data, self.cleaning, self._forgotten, self._fields, self._finish, self._read)

    def _assign(self, dialogue: Dialogue, given: str | None, named: set[str | None]) -> str:
        """A duplicate follows its first copy, and feedback the chat of the same id, unless a name says otherwise."""
        key = int(dialogue.key[:15], 16)
        logged = bool(dialogue.logged)
        name = stable_seed(dialogue.id)
        earlier = self._ids[not logged].get(name) or self._ids[True].get(name) or self._first.get(key)
        split = given or ""
        if given and self._is_mixed:
            self._dated.setdefault(dialogue.group, None)  # so that its conversation's later turns are not held out
        elif (
            given in (None, "train") and logged and self._dates
        ):  # a stock greeting must not pull its chat back in time
            split = self._ids[False].get(name) or self._cut(dialogue, named)
        elif given in (None, "train"):
            split = earlier if earlier and earlier not in named - {"train"} else self._cut(dialogue, named)
        self.duplicates += key in self._first
        self._first.setdefault(key, split)
        self._ids[logged].setdefault(name, split)
        if earlier and earlier != split:
            self.overlap[" and ".join(sorted([earlier, split]))] += 1
        return split

    def _raw(self) -> Found:
        """The dialogues before cleaning, in a pass that counts nothing."""
        if self._has_own_read:
            return ((split, raw) for split, raw, _ in self._read(Reader(self._data)))
        return read_named(self._data, Reader(self._data))

    def __iter__(self) -> Iterator[tuple[str, Dialogue]]:
        data = self._data
        named: set[str | None] = set() if data.name == "synthetic" else {"train", "dev", "test"}
        if data.path:
            named = {split for place in data.paths for split in _splits_named_at(place)}
        identities = []
        of_dialogues = set()
        for given, raw in self._raw():
            named.add(given)  # a file's keys or records may name splits too
            of_dialogues.add(given)
            if not is_forgotten(raw.id, self._forgotten):
                identities.append(Identity.of(raw))
        self._is_mixed = len(data.paths) > 1 and None in of_dialogues and named != {None}
        if self._is_mixed:
            named = set()
        if data.days:
            self._count_back(data.days, named if data.path else set())
        customers = Customers(identities)
        self.cleaning = replace(self.cleaning, keep=sorted({*self.cleaning.keep, *customers.team_contacts}))
        numbers = count()
        for given, raw, dialogue in self._read(self.reader):
            if is_forgotten(dialogue.id, self._forgotten):
                self.reader.counts[LEFT_OUT] += 1
                continue
            number = next(numbers)
            if self._oldest and not given and self._began(raw) < self._oldest:
                self.reader.counts["dialogues before data.days left out"] += 1
                continue
            if not customers.team_contacts.isdisjoint((*identities[number].given, *identities[number].offered)):
                dialogue = cleaned(raw, self.cleaning, Counter())
            if dialogue.fields and self._fields is not None:
                kept = {name: value for name, value in dialogue.fields.items() if plain(name) in self._fields}
                dialogue = replace(dialogue, fields=kept)
            self.reader.counts[_EMPTIED] += len(raw.messages) - len(dialogue.messages)
            if dialogue.messages:
                yield self._assign(dialogue, given, named), _of_customer(self._finish(dialogue), customers.of(number))


def _splits_named_at(place: str) -> set[str | None]:
    files = sources(place)
    named = {source.split for source in files}
    if {None, "train"} <= named:
        stray = next(source for source in files if source.split is None)
        raise UserError(f"{stray.uri} lies beside files named after splits. Move it into train, dev or test.")
    return named


def _of_customer(dialogue: Dialogue, customer: str | None) -> Dialogue:
    fields = {name: value for name, value in dialogue.fields.items() if name != CUSTOMER}
    return replace(dialogue, fields=fields | {CUSTOMER: customer} if customer else fields)


def cleaning_of(job: Corpus) -> Cleaning:
    return Cleaning(**job.clean.model_dump())
