"""From a conversation's outcome to the return of each of its replies."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from offrl.core.storage.stage import stable_seed
from offrl.data.dialogue import Dialogue

if TYPE_CHECKING:
    from offrl.data.outcomes import OutcomeScale

FOLDS = 2


def discounted(outcome: float, turns: int, gamma: float) -> list[float]:
    return [outcome * gamma**later for later in reversed(range(turns))]


def fold_of(dialogue: Dialogue) -> int:
    """A dialogue's fold, by its conversation. Two that read alike have their own outcomes, so may differ."""
    return stable_seed("fold", dialogue.conversation or dialogue.id) % FOLDS


@dataclass(frozen=True)
class Returns:
    """The discounted outcomes that a model learns from."""

    scale: "OutcomeScale"
    gamma: float
    without_fold: int | None = None
    """Left out, so that the model can value that fold's conversations without having seen how they end."""

    def of(self, dialogue: Dialogue) -> dict[int, float]:
        """The return at each agent turn. Empty if there is no outcome."""
        outcome = self.scale.of(dialogue)
        if outcome is None or fold_of(dialogue) == self.without_fold:
            return {}
        turns = dialogue.agent_turns
        return dict(zip(turns, discounted(outcome, len(turns), self.gamma), strict=True))
