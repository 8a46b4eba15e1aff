"""The steps of response selection, and the selector as a judge."""

from contextlib import ExitStack
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from offrl.corpus.dialogue import Example
from offrl.corpus.shards import Shard, examples_of
from offrl.generation.decoding import Engine
from offrl.models.sources import model_identity
from offrl.pipeline.steps import Step, Transform, model_folder
from offrl.rewards.judges import Judge, Judging
from offrl.rewards.rule import LEARNED
from offrl.storage.folder import Folder
from offrl.storage.stage import Stage
from offrl.tokens.truncation import Strategy

if TYPE_CHECKING:
    from offrl.models.hardware import Hardware


@dataclass(frozen=True)
class Distract(Step):
    """A group of right and wrong responses for each turn."""

    split: tuple[Shard, ...]
    count: int
    seed: int

    def open(self, hardware: "Hardware", engine: Engine, stack: ExitStack) -> Transform:
        from offrl.selection.groups import Distractors

        return Distractors(examples_of(self.split), self.count, self.seed)


@dataclass(frozen=True)
class Select(Step):
    reuses_texts: ClassVar[bool] = True
    model: Stage | Folder
    strategy: Strategy | None = None
    """In place of the one that it was trained with."""

    @property
    def tool(self) -> Any:
        return self.model

    def open(self, hardware: "Hardware", engine: Engine, stack: ExitStack) -> Any:
        from offrl.selection.selector import Selector

        return Selector(stack.enter_context(model_folder(self.model).on_disk()), hardware)

    def apply(self, opened: Any, examples: list[Example]) -> list[Example]:
        return list(opened.rank(examples, self.strategy))


@dataclass(frozen=True)
class Match(Step):
    """TF-IDF as a selector."""

    train: tuple[Shard, ...]

    def open(self, hardware: "Hardware", engine: Engine, stack: ExitStack) -> Transform:
        from offrl.evaluation.baselines import TfidfSelector

        return TfidfSelector(examples_of(self.train))


@dataclass(frozen=True)
class Learned(Judge):
    """A selector's chance of a click. It is described here because its model may be a stage's."""

    model: Stage | Folder
    name: str = LEARNED

    def version(self) -> Any:
        return self.model.key if isinstance(self.model, Stage) else model_identity(self.model.uri)

    def open(self, hardware: "Hardware", stack: ExitStack) -> Judging:
        from offrl.selection.selector import Selector

        selector = Selector(stack.enter_context(model_folder(self.model).on_disk()), hardware)
        return lambda replies: selector.chances([(d.messages, c.turn, c.text) for d, c in replies])
