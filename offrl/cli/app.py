"""The `offrl` command. Each command imports what it needs, so that help and errors come at once."""

import logging
import signal
import sys
import traceback
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from offrl.cli import cluster, from_logs, live, measuring, removing
from offrl.cli.arguments import (
    Data,
    JobFile,
    Options,
    Overrides,
    emit,
    run_here,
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

DatasetOut = Annotated[str, typer.Option(metavar="DIR", help="The dataset's folder or URI.")]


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
        print_results(run_here(job, overrides or (), redo or ()))


@app.command()
def generate(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A folder, a hub name, or a name at endpoint=URL.")],
    data: Data,
    out: DatasetOut,
    overrides: Overrides = None,
) -> None:
    """Generate and score candidates for every agent turn, to Parquet. A second run does only what is missing."""
    job = {"task": "generate", "model": model, "data": {"path": data}, "out": out}
    print_results(run_here(job, overrides or ()))


@app.command("import")
def import_replies(data: Data, out: DatasetOut, overrides: Overrides = None) -> None:
    """Score replies that were written elsewhere, given as `candidates` with the chats, and store them as a dataset."""
    job = {"task": "generate", "model": "none", "data": {"path": data}, "out": out}
    print_results(run_here(job, overrides or ()))


@app.command()
def export(
    dataset: Annotated[str, typer.Argument(metavar="DIR", help="A dataset from `offrl generate`.")],
    kind: Annotated[str, typer.Option("--as", metavar="KIND", help="sft, preference, unpaired or chats.")],
    out: Annotated[str, typer.Option(metavar="PATH", help="A new folder, or a .jsonl or .parquet file.")],
    file_format: Annotated[str | None, typer.Option("--format", help="jsonl or parquet, for a folder.")] = None,
    where: Annotated[list[str] | None, typer.Option(metavar="TEST", help="Such as 'judge>=0.75'.")] = None,
    by: Annotated[str | None, typer.Option(metavar="SCORE", help="What ranks replies, if not the reward.")] = None,
    best: Annotated[int | None, typer.Option(min=1, metavar="N", help="Keep each turn's N best replies.")] = None,
    threshold: Annotated[float | None, typer.Option(help="An unpaired reply is good above this score.")] = None,
    max_repeats: Annotated[int | None, typer.Option(min=1, help="The most training rows with one reply.")] = None,
) -> None:
    """Write a dataset as the rows that TRL and the hub's datasets use, with a file for each split."""
    from offrl.pipeline.datasets.export import export as write
    from offrl.pipeline.datasets.rows import Choice

    counts, left_out = write(dataset, out, Choice(kind, where or (), by, best, threshold, max_repeats), file_format)
    for name, count in sorted(counts.items()):
        print(printable(f"{count:,} rows in {name}"))
    if left_out:
        print("Replies left out:", ", ".join(f"{count:,} {reason}" for reason, count in left_out.items()))


@app.command()
def demo(overrides: Overrides = None) -> None:
    """Run the whole job on synthetic chats, under ./runs."""
    from offrl.core.storage.folder import Folder
    from offrl.evaluation.turns import read_run
    from offrl.pipeline.job_file import load_job

    log.info("The demo's chats are synthetic, so its figures say nothing about real logs")
    file = Path(__file__).with_name("demo.yaml")
    job = load_job(file, overrides or ())
    results = run_here(file, overrides or ())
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
    for split, dialogue in read_corpus(data, reader):
        emit(cleaned(dialogue, cleaning, reader.counts).as_dict() | ({"split": split} if split else {}))
    if not reader.counts["dialogues"]:
        raise UserError(f"{data} holds no dialogues (read: {describe(reader.counts)}).")
    log.info("%s", describe(reader.counts))
    for warning in reader.warnings():
        log.warning("%s", warning)


@app.command()
def inspect(data: Data, options: Options = None) -> None:
    """Show what was understood of DATA, before any compute is spent. For a dataset, show its replies too."""
    from offrl.cli.commands.inspect import inspect_corpus
    from offrl.cli.commands.inspect_dataset import inspect_dataset
    from offrl.core.config.loading import load_corpus
    from offrl.data.dataset import StoredCandidates
    from offrl.pipeline.datasets.view import DatasetView

    corpus = load_corpus(data, options or ())
    dataset = StoredCandidates.at(data)
    if not dataset or dataset.manifest()["complete"]:
        print(inspect_corpus(corpus), end="\n\n" if dataset else "\n")
    if dataset:
        print(inspect_dataset(DatasetView(dataset)))


@app.command()
def init(
    data: Data,
    options: Options = None,
    out: Annotated[Path, typer.Option(metavar="FILE", help="The job file to write.")] = Path("job.yaml"),
) -> None:
    """Write a commented job file for DATA."""
    from offrl.cli.commands.init import write_starter

    log.info("%s", write_starter(data, options or (), out))


for command in measuring.COMMANDS:
    app.command()(command)
for name, command in live.COMMANDS.items():
    app.command(name)(command)
for command in (*from_logs.COMMANDS, *cluster.COMMANDS, *removing.COMMANDS):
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
