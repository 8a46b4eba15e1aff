"""The record that describes a method to the rest of offrl."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from offrl.core.config.training import Training
from offrl.models.metadata import LOG_PROBABILITY
from offrl.training.methods.method import Method
from offrl.training.methods.task import MethodTask


class Stages(Enum):
    """What a job must make for a method to train on."""

    CANDIDATES = auto()
    """The base model's replies, with their rewards."""
    CLICKS = auto()
    """Those replies with their BERTScore, and the bank's scores at every turn."""
    ROLLOUTS = auto()
    """Nothing: it samples its own replies in the actor loop."""
    GOLD = auto()
    """Nothing: it learns the agents' replies in every training dialogue."""
    OUTCOMES = auto()
    """The agents' replies, with a value model's estimates."""
    OWN_SECTION = auto()
    """It is not listed under `methods`, and the job trains it whenever another stage needs it."""


@dataclass(frozen=True)
class MethodSpec:
    """One method: its keys in a job file, its loss, the stages before it, and how it is validated and exported."""

    kind: str
    settings: type[Training]
    method: type[Method[Any]]
    about: str
    """Its line in a report's legend."""
    stages: Stages = Stages.CANDIDATES
    task: type[MethodTask] = MethodTask
    scorer: str = LOG_PROBABILITY
    """How its models score a reply."""
    version: int = 1
    """Raise it when the same inputs would give other weights. Stored models are then trained again."""
