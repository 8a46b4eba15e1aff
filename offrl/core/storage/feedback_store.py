"""Feedback as a folder with a file for each turn. It needs no lock, so servers on many machines can share it, on S3."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from offrl.core.storage.feedback_log import Event, FeedbackLog, Row, changed_lines, remove_unfinished, rows_of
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

    def _events(self) -> Iterator[tuple[str, list[Row]]]:
        for file in self.folder.children():
            if file.endswith(EVENT_SUFFIX):
                yield file, list(rows_of(self.folder.read(file).splitlines(), f"{self.folder}/{file}"))

    def rows(self) -> Iterator[Row]:
        return (row for _, rows in self._events() for row in rows)

    def rewrite(self, change: Callable[[Row], Row | None], forgotten: Collection[str]) -> None:
        """Replaces each row, or drops it for None."""
        remove_unfinished(self.folder, forgotten)
        for file, rows in self._events():
            content = b"".join(changed_lines(rows, change))
            if not content:
                self.folder.remove(file)
            elif list(rows_of(content.splitlines(), file)) != rows:
                self.folder.write(file, content)


def open_feedback(place: str) -> FeedbackLog | FeedbackStore:
    """A URI, a folder or a name that ends in / is a store. Anything else is one file."""
    folder = Folder.at(place)
    if folder.is_local and not place.endswith("/") and not folder.is_folder():
        return FeedbackLog(Path(folder.uri))
    if folder.is_local:
        Path(folder.uri).mkdir(0o700, parents=True, exist_ok=True)  # as private as a log's one file
    with folder.probe():  # so that a store which cannot be written fails now
        return FeedbackStore(folder)
