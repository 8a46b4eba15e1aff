"""Offline reinforcement learning from support chats to suggested replies.

The names in `__all__` are the whole Python interface. Every submodule is private.
"""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from offrl.core.errors import UserError

if TYPE_CHECKING:
    from offrl.suggest.suggester import Suggester

__all__ = ["UserError", "load", "read", "run", "score"]


def run(
    job: str | os.PathLike[str] | Mapping[str, Any],
    overrides: Sequence[str] = (),
    data: Any = None,
    reward: Callable[..., Any] | None = None,
) -> dict[str, Any]:
    """Run or resume a job, given as a file or a mapping, with `KEY=VALUE` overrides. Returns its results.json.

    `data` takes the place of the job's `data.path`: a list of dialogues, a DataFrame, a Hugging Face dataset, or a
    mapping from `train`, `dev` and `test` to those. `reward` is a function that takes the place of `reward.kind`.
    For `task: generate` it returns the dataset's manifest.
    """
    from offrl.pipeline.library import run_with

    return run_with(job, overrides, data, reward)


def score(candidates: Sequence[str], references: Sequence[str], **options: Any) -> list[dict[str, Any]]:
    """For each reply and what the agent wrote: `bertscore`, `click` and `strict_click`.

    `options` are `encoder`, `layer`, `baseline`, `threshold` and `precision`, as for `offrl score`.
    """
    from offrl.evaluation.standalone import score_texts

    return score_texts(candidates, references, options)


def read(path: str | os.PathLike[str], **options: Any) -> Iterator[dict[str, Any]]:
    """The dialogues in a file, folder, glob or URI, one at a time, each as `{"id": …, "messages": […]}`.

    `options` are the reading keys of a job's `data` section, such as `encoding="cp1252"` or `agent=["Sam"]`.
    """
    from offrl.core.config.data import Reading
    from offrl.core.config.loading import checked
    from offrl.data.files import sources
    from offrl.data.formats.names import Reader
    from offrl.data.reading import read_corpus

    reader = Reader(checked(Reading, options, "data"))
    sources(os.fspath(path))  # a wrong path fails here, not at the first dialogue
    return (dialogue.as_dict() for _, dialogue in read_corpus(os.fspath(path), reader))


def load(model: str | os.PathLike[str], **options: Any) -> "Suggester":
    """A model folder, ready for `.suggest(messages, k=3)`. `options` say what may be shown, as for `offrl serve`."""
    from offrl.suggest.suggester import Suggester

    return Suggester(model, **options)
