"""The part of `strict_click` that is not BERTScore."""

from contextlib import ExitStack
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from offrl.rewards.contradiction import contradiction
from offrl.rewards.reply_metric import MetricFunction, ReplyMetric, with_gold
from offrl.rewards.rule import CONSISTENT
from offrl.versions import versioned

if TYPE_CHECKING:
    from offrl.models.hardware import Hardware

_FIRST_VERSION = "a039115e2e6d03d49160374016c21933081c440c1b957cc0600459a508229148"
"""What the first release's fingerprints hold."""


@dataclass(frozen=True)
class Consistency(ReplyMetric):
    """1 for a reply that contradicts no fact of the gold reply, and otherwise 0."""

    name: str = CONSISTENT

    def version(self) -> Any:
        return versioned("strict_click", _FIRST_VERSION)

    def open(self, hardware: "Hardware", stack: ExitStack) -> MetricFunction:
        return lambda replies: [float(contradiction(*pair) is None) for pair in with_gold(replies)]
