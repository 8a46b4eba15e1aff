"""The types that every stage shares: a dialogue, and the candidate replies to its agent turns."""

import hashlib
import json
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

USER = "user"
ASSISTANT = "assistant"
ROLES = (USER, ASSISTANT, "system", "tool")
SPLITS = ("train", "dev", "test")
GOLD = -1
BLANK = "____"
"""Stands in a suggestion for a fact that the agent must fill in."""
RANK_SCORE = "rank_score"
VALUE_BEFORE = "value_before"
VALUE_AFTER = "value_after"
CLICK_LOGIT = "click_logit"
"""The measure that holds a click model's log-odds."""
CHANCE = "chance"
"""The measure that holds a calibrated chance of a click, or of a good outcome."""
LOGGED = "logged"
"""The measure that holds a suggestion's real outcome."""

GROUP = "split_group"
REPEATED = "repeated"
SHOWN = "shown"
UNSENT = "unsent"
STORED = "stored_candidates"
CONTEXT_ONLY = "context_only"
PAIR = "preference_pair"
FIELDS = "fields"
GROUNDING = "offrl_grounding"
"""The field in which a stored dialogue keeps its `Grounding`."""
OUTCOME = "offrl_outcome"
"""The field that holds its outcome as a number, if it has one."""
CUSTOMER = "offrl_customer"
"""The field that names its customer, where the source does."""
TICKET = "ticket"
ARTICLE = "article"
"""The roles under which a ticket's fields and an article's passage enter a prompt."""
MACRO = "macro"
"""The key of a message that names the macro which the agent picked."""


def _is_shown(value: Any) -> bool:
    return isinstance(value, list) and all(
        isinstance(each, dict)
        and isinstance(each.get("text"), str)
        and isinstance(each.get("reward"), int | float)
        and 0 <= each["reward"] <= 1
        for each in value
    )


def _is_scores(value: Any) -> bool:
    return isinstance(value, dict) and all(isinstance(number, int | float) for number in value.values())


def is_stored(value: Any) -> bool:
    """Whether a value is a list of candidates, each with its `text`."""
    kinds: dict[str, Any] = {
        "text": str,
        "cut_off": bool,
        "bertscore": int | float,
        "approximate": bool,
        "scores": dict,
    }
    return isinstance(value, list) and all(
        isinstance(each, dict)
        and "text" in each
        and all(isinstance(item, kinds.get(key, ())) for key, item in each.items())
        and _is_scores(each.get("scores", {}))
        for each in value
    )


MARKS: dict[str, Callable[[Any], bool]] = {
    GROUP: lambda value: isinstance(value, str),
    CONTEXT_ONLY: lambda value: isinstance(value, bool),
    PAIR: lambda value: isinstance(value, bool),
    REPEATED: lambda value: isinstance(value, bool),
    SHOWN: _is_shown,
    STORED: is_stored,
    UNSENT: lambda value: isinstance(value, bool),
}
"""The keys of `Message.extra` that change how a message is used, and their valid values."""


@dataclass(frozen=True)
class Message:
    """What one side said."""

    role: str
    content: str
    extra: dict[str, Any] = field(default_factory=dict, compare=False)
    """Author, addressee, time and dialogue state, where the source has them."""

    @property
    def repeated(self) -> bool:
        """An earlier dialogue holds it too, so here it is only context."""
        return bool(self.extra.get(REPEATED))

    @property
    def is_target(self) -> bool:
        extra = self.extra
        is_left_out = extra and (extra.get(REPEATED) or extra.get(UNSENT) or extra.get(CONTEXT_ONLY))
        return self.role in (USER, ASSISTANT) and not is_left_out

    def as_dict(self) -> dict[str, Any]:
        return {"role": self.role, "content": self.content, **self.extra}


@dataclass(frozen=True)
class Passage:
    """Part of a help-centre article."""

    id: str
    """The article's."""
    text: str
    after: int = 0
    """The index of the message that it was retrieved for."""


@dataclass(frozen=True)
class Grounding:
    """What an agent can see beside the chat, as a model is shown it."""

    ticket: str = ""
    passages: tuple[Passage, ...] = ()

    @property
    def texts(self) -> list[str]:
        return [self.ticket, *(passage.text for passage in self.passages)]

    def before(self, turn: int) -> "Grounding":
        return Grounding(self.ticket, tuple(passage for passage in self.passages if passage.after < turn))

    @property
    def sources(self) -> list[str]:
        """The articles that were retrieved last, which are sure to be in the prompt."""
        return list(dict.fromkeys(each.id for each in self.passages if each.after == self.passages[-1].after))

    def interleaved(self, messages: Sequence[Message]) -> tuple[list[Message], list[int]]:
        """The chat with the grounding as messages, and how many of those precede each of the chat's, and its end."""
        interleaved = [Message(TICKET, self.ticket)] if self.ticket else []
        places = [len(interleaved)]
        for index, message in enumerate(messages):
            interleaved.append(message)
            retrieved = [passage.text for passage in self.passages if passage.after == index]
            if retrieved:
                interleaved.append(Message(ARTICLE, "\n".join(retrieved)))
            places.append(len(interleaved))
        return interleaved, places


UNGROUNDED = Grounding()


@dataclass(frozen=True)
class Dialogue:
    """One chat, in order."""

    id: str
    messages: tuple[Message, ...]
    fields: dict[str, Any] = field(default_factory=dict, compare=False)
    """What the source says of the whole conversation. A shard holds only those that its stage uses."""

    @cached_property
    def key(self) -> str:
        """A hash of what was said, whatever the dialogue's id."""
        spoken = json.dumps([(message.role, message.content) for message in self.messages])
        return hashlib.sha256(spoken.encode()).hexdigest()[:24]

    @property
    def grounding(self) -> Grounding:
        stored = self.fields.get(GROUNDING)
        if not isinstance(stored, dict):
            return UNGROUNDED
        return Grounding(stored["ticket"], tuple(Passage(**passage) for passage in stored["passages"]))

    @property
    def agent_turns(self) -> list[int]:
        """The indices of the messages that are gold replies."""
        return [index for index, m in enumerate(self.messages) if m.role == ASSISTANT and m.is_target]

    @property
    def group(self) -> str:
        """A key that is equal for dialogues which must share a split."""
        return str(self.conversation or self.key)

    @property
    def conversation(self) -> str | None:
        """Equal for the dialogues that a feedback log or a thread makes of one conversation."""
        return self.messages[0].extra.get(GROUP)

    @property
    def customer(self) -> str | None:
        """Equal for one customer's dialogues. None if no other dialogue is known to be theirs."""
        return self.fields.get(CUSTOMER) or self.conversation

    @property
    def logged(self) -> list["Candidate"]:
        """Suggestions that an agent was really shown, with their outcomes."""
        return [
            Candidate(turn, rank, shown["text"], measures={LOGGED: shown["reward"]})
            for turn, message in enumerate(self.messages)
            if SHOWN in message.extra
            for rank, shown in enumerate(message.extra[SHOWN])
        ]

    def stored(self, turn: int) -> list["Candidate"]:
        """The candidates that came with an agent turn."""
        return [
            Candidate(turn, rank, **{"measures" if key == "scores" else key: value for key, value in each.items()})
            for rank, each in enumerate(self.messages[turn].extra.get(STORED, ()))
        ]

    def awaiting_reply(self) -> "Dialogue":
        """Adds a blank gold reply after a last customer message, and in place of a refused draft."""
        messages = [Message(ASSISTANT, "") if m.extra.get(UNSENT) else m for m in self.messages]
        if messages[-1].role == USER:
            messages.append(Message(ASSISTANT, ""))
        return replace(self, messages=tuple(messages))

    def as_dict(self) -> dict[str, Any]:
        record = {"id": self.id, "messages": [message.as_dict() for message in self.messages]}
        return record | {FIELDS: self.fields} if self.fields else record

    def answered(self, replies: Callable[[int], list["Candidate"]]) -> "Example":
        """Makes an example in which each agent turn has its gold reply, then `replies(turn)`."""
        found = ([Candidate(turn, GOLD, self.messages[turn].content), *replies(turn)] for turn in self.agent_turns)
        return Example(self, tuple(candidate for turn in found for candidate in turn))


def by_conversation(examples: Iterable["Example"]) -> Iterator[tuple[int, "Example"]]:
    """Numbers each example by its conversation. A feedback log or a thread makes several dialogues of one."""
    numbers: dict[str, int] = {}
    for index, example in enumerate(examples):
        group = example.dialogue.conversation
        yield numbers.setdefault(group, index) if group else index, example


@dataclass(frozen=True)
class Candidate:
    """A possible reply at one agent turn, with any scores that it has."""

    turn: int
    """The index of the agent's message that this reply would replace."""
    rank: int
    """Its place in the engine's output, or GOLD for what the agent wrote."""
    text: str
    tokens: tuple[int, ...] | None = None
    """The ids as generated, with the end marker if the reply reached it."""
    cut_off: bool = False
    bertscore: float | None = None
    approximate: bool = False
    """The BERTScore comes from bf16."""
    measures: dict[str, float] = field(default_factory=dict)
    """Every other number known about the reply, such as a reward function's value, by name."""

    def as_stored(self) -> dict[str, Any]:
        scores = {name: value for name, value in self.measures.items() if not math.isnan(value)}
        stored = {"text": self.text, "cut_off": self.cut_off, "bertscore": self.bertscore}
        stored |= {"approximate": self.approximate, "scores": scores or None}
        return {key: value for key, value in stored.items() if value is not None}


@dataclass(frozen=True)
class Example:
    """A dialogue with candidates for its agent turns."""

    dialogue: Dialogue
    candidates: tuple[Candidate, ...] = ()

    def by_turn(self) -> dict[int, list[Candidate]]:
        turns: dict[int, list[Candidate]] = {}
        for candidate in self.candidates:
            turns.setdefault(candidate.turn, []).append(candidate)
        return turns

    def with_logged(self) -> "Example":
        return Example(self.dialogue, (*self.candidates, *self.dialogue.logged))

    def with_gold_scored(self) -> "Example":
        found = (replace(c, bertscore=1.0) if c.rank == GOLD else c for c in self.candidates)
        return Example(self.dialogue, tuple(found))

    def generated(self) -> list[list[Candidate]]:
        """Each turn's candidates, without the gold reply."""
        return [[candidate for candidate in turn if candidate.rank != GOLD] for turn in self.by_turn().values()]

    def carrying_candidates(self) -> Dialogue:
        """The dialogue with each turn's candidates on its message, where they last through cleaning and splitting."""
        messages = list(self.dialogue.messages)
        for turn, found in self.by_turn().items():
            stored = [candidate.as_stored() for candidate in found if candidate.rank != GOLD]
            messages[turn] = replace(messages[turn], extra=messages[turn].extra | {STORED: stored})
        return replace(self.dialogue, messages=tuple(messages))

    def gold(self, candidate: Candidate) -> str:
        return self.dialogue.messages[candidate.turn].content
