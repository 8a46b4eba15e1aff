"""`offrl export`: a dataset's rows as files that `datasets.load_dataset` reads, a split to each."""

import json
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import pyarrow as pa
import pyarrow.parquet as pq
import yaml

from offrl.core.errors import UserError
from offrl.core.storage.folder import Folder
from offrl.data.dialogue import CUSTOMER
from offrl.pipeline.datasets.rows import Choice, Row, RowMaker
from offrl.pipeline.datasets.view import DatasetView

_FORMATS = ("jsonl", "parquet")
_HUB_SPLITS = {"train": "train", "dev": "validation", "test": "test"}
_ROWS_IN_A_GROUP = 1000
_MESSAGES = pa.list_(pa.struct([("role", pa.string()), ("content", pa.string())]))
_CARD = "README.md"

Write = Callable[[Row], None]


def _schema(row: Row) -> pa.Schema:
    """From the columns' names, since a first row's own types may be null."""
    types = {"id": pa.string(), CUSTOMER: pa.string(), "split": pa.string(), "label": pa.bool_()}
    scores = {name: pa.struct([(key, pa.float64()) for key in row[name]]) for name in row if name.endswith("scores")}
    return pa.schema([(name, (types | scores).get(name, _MESSAGES)) for name in row])


@contextmanager
def _jsonl(folder: Folder, name: str, first: Row) -> Iterator[Write]:
    with folder.writing(name) as stream:
        yield lambda row: stream.write(json.dumps(row, default=str).encode() + b"\n")


@contextmanager
def _parquet(folder: Folder, name: str, first: Row) -> Iterator[Write]:
    schema = _schema(first)
    waiting: list[Row] = []
    with folder.writing(name) as stream, pq.ParquetWriter(stream, schema) as writer:

        def write(row: Row) -> None:
            if len(waiting) == _ROWS_IN_A_GROUP:
                writer.write_table(pa.Table.from_pylist(waiting, schema))
                waiting.clear()
            waiting.append(row)

        yield write
        writer.write_table(pa.Table.from_pylist(waiting, schema))


def _places(out: str, file_format: str | None) -> tuple[Folder, dict[str, str], bool]:
    """The folder, each split's file, and whether `out` is the folder. A file gets the training rows alone."""
    stem, _, suffix = Folder.at(out).uri.rpartition(".")
    is_folder = suffix.lower() not in _FORMATS
    if file_format not in (None, *(_FORMATS if is_folder else [suffix.lower()])):
        raise UserError(f"--format: give {' or '.join(_FORMATS)}, and the same as any suffix of --out.")
    if is_folder:
        if suffix.lower() in ("csv", "tsv", "json", "xlsx", "gz"):
            raise UserError("--out: give a folder, or a file that ends in .jsonl or .parquet.")
        return Folder.at(out), {split: f"{name}.{file_format or 'jsonl'}" for split, name in _HUB_SPLITS.items()}, True
    parent, _, name = stem.rpartition("/")
    files = {split: f"{name}.{hub}.{suffix}" for split, hub in _HUB_SPLITS.items()} | {"train": f"{name}.{suffix}"}
    return Folder.at(parent or "/"), files, False


def _card(view: DatasetView, choice: Choice, files: dict[str, str]) -> str:
    listed = [{"split": _HUB_SPLITS[split], "path": name} for split, name in files.items()]
    about = {"task_categories": ["text-generation"], "tags": ["offrl", "synthetic", choice.kind]}
    header = yaml.safe_dump(about | {"configs": [{"config_name": "default", "data_files": listed}]}, sort_keys=False)
    improved = " For training chats, it was shown the agent's real reply." * ("improve" in view.manifest["settings"])
    return (
        f"---\n{header}---\n\n# Replies to support chats\n\nA model wrote these replies.{improved} "
        "The prompts are real chats, so treat these files as you would those.\n"
    )


def export(place: str, out: str, choice: Choice, file_format: str | None = None) -> tuple[Counter[str], Counter[str]]:
    """Returns the rows in each file, and the replies that were left out, by reason."""
    view = DatasetView.at(place)
    view.dataset.finished_shards()
    maker = RowMaker(view, choice)
    folder, files, is_folder = _places(out, file_format)
    if f"{folder.uri}/".startswith(f"{view.dataset.folder.uri}/"):
        raise UserError("--out lies inside the dataset. Choose another place.")
    if folder.has("") and not folder.is_folder():
        raise UserError(f"--out: {folder} is a file, not a folder.")
    if taken := folder.children() if is_folder else list(filter(folder.has, files.values())):
        raise UserError(f"--out: {folder}/{min(taken)} exists. Choose another place, or remove it.")
    is_parquet = files["train"].lower().endswith(".parquet")
    if is_parquet and choice.kind == "chats":
        raise UserError("--as chats is written as JSONL, since each chat has fields of its own.")

    counts = Counter[str]()
    writers: dict[str, Write] = {}
    with ExitStack() as stack:
        for split, example in view.examples():
            for row in maker.rows(split, example):
                row["split"] = _HUB_SPLITS[split]
                if split not in writers:
                    writers[split] = stack.enter_context(
                        (_parquet if is_parquet else _jsonl)(folder, files[split], row)
                    )
                writers[split](row)
                counts[f"{folder}/{files[split]}"] += 1
    if not writers:
        reasons = ", ".join(f"{count:,} {reason}" for reason, count in (+maker.left_out).items())
        raise UserError(f"No row is left to export ({reasons or 'the dataset has no replies'}).")
    if is_folder:
        folder.write(_CARD, _card(view, choice, {split: files[split] for split in files if split in writers}))
    return counts, +maker.left_out
