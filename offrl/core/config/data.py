"""The settings that say where chats are, how to read them, and how to clean them."""

import codecs
import re
from datetime import date, datetime
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, TypeAdapter, field_validator, model_validator

from offrl.core.config.section import Count, Location, OneOrMore, Section, Text

_Name = Annotated[str, BeforeValidator(lambda value: str(value) if isinstance(value, int | float) else value)]
"""YAML reads a speaker called 7 or true as a number."""


_PLACE: TypeAdapter[str | None] = TypeAdapter(Location | None)
_Days = Annotated[Count, Field(le=36_500)]


class Columns(Section):
    """Which column or key of an export holds what."""

    conversation: _Name | None = None
    speaker: _Name | None = None
    text: _Name | None = None
    time: _Name | None = None
    order: _Name | None = None
    author: _Name | None = None
    id: _Name | None = None
    parent: _Name | None = None
    context: _Name | None = None
    suggestion: _Name | None = None
    reward: _Name | None = None
    sent: _Name | None = None
    note: _Name | None = None
    question: _Name | None = None
    answer: _Name | None = None
    chosen: _Name | None = None
    rejected: _Name | None = None
    customer: _Name | None = None


class Reading(Section):
    """How to read chat files."""

    encoding: Text = "utf-8"
    key: Text | None = None
    columns: Columns = Columns()
    agent: Annotated[tuple[_Name, ...], OneOrMore] = ()
    roles: dict[_Name, Literal["user", "assistant", "system", "tool"]] = Field(default={})
    dates: Literal["day-first", "month-first", "year-first"] | None = None
    sheet: _Name | None = None
    quotes: bool = True
    rating_scale: tuple[float, float] | None = None
    opener: Literal["customer", "agent"] | None = None
    notes: bool = False
    html: bool | None = None
    bad_rows: Literal["stop", "skip"] = "stop"

    @property
    def splits_by_date(self) -> bool:
        return False

    @field_validator("encoding")
    @classmethod
    def _is_an_encoding(cls, name: str) -> str:
        try:
            "".encode(name)
            return codecs.lookup(name).name
        except LookupError as error:
            raise ValueError(f"`{name}` is not an encoding. Common ones are cp1252 and utf-16.") from error

    @field_validator("rating_scale")
    @classmethod
    def _has_a_range(cls, scale: tuple[float, float] | None) -> tuple[float, float] | None:
        if scale and scale[0] == scale[1]:
            raise ValueError("give the worst rating and then the best, such as [1, 5].")
        return scale


class Limits(Section):
    """The most dialogues to take from each split."""

    train: Count | None = None
    dev: Count | None = None
    test: Count | None = None


class Days(Section):
    """The length of each split, counted back from the newest conversation."""

    train: _Days = 90
    dev: _Days = 7
    test: _Days = 7


class Data(Reading):
    """Where the chats are, and how they are split."""

    path: Location | tuple[Location, ...] | None = None
    name: Literal["abcd", "multiwoz", "taskmaster3", "synthetic"] | None = None
    mirror: Location | None = None
    dialogues: Annotated[Count, Field(le=1_000_000)] | None = None
    limit: Limits = Limits()
    dev_share: Annotated[float, Field(gt=0, lt=0.5)] = 0.1
    test_share: Annotated[float, Field(gt=0, lt=0.5)] = 0.1
    dev_from: date | datetime | None = None
    test_from: date | datetime | None = None
    days: Days | None = None
    shard_size: Count = 32

    @property
    def splits_by_date(self) -> bool:
        return bool(self.days or self.dev_from or self.test_from)

    @property
    def paths(self) -> tuple[str, ...]:
        return (self.path,) if isinstance(self.path, str) else self.path or ()

    @property
    def place(self) -> str:
        """Where the chats are, for a message."""
        return ", ".join(self.paths) or str(self.name)

    @field_validator("path", mode="wrap")
    @classmethod
    def _each_is_a_place(cls, given: Any, check: Any) -> Any:
        """One at a time, so that an error speaks of the place, and not of each type that it might have had."""
        listed = [_PLACE.validate_python(each) for each in (given if isinstance(given, list | tuple) else [given])]
        places = list(dict.fromkeys(filter(None, listed)))
        return check(places if len(places) > 1 else next(iter(places), None))

    @field_validator("limit", mode="before")
    @classmethod
    def _one_for_all(cls, given: Any) -> Any:
        return given if isinstance(given, dict | Limits | None) else dict.fromkeys(Limits.model_fields, given)

    @model_validator(mode="after")
    def _has_a_source(self) -> "Data":
        if not (self.path or self.name):
            raise ValueError("give the `path` of your chats, or the `name` of a public corpus.")
        if self.dialogues and (self.path or self.name != "synthetic"):
            raise ValueError("`dialogues` is the number of synthetic chats to make. For fewer of others, set `limit`.")
        if self.days and (self.dev_from or self.test_from):
            raise ValueError("give `days`, or `dev_from` and `test_from`, not both.")
        return self


class Clean(Section):
    """What is taken out of messages before training."""

    handles: bool = False
    signatures: bool = False
    mask: Annotated[tuple[Literal["email", "phone", "card"], ...], OneOrMore] = ("email", "phone", "card")
    region: str | None = None
    keep: Annotated[tuple[_Name, ...], OneOrMore] = ()
    patterns: dict[Annotated[str, Field(pattern=r"^\w+$")], Text] = Field(default={})

    @field_validator("region")
    @classmethod
    def _is_a_country(cls, region: str | None) -> str | None:
        from phonenumbers import SUPPORTED_REGIONS

        if region and region.upper() not in SUPPORTED_REGIONS:
            raise ValueError(f"`{region}` is not a two-letter ISO country code, such as US, GB or DE.")
        return region and region.upper()

    @field_validator("patterns")
    @classmethod
    def _compile(cls, patterns: dict[str, str]) -> dict[str, str]:
        for name, pattern in patterns.items():
            try:
                if re.search(pattern, ""):
                    raise ValueError(f"the pattern `{name}` matches empty text, and so would match everywhere.")
            except re.error as error:
                raise ValueError(f"the pattern `{name}` is not a regular expression: {error}.") from error
        return patterns
