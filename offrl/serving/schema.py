"""What the routes take and give."""

from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field

from offrl.suggest.request import MAX_ARTICLES, MAX_SUGGESTIONS, MAX_TYPED, SURE

_Name = Annotated[str, Field(min_length=1, max_length=200)]
_Amount = Annotated[float, Field(ge=0)]
_REFUSALS = {
    400: "The body is not JSON.",
    401: "The server has a token, and the request lacks it.",
    403: "The server has no token, and the request is not addressed to localhost.",
    408: "The body did not arrive in time.",
    413: "The request is too large.",
    422: "The request is malformed.",
    429: "The server is full. Try again after Retry-After seconds.",
    503: "The feedback was not stored. Try again.",
}


class Refusal(BaseModel):
    """Why a request was refused."""

    detail: str
    error: dict[str, str] | None = Field(None, description="Under /v1, the same text as its `message`.")


def refusals(*statuses: int) -> dict[int | str, dict[str, Any]]:
    return {status: {"model": Refusal, "description": _REFUSALS[status]} for status in statuses}


class ChatRequest(BaseModel):
    """What every request about a chat holds."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, strict=True)
    messages: list[dict[str, Any]] = Field(description="The chat so far, each with `role` and `content`.")
    model: _Name | None = Field(None, description="One of the names in /health; the first by default.")
    fields: dict[str, Any] = Field({}, description="The conversation's own fields, for the model and for macros.")


class _Asking(ChatRequest):
    typed: str = Field("", max_length=MAX_TYPED, description="What the agent has typed so far.")
    conversation: _Name | None = None
    articles: list[dict[str, Any]] | None = Field(
        None, max_length=MAX_ARTICLES, description="Each with `id`, `title` and `text`, in place of the model's own."
    )


class Question(_Asking):
    """A request for suggestions."""

    k: int = Field(3, ge=1, le=MAX_SUGGESTIONS)
    macros: list[dict[str, Any]] | None = Field(None, description="Each with `id` and `text`. Only these are shown.")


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

    suggestions: list[Suggestion]


class Completed(_Answering):
    """Words to add to what was typed."""

    text: str = Field(description="Empty if the model is sure of none.")
    confidence: float | None = Field(description="The chance that they are exactly right.")


class Outcome(ChatRequest):
    """What an agent was shown, and what they did."""

    conversation: _Name
    id: _Name | None = Field(None, description="Unique to this feedback, so that a retry is stored once.")
    shown: list[str] = Field([], max_length=MAX_SUGGESTIONS)
    used: int | None = Field(None, ge=0, description="The index in `shown` that the agent picked.")
    sent: str | None = Field(None, description="What the customer received.")
    seconds: _Amount | None = None
    keystrokes: _Amount | None = None
    satisfaction: float | None = None
