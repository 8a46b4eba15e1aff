"""A corpus as train, dev and test shards."""

import heapq
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from offrl.corpus.dialogue import SPLITS, Dialogue
from offrl.corpus.files import sources
from offrl.corpus.reading import describe, read_corpus
from offrl.corpus.shards import Shard, examples_of, write_dialogues
from offrl.errors import UserError
from offrl.storage.folder import Folder
from offrl.storage.stage import fingerprint, stable_seed


@dataclass
class Split:
    """Dialogues, written a shard at a time as they are added."""

    folder: Folder
    shard_size: int
    shards: list[Shard] = field(default_factory=list)
    dialogues: int = 0
    turns: int = 0
    _waiting: list[Dialogue] = field(default_factory=list)

    def add(self, dialogue: Dialogue) -> None:
        self._waiting.append(dialogue)
        self.dialogues += 1
        self.turns += len(dialogue.agent_turns)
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
        """The dialogues with the smallest hashes, so a smaller share is part of a larger one."""
        if share == 1:
            return self
        draws = ((stable_seed(seed, e.dialogue.key), index) for index, e in enumerate(examples_of(self.shards)))
        chosen = {index for _, index in heapq.nsmallest(max(1, round(share * self.dialogues)), draws)}
        kept = (example.dialogue for index, example in enumerate(examples_of(self.shards)) if index in chosen)
        return Split(self.folder, self.shard_size).close(kept)


def hashed_split(dialogue: Dialogue, shares: dict[str, float]) -> str:
    """Equal dialogues share a split, and a dialogue keeps its split when others are added."""
    place = int(dialogue.key[:12], 16) / 16**12
    if place < shares.get("test", 0):
        return "test"
    return "dev" if place >= 1 - shares.get("dev", 0) else "train"


def split_corpus(
    place: str, folder: Folder, shard_size: int, shares: dict[str, float], limits: dict[str, int]
) -> tuple[dict[str, Split], Counter[str]]:
    """The splits, and what was read. A split that no file is named after is cut from train, by `shares`."""
    files = sources(place)
    named = {source.split for source in files}
    if {None, "train"} <= named:
        stray = next(source for source in files if source.split is None)
        raise UserError(f"{stray.uri} lies beside files named after splits. Move it into train, dev or test.")
    if not named & {None, "train"}:
        raise UserError(f"{place} is named as held-out data only. Add a `train` file or folder, or rename it.")
    shares = {name: share for name, share in shares.items() if name not in named}
    splits = {name: Split(folder, shard_size) for name in SPLITS}
    counts: Counter[str] = Counter()
    for given, dialogue in read_corpus(place, counts):
        name = hashed_split(dialogue, shares) if given in (None, "train") else str(given)
        if not dialogue.agent_turns:
            counts["dialogues with no agent turn dropped"] += 1
        elif splits[name].dialogues != limits.get(name):
            splits[name].add(dialogue)
    if not counts["agent turns"]:
        raise UserError(
            f"{place} has no agent turn: no message has the role `assistant`, so there is nothing to learn."
        )
    for name, split in splits.items():
        if not split.close().dialogues:
            raise UserError(
                f"The {name} split of {place} has no dialogue with an agent turn (read: {describe(counts)}). "
                "Add dialogues, or give files named train, dev and test."
            )
    return splits, counts
