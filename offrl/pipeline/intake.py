"""From chats to the dialogue shards of a dataset: each dialogue once, with bad rows set aside."""

import json
import re
import sqlite3
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from offrl.config.job import Regeneration
from offrl.corpus.cleaning import Cleaning
from offrl.corpus.dialogue import Dialogue
from offrl.corpus.formats.names import Reader
from offrl.corpus.public import read_named
from offrl.corpus.reading import describe
from offrl.corpus.shards import write_dialogues
from offrl.corpus.splits import cleaned
from offrl.errors import UserError
from offrl.redaction import redacted
from offrl.storage.folder import Folder
from offrl.storage.stage import fingerprint

QUARANTINE = "quarantine.jsonl"
BAD = "bad rows set aside"


class Intake:
    def __init__(self, seen: sqlite3.Connection, scratch: Path) -> None:
        self._seen, self._scratch = seen, scratch

    def is_new(self, identity: str) -> bool:
        return self._seen.execute("insert or ignore into seen values (?)", (identity,)).rowcount == 1

    def _identity(self, dialogue: Dialogue) -> str:
        """An id that is only a place in a file changes when rows are inserted, so a count of equal chats stands in."""
        name: str | int = dialogue.id
        if re.fullmatch(r".+\.\w+:\d+", dialogue.id):
            count = "insert into equal values (?, 1) on conflict do update set n = n + 1 returning n"
            (name,) = self._seen.execute(count, (dialogue.key,)).fetchone()
        return fingerprint(name, dialogue.key, dialogue.agent_turns)

    def take(self, job: Regeneration, cleaning: Cleaning, out: Folder) -> tuple[list[str], Counter[str]]:
        """Writes the dialogues that are new. Returns their shards' names, and the counts of the reading."""
        names, waiting, taken = [], defaultdict[str | None, dict[str, Dialogue]](dict), Counter[str | None]()

        def flush(split: str | None) -> None:
            folder, new = out / "dialogues" / split if split else out / "dialogues", waiting.pop(split)
            name = write_dialogues(folder, list(new.values()), list(new))
            names.append(f"{split}/{name}" if split else name)

        with (self._scratch / QUARANTINE).open("w") as quarantine:

            def reject(error: UserError, row: Any) -> None:
                reader.counts[BAD] += 1
                print(json.dumps({"reason": redacted(str(error)), "row": row}, default=str), file=quarantine)

            reader, limits = Reader(job.data, reject=reject), job.data.limit.identity()
            for split, found in read_named(job.data, reader):
                dialogue = cleaned(found, cleaning, reader.counts)
                if not dialogue.agent_turns or taken[split] == limits.get(split or "train"):
                    continue
                taken[split] += 1
                if self.is_new(identity := self._identity(dialogue)):
                    waiting[split][identity] = dialogue
                    if len(waiting[split]) == job.data.shard_size:
                        flush(split)
        for split in list(waiting):
            flush(split)
        counts, bad = reader.counts, reader.counts[BAD]
        out.remove(QUARANTINE)
        Folder(str(self._scratch)).copy_to(out, [QUARANTINE] * bool(bad))
        if bad > job.max_bad_share * (bad + counts["dialogues"]):
            raise UserError(
                f"{bad:,} of {bad + counts['dialogues']:,} rows are bad, which is above max_bad_share="
                f"{job.max_bad_share:g}. {out}/{QUARANTINE} gives each with its reason."
            )
        if not taken:
            raise UserError(f"{job.data.path or job.data.name} has no agent turn to answer (read: {describe(counts)}).")
        return names, counts


@contextmanager
def intake() -> Iterator[Intake]:
    """What has been seen is kept on disk, so memory does not grow with the corpus."""
    with tempfile.TemporaryDirectory(prefix="offrl-") as scratch, closing(sqlite3.connect(f"{scratch}/seen")) as seen:
        seen.execute("pragma journal_mode = off")
        seen.execute("create table seen (identity text primary key) without rowid")
        seen.execute("create table equal (key text primary key, n integer) without rowid")
        yield Intake(seen, Path(scratch))
