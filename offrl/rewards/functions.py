"""Users' reward functions: `module:function`, from context, candidate and gold to a number."""

import hashlib
import importlib
import inspect
import math
import sys
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from offrl.corpus.dialogue import GOLD, Candidate, Dialogue
from offrl.errors import UserError
from offrl.rewards.imports import own_imports
from offrl.rewards.reply_metric import MetricFunction, ReplyMetric
from offrl.storage.stage import fingerprint

_loaded: dict[str, dict[str, str]] = {}
"""For each function, the digests of its sources when they were imported."""


@dataclass(frozen=True)
class RewardFunction(ReplyMetric):
    """A user's function of the chat, the reply and the agent's reply."""

    name: str
    folders: tuple[str, ...] = ()
    """Where to look for the module, before the usual places."""

    def load(self) -> Callable[..., Any]:
        module, attribute = self.name.split(":")
        sys.path[:0] = [folder for folder in self.folders if folder not in sys.path]
        try:
            function: Callable[..., Any] = getattr(importlib.import_module(module), attribute)
        except Exception as error:
            raise UserError(f"Cannot load the reward {self.name}: {type(error).__name__}: {error}") from error
        try:
            inspect.signature(function).bind([], "", "")
        except TypeError as error:
            raise UserError(f"The reward {self.name} must be a function of (context, candidate, gold).") from error
        return function

    def sources(self) -> dict[str, Path]:
        """Its module and the user's own modules that it imports, by name."""
        self.load()
        module = self.name.split(":")[0]
        source = sys.modules[module].__file__
        if not source:
            return {}
        return {module: Path(source)} | (own_imports(module, Path(source)) if source.endswith(".py") else {})

    def version(self) -> str:
        """Changes with any of those sources, so that an edited reward is computed again."""
        digests = {name: hashlib.sha256(path.read_bytes()).hexdigest() for name, path in self.sources().items()}
        if _loaded.setdefault(self.name, digests) != digests:  # edited since this process imported it
            for name in _loaded[self.name]:
                sys.modules.pop(name, None)
            _loaded[self.name] = digests
        return "".join(digests.values()) if len(digests) <= 1 else fingerprint(digests)

    def open(self, hardware: Any, stack: ExitStack) -> MetricFunction:
        function = self.load()
        return lambda replies: [_value(self.name, function, *reply) for reply in replies]


def _value(name: str, function: Callable[..., Any], dialogue: Dialogue, candidate: Candidate) -> float:
    context = [message.as_dict() for message in dialogue.messages[: candidate.turn]]
    try:
        result = function(context, candidate.text, dialogue.messages[candidate.turn].content)
    except Exception as error:
        fault = f"raised {type(error).__name__}: {error}"
    else:
        try:
            if math.isfinite(result):
                return float(result)
        except (TypeError, ValueError, OverflowError):
            pass
        fault = f"returned {result!r:.40}, not a finite number"
    reply = "the gold reply" if candidate.rank == GOLD else f"candidate {candidate.rank + 1}"
    raise UserError(
        f"The reward {name} failed on dialogue {dialogue.id}, message {candidate.turn + 1}, {reply} "
        f"({candidate.text!r:.80}): it {fault}. Finished work is kept."
    )
