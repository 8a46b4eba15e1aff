"""From a job's description of any model to the step that makes it write replies."""

import os
from collections.abc import Iterable
from dataclasses import asdict, replace
from typing import Any
from urllib.parse import urlsplit

from offrl.core.config.labels import PROMPTED
from offrl.core.config.parts import Context, Writer
from offrl.core.errors import UserError
from offrl.core.storage.stage import fingerprint
from offrl.data.briefing import USUAL_SYSTEM, Briefing
from offrl.data.dialogue import ARTICLE, ASSISTANT, TICKET, USER
from offrl.models.decoding.interface import SamplingParams
from offrl.models.endpoint.writer import Server
from offrl.models.metadata import ModelMetadata
from offrl.models.sources import anchored, model_identity, our_model
from offrl.models.tokens.prompt_format import PromptFormat
from offrl.models.tokens.transcript import ForeignFormat
from offrl.pipeline.stages.generate import AskEndpoint, Generate

_USUAL = Context(window=2048, max_new_tokens=128)
"""For a model that offrl did not train. It has not learnt how short agents' replies are."""
_GROUNDING = (TICKET, ARTICLE)


def own_metadata(writer: Writer) -> ModelMetadata | None:
    """The metadata of a writer that offrl trained."""
    folder = None if writer.endpoint else our_model(writer.model)
    return ModelMetadata.of_writer(folder) if folder else None


def prompt_format_for(writer: Writer, include: Iterable[str] = ()) -> PromptFormat:
    """How the writer is prompted. `include` are the job's further roles, for a writer that names none."""
    given = writer.context.model_dump(exclude_unset=True)
    own = own_metadata(writer)
    if own:
        if fixed := given.keys() - {"max_new_tokens", "window"}:
            raise UserError(f"context.{min(fixed)}: {writer.model} was trained with its own, which cannot change.")
        return replace(own.prompt_format, **given)
    context = _USUAL.model_copy(update=given)
    roles = (USER, ASSISTANT, *sorted(set(given.get("include", include))))
    return ForeignFormat(context.window, context.sliding, roles, context.max_new_tokens, template=context.template)


def briefing_for(writer: Writer, prompt_format: PromptFormat, improves: bool) -> Briefing:
    is_foreign = isinstance(prompt_format, ForeignFormat)
    if (writer.system or improves) and not (is_foreign or prompt_format.template):
        raise UserError(f"{writer.model} has not learnt to follow instructions, so it takes no `system` or `improve`.")
    roles = tuple(role for role in prompt_format.roles if role not in _GROUNDING)
    return Briefing(writer.system or (USUAL_SYSTEM if is_foreign else None), roles, improves)


def writing_step(
    writer: Writer, sampling: SamplingParams, out: str, include: Iterable[str] = (), improves: bool = False
) -> Generate | AskEndpoint:
    """`out` is the job's folder, under which an endpoint's tokens are counted."""
    prompt_format = prompt_format_for(writer, include)
    briefing = briefing_for(writer, prompt_format, improves)
    if endpoint := writer.endpoint:
        if sampling.search == "beam":
            raise UserError("candidates.search: an endpoint has no beam search. Use sample.")
        server = Server(model=writer.model, account=fingerprint(out, endpoint.url, writer.model), **dict(endpoint))
        return AskEndpoint(server, prompt_format.window, prompt_format.max_new_tokens, briefing, sampling)
    own = own_metadata(writer)
    if not own or prompt_format.template:  # its system prompt is shown, whatever the chat's own notes are
        extra = ("system",) if own else ("system", *_GROUNDING)
        prompt_format = replace(prompt_format, roles=tuple(dict.fromkeys([*prompt_format.roles, *extra])))
    metadata = replace(own, prompt_format=prompt_format) if own else ModelMetadata(PROMPTED, prompt_format)
    return Generate(anchored(writer.model), (sampling,), metadata, briefing)


def writer_identity(writer: Writer, name: str | None = None) -> Any:
    """The model, for a fingerprint. `name` adds a hub's commit. A server's URL is left out, so that it may move."""
    return ["endpoint", writer.model] if writer.endpoint else model_identity(name or writer.model)


def step_identity(step: Generate | AskEndpoint) -> Any:
    """All but the model that decides a step's replies."""
    assert step.briefing
    if isinstance(step, AskEndpoint):
        return [asdict(step.briefing), step.sampling.identity(), step.window, step.max_new_tokens]
    assert step.metadata
    return [asdict(step.briefing), step.samplings[0].identity(), asdict(step.metadata.prompt_format)]


def check_keys(writers: Iterable[Writer]) -> None:
    """Refuses to send one key to two servers."""
    hosts: dict[str, str] = {}
    for endpoint in (writer.endpoint for writer in writers):
        if endpoint and os.environ.get(endpoint.key):
            host = urlsplit(endpoint.url).netloc
            if hosts.setdefault(endpoint.key, host) != host:
                raise UserError(
                    f"The key in {endpoint.key} would go to both {hosts[endpoint.key]} and {host}. Name a variable "
                    "for each, with endpoint.key."
                )
