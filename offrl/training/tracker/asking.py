"""How a state becomes prompts and answers: Lee et al.'s independent and sequential decoding."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from offrl.training.tracker.slots import Slot, State

_NONE = "none"
_NEAR_MISS = 4.0
"""How much likelier an empty slot is to be drawn if the dialogue is about its domain."""


@dataclass(frozen=True)
class BySlot:
    """Asks the tracker for one slot at a time."""

    slots: tuple[Slot, ...]
    answer_tokens = 24

    @property
    def prompts(self) -> list[str]:
        return [slot.prompt for slot in self.slots]

    def answers(self, state: State) -> list[str]:
        return [state.get(slot.name, [_NONE])[0] for slot in self.slots]

    def state(self, answers: Sequence[str]) -> dict[str, str]:
        return {slot.name: value for slot, value in zip(self.slots, answers, strict=True) if value not in (_NONE, "")}

    def weights(self, states: Sequence[State], empty: float) -> np.ndarray:
        """Sampling weights for the states' answers, such that about the share `empty` have no value."""
        unset = np.array([slot.name not in state for state in states for slot in self.slots])
        domains = {slot.domain for state in states for slot in self.slots if slot.name in state}
        weights = np.array([_NEAR_MISS if slot.domain in domains else 1 for slot in self.slots] * len(states))
        for kind, share in ((unset, empty), (~unset, 1 - empty)):
            weights = np.where(kind, weights * share / max(1, weights[kind].sum()), weights)
        return weights


@dataclass(frozen=True)
class WholeState:
    """Asks for all slots in one answer, so that the dialogue is read only once."""

    slots: tuple[Slot, ...]
    answer_tokens = 256
    prompts = ("[state]",)

    @property
    def _names(self) -> dict[str, str]:
        return {slot.name.lower().replace("-", " "): slot.name for slot in self.slots}

    def answers(self, state: State) -> list[str]:
        return [
            "; ".join(f"{label} = {state[name][0]}" for label, name in self._names.items() if name in state) or _NONE
        ]

    def state(self, answers: Sequence[str]) -> dict[str, str]:
        """Parses the answer, ignoring slots that the schema lacks."""
        pairs = (part.partition(" = ") for part in re.split(r"; (?=[^;=]+ = )", answers[0]))
        names = self._names
        return {names[label]: value for label, _, value in pairs if label in names and value not in (_NONE, "")}

    def weights(self, states: Sequence[State], empty: float) -> np.ndarray:
        return np.ones(len(states))


Asking = BySlot | WholeState
ASKING: dict[str, type[Asking]] = {"slot": BySlot, "state": WholeState}
