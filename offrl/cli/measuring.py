"""Commands that measure: scores, one model's metrics, several runs, and people's ratings."""

import logging
from typing import Annotated, Any

import typer

from offrl.cli.arguments import (
    AsJson,
    Baseline,
    Data,
    Encoder,
    Layer,
    Model,
    Options,
    Precision,
    Threshold,
    emit,
    reader_for,
)
from offrl.cli.output import print_results, print_table

log = logging.getLogger(__name__)


def _reward(precision: str, saved: dict[str, Any], **given: Any) -> Any:
    from offrl.core.config.loading import checked
    from offrl.core.config.parts import Compute, Reward

    checked(Compute, {"precision": precision}, "")
    return checked(Reward, {key: value for key, value in given.items() if value is not None}, "").over(saved)


def score(
    pairs: Annotated[str, typer.Argument(metavar="PAIRS", help="JSONL with `candidate` and `reference`.")],
    encoder: Encoder = None,
    layer: Layer = None,
    baseline: Baseline = None,
    threshold: Threshold = None,
    precision: Precision = "auto",
) -> None:
    """Print each row with its `bertscore`, `click` and `strict_click`, in order."""
    from offrl.evaluation.standalone import score_pairs

    reward = _reward(precision, {}, encoder=encoder, layer=layer, baseline=baseline, threshold=threshold)
    for row in score_pairs(pairs, reward, precision):
        emit(row)


def evaluate(
    model: Model,
    data: Data,
    options: Options = None,
    top_k: Annotated[int, typer.Option(help="Also report the best of up to this many replies.")] = 5,
    encoder: Encoder = None,
    layer: Layer = None,
    baseline: Baseline = None,
    threshold: Threshold = None,
    perplexity: Annotated[str | None, typer.Option(help="The model for perplexity, in place of GPT-2.")] = None,
    bleurt: Annotated[str | None, typer.Option(help="A BLEURT checkpoint.")] = None,
    precision: Precision = "auto",
) -> None:
    """Print one model's or selector's metrics over all of DATA. The encoder and threshold default to its job's."""
    from offrl.core.config.loading import checked
    from offrl.core.config.parts import Evaluate
    from offrl.core.storage.folder import Folder
    from offrl.evaluation.standalone import evaluate_model, evaluate_selector
    from offrl.models.metadata import read_metadata

    folder = Folder.at(model)
    reader = reader_for(data, options)
    metadata = read_metadata(folder)
    given = {"encoder": encoder, "layer": layer, "baseline": baseline, "threshold": threshold}
    reward = _reward(precision, metadata.get("reward", {}), bleurt=bleurt, **given)
    settings = checked(Evaluate, {"top_k": top_k} | ({"perplexity": perplexity} if perplexity else {}), "")
    if "strategy" in metadata:
        emit(evaluate_selector(folder, data, reader, settings.resamples, precision))
    else:
        emit(evaluate_model(folder, data, reader, reward, settings, precision))


def compare(
    runs: Annotated[
        list[str], typer.Argument(metavar="RUN...", help="Finished run folders. The first is the reference.")
    ],
    out: Annotated[str, typer.Option(metavar="DIR", help="Where the report and tables go.")] = "runs/comparison",
) -> None:
    """Write one report over several runs that were scored on the same examples."""
    from offrl.core.storage.folder import Folder
    from offrl.evaluation.report import comparing

    print_results(comparing.compare(list(map(Folder.at, runs)), Folder.at(out)))
    log.info("The report is %s/report.html", out)


def sheets(
    run: Annotated[str, typer.Argument(metavar="RUN", help="A finished run folder.")],
    out: Annotated[str, typer.Option(metavar="DIR", help="A new folder for the sheets and their key.")],
    method: Annotated[list[str] | None, typer.Option(help="A label to rate beside tf; all by default.")] = None,
    examples: Annotated[int, typer.Option(min=1, max=10_000)] = 100,
    raters: Annotated[int, typer.Option(min=1, max=1000)] = 5,
    each: Annotated[int, typer.Option(min=1, max=1000, help="Raters for each example. Agreement needs two.")] = 2,
    seed: int = 0,
) -> None:
    """Write a blinded, shuffled sheet of replies for each rater."""
    from offrl.core.storage.folder import Folder
    from offrl.evaluation.human.sheets import KEY, write_sheets

    names = write_sheets(Folder.at(run), Folder.at(out), method, examples, raters, each, seed)
    log.info("Wrote %d sheet(s) to %s. Keep %s from the raters: it names the methods", len(names), out, KEY)


def ratings(
    folder: Annotated[
        str, typer.Argument(metavar="DIR", help="The folder of `offrl sheets`, with the returned sheets.")
    ],
    options: Options = None,
    as_json: AsJson = False,
) -> None:
    """Report raters' means, paired tests and agreement, and how well the click threshold matches them."""
    from offrl.evaluation.human.ratings import rating_tables, summarise_ratings

    found = summarise_ratings(folder, reader_for(folder, options))
    log.info("%d rating(s) read, and %d not given", found["ratings"], found["unrated"])
    if as_json:
        emit(found)
    for table in () if as_json else rating_tables(found):
        print_table(table)


COMMANDS: list[Any] = [score, evaluate, compare, sheets, ratings]
