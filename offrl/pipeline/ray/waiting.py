"""Waits that say what they are for, and that end."""

import logging
import time
from collections.abc import Sequence
from typing import Any

import ray

from offrl.core.errors import UserError

log = logging.getLogger(__name__)
_FIRST_NOTICE_SECONDS = 60.0


class Wait:
    """One wait's deadline. Its notices come at doubling intervals."""

    def __init__(
        self, what: str, minutes: float, advice: str = "See `ray status`, or raise compute.wait_minutes."
    ) -> None:
        self.what = what
        self._minutes = minutes
        self._advice = advice
        self.restart()

    def restart(self) -> None:
        self._began = time.monotonic()
        self._next_notice = _FIRST_NOTICE_SECONDS

    def check(self) -> None:
        """Logs a notice if one is due, and raises past the deadline."""
        waited = time.monotonic() - self._began
        if waited > 60 * self._minutes:
            raise UserError(
                f"Gave up after {self._minutes:g} minute(s) of waiting for {self.what}. {self._advice} "
                "Finished work is kept."
            )
        if waited > self._next_notice:
            self._next_notice *= 2
            log.info("Still waiting for %s, after %.0f of %g minutes", self.what, waited / 60, self._minutes)

    def get(self, references: Sequence[Any]) -> list[Any]:
        """The values of Ray's object references. The first failure is raised at once."""
        pending = list(references)
        while pending:
            ready, pending = ray.wait(pending, timeout=1)
            ray.get(ready)
            if not ready:
                self.check()
        return list(ray.get(list(references)))
