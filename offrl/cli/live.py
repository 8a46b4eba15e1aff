"""Commands that put suggestions in front of agents."""

import logging
from datetime import datetime
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from offrl.cli.arguments import AsJson, Data, Model, Options, emit, reader_for
from offrl.core.errors import UserError

_log = logging.getLogger(__name__)
Level = Annotated[float, typer.Option("--min-confidence", help="Show nothing below this chance of a click.")]
Facts = Annotated[str, typer.Option(help="For a fact that nothing supports: blank, withhold or keep.")]
Allow = Annotated[Path | None, typer.Option(help="Phrases whose facts need no support, one on each line.")]
Block = Annotated[Path | None, typer.Option(help="Phrases that are never suggested, one on each line.")]
Approved = Annotated[Path | None, typer.Option(help="Suggest only these replies: lines of text, or macros in .jsonl.")]
Ranker = Annotated[
    str | None, typer.Option(metavar="MODEL", help="Order the replies with this model, selector or value model.")
]
Aim = Annotated[str | None, typer.Option(help="What to show replies for: clicks or keystrokes.")]
Retriever = Annotated[str | None, typer.Option(metavar="MODULE:FUNCTION", help="Your own retriever of articles.")]
Device = Annotated[str, typer.Option(help="auto, cpu, cuda or cuda:N.")]
_EXIT_STATUS = {"better": 0, "worse": 3}
_NO_VERDICT = 4


def _given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def suggest(
    model: Model,
    data: Data,
    options: Options = None,
    k: Annotated[int, typer.Option("-k", help="Suggestions for each.")] = 3,
    typed: Annotated[str, typer.Option(help="What the agent has typed so far.")] = "",
    level: Level = 0.0,
    facts: Facts = "blank",
    allow: Allow = None,
    block: Block = None,
    approved: Approved = None,
    ranker: Ranker = None,
    aim: Aim = None,
    retriever: Retriever = None,
    device: Device = "auto",
) -> None:
    """Print suggestions for each dialogue's next agent turn, one line each."""
    from offrl.core.batching import batches
    from offrl.data.reading import read_corpus
    from offrl.suggest.request import SuggestRequest
    from offrl.suggest.suggester import Suggester

    def requests() -> Any:
        return (
            SuggestRequest(d.messages, k, typed, fields=d.fields)
            for _, d in read_corpus(data, reader_for(data, options), keep_empty=True)
        )

    if not sum(1 for _ in requests()):  # finds bad lines before the model loads
        raise UserError(f"{data} holds no dialogues.")
    rules = _given(min_confidence=level, facts=facts, allow=allow, block=block, approved=approved, ranker=ranker)
    suggester = Suggester(model, cache_mb=0, aim=aim, retriever=retriever, device=device, **rules)
    for batch in batches(requests(), 256):
        for suggestions in suggester.suggest_all(batch):
            emit({"suggestions": suggestions})


def serve(
    model: Model,
    port: Annotated[int, typer.Option(min=0, max=65535)] = 8000,
    host: Annotated[str, typer.Option(help="Any address but loopback needs a token in OFFRL_TOKEN.")] = "127.0.0.1",
    compare: Annotated[str | None, typer.Option(metavar="MODEL", help="A second model to serve beside it.")] = None,
    log: Annotated[
        str | None, typer.Option(help="Store feedback, with its chat text, in a .jsonl file or a folder/.")
    ] = None,
    pilot: Annotated[float, typer.Option(min=0, max=1, help="The share of conversations to withhold from.")] = 0.0,
    split: Annotated[float, typer.Option(min=0, max=1, help="The share that gets the second model.")] = 0.0,
    explore: Annotated[bool, typer.Option("--explore", help="Draw lists at random, for `offrl replay`.")] = False,
    temperature: Annotated[float, typer.Option(min=0.1, max=10, help="Of --explore. Higher draws more widely.")] = 0.5,
    replicas: Annotated[int | None, typer.Option(min=1, max=256, help="Run this many on Ray Serve.")] = None,
    level: Level = 0.0,
    facts: Facts = "blank",
    allow: Allow = None,
    block: Block = None,
    approved: Approved = None,
    ranker: Ranker = None,
    aim: Aim = None,
    retriever: Retriever = None,
    device: Device = "auto",
    capacity: Annotated[int, typer.Option(min=1, help="Requests in hand before others get 429.")] = 64,
    cache_mb: Annotated[int, typer.Option(min=0, help="For each model's cache of conversations.")] = 1024,
    precision: Annotated[str, typer.Option(help="fp32, bf16 or auto.")] = "fp32",
) -> None:
    """Serve suggestions over HTTP, with a page to try them on."""
    from offrl.serving import server
    from offrl.serving.trial import Trial

    rules = _given(min_confidence=level, facts=facts, allow=allow, block=block, approved=approved, ranker=ranker)
    rules |= _given(aim=aim, retriever=retriever, device=device, cache_mb=cache_mb, precision=precision)
    trial = Trial(pilot, split, temperature if explore else None)
    service = server.ServerConfig([model, *filter(None, [compare])], log, trial, capacity, rules)
    if replicas:
        from offrl.serving.replicas import serve_replicas

        return serve_replicas(service, host, port, replicas)
    return server.serve(service, host, port)


class Listing(StrEnum):
    """The lists that can be drafted from the logs."""

    approved = "approved"
    allow = "allow"


def draft(
    listing: Annotated[Listing, typer.Argument(metavar="approved|allow", help="Which list to draft.")],
    data: Data,
    options: Options = None,
    count: Annotated[int, typer.Option(min=1, help="The most lines to print.")] = 200,
) -> None:
    """Print a list from the logs, commonest first, for a person to check and pass to --approved or --allow."""
    from offrl.core.config.loading import load_corpus
    from offrl.data.bank import ReplyBank
    from offrl.data.guard_learning import learn_guard
    from offrl.data.splits import Splitter, cleaning_of

    corpus = load_corpus(data, options or ())
    splitter = partial(Splitter, corpus.data, cleaning_of(corpus))
    guard = learn_guard(dialogue for _, dialogue in splitter())
    lines = list(guard.allowed)
    if listing == Listing.approved:
        lines = guard.for_anyone(ReplyBank(dialogue for _, dialogue in splitter()).recurring)
        if not lines:
            raise UserError(f"No reply in {data} was sent to three customers.")
    for line in lines[:count]:
        print("".join(filter(str.isprintable, line)))


def pilot(
    log: Annotated[str, typer.Argument(metavar="LOG", help="A feedback log, or a folder of them.")],
    as_json: AsJson = False,
) -> None:
    """Compare the two groups of conversations of a --pilot or a --split."""
    from offrl.cli.output import print_table
    from offrl.evaluation.online.pilot import compare_groups, pilot_table

    found = compare_groups(log)
    emit(found) if as_json else print_table(pilot_table(found))


def replay(
    log: Annotated[str, typer.Argument(metavar="LOG", help="A feedback log, or a folder of them.")],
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
    rules = _given(min_confidence=level, facts=facts, allow=allow, block=block, approved=approved, ranker=ranker)
    suggester = Suggester(model, aim=aim, retriever=retriever, device=device, **rules)
    if None in known and not since:
        _log.warning(
            "No run says what this model learnt from. If that includes this log, give --since, or it is flattered"
        )
    found = replaying.replay(logged, suggester)
    emit(found) if as_json else print_replay(found)
    raise typer.Exit(_EXIT_STATUS.get(found["verdict"], _NO_VERDICT))


COMMANDS: list[Any] = [suggest, serve, draft, pilot, replay]
