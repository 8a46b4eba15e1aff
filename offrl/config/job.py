"""The job file's schema. docs/job-reference.md explains each key."""

import re
from typing import Annotated, Any, Literal, get_args

from pydantic import Field, field_validator, model_validator

from offrl.config.data import Clean, Data
from offrl.config.methods import Base, Drawing, Dt, MethodSettings, Quark, TfAll, TfTop
from offrl.config.section import Count, Fraction, NotNegative, Place, Positive, Section, Share, suggestion

KINDS: list[str] = [settings.model_fields["kind"].default for settings in get_args(MethodSettings)]
BASE = "tf"
BASELINES = ("commonest", "tfidf")
_RESERVED = (BASE, *BASELINES, "random", "oracle")
_Seed = Annotated[int, Field(ge=0, strict=True)]


class Context(Section):
    window: Annotated[Count, Field(ge=8)] = 512
    sliding: bool = False
    include: tuple[Literal["system", "tool"], ...] = ()
    max_new_tokens: Count = 32


class Candidates(Section):
    count: Annotated[int, Field(ge=0, le=256, strict=True)] = 5
    search: Literal["beam", "sample"] = "beam"
    temperature: Positive = 1.0
    share: Share = 1.0

    def but(self, changes: Drawing) -> "Candidates":
        return self.model_copy(update=changes.identity())


class Reward(Section):
    kind: dict[str, float] = Field(default={"bertclick": 1.0}, min_length=1)
    threshold: float = 0.6
    encoder: Place = "FacebookAI/roberta-large"
    layer: Count | None = None
    baseline: Annotated[float, Field(lt=1)] | None = None

    @field_validator("kind", mode="before")
    @classmethod
    def _terms(cls, given: Any) -> Any:
        terms = {given: 1.0} if isinstance(given, str) else given
        for term in terms if isinstance(terms, dict) else ():
            if term not in ("bertclick", "bertscore") and not re.fullmatch(r"\w[\w.]*:\w+", str(term)):
                raise ValueError(f"`{term}` is no reward. Use bertclick, bertscore or module:function.")
        return terms

    def over(self, saved: dict[str, Any]) -> "Reward":
        """With what a model's job used in place of whatever was not given."""
        if {"encoder", "layer"} & self.model_fields_set:  # the saved layer and baseline belong to the saved encoder
            saved = {key: value for key, value in saved.items() if key in ("encoder", "threshold")}
        return Reward(**saved | self.model_dump(exclude_unset=True))


class Evaluate(Section):
    split: Literal["test", "dev"] = "test"
    top_k: Annotated[Count, Field(le=64)] = 5
    rankers: tuple[str, ...] | None = None
    ranked: Annotated[Count, Field(ge=2, le=64)] = 5
    resamples: Annotated[Count, Field(ge=1000)] = 10_000


class Suggest(Section):
    models: tuple[str, ...] | None = None
    turns: Count = 20_000
    calibrate: Count = 64
    evaluate: bool = False


class Compute(Section):
    runner: Literal["ray", "in-process"] = "ray"
    gpus: Annotated[int, Field(ge=0, strict=True)] | None = None
    workers: Count | None = None
    actors: Count | None = None
    scorers: Count | None = None
    layout: Literal["shared", "separate"] = "shared"
    zero: Literal[0, 1, 2, 3] | None = None
    engine: Literal["auto", "tree", "vllm"] = "auto"
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    pack_tokens: Annotated[Count, Field(ge=16)] | None = None
    checkpoint_seconds: NotNegative = 300.0
    sync_tolerance: Positive | None = None


class Corpus(Section):
    """The part of a job that commands on data alone take."""

    data: Data
    clean: Clean = Clean()
    context: Context = Context()


class Job(Corpus):
    task: Literal["train"] = "train"
    out: Place
    seed: _Seed = 0
    seeds: Annotated[tuple[_Seed, ...], Field(min_length=1)] | None = None
    reuse: tuple[Place, ...] = ()
    model: Place = "distilbert/distilgpt2"
    base: Base = Base()
    candidates: Candidates = Candidates()
    reward: Reward = Reward()
    methods: dict[str, Annotated[MethodSettings, Field(discriminator="kind")]] = Field(
        {"tf_all": TfAll(), "tf_top": TfTop(), "dt": Dt()}
    )
    evaluate: Evaluate = Evaluate()
    suggest: Suggest = Suggest()
    compute: Compute = Compute()

    @field_validator("methods", mode="before")
    @classmethod
    def _kinds_from_labels(cls, given: Any) -> Any:
        if isinstance(given, list) and all(isinstance(label, str) for label in given):
            given = dict.fromkeys(given)
        if not isinstance(given, dict):
            return {} if given is None else given
        methods = {}
        for label, settings in given.items():
            if label == BASE and not settings:
                continue  # always trained
            if str(label).lower() in _RESERVED:
                raise ValueError(f"the label `{label}` is reserved. The base model's settings go under `base`.")
            if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_-]{0,63}", str(label)):
                raise ValueError(f"the label `{label}` names a folder: use up to 64 letters, digits, _ and -.")
            if isinstance(settings, dict | None):
                settings = {"kind": label, **(settings or {})}
                if settings["kind"] not in KINDS:
                    hint = suggestion(settings["kind"], KINDS)
                    raise ValueError(f"unknown method `{settings['kind']}`. {hint} Your own label needs a `kind`.")
            methods[label] = settings
        return methods

    @model_validator(mode="after")
    def _consistent(self) -> "Job":
        for label, method in self.methods.items():
            if isinstance(method, TfTop) and None not in (method.threshold, method.quantile):
                raise ValueError(f"methods.{label}: give `threshold` or `quantile`, not both.")
            if isinstance(method, Quark) and not self.candidates.but(method.candidates).but(method.collect).count:
                raise ValueError(f"methods.{label}: with no candidates, Quark needs a `collect.count`.")
        for key, listed in {"evaluate.rankers": self.evaluate.rankers, "suggest.models": self.suggest.models}.items():
            for label in listed or ():
                if label not in (labels := [BASE, *self.methods]):
                    raise ValueError(f"{key}: the job has no method `{label}`. {suggestion(label, labels)}")
        if self.seeds and len(set(self.seeds)) < len(self.seeds):
            raise ValueError("seeds: a seed is listed twice.")
        return self


class Regeneration(Section):
    """A job that only generates and scores candidates. The model's card gives the window and the cleaning."""

    task: Literal["generate"]
    out: Place
    model: Place
    data: Data
    seed: _Seed = 0
    candidates: Candidates = Candidates()
    reward: Reward = Reward()
    compute: Compute = Compute()
    max_bad_share: Fraction = 0.05

    @model_validator(mode="after")
    def _answers_every_turn(self) -> "Regeneration":
        if not self.candidates.count or self.candidates.share < 1:
            raise ValueError("candidates: every turn gets at least one. For fewer dialogues, set data.limit.")
        if any(":" in term for term in self.reward.kind):
            raise ValueError("reward.kind: a dataset holds BERTScore. Name your function in the job that trains on it.")
        return self
