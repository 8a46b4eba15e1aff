"""The settings of a search, which tunes each method on dev."""

from typing import Annotated, Any

from pydantic import Field, model_validator

from offrl.core.config.section import Count, Section


class Range(Section):
    """The numbers that a key is drawn from. They are whole if both ends are."""

    low: int | float
    high: int | float
    log: bool = False

    @model_validator(mode="after")
    def _is_a_range(self) -> "Range":
        if self.low >= self.high or (self.log and self.low <= 0):
            raise ValueError("`low` must be below `high`, and with `log`, above 0.")
        return self


Choices = Annotated[tuple[Any, ...], Field(min_length=1)]


class Search(Section):
    """How many settings of each method to try, and which."""

    trials: Annotated[Count, Field(ge=2, le=256)] = 8
    space: dict[str, dict[str, Range | Choices]] = Field(default={})
    stop_early: bool = True
    parallel: Count | None = None
