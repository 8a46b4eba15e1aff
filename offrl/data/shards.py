"""Dialogues and their candidates as Parquet shards. A shard keeps its file name through every stage."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa

from offrl.core.storage.folder import Folder
from offrl.core.storage.stage import FORMAT, fingerprint
from offrl.data.dialogue import CUSTOMER, FIELDS, GOLD, Candidate, Dialogue, Example, Message

_VERSION = {"offrl_format": str(FORMAT)}
_MESSAGE = pa.struct([("role", pa.string()), ("content", pa.string()), ("extra", pa.string())])
DIALOGUES = pa.schema([("id", pa.string()), ("messages", pa.list_(_MESSAGE))], _VERSION)
CANDIDATES = pa.schema(
    [
        ("dialogue", pa.int32()),
        ("dialogue_id", pa.string()),
        ("turn", pa.int32()),
        ("rank", pa.int32()),
        ("text", pa.string()),
        ("tokens", pa.list_(pa.int32())),
        ("cut_off", pa.bool_()),
        ("bertscore", pa.float64()),
        ("approximate", pa.bool_()),
        ("measures", pa.map_(pa.string(), pa.float64())),
    ],
    _VERSION,
)


def _rows(dialogues: Sequence[Dialogue]) -> list[dict[str, Any]]:
    return [
        {
            "id": dialogue.id,
            "messages": [
                {"role": m.role, "content": m.content, "extra": json.dumps(m.extra, default=str) if m.extra else None}
                for m in dialogue.messages
            ],
        }
        for dialogue in dialogues
    ]


def _fields(dialogues: Sequence[Dialogue]) -> list[str]:
    return [json.dumps(dialogue.fields, default=str) for dialogue in dialogues]


def dialogue_table(dialogues: Sequence[Dialogue]) -> pa.Table:
    """The dialogues as a table, with a column of fields even if there are none."""
    return pa.Table.from_pylist(_rows(dialogues), DIALOGUES).append_column(FIELDS, [_fields(dialogues)])


def write_dialogues(folder: Folder, dialogues: Sequence[Dialogue]) -> str:
    """Returns the shard's name, which depends only on its content."""
    rows = _rows(dialogues)
    # No model learns from whose chat it is, so that is no part of the name.
    learnt = [replace(each, fields={k: v for k, v in each.fields.items() if k != CUSTOMER}) for each in dialogues]
    name = f"{fingerprint(rows, *(_fields(learnt) if any(each.fields for each in learnt) else []))}.parquet"
    fields = _fields(dialogues) if any(dialogue.fields for dialogue in dialogues) else []
    table = pa.Table.from_pylist(rows, DIALOGUES)
    folder.write_table(name, table.append_column(FIELDS, [fields]) if fields else table)
    return name


def read_dialogues(folder: Folder, name: str) -> list[Dialogue]:
    return [
        Dialogue(
            row["id"],
            tuple(Message(m["role"], m["content"], json.loads(m["extra"] or "{}")) for m in row["messages"]),
            json.loads(row.get(FIELDS, "{}")),
        )
        for row in folder.read_table(name).to_pylist()
    ]


def candidate_table(examples: Sequence[Example]) -> pa.Table:
    rows = [
        {"dialogue": index, "dialogue_id": example.dialogue.id, **vars(candidate)}
        for index, example in enumerate(examples)
        for candidate in example.candidates
    ]
    return pa.Table.from_pylist(rows, CANDIDATES)


def write_candidates(folder: Folder, name: str, examples: Sequence[Example]) -> None:
    folder.write_table(name, candidate_table(examples))


@dataclass(frozen=True)
class Shard:
    """Some dialogues and their candidates: the unit of parallel work and of resuming."""

    name: str
    size: int
    dialogues: Folder
    candidates: tuple[Folder, ...] = ()

    def read(self) -> list[Example]:
        """Candidates from several folders are pooled, with each gold reply once."""
        dialogues = read_dialogues(self.dialogues, self.name)
        pooled: list[list[Candidate]] = [[] for _ in dialogues]
        for index, folder in enumerate(self.candidates):
            for row in folder.read_table(self.name, CANDIDATES.names).to_pylist():
                owner = row.pop("dialogue")
                _ = row.pop("dialogue_id")
                row["tokens"] = None if row["tokens"] is None else tuple(row["tokens"])
                row["measures"] = dict(row["measures"])
                if index == 0 or row["rank"] != GOLD:
                    pooled[owner].append(Candidate(**row))
        return [Example(dialogue, tuple(found)) for dialogue, found in zip(dialogues, pooled, strict=True)]

    def plus(self, *folders: Folder) -> "Shard":
        return replace(self, candidates=(*self.candidates, *folders))

    def only(self, *folders: Folder) -> "Shard":
        return replace(self, candidates=folders)


def examples_of(shards: Sequence[Shard]) -> Iterator[Example]:
    for shard in shards:
        yield from shard.read()
