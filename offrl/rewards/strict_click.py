"""The part of `strict_click` that is not BERTScore."""

from contextlib import ExitStack
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from offrl.core.storage.migrations import STRICT_CLICK_IDENTITY
from offrl.core.versions import versioned
from offrl.data.text.contradiction import contradiction
from offrl.rewards.reply_metric import MetricFunction, ReplyMetric, with_gold
from offrl.rewards.rule import CONSISTENT

if TYPE_CHECKING:
    from offrl.models.hardware import Hardware


@dataclass(frozen=True)
class Consistency(ReplyMetric):
    """1 for a reply that contradicts no fact of the gold reply, and otherwise 0."""

    name: str = CONSISTENT

    def version(self) -> Any:
        return versioned("strict_click", STRICT_CLICK_IDENTITY)

    def open(self, hardware: "Hardware", stack: ExitStack) -> MetricFunction:
        return lambda replies: [float(contradiction(*pair) is None) for pair in with_gold(replies)]
