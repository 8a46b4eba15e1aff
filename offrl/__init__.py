"""Offline reinforcement learning from support chats to suggested replies.

The names in `__all__` are the whole Python interface. Every submodule is private.
"""

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from offrl.errors import UserError

if TYPE_CHECKING:
    from offrl.suggestion.suggester import Suggester

__all__ = ["UserError", "load", "read", "run"]


def run(job: str | os.PathLike[str] | Mapping[str, Any], overrides: Sequence[str] = ()) -> dict[str, Any]:
    """Run or resume a job, given as a file or a mapping, with `KEY=VALUE` overrides. Returns its results.json.

    For `task: generate` it returns the dataset's manifest.
    """
    from offrl.pipeline.run import run as run_job

    return run_job(job, overrides)


def read(path: str | os.PathLike[str], **options: Any) -> Iterator[dict[str, Any]]:
    """The dialogues in a file, folder, glob or URI, one at a time, each as `{"id": …, "messages": […]}`.

    `options` are the reading keys of a job's `data` section, such as `encoding="cp1252"` or `agent=["Sam"]`.
    """
    from offrl.config.data import Reading
    from offrl.config.loading import checked
    from offrl.corpus.files import sources
    from offrl.corpus.formats.names import Reader
    from offrl.corpus.reading import read_corpus

    reader = Reader(checked(Reading, options, "data"))
    sources(os.fspath(path))  # a wrong path fails here, not at the first dialogue
    return (dialogue.as_dict() for _, dialogue in read_corpus(os.fspath(path), reader))


def load(model: str | os.PathLike[str], **options: Any) -> "Suggester":
    """A model folder, ready for `.suggest(messages, k=3)`. `options` say what may be shown, as for `offrl serve`."""
    from offrl.suggestion.suggester import Suggester

    return Suggester(model, **options)
