"""Dialogues in a model's own chat template. Each context is rendered whole: a template may rewrite earlier turns."""

import re
from collections.abc import Sequence
from datetime import date
from itertools import groupby
from typing import Any

from jinja2 import TemplateError

from offrl.core.errors import UserError
from offrl.data.dialogue import ARTICLE, ASSISTANT, TICKET, UNGROUNDED, USER, Grounding, Message
from offrl.models.tokens.exported_template import marker_template, with_reward_token
from offrl.models.tokens.prompt_format import PromptFormat, Renderer, plain_tokenizer
from offrl.models.tokens.transcript import ForeignFormat, TranscriptRenderer
from offrl.models.tokens.tree import Ids, Sample, shared_length


def _on_a_fixed_day(form: str) -> str:
    """A template's sandbox cannot call the built-in method itself."""
    return date(2025, 1, 1).strftime(form)


_FIXED = {"strftime_now": _on_a_fixed_day, "enable_thinking": False}
"""A prompt must not change with the day, and a suggestion has no time to think."""
_BREAK = "\U000f0000"
"""Hides a special token's spelling in a user's text until the template has been applied."""
NO_HISTORY_MARKS = "mark_history needs offrl's own markers. Leave it out, or set context.template=false."
_REFUSED = "The model's chat template refuses a chat: {}. Set context.template=false."
_NOT_AS_WRITTEN = (
    "The model's chat template does not write a reply as an opening, its text and an end token, so training would "
    "teach another format than it reads. Set context.template=false."
)
_LONGEST_TOKEN = 32
RoleAndText = tuple[str, str]


class ChatRenderer(Renderer):
    """Renders with the model's own chat template."""

    def _reply_edges(self, tokenizer: Any) -> tuple[Ids, int]:
        if self.prompt_format.mark_history:
            raise UserError(NO_HISTORY_MARKS)
        self._tokenizer = tokenizer
        self._whole = plain_tokenizer(tokenizer, matches_special=True)
        spelt = sorted((str(self._text.id_to_token(index)) for index in self._special), key=len, reverse=True)
        self._specials = re.compile(f"({'|'.join(map(re.escape, spelt)) or '(?!)'})")
        self._roles = {role: role for role in (USER, ASSISTANT)}
        self._roles["system"] = "system" if self._takes("system", USER, ASSISTANT, "system", USER) else USER
        self._roles["tool"] = "tool" if self._takes(USER, "tool", ASSISTANT) else USER
        self._roles[ARTICLE] = self._roles["system"]
        self._leads = self._takes("system", USER)
        self._alternates = not self._takes(ASSISTANT, ASSISTANT, USER, USER)
        self._needs_customer = not self._takes(ASSISTANT)
        exact = self.prompt_format.exact_template
        self._drops_system = exact and not self._takes("system", USER, ASSISTANT)
        try:
            asking = self._applied([(USER, "Hello")])
            before, reply, after = self._applied([(USER, "Hello"), (ASSISTANT, "Goodbye")], False).rpartition("Goodbye")
        except TemplateError as error:
            raise UserError(_REFUSED.format(error)) from error
        end = self._specials.search(after)
        if self.prompt_format.reply_header and (not reply or after[: end.start() if end else None].strip()):
            raise UserError(_NOT_AS_WRITTEN)
        # gpt-oss writes a channel before its reply, and DeepSeek-R1 opens a thought that a stored reply lacks.
        asking, before = (text.rpartition("Hello")[2] for text in (asking, before))
        self._lead = ""
        """The space that the template leaves the model to write before a reply."""
        if exact and before.startswith(asking) and before[len(asking) :].isspace():
            self._lead = before[len(asking) :]
        if asking.split() == before.split() or not self.prompt_format.reply_header:
            before = asking
        shared = shared_length(tuple(map(ord, asking)), tuple(map(ord, before)))
        self._asking = asking[shared:]
        self._answering = before[shared:]
        if self._roles["tool"] == "tool" and not self._applied([(USER, "a"), ("tool", "b")]).endswith(self._asking):
            self._roles["tool"] = USER  # it would not ask for a reply after a tool's result
        self._opening = f"Hello{before}"
        self._opening_ids = self._whole.encode(self._opening, add_special_tokens=False).ids
        if exact and not end:
            end = self._next_roles_token()
        if not end and tokenizer.eos_token_id is None:
            raise UserError("The chat template ends a reply with no special token. Set context.template=false.")
        return (), tokenizer.convert_tokens_to_ids(end[0]) if end else tokenizer.eos_token_id

    def _next_roles_token(self) -> re.Match[str] | None:
        """Where a template has no end token, as in GLM, a model ends its reply by opening the customer's turn."""
        try:
            text = self._applied([(USER, "Hello"), (ASSISTANT, "Goodbye"), (USER, "Hello")])
        except TemplateError:
            return None
        return self._specials.match(text.rpartition("Goodbye")[2].lstrip())

    def _encode_reply(self, text: str) -> Ids:
        """A reply's first token depends on what comes before it, so it is read after the template's opening."""
        if not text or not self.prompt_format.exact_template:
            return self._encode(text)
        whole = self._whole.encode(self._opening + self._lead + text, add_special_tokens=False).ids
        reply = tuple(whole[len(self._opening_ids) :])
        if whole[: len(self._opening_ids)] == self._opening_ids and self._special.isdisjoint(reply):
            return reply
        return self._encode(self._lead + text)

    def decode(self, ids: Sequence[int]) -> str:
        return super().decode(ids).removeprefix(self._lead)

    def _applied(self, turns: Sequence[RoleAndText], asking: bool = True) -> str:
        messages = [{"role": role, "content": text} for role, text in turns]
        return str(
            self._tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=asking, **_FIXED)
        )

    def _takes(self, *roles: str) -> bool:
        turns = [(role, f"probe {index}") for index, role in enumerate(roles)]
        try:
            rendered = self._applied(turns)
        except TemplateError:
            return False
        return all(text in rendered for _, text in turns)

    def _arranged(self, system: Sequence[RoleAndText], turns: Sequence[RoleAndText]) -> list[RoleAndText]:
        """Real chats open with the agent and have runs of one speaker, which some templates refuse."""
        opening = [("system" if self._leads else USER, "\n".join(text for _, text in system))] if system else []
        spoken = opening + [(self._roles[role], text) for role, text in turns]
        if self._alternates:
            spoken = [(role, "\n".join(text for _, text in run)) for role, run in groupby(spoken, lambda turn: turn[0])]
        first = bool(spoken) and spoken[0][0] == "system"
        lacks_customer = self._needs_customer and all(role != USER for role, _ in spoken)
        if not spoken[first:] or lacks_customer or (self._alternates and spoken[first][0] != USER):
            spoken.insert(first, (USER, ""))
        if first and self._drops_system and spoken[-1][0] != USER:  # Mistral writes it only in a last question
            spoken.append((USER, ""))
        return spoken

    def _rendered(self, system: Sequence[RoleAndText], turns: Sequence[RoleAndText]) -> Ids:
        arranged = self._arranged(system, turns)
        try:
            text = self._applied(arranged)
        except TemplateError:  # its message may quote the chat
            raise UserError(_REFUSED.format(f"one of {', '.join(role for role, _ in arranged[-8:])}")) from None
        if not text.endswith(self._asking):
            raise UserError(_NOT_AS_WRITTEN)
        text = text.removesuffix(self._asking) + self._answering
        if _BREAK not in text:
            return tuple(self._whole.encode(text, add_special_tokens=False).ids)
        ids: list[int] = []
        for index, piece in enumerate(self._specials.split(text)):
            ids += (
                [self._tokenizer.convert_tokens_to_ids(piece)] if index % 2 else self._encode(piece.replace(_BREAK, ""))
            )
        return tuple(ids)

    def _hidden(self, message: Message) -> RoleAndText:
        text = message.content[-_LONGEST_TOKEN * self._window :]
        return message.role, self._specials.sub(lambda found: _BREAK.join(found[0]), text)

    def _windowed(self, messages: Sequence[Message]) -> list[Ids]:
        """Cuts each context to the window, of which the system prompt may keep half."""
        room = self._window - bool(self.rewards)
        system = list[RoleAndText]()
        kept = list[RoleAndText]()
        contexts = [self._rendered([], [])[-room:]]
        article = list[RoleAndText]()
        for message in messages:
            if message.role not in self.prompt_format.roles:
                contexts.append(contexts[-1])
                continue
            (system if message.role in ("system", TICKET) and not kept else kept).append(self._hidden(message))
            if message.role == ARTICLE:
                article = kept[-1:]
            context = self._rendered(system, kept)
            if len(context) > room and not self.prompt_format.sliding:
                bare = len(self._rendered(system, article))
                kept = [turn for turn in kept if turn[0] != ARTICLE]
                context = self._rendered(system, article + kept)
                while len(kept) > 1 and len(context) > (room + bare) // 2:
                    kept = kept[1:]
                    context = self._rendered(system, article + kept)
                kept = article + kept
            while len(kept) > 1 and len(context) > 2 * room:  # a sliding window never reads these again
                kept = kept[1:]
                context = self._rendered(system, kept)
            if len(context) > room:
                head = min(room // 2, shared_length(context, self._rendered(system, []))) if system else 0
                context = context[:head] + context[head - room :]
            contexts.append(context)
        return contexts

    def trunk(self, messages: Sequence[Message], grounding: Grounding = UNGROUNDED) -> list[Sample | None]:
        """The samples of the agent's messages. A template has no way to ask for the customer's."""
        return [
            self.sample(self.prompt(context), self.reply(message.content))
            for context, message in zip(self.contexts(messages, grounding), messages, strict=False)
            if message.is_target and message.role == ASSISTANT
        ]


def renderer_for(tokenizer: Any, prompt_format: PromptFormat, positions: int) -> Renderer:
    if isinstance(prompt_format, ForeignFormat):
        has_template = tokenizer.chat_template and prompt_format.template is not False
        return (ChatRenderer if has_template else TranscriptRenderer)(tokenizer, prompt_format, positions)
    return (ChatRenderer if prompt_format.template else Renderer)(tokenizer, prompt_format, positions)


def template_to_save(renderer: Renderer, own: Any) -> Any:
    """The chat template for a model's folder, given the one that it came with."""
    if not isinstance(renderer, ChatRenderer):
        return marker_template(renderer.prompt_format)
    if not renderer.rewards:
        return own
    best = renderer.prompt_format.reward_markers[-1]
    usual = own["default"] if isinstance(own, dict) else own
    return with_reward_token(usual, renderer._asking, renderer._answering + best)
