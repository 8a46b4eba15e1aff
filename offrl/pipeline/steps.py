"""What a data stage does to a shard. A step is only a description; workers open it, and so load its model."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache, partial, reduce
from typing import TYPE_CHECKING, Any, ClassVar

from offrl.corpus.dialogue import STORED, Candidate, Example
from offrl.corpus.shards import Shard
from offrl.errors import Unavailable, UserError
from offrl.generation.decoding import Decoding, Engine
from offrl.rewards.judges import Judge, Panel
from offrl.storage.folder import Folder
from offrl.storage.stage import Stage
from offrl.tracking.asking import Asking

if TYPE_CHECKING:
    from offrl.models.hardware import Hardware
    from offrl.rewards.encoders import Encoder

Transform = Callable[[list[Example]], list[Example]]


def model_folder(model: Stage | Folder) -> Folder:
    return model if isinstance(model, Folder) else model.folder / model.manifest()["model"]


class Step(ABC):
    reuses_texts: ClassVar[bool] = False
    """It caches by text, so the stages of one shard should go to one worker."""

    @property
    def tool(self) -> Any:
        """Equal for steps that can share what `open` returns."""
        return self

    @abstractmethod
    def open(self, hardware: "Hardware", engine: Engine, stack: ExitStack) -> Any: ...

    def apply(self, opened: Any, examples: list[Example]) -> list[Example]:
        result: list[Example] = opened(examples)
        return result


@dataclass(frozen=True)
class Generate(Step):
    model: Stage | Folder
    decodings: tuple[Decoding, ...]

    @property
    def tool(self) -> Any:
        return self.model

    def open(self, hardware: "Hardware", engine: Engine, stack: ExitStack) -> Any:
        from offrl.generation.engines import open_policy

        return open_policy(stack.enter_context(model_folder(self.model).on_disk()), engine, hardware)

    def apply(self, opened: Any, examples: list[Example]) -> list[Example]:
        from offrl.generation.candidates import propose

        return propose(opened, examples, self.decodings)


@dataclass(frozen=True)
class Recall(Step):
    """The candidates that came with the dialogues, from a dataset of `offrl generate`."""

    count: int

    def open(self, hardware: "Hardware", engine: Engine, stack: ExitStack) -> Transform:
        return lambda examples: list(map(self._recalled, examples))

    def _recalled(self, example: Example) -> Example:
        def stored(turn: int) -> list[Candidate]:
            found = example.dialogue.messages[turn].extra[STORED][: self.count]
            return [Candidate(turn, rank, **fields) for rank, fields in enumerate(found)]

        return example.dialogue.answered(stored).with_gold_scored()


@dataclass(frozen=True)
class Gather(Step):
    """Candidates from the stock replies of the training dialogues, already scored."""

    encoder: "Encoder"
    train: tuple[Shard, ...]
    threshold: float
    count: int

    def open(self, hardware: "Hardware", engine: Engine, stack: ExitStack) -> Transform:
        from offrl.rewards.scoring import Scorer
        from offrl.rewards.stock import Stock, sampled_replies

        scorer = Scorer(self.encoder, hardware)
        metric = scorer.fast
        # Made with the first shard, so that it counts in the stage's time.
        stock = cache(lambda: Stock(metric, sampled_replies(self.train), self.threshold))
        return lambda examples: stock().offer(examples, self.count, scorer.rough)


@dataclass(frozen=True)
class Propose(Step):
    """The pool that `suggest` would choose from."""

    model: Stage
    bank: Stage

    def open(self, hardware: "Hardware", engine: Engine, stack: ExitStack) -> Transform:
        from offrl.suggestion.pool import Pools, Rules

        paths = [stack.enter_context(folder.on_disk()) for folder in (model_folder(self.model), self.bank.folder)]
        return Pools(paths[0], paths[1], hardware, Rules(), hardware.spare_bytes(1 << 29)).for_every_turn


@dataclass(frozen=True)
class Retrieve(Step):
    baseline: str
    train: tuple[Shard, ...]
    count: int

    def open(self, hardware: "Hardware", engine: Engine, stack: ExitStack) -> Transform:
        from offrl.evaluation.baselines import BASELINES

        return BASELINES[self.baseline](self.train, self.count)


@dataclass(frozen=True)
class Score(Step):
    reuses_texts: ClassVar[bool] = True
    encoder: "Encoder"

    def open(self, hardware: "Hardware", engine: Engine, stack: ExitStack) -> Transform:
        from offrl.rewards.scoring import Scorer

        scorer = Scorer(self.encoder, hardware)
        scorer.fast([])  # loads it now, outside the stage's time
        return scorer.score


@dataclass(frozen=True)
class Settle(Step):
    """Score again, in fp32, what bf16 put near the threshold."""

    reuses_texts: ClassVar[bool] = True
    encoder: "Encoder"
    threshold: float

    def open(self, hardware: "Hardware", engine: Engine, stack: ExitStack) -> Transform:
        from offrl.rewards.scoring import Scorer

        scorer = Scorer(self.encoder, hardware)
        return lambda examples: scorer.settle(examples, self.threshold)


@dataclass(frozen=True)
class Call(Step):
    """The parts of the reward other than BERTScore."""

    judges: tuple[Judge, ...]

    def open(self, hardware: "Hardware", engine: Engine, stack: ExitStack) -> Transform:
        return Panel(self.judges, hardware, stack)


@dataclass(frozen=True)
class Measure(Step):
    """The metrics that are no part of the reward."""

    judges: tuple[Judge, ...]

    def open(self, hardware: "Hardware", engine: Engine, stack: ExitStack) -> Transform:
        panels = []
        for judge in self.judges:
            try:
                panels.append(Panel([judge], hardware, stack, gold=False))
            except UserError as error:
                raise Unavailable(str(error), judge.name) from error
        return lambda examples: reduce(lambda found, panel: panel(found), panels, examples)


@dataclass(frozen=True)
class Rank(Step):
    model: Stage | Folder

    def open(self, hardware: "Hardware", engine: Engine, stack: ExitStack) -> Transform:
        from offrl.generation.ranking import Ranker

        return Ranker(stack.enter_context(model_folder(self.model).on_disk()), hardware).rank


@dataclass(frozen=True)
class Track(Step):
    model: Stage
    asking: Asking
    length: int
    keys: tuple[tuple[str, str], ...]
    """The ids and keys of the dialogues to track; none for all."""

    def open(self, hardware: "Hardware", engine: Engine, stack: ExitStack) -> Transform:
        from offrl.tracking.tracker import Tracker

        tracker = Tracker(stack.enter_context(model_folder(self.model).on_disk()), self.asking, self.length)
        return partial(tracker.ready(hardware).track, keys=self.keys)
