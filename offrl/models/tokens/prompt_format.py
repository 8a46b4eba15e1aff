"""Dialogues as token ids: markers, the context window, and the way back to text."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import chain
from typing import Any

from tokenizers import Tokenizer

from offrl.core.errors import UserError
from offrl.data.dialogue import ARTICLE, ASSISTANT, TICKET, UNGROUNDED, USER, Candidate, Grounding, Message
from offrl.models.tokens.tree import Ids, Sample

_REMEMBERED_CHARACTERS = 2000
_START = "<_soc_>"
_SPEAKERS = {USER: "cus", ASSISTANT: "rep", "system": "sys", "tool": "tool", TICKET: "ticket", ARTICLE: "doc"}


@dataclass(frozen=True)
class PromptFormat:
    """How a model sees a dialogue. It is saved with the model."""

    window: int = 512
    """The most tokens in a prompt."""
    sliding: bool = False
    """Cut by tokens at every turn, as the paper does, rather than jump by whole turns."""
    roles: tuple[str, ...] = (USER, ASSISTANT)
    max_new_tokens: int = 32
    bins: int = 0
    """The number of reward tokens; the last is the best."""
    mark_history: bool = False
    """Put the best reward token before earlier agent turns too."""
    template: bool | None = None
    """Use the model's own chat template in place of markers. Until a model is loaded, None is "if it has one"."""
    reply_header: bool = True
    """Open a reply as the template writes one, where its generation prompt differs. The first release did not."""
    exact_template: bool = True
    """Spell and end a reply with the template's own tokens, and never lose the system prompt. Format 1 did not."""

    def rendered_as(self, trained: "PromptFormat") -> "PromptFormat":
        """With the rules for templates that a stored model was trained under."""
        return replace(self, reply_header=trained.reply_header, exact_template=trained.exact_template)

    @property
    def reward_markers(self) -> list[str]:
        return [f"<_reward_{('zero', 'one')[index] if index < 2 else index}_>" for index in range(self.bins)]

    @staticmethod
    def edges(role: str) -> tuple[str, str]:
        """The markers before and after a message."""
        return f"<_{_SPEAKERS[role]}_start_>", f"<_{_SPEAKERS[role]}_end_>"

    @property
    def markers(self) -> list[str]:
        edges = [edge for role in self.roles for edge in self.edges(role)]
        return self.reward_markers if self.template else [_START, *edges, *self.reward_markers]

    def spelled(self, messages: Sequence[Message]) -> str:
        """A dialogue as the model sees it, before the window, for people to read."""
        turns = ((_SPEAKERS[message.role], message.content) for message in messages if message.role in self.roles)
        return _START + "".join(f"<_{name}_start_>{text}<_{name}_end_>" for name, text in turns)


def plain_tokenizer(tokenizer: Any, matches_special: bool = False) -> Tokenizer:
    """A private copy. Unless `matches_special`, users' text cannot become a special token in it."""
    copy = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
    copy.encode_special_tokens = not matches_special
    copy.no_truncation()
    copy.no_padding()
    return copy


def _jumped(opening: Ids, article: Ids, turns: list[Ids], room: int) -> tuple[Ids, list[Ids]]:
    """A context that is half full, so that the next several turns share one trunk; and the turns that it keeps."""
    opening += article
    while len(turns) > 1 and sum(map(len, turns)) > (room - len(opening) + 1) // 2:
        turns = turns[1:]
    return (*opening, *tuple(chain.from_iterable(turns))[len(opening) - room :]), turns


class Renderer:
    """Turns messages into tokens, and tokens into replies."""

    def __init__(self, tokenizer: Any, prompt_format: PromptFormat, positions: int) -> None:
        """`tokenizer` already holds the markers; `positions` is the longest row that the model takes."""
        self.prompt_format = prompt_format
        self.positions = positions
        self._window = min(prompt_format.window, positions - prompt_format.max_new_tokens)
        if self._window < 4:
            raise UserError(
                f"The model takes {positions} tokens, which leaves no room for a context beside "
                f"context.max_new_tokens={prompt_format.max_new_tokens}."
            )
        self._text = plain_tokenizer(tokenizer)
        self.rewards: list[int] = tokenizer.convert_tokens_to_ids(prompt_format.reward_markers)
        self.size: int = self._text.get_vocab_size()
        self._special = {index for index, token in self._text.get_added_tokens_decoder().items() if token.special}
        self._remembered = lru_cache(maxsize=4096)(self._encode_reply)
        self._open, self.end = self._reply_edges(tokenizer)

    def _reply_edges(self, tokenizer: Any) -> tuple[Ids, int]:
        """What comes between a context and a reply, and what ends the reply."""
        ids = tokenizer.convert_tokens_to_ids
        self._start: int = ids(_START)
        self._edges = {role: ids(list(PromptFormat.edges(role))) for role in self.prompt_format.roles}
        return (self._edges[ASSISTANT][0],), self._edges[ASSISTANT][1]

    def encode(self, text: str) -> Ids:
        """A message's tokens, as they follow the opening of its turn."""
        return self._remembered(text) if len(text) <= _REMEMBERED_CHARACTERS else self._encode_reply(text)

    def _encode_reply(self, text: str) -> Ids:
        return self._encode(text)

    def _encode(self, text: str) -> Ids:
        return tuple(self._text.encode(text, add_special_tokens=False).ids)

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._text.decode(list(ids), skip_special_tokens=True))

    def written(self, ids: Ids) -> tuple[str, bool]:
        """A generated reply's text, and whether it was cut off."""
        return self.decode(ids), ids[-1] != self.end

    def token_texts(self) -> list[str]:
        """What each token adds to a reply. It is decoded after another, since a leading space may be dropped."""
        before = list(self._encode("a"))
        texts = self._text.decode_batch([[*before, token] for token in range(self.size)])
        skipped = self.decode(before)
        return [text[len(skipped) :] for text in texts]

    def banned(self, rows: int) -> list[int]:
        """Ids that a reply never holds: markers other than its end, and embedding rows that the tokenizer lacks."""
        return sorted((self._special - {self.end}) | set(range(self.size, rows)))

    def _turn(self, message: Message) -> Ids:
        if message.role not in self._edges:
            return ()
        start, end = self._edges[message.role]
        marked = self.rewards[-1:] if self.prompt_format.mark_history and message.role == ASSISTANT else []
        return (*marked, start, *self.encode(message.content), end)

    def contexts(self, messages: Sequence[Message], grounding: Grounding = UNGROUNDED) -> list[Ids]:
        """The windowed context before each message, and then after the last."""
        interleaved, places = grounding.interleaved(messages)
        contexts = self._windowed([self._shortened(message) for message in interleaved])
        return [contexts[place] for place in places]

    def _shortened(self, message: Message) -> Message:
        """The ticket and the latest article stay when the window moves on, so each gets a quarter of it at most."""
        if message.role not in (TICKET, ARTICLE):
            return message
        lines = list(map(self.encode, message.content.split("\n")))
        room = self._window // 4 - 2 - len(lines)
        lengths = sorted(map(len, lines))
        # Each field or passage is cut at one length, which is as long as the room allows.
        most = max((room - sum(lengths[:whole])) // (len(lines) - whole) for whole in range(len(lines)))
        return Message(message.role, "\n".join(self.decode(line[: max(0, most)]) for line in lines))

    def _windowed(self, messages: Sequence[Message]) -> list[Ids]:
        room = self._window - 1 - bool(self.rewards)
        opening: Ids = (self._start,)
        article: Ids = ()
        context = opening
        kept: list[Ids] = []
        contexts = [context]
        for message in messages:
            turn = self._turn(message)
            context += turn
            if message.role == TICKET:
                opening += turn
            elif message.role == ARTICLE:
                article = turn
            elif turn:
                kept.append(turn)
            if len(context) > room and self.prompt_format.sliding:
                context = opening + context[len(opening) - room :] if len(opening) > 1 else context[-room:]
            elif len(context) > room:
                context, kept = _jumped(opening, article, kept, room)
            contexts.append(context)
        return contexts

    def prompt(self, context: Ids, reward_bin: int = -1) -> Ids:
        return (*context, self.rewards[reward_bin], *self._open) if self.rewards else (*context, *self._open)

    def without_rewards(self, prompt: Ids) -> Ids:
        return tuple(token for token in prompt if token not in self.rewards)

    def reply(self, text: str, tokens: Ids | None = None) -> Ids:
        """A reply's tokens with the end marker, even if it was cut off. `tokens` are any ids as generated."""
        tokens = self.encode(text) if tokens is None else tokens
        return tokens if tokens[-1:] == (self.end,) else (*tokens, self.end)

    def sample(self, prompt: Ids, reply: Ids, reward: float = 0.0) -> Sample | None:
        """The oldest context gives way to the reply. None if the reply leaves no room for a prompt."""
        room = self.positions - len(reply)
        return Sample(prompt[-room:], reply, reward) if room > 1 + bool(self.rewards) else None

    def fitted(self, context: Ids, candidate: Candidate) -> Sample:
        """A sample for scoring, where no reply may be left out. A long one is judged by its beginning."""
        reply = self.reply(candidate.text, candidate.tokens)[: self.positions // 2]
        return Sample(self.prompt(context)[len(reply) - self.positions :], reply)

    def trunk(self, messages: Sequence[Message], grounding: Grounding = UNGROUNDED) -> list[Sample | None]:
        """A row for each customer and agent message, so that every token of theirs is a target once."""
        return [
            self.sample(context, self._turn(message))
            for context, message in zip(self.contexts(messages, grounding), messages, strict=False)
            if message.is_target
        ]
