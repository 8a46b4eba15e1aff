"""What the routes take and give."""

from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, WithJsonSchema

from offrl.suggest.request import MAX_ARTICLES, MAX_SUGGESTIONS, MAX_TYPED, SURE

_Name = Annotated[str, Field(min_length=1, max_length=200)]
_Id = Annotated[
    _Name,
    BeforeValidator(lambda given: str(given) if type(given) is int else given),
    WithJsonSchema({"anyOf": [{"type": "string", "minLength": 1, "maxLength": 200}, {"type": "integer"}]}),
]
_MESSAGES = "The chat so far, each with `role` and `content`."
MOST_PASS_HOURS = 24 * 366
_Amount = Annotated[float, Field(ge=0)]
_REFUSALS = {
    400: "The body is not JSON.",
    401: "The server has a token, and the request has neither that nor a valid pass.",
    403: "The server has no token, and the request is not addressed to localhost.",
    408: "The body did not arrive in time.",
    413: "The request is too large.",
    422: "The request is malformed.",
    404: "The server has no such model.",
    429: "The server is full. Try again after Retry-After seconds.",
    503: "The feedback was not stored. Try again.",
}


class Refusal(BaseModel):
    """Why a request was refused."""

    detail: str
    error: dict[str, str] | None = Field(None, description="Under /v1, the same text as its `message`.")


def refusals(*statuses: int) -> dict[int | str, dict[str, Any]]:
    return {status: {"model": Refusal, "description": _REFUSALS[status]} for status in statuses}


class _Request(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, strict=True)


class _AboutChat(_Request):
    model: _Name | None = Field(None, description="One of the names in /health; the first by default.")
    fields: dict[str, Any] = Field({}, description="The conversation's own fields, for the model and for macros.")
    agent: _Id | None = Field(None, description="Who is replying, for `offrl usage` and trials. A pass's own wins.")


class ChatRequest(_AboutChat):
    """A request that must spell its chat as messages."""

    messages: list[dict[str, Any]] = Field(description=_MESSAGES)


class _AboutTurn(_AboutChat):
    messages: list[dict[str, Any]] | None = Field(None, description=_MESSAGES)
    ticket: dict[str, Any] | None = Field(None, description="In place of `messages`: one ticket, as its desk gives it.")
    conversation: _Id | None = None


class _Asking(_AboutTurn):
    typed: str = Field("", max_length=MAX_TYPED, description="What the agent has typed so far.")
    articles: list[dict[str, Any]] | None = Field(
        None, max_length=MAX_ARTICLES, description="Each with `id`, `title` and `text`, in place of the model's own."
    )


class Question(_Asking):
    """A request for suggestions."""

    k: int = Field(3, ge=1, le=MAX_SUGGESTIONS)
    macros: list[dict[str, Any]] | None = Field(None, description="Each with `id` and `text`. Only these are shown.")
    follows: str | None = Field(None, description="With `typed`: the `id` of this turn's first answer, to log it too.")


class Draft(_Asking):
    """A request for the next few words."""

    sure: float = Field(SURE, gt=0, le=1, description="The least chance of being exactly right.")


class Suggestion(BaseModel):
    """One suggested reply."""

    text: str
    confidence: float | None = Field(description="The chance of a click.")
    blanks: int = Field(description="Facts left for the agent to fill in.")
    cut_off: bool
    id: str | None = Field(default=None, description="A macro's.")
    sources: list[str] = Field(default=[], description="The ids of the articles that the model read for this turn.")


class _Answering(BaseModel):
    warnings: list[str] = Field(default=[], description="What the request holds that the model cannot use.")
    withheld: bool | None = Field(default=None, description="In a pilot: whether this conversation gets none.")
    model: str | None = Field(default=None, description="In a split: the model that this conversation gets.")


class Answer(_Answering):
    """The suggestions for a chat, best first."""

    id: str = Field(description="For /feedback. It holds the masked chat, so keep it as private as that.")
    suggestions: list[Suggestion]


class Completed(_Answering):
    """Words to add to what was typed."""

    text: str = Field(description="Empty if the model is sure of none.")
    confidence: float | None = Field(description="The chance that they are exactly right.")


class Outcome(_AboutTurn):
    """What an agent did: an answer's `id` and what was `sent`. Without one, it gives the chat and the list itself.

    A `conversation` with only its `satisfaction` rates that conversation later.
    """

    id: str | None = Field(
        None, min_length=1, description="From /suggest; or your own, so that a retry is stored once."
    )
    shown: list[str] = Field([], max_length=MAX_SUGGESTIONS)
    used: int | None = Field(None, ge=0, description="The index of the suggestion that the agent picked, or null.")
    sent: str | None = Field(None, description="What the customer received.")
    seconds: _Amount | None = None
    keystrokes: _Amount | None = None
    satisfaction: float | None = None


class PassRequest(_Request):
    """A request for a pass, which needs the server's token."""

    agent: _Id | None = Field(None, description="Whose it is. Without one, each request names its agent.")
    hours: float = Field(12, gt=0, le=MOST_PASS_HOURS, description="How long it lasts.")
