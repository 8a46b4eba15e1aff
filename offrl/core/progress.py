"""How work in any process says how far it is. Reports travel as log records, beside ordinary messages."""

import logging
from dataclasses import dataclass, field
from typing import Any

log = logging.getLogger("offrl.core.progress")


@dataclass(frozen=True)
class Progress:
    """How far a stage has come, sent as a log record."""

    title: str
    done: float
    total: float
    unit: str
    step: int = 0
    metrics: dict[str, float] = field(default_factory=dict)
    samples: list[dict[str, Any]] = field(default_factory=list)
    """Replies that are safe to log, each with its `text` and `rewards`."""

    def report(self) -> None:
        log.debug("%s", self.title, extra={"progress": self})
