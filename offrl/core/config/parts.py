"""The sections of a job file that are neither data nor a method."""

import re
from typing import Annotated, Any, Literal

from pydantic import Field, field_serializer, field_validator, model_validator

from offrl.core.config import plugins
from offrl.core.config.data import Clean, Data
from offrl.core.config.section import (
    Count,
    FunctionName,
    Location,
    NotNegative,
    OneOrMore,
    Positive,
    Section,
    Share,
    Text,
)
from offrl.core.config.training import Drawn, Optimising, SamplingSettings, SearchKind

LABEL = r"^[A-Za-z0-9][A-Za-z0-9_-]{0,63}$"
_REWARDS = ("bertclick", "strict_click", "bertscore", "bleurt", "learned", "judge")
_OUR_VLLM_OPTIONS = {
    "model": "The job's stages choose the model.",
    "dtype": "Set compute.precision.",
    "gpu_memory_utilization": "Set compute.vllm_memory.",
    "tensor_parallel_size": "Set compute.tensor_parallel.",
    "worker_extension_cls": "The weight sync needs offrl's own.",
    "quantization": "The engine must hold the learner's weights.",
}


Url = Annotated[Location, Field(pattern=r"^https?://")]
Retries = Annotated[int, Field(ge=0, le=20, strict=True)]
Concurrency = Annotated[Count, Field(le=1024)]


class Context(Section):
    """How much of a chat the model sees, and how long a reply may be."""

    window: Annotated[Count, Field(ge=8)] = 512
    sliding: bool = False
    include: tuple[Literal["system", "tool"], ...] = ()
    max_new_tokens: Count = 32
    template: bool | None = None


class Grounding(Section):
    """What the model is shown beside the chat."""

    fields: Annotated[tuple[Text, ...], OneOrMore] = ()
    articles: Location | None = None
    retriever: FunctionName | None = None
    count: Annotated[Count, Field(le=8)] = 1
    words: Annotated[Count, Field(ge=5, le=2000)] = 60

    @model_validator(mode="after")
    def _has_one_source(self) -> "Grounding":
        if self.articles and self.retriever:
            raise ValueError("give `articles` or your own `retriever`, not both.")
        return self

    @property
    def retrieves(self) -> bool:
        return bool(self.articles or self.retriever)


class Candidates(Section):
    """The replies that the base model drafts for offline training."""

    count: Drawn = 5
    search: SearchKind = "beam"
    temperature: Positive = 1.0
    top_p: Share | None = None
    share: Share = 1.0
    dev_share: Share | None = None

    def but(self, changes: SamplingSettings) -> "Candidates":
        return self.model_copy(update=changes.identity())


class Endpoint(Section):
    """An OpenAI-compatible server that writes replies."""

    url: Url
    key: Annotated[str, Field(pattern=r"^[A-Z][A-Z0-9_]*$")] = "OFFRL_ENDPOINT_KEY"
    concurrency: Concurrency = 16
    budget: Count | None = None
    retries: Retries = 5

    @model_validator(mode="before")
    @classmethod
    def _text_is_a_url(cls, given: Any) -> Any:
        return {"url": given} if isinstance(given, str) else given


class Writer(Section):
    """Any model that writes replies as it is: one of ours, a hub's, a folder's or a server's."""

    model: Location
    endpoint: Endpoint | None = None
    system: Text | None = None
    context: Context = Context()

    @model_validator(mode="before")
    @classmethod
    def _text_is_a_model(cls, given: Any) -> Any:
        return {"model": given} if isinstance(given, str) else given

    @field_serializer("context")
    def _as_given(self, context: Context) -> dict[str, Any]:
        """What is left out follows the model."""
        return context.model_dump(mode="json", exclude_unset=True)


class Teacher(Writer):
    """A model that writes the candidates."""

    improve: bool = False


class Outcome(Section):
    """Where a conversation's outcome is, such as its CSAT."""

    field: Text
    table: Location | None = None
    id: Text | None = None
    scale: tuple[float, float] | None = None

    @model_validator(mode="before")
    @classmethod
    def _a_name_is_a_field(cls, given: Any) -> Any:
        return {"field": given} if isinstance(given, str) else given

    @model_validator(mode="after")
    def _consistent(self) -> "Outcome":
        if self.scale and self.scale[0] == self.scale[1]:
            raise ValueError("`scale` is the worst outcome and then the best, such as [1, 5].")
        if self.id and not self.table:
            raise ValueError("`id` names a column of `table`, which is not given.")
        return self


class Judge(Section):
    """A language model behind an OpenAI-compatible URL, which rates each reply."""

    url: Url
    model: Text
    rubric: Text = "The reply is correct, answers what the customer needs now, and is polite and brief."
    fields: Annotated[tuple[Text, ...], OneOrMore] = ()
    retries: Retries = 5
    cache: Text = "~/.cache/offrl/judge.sqlite"


class Reward(Section):
    """What a reply is rewarded for."""

    kind: dict[str, float] = Field(default={"bertclick": 1.0}, min_length=1)
    threshold: float = 0.6
    encoder: Location | None = "FacebookAI/roberta-large"
    layer: Count | None = None
    baseline: Annotated[float, Field(lt=1)] | None = None
    bleurt: Location | None = None
    outcome: Outcome | None = None
    judge: Judge | None = None
    concurrency: Concurrency = 16

    @model_validator(mode="before")
    @classmethod
    def _a_judge_is_the_reward(cls, given: Any) -> Any:
        return {"kind": "judge"} | given if isinstance(given, dict) and given.get("judge") else given

    @field_validator("kind", mode="before")
    @classmethod
    def _terms(cls, given: Any) -> Any:
        terms = {given: 1.0} if isinstance(given, str) else given
        if isinstance(terms, dict):
            added = plugins.installed(plugins.REWARDS) if terms.keys() - set(_REWARDS) else {}
            terms = {term if term in _REWARDS else added.get(term, term): weight for term, weight in terms.items()}
            for term in terms:
                if term not in _REWARDS and not re.fullmatch(r"\w[\w.]*:\w+", str(term)):
                    raise ValueError(f"`{term}` is no reward. Use {', '.join([*_REWARDS, *added])} or module:function.")
        return terms

    @field_validator("encoder", mode="before")
    @classmethod
    def _none_is_no_encoder(cls, given: Any) -> Any:
        return None if str(given).lower() in ("none", "null") else given

    @model_validator(mode="after")
    def _has_its_parts(self) -> "Reward":
        if not self.encoder and (needy := self.kind.keys() & (set(_REWARDS) - {"bleurt", "judge"})):
            raise ValueError(f"`{min(needy)}` needs an `encoder`.")
        if "bleurt" in self.kind and not self.bleurt:
            raise ValueError("name the checkpoint that the reward `bleurt` is to use, with reward.bleurt.")
        if ("judge" in self.kind) != bool(self.judge):
            raise ValueError("a judge needs both its `url` and `model` under `judge`, and `judge` in `kind`.")
        return self

    @property
    def has_threshold(self) -> bool:
        """Whether one was given, so that it is not just the default."""
        return "threshold" in self.model_fields_set

    def over(self, saved: dict[str, Any]) -> "Reward":
        """Fills what was not given with what a model's job used."""
        scale = self.model_dump(include={"encoder", "layer", "baseline"} & self.model_fields_set)
        if any(saved.get(key) != value for key, value in scale.items()):  # the saved threshold is on the saved scale
            kept = ("encoder",) if scale.keys() & {"encoder", "layer"} else ("encoder", "layer")
            saved = {key: value for key, value in saved.items() if key in kept}
        return Reward(**saved | self.model_dump(exclude_unset=True))


class HeldOut(Section):
    """The split to evaluate on, and the bootstrap over it."""

    split: Literal["test", "dev"] = "test"
    resamples: Annotated[Count, Field(ge=1000, le=10_000_000)] = 10_000


class Evaluate(HeldOut):
    """How trained models are measured."""

    top_k: Annotated[Count, Field(le=64)] = 5
    rankers: tuple[str, ...] | None = None
    ranked: Annotated[Count, Field(ge=2, le=64)] = 5
    perplexity: Location | None = "openai-community/gpt2"
    models: dict[Annotated[str, Field(pattern=LABEL)], Writer] = Field(default={})
    words: bool | None = None
    typing: Annotated[tuple[str, ...], OneOrMore] = ()
    replay: Location | None = None
    live: Location | None = None


class Tracker(Optimising):
    """A dialogue state tracker, which judges the models' replies by the state that it reads from them."""

    model: Location = "google-t5/t5-base"
    slots: Location | None = None
    ask: Literal["slot", "state"] = "slot"
    epochs: Count = 3
    lr: NotNegative = 5e-5
    schedule: Literal["cosine", "linear", "constant"] = "linear"
    dropout: bool = False
    length: Annotated[Count, Field(ge=16)] = 512
    rows: Count | None = None
    empty: Annotated[float, Field(gt=0, lt=1)] = 0.6
    dialogues: Count | None = None
    models: tuple[str, ...] | None = None

    @property
    def epoch_count(self) -> int:
        return self.epochs

    @property
    def uses_dropout(self) -> bool:
        return self.dropout


class Suggest(Section):
    """How trained models are prepared to give suggestions."""

    models: tuple[str, ...] | None = None
    turns: Count = 20_000
    calibrate: Count = 64
    evaluate: bool = False
    macros: Text | None = None


class Compute(Section):
    """Where and how a job runs. Only `precision` and `engine` change results."""

    runner: Literal["ray", "in-process"] = "ray"
    gpus: Annotated[int, Field(ge=0, strict=True)] | None = None
    workers: Count | None = None
    actors: Count | None = None
    scorers: Count | None = None
    readers: Count | None = None
    layout: Literal["shared", "separate"] = "shared"
    zero: Literal[0, 1, 2, 3] | None = None
    engine: Literal["auto", "tree", "vllm"] = "auto"
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    pack_tokens: Annotated[Count, Field(ge=16)] | None = None
    checkpoint_seconds: NotNegative = 300.0
    sync_tolerance: Positive | None = None
    recompute: bool = False
    offload: bool = False
    tensor_parallel: Count = 1
    rehearsal: bool = False
    verbose: bool = False
    wait_minutes: Positive = 30.0
    vllm: dict[str, Any] = Field(default={})
    vllm_memory: Annotated[float, Field(gt=0, lt=1)] | None = None
    sync: Literal["store", "broadcast"] = "store"
    remote_code: bool = False
    metrics: Annotated[tuple[Literal["wandb", "mlflow"], ...], OneOrMore] = ()

    @model_validator(mode="after")
    def _broadcast_has_room(self) -> "Compute":
        if self.sync == "broadcast" and (self.layout != "separate" or self.runner != "ray"):
            raise ValueError("`sync: broadcast` needs Ray and `layout: separate`: NCCL refuses two ranks on one GPU.")
        return self

    @field_validator("vllm")
    @classmethod
    def _leaves_ours_alone(cls, options: dict[str, Any]) -> dict[str, Any]:
        for name in options:
            if name in _OUR_VLLM_OPTIONS:
                raise ValueError(f"`{name}` cannot be set here. {_OUR_VLLM_OPTIONS[name]}")
        return options


class Corpus(Section):
    """The part of a job that commands on data alone take."""

    data: Data
    clean: Clean = Clean()
    context: Context = Context()
