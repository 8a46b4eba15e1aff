"""The arguments that several commands take."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from offrl.core.errors import UserError

JobFile = Annotated[str, typer.Argument(metavar="JOB", help="A job file.")]
Data = Annotated[str, typer.Argument(metavar="DATA", help="A file, folder, glob or URI of dialogues.")]
Options = Annotated[
    list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="How to read DATA, such as data.agent=Sam.")
]
Model = Annotated[str, typer.Argument(metavar="MODEL", help="A model folder, such as runs/demo/models/dt.")]
Overrides = Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Changes to the job.")]
Encoder = Annotated[str | None, typer.Option(help="BERTScore's encoder: a hub name or a folder.")]
Layer = Annotated[int | None, typer.Option(help="The encoder's layer, if BERTScore has none tuned for it.")]
Baseline = Annotated[float | None, typer.Option(help="The raw F that is rescaled to 0.")]
Threshold = Annotated[float | None, typer.Option(help="A BERTScore above this is a click.")]
AsJson = Annotated[bool, typer.Option("--json")]
Precision = Annotated[str, typer.Option(help="auto, fp32 or bf16.")]


def emit(row: Any) -> None:
    print(json.dumps(row, default=str))


def reader_for(data: str, options: list[str] | None) -> Any:
    from offrl.core.config.loading import load_corpus
    from offrl.data.formats.names import Reader

    corpus = load_corpus(data, options or ())
    if fixed := corpus.model_fields_set - {"data"}:
        raise UserError(f"`{min(fixed)}` is saved with the model, and cannot be changed here.")
    return Reader(corpus.data)


def run_here(job: str | Path | dict[str, Any], overrides: Sequence[str], redo: Sequence[str] = ()) -> dict[str, Any]:
    from offrl.pipeline import run as pipeline
    from offrl.pipeline.runner import InProcess

    InProcess.owns_process = True
    return pipeline.run(job, overrides, redo)
