"""The job file's schema. docs/reference/job.md explains each key."""

import math
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Union

from pydantic import Field, ValidationError, field_serializer, field_validator, model_validator

from offrl.core.config import plugins
from offrl.core.config.data import Clean, Data
from offrl.core.config.labels import (
    BASE,
    BASELINES,
    EMPTY_STATE,
    LIVE,
    NGRAM,
    REAL_DIALOGUES,
    SELECTOR,
    TEACHER,
    TRACKER,
    VALUE,
    WORDS,
)
from offrl.core.config.parts import (
    LABEL,
    Candidates,
    Compute,
    Context,
    Corpus,
    Evaluate,
    Grounding,
    HeldOut,
    Reward,
    Suggest,
    Teacher,
    Tracker,
    Writer,
)
from offrl.core.config.search import Search
from offrl.core.config.section import Fraction, Location, Section, suggestion
from offrl.core.config.selection import ENCODER, STRATEGIES, Contender, Length, Negatives, Selector, SelectorTraining
from offrl.core.config.training import Offline, OnPolicy, Optimising, Training
from offrl.rewards.rule import FROM_BERTSCORE
from offrl.training.methods.click_loss import Click
from offrl.training.methods.registry import METHODS, spec_of
from offrl.training.methods.spec import Stages
from offrl.training.methods.tf import Base, Control, TfTop
from offrl.training.methods.value import Value

KINDS = [kind for kind, spec in METHODS.items() if spec.stages is not Stages.OWN_SECTION]
if TYPE_CHECKING:
    MethodSettings = Training
else:
    MethodSettings = Union[*(METHODS[kind].settings for kind in KINDS)]
_RESERVED = (BASE, *BASELINES, "random", "oracle", SELECTOR, TRACKER, REAL_DIALOGUES, EMPTY_STATE)
SAMPLED = {"search": "sample"}
"""How a model that is prompted writes its candidates, unless the job says. A server has no beam search."""
NO_MODEL = "none"
_MOST_POINTS = 256
_Seed = Annotated[int, Field(ge=0, strict=True)]


def _bare(field: str) -> str:
    return re.sub(r"[\W_]", "", field.casefold())


def _labelled(given: Any, kinds: list[str]) -> Any:
    """A label stands for its kind, unless the settings give one."""
    if isinstance(given, list) and all(isinstance(label, str) for label in given):
        given = dict.fromkeys(given)
    if not isinstance(given, dict):
        return {} if given is None else given
    methods = {}
    for label, settings in given.items():
        if label == BASE and not settings and kinds is KINDS:
            continue  # always trained
        if str(label).lower() in _RESERVED:
            hint = " The base model's settings go under `base`." * (label == BASE)
            raise ValueError(f"the label `{label}` is reserved.{hint}")
        if not re.fullmatch(LABEL, str(label)):
            raise ValueError(f"the label `{label}` names a folder: use up to 64 letters, digits, _ and -.")
        if isinstance(settings, dict | None):
            settings = {"kind": label, **(settings or {})}
            added = plugins.installed(plugins.METHODS) if kinds is KINDS and settings["kind"] not in kinds else {}
            if str(settings["kind"]) in added:
                settings |= {"kind": "plugin", "loss": added[settings["kind"]]}
            if settings["kind"] not in kinds:
                hint = suggestion(settings["kind"], [*kinds, *added])
                raise ValueError(f"unknown method `{settings['kind']}`. {hint} Your own label needs a `kind`.")
        methods[label] = settings
    return methods


class Experiment(Corpus):
    """What jobs that fill a run folder have in common."""

    out: Location
    seed: _Seed = 0
    reuse: tuple[Location, ...] = ()
    sweep: dict[str, Annotated[tuple[Any, ...], Field(min_length=1)]] = Field(default={})
    compute: Compute = Compute()

    def sizes_left_out(self) -> Iterator[tuple[str, Section, str]]:
        """The path, section and key of each size that the job leaves to follow its devices."""
        methods = {f"methods.{label}": method for label, method in getattr(self, "methods", {}).items()}
        for path, section in (dict(self) | methods).items():
            if isinstance(section, Optimising):
                for key in ("batch", "dialogues") if isinstance(section, OnPolicy) else ("batch",):
                    if key not in section.model_fields_set:
                        yield path, section, key

    @field_validator("sweep")
    @classmethod
    def _can_be_swept(cls, sweep: dict[str, tuple[Any, ...]]) -> dict[str, tuple[Any, ...]]:
        if fixed := [key for key in sweep if key.split(".")[0] in ("out", "reuse", "sweep", "search", "task")]:
            raise ValueError(f"`{fixed[0]}` cannot be swept.")
        points = math.prod(map(len, sweep.values()))
        if points > _MOST_POINTS:
            raise ValueError(f"the lists make {points:,} combinations; the limit is {_MOST_POINTS}.")
        return sweep


class Job(Experiment):
    """A job that trains a base model, improves it by each method, and compares them."""

    tagged: ClassVar[tuple[str, ...]] = ("methods",)

    task: Literal["train"] = "train"
    seeds: Annotated[tuple[_Seed, ...], Field(min_length=1)] | None = None
    model: Location = "distilbert/distilgpt2"
    grounding: Grounding = Grounding()
    base: Base | None = Base()
    teacher: Teacher | None = None
    candidates: Candidates = Candidates()
    reward: Reward = Reward()
    methods: dict[str, Annotated[MethodSettings, Field(discriminator="kind")]] = Field(
        {"control": Control(), "tf_top": TfTop(), "click": Click()}
    )
    search: Search | None = None
    value: Value = Value()
    selector: Selector | None = None
    tracker: Tracker | None = None
    evaluate: Evaluate = Evaluate()
    suggest: Suggest = Suggest()

    @model_validator(mode="before")
    @classmethod
    def _recommended_methods(cls, given: Any) -> Any:
        """Those that suit the reward, with the control that shows what further training gains alone."""
        if not isinstance(given, dict) or "methods" in given:
            return given
        with suppress(ValidationError):  # which the field itself then reports
            reward = Reward.model_validate(given.get("reward"))
            if reward.outcome:
                return given | {"methods": ["control", "awr"]}
            if not reward.kind.keys() <= FROM_BERTSCORE or given.get("teacher"):
                return given | {"methods": ["control", "tf_top"]}
        return given

    @model_validator(mode="before")
    @classmethod
    def _a_search_selects_by_reward(cls, given: Any) -> Any:
        """Losses under two settings cannot be compared."""
        if not (isinstance(given, dict) and given.get("search") is not None and "methods" in given):
            return given
        methods = _labelled(given["methods"], KINDS)
        for label, settings in methods.items() if isinstance(methods, dict) else ():
            if isinstance(settings, dict) and issubclass(METHODS[settings["kind"]].settings, Offline):
                methods[label] = {"select": "reward"} | settings
        return given | {"methods": methods}

    @model_validator(mode="before")
    @classmethod
    def _a_teacher_samples(cls, given: Any) -> Any:
        if not (isinstance(given, dict) and given.get("teacher") and isinstance(given.get("candidates"), dict | None)):
            return given
        return given | {"candidates": SAMPLED | (given.get("candidates") or {})}

    @property
    def has_word_baseline(self) -> bool:
        predicts_clicks = any(spec_of(method).stages is Stages.CLICKS for method in self.methods.values())
        return predicts_clicks if self.evaluate.words is None else self.evaluate.words

    @property
    def prompted(self) -> dict[str, Writer]:
        """The models that are rows of the report as they are, by label."""
        return ({TEACHER: self.teacher} if self.teacher else {}) | self.evaluate.models

    @field_validator("base", mode="before")
    @classmethod
    def _none_is_no_training(cls, given: Any) -> Any:
        return None if isinstance(given, str) and given.lower() == "none" else {} if given is None else given

    @field_serializer("base", mode="wrap")
    def _spell_none(self, base: Base | None, dump: Any) -> Any:
        return dump(base) if base else "none"

    @field_validator("methods", mode="before")
    @classmethod
    def _kinds_from_labels(cls, given: Any) -> Any:
        return _labelled(given, KINDS)

    @model_validator(mode="after")
    def _consistent(self) -> "Job":
        for label, method in self.methods.items():
            try:
                spec_of(method).method.check(method, self.candidates, self.reward)
            except ValueError as error:
                raise ValueError(f"methods.{label}: {error}") from error
        self._check_labels()
        self._check_outcome()
        self._check_search()
        if self.grounding.retrieves and self.context.sliding:
            raise ValueError("context.sliding would push an article out of the prompt. Leave it out.")
        if self.seeds and len(set(self.seeds)) < len(self.seeds):
            raise ValueError("seeds: a seed is listed twice.")
        if "learned" in self.reward.kind and not self.selector:
            raise ValueError("reward.kind: `learned` needs a selector. Add `selector: {}` to train one.")
        return self

    def _check_labels(self) -> None:
        in_use = {WORDS: self.has_word_baseline, NGRAM: self.evaluate.typing, VALUE: self.reward.outcome}
        in_use[LIVE] = self.evaluate.live
        for label in self.methods:
            if in_use.get(label.lower()):
                raise ValueError(f"the label `{label}` is reserved in this job.")
        for label in self.prompted:
            if label in self.methods or label.lower() in _RESERVED or in_use.get(label.lower()):
                raise ValueError(f"the label `{label}` is already taken in this job.")
        lists = {
            "evaluate.rankers": self.evaluate.rankers,
            "evaluate.typing": self.evaluate.typing,
            "suggest.models": self.suggest.models,
            "tracker.models": self.tracker and self.tracker.models,
        }
        rankers = [name for name, exists in ((SELECTOR, self.selector), (VALUE, self.reward.outcome)) if exists]
        for key, listed in lists.items():
            labels = [BASE, *self.methods, *(rankers if key == "evaluate.rankers" else [])]
            unknown = [label for label in listed or () if label not in labels]
            if unknown:
                raise ValueError(f"{key}: the job has no method `{unknown[0]}`. {suggestion(unknown[0], labels)}")

    def _check_search(self) -> None:
        if not self.search:
            return
        if self.sweep or not self.methods:
            raise ValueError("search: it tunes `methods`, so it needs some, and takes the place of a `sweep`.")
        for label in self.search.space.keys() - self.methods.keys():
            raise ValueError(f"search.space: the job has no method `{label}`. {suggestion(label, list(self.methods))}")

    def _check_outcome(self) -> None:
        outcome = self.reward.outcome
        if outcome and _bare(outcome.field) in map(_bare, self.grounding.fields):
            raise ValueError(f"grounding.fields: `{outcome.field}` is the outcome, which is not known during a chat.")


class Selection(Experiment):
    """A job that trains and compares response selectors."""

    task: Literal["select"]
    model: Location = ENCODER
    length: Length = 512
    negatives: Negatives = Negatives()
    training: SelectorTraining = SelectorTraining()
    methods: dict[str, Contender] = Field({"tail_only": Contender()}, min_length=1)
    evaluate: HeldOut = HeldOut()

    @field_validator("methods", mode="before")
    @classmethod
    def _kinds_from_labels(cls, given: Any) -> Any:
        return _labelled(given, STRATEGIES)

    @model_validator(mode="after")
    def _consistent(self) -> "Selection":
        if self.context != Context():
            raise ValueError("context: a selector's input is set by `length` and each method's strategy.")
        for label, method in self.methods.items():
            if (
                method.kind == "hierarchical"
                and method.pool == "attention"
                and method.training()["pool"] != "attention"
            ):
                raise ValueError(f"methods.{label}: attention has weights of its own, so it takes no `trained_as`.")
        return self


class Regeneration(Teacher):
    """A job that only generates and scores candidates. One of our models brings its own context and cleaning."""

    task: Literal["generate"]
    out: Location
    data: Data
    seed: _Seed = 0
    clean: Clean = Clean()
    grounding: Grounding = Grounding()
    candidates: Candidates = Candidates()
    reward: Reward | None = Reward()
    compute: Compute = Compute()
    max_bad_share: Fraction = 0.05
    max_unusable_share: Fraction = 0.9

    @property
    def imports(self) -> bool:
        """Whether the candidates come with the chats."""
        return self.model == NO_MODEL

    @field_validator("reward", mode="before")
    @classmethod
    def _none_is_no_scoring(cls, given: Any) -> Any:
        return None if isinstance(given, str) and given.lower() == "none" else {} if given is None else given

    @field_serializer("reward", mode="wrap")
    def _spell_none(self, reward: Reward | None, dump: Any) -> Any:
        return dump(reward) if reward else "none"

    def sizes_left_out(self) -> Iterator[tuple[str, Section, str]]:
        if "shard_size" not in self.data.model_fields_set:
            yield "data", self.data, "shard_size"

    @model_validator(mode="after")
    def _answers_every_turn(self) -> "Regeneration":
        if not self.candidates.count or self.candidates.share < 1:
            raise ValueError("candidates: every turn gets at least one. For fewer dialogues, set data.limit.")
        if self.candidates.search == "logs":
            raise ValueError("candidates.search: this job writes a model's replies, so use beam or sample.")
        if self.data.days:
            raise ValueError("data.days: this job makes no splits. Give it in the job that trains on the dataset.")
        if self.reward and ("learned" in self.reward.kind or self.reward.outcome):
            raise ValueError("reward: a selector and outcomes are learnt. Name them in the job that trains on it.")
        return self


AnyJob = Job | Selection | Regeneration
