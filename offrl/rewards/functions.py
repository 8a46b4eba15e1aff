"""Users' reward functions: `module:function`, from context, candidate and gold to a number."""

import hashlib
import inspect
import math
import pickle
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from offrl.core.batching import batches
from offrl.core.concurrent import awaited, bounded
from offrl.core.errors import UserError
from offrl.core.storage.stage import fingerprint
from offrl.core.user_code import own_imports, pickled_imports, user_function
from offrl.data.dialogue import CUSTOMER, FIELDS, GOLD, GROUNDING, OUTCOME, Candidate, Dialogue
from offrl.data.scrubbing import scrubbed, terms_in
from offrl.rewards.reply_metric import MetricFunction, Replies, ReplyMetric

_BATCH = 256
Reply = tuple[Dialogue, Candidate]
_loaded: dict[str, dict[str, str]] = {}
"""For each function, the digests of its sources when they were imported."""


_in_memory: dict[str, bytes] = {}
"""The functions that `naming` has pickled, by their names."""


@contextmanager
def naming(function: Callable[..., Any]) -> Iterator[str]:
    """A name for a job's `reward.kind`. A function that no module holds, as in a notebook, travels pickled."""
    import cloudpickle

    if not callable(function):
        raise UserError("reward: expected a function. A name goes in the job's reward.kind.")
    module = getattr(function, "__module__", "__main__")
    attribute = getattr(function, "__name__", "")
    if module != "__main__" and getattr(sys.modules.get(module), attribute, None) is function:
        yield f"{module}:{attribute}"
        return
    name = f"in_memory:{attribute if attribute.isidentifier() else 'reward'}"
    try:
        _in_memory[name] = cloudpickle.dumps(function)
    except Exception as error:
        raise UserError(f"reward: it cannot be sent to workers ({error}). Open clients and files inside it.") from error
    try:
        yield name
    finally:
        del _in_memory[name]


@dataclass(frozen=True)
class RewardFunction(ReplyMetric):
    """A user's function of the chat, the reply and the agent's reply, or of a list of those. It may be async."""

    name: str
    folders: tuple[str, ...] = ()
    """Where to look for the module, before the usual places."""
    concurrency: int = 16
    """Calls of an async function that may be in hand at once."""
    pickled: bytes | None = None

    @classmethod
    def named(cls, name: str, folders: tuple[str, ...], concurrency: int) -> "RewardFunction":
        return cls(name, folders, concurrency, _in_memory.get(name))

    def load(self) -> Callable[..., Any]:
        function: Callable[..., Any] = (
            pickle.loads(self.pickled) if self.pickled else user_function(self.name, self.folders, "reward")
        )
        if not (_is_of_one(function) or _takes(function, batch=[], **_fields(function, []))):
            raise UserError(f"The reward {self.name} must be a function of (context, candidate, gold), or of (batch).")
        return function

    @property
    def reads_fields(self) -> bool:
        return bool(_fields(self.load(), None))

    def sources(self) -> dict[str, Path]:
        """The source of its module and of the user's own modules that it imports, by name."""
        self.load()
        module = self.name.split(":")[0]
        source = sys.modules[module].__file__
        if not source:
            return {}
        return {module: Path(source)} | (own_imports(module, Path(source)) if source.endswith(".py") else {})

    def version(self) -> str:
        """Changes with any of those sources, so that an edited reward is computed again."""
        if self.pickled:
            self.load()
            sources = [path.read_bytes() for path in pickled_imports(self.pickled).values()]
            return hashlib.sha256(b"".join([self.pickled, *sources])).hexdigest()
        digests = {name: hashlib.sha256(path.read_bytes()).hexdigest() for name, path in self.sources().items()}
        if _loaded.setdefault(self.name, digests) != digests:  # edited since this process imported it
            for name in _loaded[self.name]:
                sys.modules.pop(name, None)
            _loaded[self.name] = digests
        return "".join(digests.values()) if len(digests) <= 1 else fingerprint(digests)

    def open(self, hardware: Any, stack: ExitStack) -> MetricFunction:
        function = self.load()
        if not _is_of_one(function):
            return partial(self._of_batches, function)
        if any(map(inspect.iscoroutinefunction, (function, type(function).__call__))):
            return lambda replies: awaited(bounded(partial(self._of_one_async, function), replies, self.concurrency))
        return lambda replies: [self._of_one(function, reply) for reply in replies]

    def _of_one(self, function: Callable[..., Any], reply: Reply) -> float:
        with self._blaming(_place(reply), [reply]):
            result = function(*_arguments(reply), **_fields(function, own_fields(reply[0])))
            result = awaited(result) if inspect.iscoroutine(result) else result
        return self._number(result, reply)

    async def _of_one_async(self, function: Callable[..., Any], reply: Reply) -> float:
        with self._blaming(_place(reply), [reply]):
            result = await function(*_arguments(reply), **_fields(function, own_fields(reply[0])))
        return self._number(result, reply)

    def _of_batches(self, function: Callable[..., Any], replies: Replies) -> list[float]:
        values = []
        for batch in batches(replies, _BATCH):
            place = f"the batch that starts at {_place(batch[0])}"
            with self._blaming(place, batch):
                fields = _fields(function, [own_fields(dialogue) for dialogue, _ in batch])
                results = function(batch=list(map(_arguments, batch)), **fields)
                results = list(awaited(results) if inspect.iscoroutine(results) else results)
            if len(results) != len(batch):
                raise self._fault(place, f"returned {len(results)} values for {len(batch)} replies")
            values += [self._number(result, reply) for result, reply in zip(results, batch, strict=True)]
        return values

    def _fault(self, place: str, what: str) -> UserError:
        return UserError(f"The reward {self.name} failed on {place}: it {what}. Finished work is kept.")

    @contextmanager
    def _blaming(self, place: str, replies: Replies) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # its message may quote the chat, whose words must stay out of logs
            frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename != __file__]
            lines = ", then ".join(f"{Path(frame.filename).name}:{frame.lineno}" for frame in frames[:3])
            texts = (text for d, c in replies for text in (c.text, *(message.content for message in d.messages)))
            said = scrubbed(str(error), terms_in(texts))
            raise self._fault(place, f"raised {type(error).__name__}: {said} ({lines or 'its call'})") from None

    def _number(self, result: Any, reply: Reply) -> float:
        with suppress(TypeError, ValueError, OverflowError):
            if math.isfinite(result):
                return float(result)
        shown = result if result is None or isinstance(result, float) else f"a {type(result).__name__}"
        raise self._fault(_place(reply), f"returned {shown}, not a finite number")


def _takes(function: Callable[..., Any], *arguments: Any, **named: Any) -> bool:
    try:
        inspect.signature(function).bind(*arguments, **named)
    except TypeError:
        return False
    return True


def _fields(function: Callable[..., Any], value: Any) -> dict[str, Any]:
    """The argument `fields`, for a function that has it."""
    return {FIELDS: value} if callable(function) and FIELDS in inspect.signature(function).parameters else {}


def _is_of_one(function: Callable[..., Any]) -> bool:
    return _takes(function, [], "", "", **_fields(function, {}))


def own_fields(dialogue: Dialogue) -> dict[str, Any]:
    return {name: value for name, value in dialogue.fields.items() if name not in (CUSTOMER, GROUNDING, OUTCOME)}


def _arguments(reply: Reply) -> tuple[list[dict[str, Any]], str, str]:
    dialogue, candidate = reply
    context = [message.as_dict() for message in dialogue.messages[: candidate.turn]]
    return context, candidate.text, dialogue.messages[candidate.turn].content


def _place(reply: Reply) -> str:
    dialogue, candidate = reply
    which = "the gold reply" if candidate.rank == GOLD else f"candidate {candidate.rank + 1}"
    return f"dialogue {dialogue.id}, message {candidate.turn + 1}, {which}"
