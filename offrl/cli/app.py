"""The `offrl` command. Each command imports what it needs, so that help and errors come at once."""

import json
import logging
import signal
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from offrl.cli.output import log_to_terminal, print_results
from offrl.errors import UserError

app = typer.Typer(
    help="Turn support chats into reply suggestions by offline reinforcement learning.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
log = logging.getLogger(__name__)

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
Precision = Annotated[str, typer.Option(help="auto, fp32 or bf16.")]


def _emit(row: Any) -> None:
    print(json.dumps(row, default=str))


def _reader(data: str, options: list[str] | None) -> Any:
    from offrl.config.loading import load_corpus
    from offrl.corpus.formats.names import Reader

    corpus = load_corpus(data, options or ())
    if fixed := corpus.model_fields_set - {"data"}:
        raise UserError(f"`{min(fixed)}` is saved with the model, and cannot be changed here.")
    return Reader(corpus.data)


def _reward(precision: str, saved: dict[str, Any], **given: Any) -> Any:
    from offrl.config.job import Compute, Reward
    from offrl.config.loading import checked

    checked(Compute, {"precision": precision}, "")
    if given["encoder"] or given["layer"]:  # the saved layer and baseline belong to the saved encoder
        saved = {key: value for key, value in saved.items() if key in ("encoder", "threshold")}
    return checked(Reward, saved | {key: value for key, value in given.items() if value is not None}, "")


@app.command()
def run(
    job: Annotated[str, typer.Argument(metavar="JOB", help="A job file.")],
    overrides: Overrides = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the plan and what would be reused.")] = False,
) -> None:
    """Run or resume a job."""
    from offrl.pipeline import run as pipeline

    if dry_run:
        with pipeline.prepared(job, overrides or ()) as ready:
            print(ready.describe())
    else:
        print_results(pipeline.run(job, overrides or ()))


@app.command()
def demo(overrides: Overrides = None) -> None:
    """Run the whole job on synthetic chats, under ./runs."""
    from offrl.corpus.synthetic import synthetic_dialogues
    from offrl.storage.folder import Folder

    lines = (json.dumps(dialogue.as_dict()) + "\n" for dialogue in synthetic_dialogues(140))
    Folder.at("runs").write("demo-chats.jsonl", "".join(lines))
    log.info("The demo's chats are synthetic, so its figures say nothing about real logs")
    run(str(Path(__file__).with_name("demo.yaml")), overrides)


@app.command()
def convert(data: Data, options: Options = None) -> None:
    """Print dialogues as `messages` JSONL. Counts go to standard error."""
    from offrl.config.loading import load_corpus
    from offrl.corpus.cleaning import Cleaning
    from offrl.corpus.formats.names import Reader
    from offrl.corpus.reading import describe, read_corpus
    from offrl.corpus.splits import cleaned

    corpus = load_corpus(data, options or ())
    reader, cleaning = Reader(corpus.data), Cleaning(**corpus.clean.model_dump())
    for _, dialogue in read_corpus(data, reader):
        _emit(cleaned(dialogue, cleaning, reader.counts).as_dict())
    if not reader.counts["dialogues"]:
        raise UserError(f"{data} holds no dialogues (read: {describe(reader.counts)}).")
    log.info("%s", describe(reader.counts))


@app.command()
def inspect(data: Data, options: Options = None) -> None:
    """Show what was understood of DATA, before any compute is spent."""
    from offrl.config.loading import load_corpus
    from offrl.pipeline.inspection import inspect_corpus

    print(inspect_corpus(load_corpus(data, options or ())))


@app.command()
def score(
    pairs: Annotated[str, typer.Argument(metavar="PAIRS", help="JSONL with `candidate` and `reference`.")],
    encoder: Encoder = None,
    layer: Layer = None,
    baseline: Baseline = None,
    threshold: Threshold = None,
    precision: Precision = "auto",
) -> None:
    """Print each row with its `bertscore` and `click`, in order."""
    from offrl.evaluation.standalone import score_pairs

    reward = _reward(precision, {}, encoder=encoder, layer=layer, baseline=baseline, threshold=threshold)
    for row in score_pairs(pairs, reward, precision):
        _emit(row)


@app.command()
def evaluate(
    model: Model,
    data: Data,
    options: Options = None,
    top_k: Annotated[int, typer.Option(help="Also report the best of up to this many replies.")] = 5,
    encoder: Encoder = None,
    layer: Layer = None,
    baseline: Baseline = None,
    threshold: Threshold = None,
    precision: Precision = "auto",
) -> None:
    """Print one model's metrics over all of DATA. The encoder and threshold default to its job's."""
    from offrl.config.job import Evaluate
    from offrl.config.loading import checked
    from offrl.evaluation.standalone import evaluate_model
    from offrl.models.card import Card
    from offrl.storage.folder import Folder

    saved = Card.read(Folder.at(model)).reward
    reward = _reward(precision, saved, encoder=encoder, layer=layer, baseline=baseline, threshold=threshold)
    settings = checked(Evaluate, {"top_k": top_k}, "")
    _emit(evaluate_model(Folder.at(model), data, _reader(data, options), reward, settings, precision))


@app.command()
def suggest(
    model: Model,
    data: Data,
    options: Options = None,
    k: Annotated[int, typer.Option("-k", help="Suggestions for each.")] = 3,
) -> None:
    """Print suggestions for each dialogue's next agent turn, one line each."""
    from offrl.corpus.batching import batches
    from offrl.corpus.reading import read_corpus
    from offrl.suggestion.suggester import Suggester, check_count

    check_count(k)
    if not sum(
        1 for _ in read_corpus(data, _reader(data, options), keep_empty=True)
    ):  # finds bad lines before the model loads
        raise UserError(f"{data} holds no dialogues.")
    suggester = Suggester(model)
    chats = (dialogue.messages for _, dialogue in read_corpus(data, _reader(data, options), keep_empty=True))
    for batch in batches(chats, 64):
        for suggestions in suggester._suggest_all(batch, k):
            _emit({"suggestions": suggestions})


def main() -> None:
    log_to_terminal()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        app()
    except (UserError, OSError) as error:
        print(f"offrl: {error}", file=sys.stderr)
        sys.exit(2)
