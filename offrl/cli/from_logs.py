"""Commands that read a server's log: what it did for agents, and what the next model would do."""

import logging
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any

import typer

from offrl.cli.arguments import AsJson, Model, Overrides, emit, run_here
from offrl.cli.live import Aim, Allow, Approved, Block, Device, Facts, Level, Ranker, Retriever, given
from offrl.core.errors import UserError

_log = logging.getLogger(__name__)
Log = Annotated[str, typer.Argument(metavar="LOG", help="A feedback log, or a folder of them.")]
Ratings = Annotated[str | None, typer.Option(metavar="TABLE", help="Conversations' ids, and their satisfaction.")]
_EXIT_STATUS = {"better": 0, "worse": 3}
_NO_VERDICT = 4


def usage(
    log: Log,
    by: Annotated[
        list[str] | None, typer.Option(metavar="FIELD", help="Beside week and agent. Repeat it for more.")
    ] = None,
    satisfaction: Ratings = None,
    speed: Annotated[float, typer.Option(min=1, help="Agents' typing, in characters a minute.")] = 200,
    out: Annotated[Path, typer.Option(metavar="FILE", help="The page to write.")] = Path("usage.html"),
    as_json: Annotated[bool, typer.Option("--json", help="Print the figures, and write no page.")] = False,
) -> None:
    """Count the suggestions that agents were shown and took, and the typing that they saved."""
    from offrl.cli.output import print_table
    from offrl.evaluation.online import usage as counting
    from offrl.evaluation.online.served_log import served_turns

    if out.suffix.lower() != ".html":
        raise UserError(f"--out: {out} must end in .html.")
    turns = served_turns(log, satisfaction)
    if not turns:
        raise UserError(f"{log} holds no turns yet.")
    found = counting.usage(turns, by or (), speed)
    if as_json:
        return emit(found)
    for table in counting.usage_tables(found):
        print_table(table)
    out.write_text(counting.usage_page(found), "utf-8")
    return _log.info("The page is %s", out)


def pilot(
    log: Log,
    satisfaction: Ratings = None,
    as_json: AsJson = False,
) -> None:
    """Compare the two groups of a --pilot or a --split."""
    from offrl.cli.output import print_table
    from offrl.evaluation.online.pilot import compare_groups, pilot_table

    found = compare_groups(log, satisfaction)
    emit(found) if as_json else print_table(pilot_table(found))


def replay(
    log: Log,
    model: Model,
    since: Annotated[datetime | None, typer.Option(help="Leave out earlier turns, in UTC.")] = None,
    live: Annotated[str | None, typer.Option(help="The live model's fingerprint; by default, the log's last.")] = None,
    level: Level = 0.0,
    facts: Facts = "blank",
    allow: Allow = None,
    block: Block = None,
    approved: Approved = None,
    ranker: Ranker = None,
    aim: Aim = None,
    retriever: Retriever = None,
    device: Device = "auto",
    as_json: AsJson = False,
) -> None:
    """Estimate the click rate that MODEL would have had. Exits with 0 if it beats the live one, 3 if worse, or 4."""
    from offrl.cli.output import print_replay
    from offrl.core.storage.folder import Folder
    from offrl.evaluation.online import replay as replaying
    from offrl.suggest.suggester import Suggester

    known = [replaying.learnt_conversations(Folder.at(each)) for each in filter(None, [model, ranker])]
    learnt = set[str]().union(*filter(None, known))
    logged = replaying.read_draws(log, since, learnt, live)
    rules = given(min_confidence=level, facts=facts, allow=allow, block=block, approved=approved, ranker=ranker)
    suggester = Suggester(model, aim=aim, retriever=retriever, device=device, **rules)
    if None in known and not since:
        _log.warning(
            "No run says what this model learnt from. If that includes this log, give --since, or it is flattered"
        )
    found = replaying.replay(logged, suggester)
    emit(found) if as_json else print_replay(found)
    raise typer.Exit(_EXIT_STATUS.get(found["verdict"], _NO_VERDICT))


def retrain(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="The live model, such as runs/support/models/click.")],
    log: Log,
    out: Annotated[str, typer.Option(metavar="RUN", help="The new run's folder or URI.")],
    overrides: Overrides = None,
    run: Annotated[str | None, typer.Option(help="MODEL's run, if it was copied out.")] = None,
    hold_out: Annotated[float, typer.Option(min=0.01, max=0.9, help="The newest share of the log, to test on.")] = 0.3,
) -> None:
    """Run MODEL's job again on its chats and its log. Exits with 0 if the new model is better, 3 if worse, or 4."""
    from offrl.cli.output import print_results
    from offrl.evaluation.report.verdict import standing
    from offrl.pipeline.retraining import next_job

    job, label = next_job(model, log, out, hold_out, run)
    results = run_here(job, overrides or ())
    print_results(results)
    verdict = standing(results, label)
    print(f"\n{out}/models/{label} is {verdict or 'not clearly better or worse'} than the live model.")
    raise typer.Exit(_EXIT_STATUS.get(verdict or "", _NO_VERDICT))


COMMANDS: list[Any] = [usage, pilot, replay, retrain]
