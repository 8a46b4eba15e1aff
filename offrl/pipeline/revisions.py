"""Which commit of a hub's model a run's stages were made with, so that a changed model is not taken for the old."""

import logging
from collections.abc import Sequence

from offrl.core.storage.folder import Folder
from offrl.core.storage.run_file import RunFile
from offrl.models.hub import cached_commit, name_and_revision
from offrl.models.sources import folder_of

log = logging.getLogger(__name__)


class Revisions:
    """In a fingerprint, a bare name stands for the first commit that a run recorded, and NAME@COMMIT for another.

    So stages that were stored before commits were recorded stay valid. Only this machine's cache is asked.
    """

    def __init__(self, homes: Sequence[Folder]) -> None:
        """`homes` are a job's own run folder, and then those that it reuses."""
        self._commits: dict[str, list[str]] = {}
        self._changed: dict[str, str] = {}
        self._left_out: list[Folder] = []
        self.homes: list[Folder] = []
        """Those in which a bare name means the same commit."""
        for home in homes:
            theirs = RunFile.read(home).revisions
            if any(theirs[name][0] != self._commits[name][0] for name in theirs.keys() & self._commits.keys()):
                self._left_out.append(home)
            else:
                self.homes.append(home)
                self._commits = theirs | self._commits

    def identity(self, name: str) -> str:
        """What a fingerprint calls a model. One that is not in the cache is taken to be as it was last."""
        if folder_of(name):
            return name
        repository, revision = name_and_revision(name)
        if revision and [revision] == self._commits.get(repository, [])[:1]:
            return repository
        known = self._commits.get(name, [])
        commit = cached_commit(name)
        if commit and [commit] != known[-1:]:
            if known:
                self._changed[name] = known[-1]
            known = self._commits[name] = [*known, commit]
        return f"{repository}@{known[-1]}" if known[:1] != known[-1:] else name

    def record(self) -> None:
        """Writes the commits to the job's run folder, and says what will not be reused."""
        for name, before in self._changed.items():
            pinned = f"{name_and_revision(name)[0]}@{before}"
            log.warning("%s has changed, so what it made is made again. To keep the old one, name %s", name, pinned)
        for home in self._left_out:
            log.warning("reuse: %s began with another revision of a hub's model, so it is not reused", home)
        run_file = RunFile.read(self.homes[0])
        if run_file.revisions != self._commits:
            run_file.revisions = self._commits
            run_file.write(self.homes[0])
