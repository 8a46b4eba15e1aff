"""Getting the learner's weights into the inference engines."""

import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from offrl.models.language_model import LanguageModel
from offrl.models.metadata import ModelMetadata
from offrl.models.network import part


class WeightUpdate(Protocol):
    """One version of the policy on its way to the generators."""

    def as_folder(self) -> AbstractContextManager[Path]:
        """On a generator: a model folder that holds it."""


class WeightTransport(Protocol):
    """A way to send weights."""

    def prepare(self, weights: dict[str, Tensor]) -> WeightUpdate:
        """On the first training worker. Ray stores the result once for all generators."""


@dataclass(frozen=True)
class FolderUpdate:
    """The files of a model folder, as arrays, which a receiver reads in place."""

    files: dict[str, NDArray[np.uint8]]

    @classmethod
    def of(cls, folder: Path) -> "FolderUpdate":
        return cls({path.name: np.fromfile(path, np.uint8) for path in folder.glob("*.*")})

    @contextmanager
    def as_folder(self) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(prefix="offrl-") as scratch:
            for name, content in self.files.items():
                content.tofile(Path(scratch, name))
            yield Path(scratch)


@dataclass(frozen=True)
class FolderTransport:
    """Sends a whole exported model, so it suits any engine."""

    model: LanguageModel
    metadata: ModelMetadata

    def prepare(self, weights: dict[str, Tensor]) -> FolderUpdate:
        with tempfile.TemporaryDirectory(prefix="offrl-") as scratch:
            self.model.save(Path(scratch), part(weights, "lm."))
            self.metadata.write(Path(scratch))
            return FolderUpdate.of(Path(scratch))
