"""The slots of a schema, and joint goal accuracy."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from offrl.core.errors import UserError
from offrl.data.dialogue import USER, Dialogue
from offrl.data.files import Source

_LEFT_OUT = ("police", "hospital", "bus")
"""MultiWOZ has them only in training."""
State = Mapping[str, Sequence[str]]


@dataclass(frozen=True)
class Slot:
    """One thing that a tracker keeps track of."""

    name: str
    domain: str
    prompt: str
    categorical: bool


def read_slots(place: str) -> tuple[Slot, ...]:
    """Reads a schema.json of MultiWOZ 2.2 or Schema-Guided Dialogue, less the slots that no intent uses."""
    slots = []
    try:
        with Source(place, place).text() as text:
            services = json.load(text)
        for service in (each for each in services if each["service_name"] not in _LEFT_OUT):
            domain = service["service_name"]
            used = {name for i in service.get("intents", ()) for name in (*i["required_slots"], *i["optional_slots"])}
            for slot in (each for each in service["slots"] if not used or each["name"] in used):
                short = slot["name"].removeprefix(f"{domain}-")
                values = f" [PVs] {', '.join(slot['possible_values'])}" if slot["is_categorical"] else ""
                prompt = f"[domain] {domain} {service['description']} [slot] {short} {slot['description']}{values}"
                slots.append(Slot(f"{domain}-{short}", domain, prompt, bool(values)))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(f"tracker.slots: {place} is not a schema of services and their slots ({error!r}).") from error
    if not slots:
        raise UserError(f"tracker.slots: {place} lists no slot.")
    return tuple(slots)


def states_of(dialogue: Dialogue) -> dict[int, State]:
    """The cumulative state after each customer message that has one. A lone value stands for a list."""
    found = ((turn, m.extra.get("state")) for turn, m in enumerate(dialogue.messages) if m.role == USER)
    return {
        turn: {
            name: list(map(str, v if isinstance(v, list) else [v])) for name, v in state.items() if v not in ([], None)
        }
        for turn, state in found
        if isinstance(state, dict)
    }


def joint_goal(predicted: Mapping[str, str], gold: State, slots: Sequence[Slot]) -> dict[str, float]:
    """Whether all slots are right, all categorical ones, and all others. Letter case does not count."""

    def right(slot: Slot) -> bool:
        accepted = [value.lower() for value in gold.get(slot.name, ())][: 1 if slot.categorical else None]
        return predicted[slot.name].lower() in accepted if slot.name in predicted else not accepted

    wrong = {slot.categorical for slot in slots if not right(slot)}
    return {"joint": float(not wrong), "categorical": float(True not in wrong), "free": float(False not in wrong)}
