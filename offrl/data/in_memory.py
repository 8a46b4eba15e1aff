"""Dialogues that a caller holds in memory, written out so that they are read as any file is."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from offrl.core.errors import UserError
from offrl.data.files import SPLIT_NAMES

_EXPECTED = "a list of dialogues, a DataFrame, a Hugging Face dataset, or a mapping from train, dev and test to those"


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _write(rows: Any, path: Path) -> None:
    if hasattr(rows, "itertuples"):  # pandas, which knows its own missing values and dates
        rows = rows.reset_index() if any(rows.index.names) else rows
        rows.to_json(path, orient="records", lines=True, date_format="iso", default_handler=str)
        return
    if hasattr(rows, "iter_rows"):  # Polars
        rows = rows.iter_rows(named=True)
    if isinstance(rows, str | bytes | Mapping) or not isinstance(rows, Iterable):
        raise UserError(f"data: expected {_EXPECTED}. A file goes in the job's data.path.")
    with path.open("w") as file:
        file.writelines(json.dumps(row, default=_plain) + "\n" for row in rows)


def write_chats(data: Any, folder: Path) -> None:
    if not isinstance(data, Mapping):
        return _write(data, folder / "data.jsonl")
    for name, rows in data.items():
        if name not in SPLIT_NAMES:
            raise UserError(f"data: `{name}` is no split. Expected {_EXPECTED}.")
        _write(rows, folder / f"{name}.jsonl")
    return None
