"""A corpus as train, dev and test shards."""

import heapq
from collections.abc import Iterable
from dataclasses import dataclass, field

from offrl.core.errors import UserError
from offrl.core.storage.folder import Folder
from offrl.core.storage.stage import fingerprint, stable_seed
from offrl.data.dialogue import CUSTOMER, SPLITS, STORED, Dialogue
from offrl.data.reading import describe
from offrl.data.shards import Shard, examples_of, write_dialogues
from offrl.data.splits import Splitter


@dataclass
class Split:
    """Dialogues, written a shard at a time as they are added."""

    folder: Folder
    shard_size: int
    shards: list[Shard] = field(default_factory=list)
    dialogues: int = 0
    turns: int = 0
    logged: int = 0
    has_candidates: bool = False
    customers: str = ""
    """A fingerprint of which dialogues share a customer."""
    _waiting: list[Dialogue] = field(default_factory=list)

    def add(self, dialogue: Dialogue) -> None:
        self._waiting.append(dialogue)
        self.dialogues += 1
        if CUSTOMER in dialogue.fields:
            self.customers = fingerprint(self.customers, self.dialogues, dialogue.customer)
        self.turns += len(dialogue.agent_turns)
        self.logged += len(dialogue.logged)
        self.has_candidates = self.has_candidates or any(STORED in message.extra for message in dialogue.messages)
        if len(self._waiting) == self.shard_size:
            self.close()

    def close(self, last: Iterable[Dialogue] = ()) -> "Split":
        for dialogue in last:
            self.add(dialogue)
        if self._waiting:
            self.shards.append(Shard(write_dialogues(self.folder, self._waiting), len(self._waiting), self.folder))
        self._waiting = []
        return self

    @property
    def key(self) -> str:
        return fingerprint([shard.name for shard in self.shards])

    def sample(self, share: float, seed: int) -> "Split":
        """The dialogues with the smallest hashes, so a smaller share is part of a larger one, and all with clicks."""
        if share == 1:
            return self
        draws = ((stable_seed(seed, e.dialogue.key), index) for index, e in enumerate(examples_of(self.shards)))
        chosen = {index for _, index in heapq.nsmallest(max(1, round(share * self.dialogues)), draws)}
        dialogues = (example.dialogue for example in examples_of(self.shards))
        kept = (dialogue for index, dialogue in enumerate(dialogues) if index in chosen or dialogue.logged)
        return Split(self.folder, self.shard_size).close(kept)


def _filled(
    splitter: Splitter, folder: Folder, shard_size: int, limits: dict[str, int], unanswered: bool
) -> dict[str, Split]:
    splits = {name: Split(folder, shard_size) for name in SPLITS}
    counts = splitter.reader.counts
    for name, dialogue in splitter:
        if not dialogue.agent_turns and not dialogue.logged and not (unanswered and name == "train"):
            counts["dialogues with no agent turn dropped"] += 1
        elif splits[name].dialogues == limits.get(name):
            counts["dialogues past data.limit left out"] += 1
        else:
            splits[name].add(dialogue)
    return splits


def store_splits(
    splitter: Splitter, folder: Folder, shard_size: int, limits: dict[str, int], unanswered: bool = False
) -> dict[str, Split]:
    """`unanswered` keeps training dialogues that have no gold reply."""
    splits = _filled(splitter, folder, shard_size, limits, unanswered)
    counts = splitter.reader.counts
    empty = [name for name, split in splits.items() if not split.turns]
    if counts["agent turns"] and empty:
        splits = _filled(
            splitter.minimal(SPLITS if counts["dialogues"] < 10 else empty), folder, shard_size, limits, unanswered
        )
    if not counts["agent turns"]:
        raise UserError(
            f"{splitter.place} has no agent turn to learn from: no message that was sent has the role `assistant`. "
            "If the agent has another name there, give it with data.agent=NAME."
        )
    for name, split in splits.items():
        if not split.close().turns:
            raise UserError(
                f"The {name} split of {splitter.place} has no dialogue with an agent turn (read: {describe(counts)}). "
                "Add dialogues, or give files named train, dev and test."
            )
    return splits
