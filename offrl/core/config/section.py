"""What every part of a job file has in common."""

import re
from difflib import get_close_matches
from typing import Annotated, Any, ClassVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

Count = Annotated[int, Field(ge=1, strict=True)]
Text = Annotated[str, Field(min_length=1)]
Positive = Annotated[float, Field(gt=0)]
NotNegative = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Share = Annotated[float, Field(gt=0, le=1)]


def _without_credentials(place: str) -> str:
    names_a_container = re.match(r"abfss?://[\w-]+@[\w.-]+(/|$)", place)  # Azure's CONTAINER@ACCOUNT
    if not names_a_container and re.match(r"\w+://[^/]*(@|:[^/\d][^@]*@)", place):
        raise ValueError("a password in a URI would be stored with the run. Put it in the environment.")
    if re.match(r"(?!https?:)\w+://[^?]*\?\w+=", place):
        raise ValueError("give a store's options in the environment, such as AWS_ENDPOINT_URL and AWS_REGION.")
    return place


Location = Annotated[Text, AfterValidator(_without_credentials)]
"""A path or URI."""


OneOrMore = BeforeValidator(lambda given: [given] if isinstance(given, str | int) else given)
"""A lone value stands for a list of one."""
FunctionName = Annotated[str, Field(pattern=r"^\w[\w.]*:\w+$")]
"""module:function."""


def suggestion(word: object, known: list[str]) -> str:
    close = get_close_matches(str(word).lower(), known, n=1)
    return f"Did you mean `{close[0]}`?" if close else f"The choices are {', '.join(known)}."


class Section(BaseModel):
    """Part of a job file. It is immutable, and refuses unknown keys."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)
    tagged: ClassVar[tuple[str, ...]] = ()
    """Keys whose entries choose their section by `kind`, which pydantic then adds to an error's path."""

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, given: Any) -> Any:
        given = {} if given is None else given
        if isinstance(given, dict):
            for key in given:
                if key not in cls.model_fields:
                    raise ValueError(f"unknown key `{key}`. {suggestion(key, list(cls.model_fields))}")
        return given

    def identity(self, *leave_out: str) -> dict[str, Any]:
        """What goes into a fingerprint. A later option that defaults to None leaves finished stages valid."""
        return self.model_dump(mode="json", exclude_none=True, exclude=set(leave_out))
