"""From the readers' chunks to the dialogue shards of a dataset: each dialogue once, with bad rows set aside."""

import logging
import shutil
import sqlite3
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from offrl.core.errors import UserError
from offrl.core.storage.folder import Folder
from offrl.core.storage.stage import fingerprint
from offrl.data.dialogue import FIELDS
from offrl.data.forgotten import is_positional
from offrl.data.formats.names import BAD_ROWS, Reader
from offrl.data.reading import describe, require_named_agents
from offrl.pipeline.job import Regeneration
from offrl.pipeline.stages.read_chats import BadRows, Chunk, PartRead

log = logging.getLogger(__name__)
QUARANTINE = "quarantine.jsonl"
IDENTITY = "identity"


@dataclass(frozen=True)
class AllRead:
    """Marks the end of the input, after the last new shard's name."""

    quarantined: int


class Sharder:
    """The one process that sees every dialogue. What it has seen is kept on disk, so its memory does not grow."""

    def __init__(self, job: Regeneration, parts: int) -> None:
        self._job = job
        self._out = Folder.at(job.out)
        self._reader = Reader(job.data)
        self._parts_left = parts
        self._messages_pending = 0
        self._has_turns = False
        self._waiting: dict[str | None, pa.Table] = {}
        self._quarantine = tempfile.TemporaryFile()  # noqa: SIM115
        self._seen = sqlite3.connect("", check_same_thread=False)  # a temporary file
        self._seen.execute("pragma journal_mode = off")
        self._seen.execute("create table seen (identity text primary key) without rowid")
        self._seen.execute("create table equal (key text primary key, n integer) without rowid")
        stored = self._out / "dialogues"
        for name in stored.sizes():
            if name.endswith(".parquet"):
                for identity in stored.read_table(name, [IDENTITY])[0].to_pylist():
                    self._is_new(identity)

    def __call__(self, message: Chunk | BadRows | PartRead) -> Iterator[str | AllRead]:
        """Takes a reader's message, in any order, and yields the name of each shard that it writes."""
        if isinstance(message, PartRead):
            self._reader.add(message.reader)
            self._parts_left -= 1
            self._messages_pending += message.sent
        else:
            self._messages_pending -= 1
        if isinstance(message, BadRows):
            self._quarantine.write(message.text.encode())
        if isinstance(message, Chunk):
            yield from self._add(message)
        if not self._parts_left and not self._messages_pending:
            self._close()
            yield from (self._write(split, table) for split, table in self._waiting.items() if len(table))
            yield AllRead(self._reader.counts[BAD_ROWS])

    def _is_new(self, identity: str) -> bool:
        return self._seen.execute("insert or ignore into seen values (?)", (identity,)).rowcount == 1

    def _identity(self, dialogue_id: str, key: str, agent_turns: Any) -> str:
        """Fingerprints a dialogue. An id that is only a row number can shift, so a count of equal chats replaces it."""
        name: str | int = dialogue_id
        if is_positional(dialogue_id):
            count = "insert into equal values (?, 1) on conflict do update set n = n + 1 returning n"
            (name,) = self._seen.execute(count, (key,)).fetchone()
        return fingerprint(name, key, agent_turns)

    def _add(self, chunk: Chunk) -> Iterator[str]:
        self._has_turns = True
        described = zip(chunk.table["id"].to_pylist(), chunk.contents, strict=True)
        identities = [self._identity(name, *content) for name, content in described]
        table = chunk.table.append_column(IDENTITY, [identities]).filter(list(map(self._is_new, identities)))
        if chunk.split in self._waiting:
            table = pa.concat_tables([self._waiting[chunk.split], table])
        size = self._job.data.shard_size
        whole = len(table) - len(table) % size
        self._waiting[chunk.split] = table.slice(whole).combine_chunks()
        yield from (self._write(chunk.split, table.slice(start, size)) for start in range(0, whole, size))

    def _write(self, split: str | None, table: pa.Table) -> str:
        file = f"{fingerprint(table[IDENTITY].to_pylist())}.parquet"
        name = f"{split}/{file}" if split else file
        has_fields = table[FIELDS].unique().to_pylist() != ["{}"]
        self._out.write_table(f"dialogues/{name}", table if has_fields else table.drop_columns(FIELDS))
        return name

    def _close(self) -> None:
        job = self._job
        place = job.data.place
        counts = self._reader.counts
        bad = counts[BAD_ROWS]
        self._seen.close()
        self._out.remove(QUARANTINE)
        with self._quarantine:
            if bad:
                self._quarantine.seek(0)
                with self._out.writing(QUARANTINE) as stream:
                    shutil.copyfileobj(self._quarantine, stream)
        if job.data.path:
            require_named_agents(place, self._reader)
        for warning in self._reader.warnings():
            log.warning("%s", warning)
        if bad > job.max_bad_share * (bad + counts["dialogues"]):
            raise UserError(
                f"{bad:,} of {bad + counts['dialogues']:,} rows are bad, which is above max_bad_share="
                f"{job.max_bad_share:g}. {self._out}/{QUARANTINE} gives each with its reason."
            )
        if not self._has_turns:
            raise UserError(f"{place} has no agent turn to answer (read: {describe(counts)}).")
        log.info("Read %s", describe(counts))
