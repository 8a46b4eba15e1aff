"""A round of the actor loop: collect, score, train, sync."""

import logging
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import chain, count, islice
from pathlib import Path
from statistics import fmean
from typing import Any

from offrl.corpus.batching import batches
from offrl.corpus.dialogue import GOLD, Example
from offrl.corpus.shards import examples_of, write_candidates
from offrl.generation.decoding import Decoding
from offrl.methods.course import OfflineCourse
from offrl.methods.method import Method
from offrl.methods.on_policy import OnPolicy
from offrl.methods.quark import Quark
from offrl.models.network import Request
from offrl.online.clock import RoundClock
from offrl.online.crew import Crew
from offrl.storage.folder import Folder
from offrl.storage.stage import stable_seed
from offrl.tokens.tree import Row
from offrl.training.dataset import Dataset

log = logging.getLogger(__name__)
_PROBE_TURNS = 4


@dataclass
class LoopCourse(OfflineCourse):
    """Trains on stored rows, and validates by the reward of the model's own greedy replies."""

    crew: Crew
    folder: Folder
    seed: int
    decoding: Decoding

    def __post_init__(self) -> None:
        renderer = self.method.renderer
        dialogue = next(example.dialogue for example in examples_of(self.train) if example.dialogue.agent_turns)
        contexts, length = renderer.contexts(dialogue.messages), renderer.markup.max_new_tokens - 1
        self._probe = [
            Row(renderer.prompt(contexts[turn]), renderer.reply(dialogue.messages[turn].content)[: max(1, length)])
            for turn in dialogue.agent_turns[:_PROBE_TURNS]
        ]
        self._started = self._synced = False
        self._figures: dict[str, float] = {}
        self._clock = RoundClock()

    def begin_round(self) -> None:
        if not self._started:  # engines start before the first round's clock does, and after any checkpoint is loaded
            self.learner.group.lead(self.crew.warm_up)
            self.sync()
        self._started, self._figures, self._clock = True, {}, RoundClock()

    def sync(self) -> None:
        if self._synced:
            return
        with self._clock.timing("sync"):
            outputs = self.learner.infer(Dataset.in_memory([[self._probe]]), Request())
            expected = [row for pack, found in outputs for row in pack.by_row(found["logprobs"])]
            weights = self.learner.weights(exact=False)

            def send() -> float:
                with tempfile.TemporaryDirectory(prefix="offrl-") as scratch:
                    Method.export(self.method, weights, Path(scratch), self.card)
                    return self.crew.sync(Path(scratch), self._probe, expected)

            self._figures["sync_gap"], self._synced = self.learner.group.lead(send), True

    def collect(self, examples: Iterable[Example], total: int, decoding: Decoding, name: str) -> Iterator[Example]:
        """Only the first worker collects. `total` sizes the batches so that every actor has work."""
        size = min(self.train[0].size, -(-total // (2 * len(self.crew.generators))))
        asked = (Example(e.dialogue if self.method.rule.needs_gold else e.dialogue.awaiting_reply()) for e in examples)
        with self._clock.collecting(name) as busy:
            for batch in self.crew.collect(batches(asked, size), decoding):
                busy += batch.busy
                for found in batch.examples:
                    yield Example(found.dialogue, tuple(c for c in found.candidates if c.rank != GOLD or c.text))

    def drawing(self, epoch: int) -> Decoding:
        return replace(self.decoding, seed=stable_seed(self.seed, epoch))

    def dataset(self, epoch: int) -> Dataset:
        self.begin_round()
        return super().dataset(epoch)

    def _validation_reward(self) -> float:
        found = self.collect(examples_of(self.dev), sum(shard.size for shard in self.dev), Decoding(), "validation")
        return fmean(self.method.rule.reward(turn[0]) for example in found for turn in example.generated())

    def review(self, trained: dict[str, float], validate: bool) -> tuple[float | None, dict[str, float]]:
        self._synced, merit = False, None
        self.sync()
        if validate:
            self._figures["validation_reward"] = merit = self.learner.group.lead(self._validation_reward)
        return merit, self._figures | self.dropped() | self._clock.figures()


class QuarkCourse(LoopCourse):
    """The first round trains on the base model's candidates. Each later one first adds the model's own."""

    def _fill(self, folder: Folder, epoch: int) -> None:
        if not (missing := list({s.name: s for s in self.train if not folder.has(s.name)}.values())):
            return
        found = self.collect(examples_of(missing), sum(s.size for s in missing), self.drawing(epoch), "collection")
        for shard in missing:
            write_candidates(folder, shard.name, list(islice(found, shard.size)))
        next(found, None)  # lets the clock stop

    def dataset(self, epoch: int) -> Dataset:
        self.begin_round()
        rounds = [self.folder / str(number) for number in range(2, epoch + 2)]
        if not rounds:
            return self.over(self.train)
        self.learner.group.lead(lambda: self._fill(rounds[-1], epoch))
        if self.method.settings.pool == "replace":
            return self.over([shard.only(rounds[-1]) for shard in self.train])
        return self.over([shard.plus(*rounds) for shard in self.train])


class OnPolicyCourse(LoopCourse):
    """Each round samples replies for the next few dialogues, and makes a few passes over them."""

    method: OnPolicy[Any]

    def __post_init__(self) -> None:
        super().__post_init__()
        self._contexts = Dataset.of_shards(self.train, lambda example: example)
        self._said: set[str] = set()

    @property
    def interruptible(self) -> bool:
        return False

    def _sample(self, epoch: int) -> list[Example]:
        total = sum(self._contexts.sizes)
        wanted = min(total, self.method.settings.dialogues)
        laps = (self._contexts.shuffled(self.seed, lap) for lap in count(epoch * wanted // total))
        start = epoch * wanted % total
        chosen = [self._contexts.get(*place) for place in islice(chain.from_iterable(laps), start, start + wanted)]
        return list(self.collect(chosen, wanted, self.drawing(epoch), "collection"))

    def dataset(self, epoch: int) -> Dataset:
        self.begin_round()
        dialogues = [self.method.turns(example) for example in self.learner.group.lead(lambda: self._sample(epoch))]
        for pack, outputs in self.learner.infer(Dataset.in_memory(dialogues), then=self.method.with_base):
            self.method.record(pack, outputs)
        mine = {index: turns for index, turns in enumerate(dialogues) if turns and turns[0][0].per_token}
        for recorded in self.learner.group.gather(mine):
            for index, turns in recorded.items():
                dialogues[index] = turns
        if turns := list(chain.from_iterable(dialogues)):
            self._figures |= self.method.begin_round(turns)
        return Dataset.in_memory(dialogues, self.method.settings.passes)

    def review(self, trained: dict[str, float], validate: bool) -> tuple[float | None, dict[str, float]]:
        if not trained:  # the round's dialogues had no gold reply to score against
            return super().review(trained, validate)
        self._figures["clip_fraction"] = trained["clip_fraction"]
        for text in set(self.method.advice(self._figures)) - self._said if self.learner.group.rank == 0 else ():
            self._said.add(text)
            log.warning("%s: %s", self.card.method, text)
        return super().review(trained, validate)


def course_for(method: Method[Any]) -> type[LoopCourse]:
    if isinstance(method, OnPolicy):
        return OnPolicyCourse
    return QuarkCourse if isinstance(method, Quark) else LoopCourse
