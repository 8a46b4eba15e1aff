"""Commands that put suggestions in front of agents."""

import logging
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from offrl.cli.arguments import Data, Model, Options, emit, reader_for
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


def given(**options: Any) -> dict[str, Any]:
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
    rules = given(min_confidence=level, facts=facts, allow=allow, block=block, approved=approved, ranker=ranker)
    suggester = Suggester(model, cache_mb=0, aim=aim, retriever=retriever, device=device, **rules)
    for batch in batches(requests(), 256):
        for suggestions in suggester.suggest_all(batch):
            emit({"suggestions": suggestions})


class Unit(StrEnum):
    """What a trial can share out."""

    conversation = "conversation"
    agent = "agent"


def serve(
    model: Model,
    port: Annotated[int, typer.Option(min=0, max=65535)] = 8000,
    host: Annotated[str, typer.Option(help="Any address but loopback needs a token in OFFRL_TOKEN.")] = "127.0.0.1",
    compare: Annotated[str | None, typer.Option(metavar="MODEL", help="A second model to serve beside it.")] = None,
    log: Annotated[
        str | None, typer.Option(help="Store feedback, with its chat text, in a .jsonl file or a folder/.")
    ] = None,
    pilot: Annotated[float, typer.Option(min=0, max=1, help="The share that gets no suggestions.")] = 0.0,
    split: Annotated[float, typer.Option(min=0, max=1, help="The share that gets the second model.")] = 0.0,
    by: Annotated[Unit, typer.Option(help="What a pilot or a split shares out.")] = Unit.conversation,
    origin: Annotated[
        list[str] | None, typer.Option(help="A site whose pages may use the server. Repeat it for more.")
    ] = None,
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
    precision: Annotated[str, typer.Option(help="mixed, fp32, bf16 or auto.")] = "mixed",
) -> None:
    """Serve suggestions over HTTP, with a page to try them on. SIGHUP loads the models and lists again."""
    from offrl.serving import server
    from offrl.serving.trial import Trial

    rules = given(min_confidence=level, facts=facts, allow=allow, block=block, approved=approved, ranker=ranker)
    rules |= given(aim=aim, retriever=retriever, device=device, cache_mb=cache_mb, precision=precision)
    trial = Trial(pilot, split, temperature if explore else None, by.value)
    service = server.ServerConfig([model, *filter(None, [compare])], log, trial, capacity, rules, origin or ())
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


def new_pass(
    agent: Annotated[str | None, typer.Argument(metavar="[AGENT]", help="Whose it is. Without one, anyone's.")] = None,
    days: Annotated[float, typer.Option(min=0.001, max=366, help="How long it lasts.")] = 30,
) -> None:
    """Print a pass, with which a page can get suggestions and send feedback. It needs the server's OFFRL_TOKEN."""
    from offrl.serving.server import TOKEN, server_token
    from offrl.serving.signing import Signer

    if not server_token():
        raise UserError(f"Set {TOKEN} to the server's token. A server without one needs no pass.")
    print(Signer(server_token()).new_pass(agent, 24 * days))


def zendesk_app(
    url: Annotated[str, typer.Argument(metavar="URL", help="The server, such as https://offrl.example.com.")],
    email: Annotated[str, typer.Option(help="Whom agents can ask about the app. Zendesk requires it.")],
    out: Annotated[Path, typer.Option(metavar="FILE", help="The package to write.")] = Path("offrl-zendesk.zip"),
) -> None:
    """Write the package of a Zendesk sidebar app for this server."""
    from offrl.serving.pages import zendesk_package

    content = zendesk_package(url, email)
    with out.open("xb") as file:
        file.write(content)
    _log.info("Wrote %s. Upload it to Zendesk as a private app", out)


COMMANDS: dict[str, Any] = {
    "suggest": suggest,
    "serve": serve,
    "pass": new_pass,
    "zendesk-app": zendesk_app,
    "draft": draft,
}
