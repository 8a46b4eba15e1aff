"""Feedback as a folder with a file for each turn. It needs no lock, so servers on many machines can share it, on S3."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from offrl.core.storage.feedback_log import Event, FeedbackLog
from offrl.core.storage.folder import Folder
from offrl.core.storage.stage import fingerprint

EVENT_SUFFIX = ".event.jsonl"


@dataclass(frozen=True)
class FeedbackStore:
    """A file's name is a digest of its conversation and then its event, so a retry cannot make a second one."""

    folder: Folder

    def append(self, event: Event) -> None:
        name = f"{fingerprint(event.conversation)}-{event.name}{EVENT_SUFFIX}"
        if not self.folder.has(name):
            self.folder.write(name, event.lines)
        if self.folder.is_local:
            self.folder.sync([name])

    @property
    def exists(self) -> bool:
        return self.folder.is_folder() and any(name.endswith(EVENT_SUFFIX) for name in self.folder.children())

    @property
    def other_files(self) -> list[str]:
        return [name for name in self.folder.children() if not (name.endswith(EVENT_SUFFIX) or name.startswith("."))]

    def remove_conversations(self, names: Collection[str]) -> set[str]:
        """Returns those that were there."""
        wanted = {fingerprint(name): name for name in names}
        found = set()
        for file in self.folder.children():
            digest = file.partition("-")[0]
            if digest in wanted and file.endswith(EVENT_SUFFIX):
                self.folder.remove(file)
                found.add(wanted[digest])
        return found


def open_feedback(place: str) -> FeedbackLog | FeedbackStore:
    """A URI, a folder or a name that ends in / is a store. Anything else is one file."""
    folder = Folder.at(place)
    if folder.is_local and not place.endswith("/") and not folder.is_folder():
        return FeedbackLog(Path(folder.uri))
    if folder.is_local:
        Path(folder.uri).mkdir(0o700, parents=True, exist_ok=True)  # as private as a log's one file
    with folder.probe():  # so that a store which cannot be written fails now
        return FeedbackStore(folder)
