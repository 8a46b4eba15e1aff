"""The `offrl` command. Each command imports what it needs, so that help and errors come at once."""

import logging
import signal
import sys
import traceback
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from offrl.cli import cluster, live, measuring, removing
from offrl.cli.arguments import (
    Data,
    JobFile,
    Model,
    Options,
    Overrides,
    emit,
)
from offrl.cli.output import log_to_terminal, print_examples, print_results, printable
from offrl.core.environment import collect_seldom, restore_encoded
from offrl.core.errors import UserError, WorkerError

app = typer.Typer(
    help="Turn support chats into reply suggestions by offline reinforcement learning.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
log = logging.getLogger(__name__)


def _run_here(job: str | Path | dict[str, Any], overrides: Sequence[str], redo: Sequence[str] = ()) -> dict[str, Any]:
    from offrl.pipeline import run as pipeline
    from offrl.pipeline.runner import InProcess

    InProcess.owns_process = True
    return pipeline.run(job, overrides, redo)


@app.command()
def run(
    job: JobFile,
    overrides: Overrides = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the plan and what would be reused.")] = False,
    redo: Annotated[list[str] | None, typer.Option(metavar="LABEL", help="Train this model again.")] = None,
) -> None:
    """Run or resume a job."""
    from offrl.cli.commands.dry_run import describe_job

    if dry_run:
        print(describe_job(job, overrides or (), redo or ()))
    else:
        print_results(_run_here(job, overrides or (), redo or ()))


@app.command()
def generate(
    model: Model,
    data: Data,
    out: Annotated[str, typer.Option(metavar="DIR", help="The dataset's folder or URI.")],
    overrides: Overrides = None,
) -> None:
    """Generate and score candidates for every agent turn, to Parquet. A second run does only what is missing."""
    job = {"task": "generate", "model": model, "data": {"path": data}, "out": out}
    print_results(_run_here(job, overrides or ()))


@app.command()
def demo(overrides: Overrides = None) -> None:
    """Run the whole job on synthetic chats, under ./runs."""
    from offrl.core.storage.folder import Folder
    from offrl.evaluation.turns import read_run
    from offrl.pipeline.job_file import load_job

    log.info("The demo's chats are synthetic, so its figures say nothing about real logs")
    file = Path(__file__).with_name("demo.yaml")
    job = load_job(file, overrides or ())
    results = _run_here(file, overrides or ())
    print_examples(read_run(Folder.at(job.out))[1], ["tf", *list(results["tests"])[-1:]])
    print_results(results)


@app.command()
def convert(data: Data, options: Options = None) -> None:
    """Print dialogues as `messages` JSONL. Counts go to standard error."""
    from offrl.core.config.loading import load_corpus
    from offrl.data.formats.names import Reader
    from offrl.data.reading import describe, read_corpus
    from offrl.data.splits import cleaned, cleaning_of

    corpus = load_corpus(data, options or ())
    reader = Reader(corpus.data)
    cleaning = cleaning_of(corpus)
    if "mask" not in corpus.clean.model_fields_set:  # a job masks what this prints, and needs it whole to do so
        cleaning = replace(cleaning, mask=())
    for _, dialogue in read_corpus(data, reader):
        emit(cleaned(dialogue, cleaning, reader.counts).as_dict())
    if not reader.counts["dialogues"]:
        raise UserError(f"{data} holds no dialogues (read: {describe(reader.counts)}).")
    log.info("%s", describe(reader.counts))
    for warning in reader.warnings():
        log.warning("%s", warning)


@app.command()
def inspect(data: Data, options: Options = None) -> None:
    """Show what was understood of DATA, before any compute is spent."""
    from offrl.cli.commands.inspect import inspect_corpus
    from offrl.core.config.loading import load_corpus

    print(inspect_corpus(load_corpus(data, options or ())))


@app.command()
def init(
    data: Data,
    options: Options = None,
    out: Annotated[Path, typer.Option(metavar="FILE", help="The job file to write.")] = Path("job.yaml"),
) -> None:
    """Write a commented job file for DATA."""
    from offrl.cli.commands.init import write_starter

    log.info("%s", write_starter(data, options or (), out))


for command in (*measuring.COMMANDS, *live.COMMANDS, *cluster.COMMANDS, *removing.COMMANDS):
    app.command()(command)


def main() -> None:
    sys.excepthook = lambda _, error, __: sys.stderr.write(printable("".join(traceback.format_exception(error))))
    restore_encoded()
    log_to_terminal()
    collect_seldom()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        app()
    except (UserError, OSError) as error:
        print(printable(f"offrl: {error}"), file=sys.stderr)
        sys.exit(2)
    except WorkerError as error:
        print(printable(f"offrl: {error}\nSet compute.verbose=true to see the workers' logs."), file=sys.stderr)
        sys.exit(1)
