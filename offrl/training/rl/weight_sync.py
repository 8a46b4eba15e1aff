"""Getting the learner's weights into the inference engines: a model folder once, and then only what is trained."""

import tempfile
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from offrl.models.language_model import LanguageModel
from offrl.models.lora import Merge
from offrl.models.mapped import stored_weights
from offrl.models.metadata import ModelMetadata
from offrl.models.network import part


@dataclass(frozen=True)
class FolderUpdate:
    """The files of a model folder. Ray keeps arrays once on each node, where receivers read them in place."""

    files: dict[str, NDArray[np.uint8]]

    @classmethod
    def of(cls, folder: Path) -> "FolderUpdate":
        return cls({path.name: np.fromfile(path, np.uint8) for path in folder.glob("*.*")})

    @property
    def nbytes(self) -> int:
        return sum(content.nbytes for content in self.files.values())

    @contextmanager
    def as_folder(self) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(prefix="offrl-") as scratch:
            for name, content in self.files.items():
                content.tofile(Path(scratch, name))
            yield Path(scratch)


@dataclass(frozen=True)
class TensorUpdate:
    """The weights that are trained, as arrays of bytes with their types and shapes. Under LoRA, the adapter alone."""

    tensors: dict[str, tuple[NDArray[np.uint8], torch.dtype, torch.Size]]
    merges: Sequence[Merge]

    @classmethod
    def of(cls, tensors: Mapping[str, Tensor], merges: Sequence[Merge] = ()) -> "TensorUpdate":
        raw = {name: value.contiguous().flatten().view(torch.uint8).numpy() for name, value in tensors.items()}
        return cls({name: (raw[name], value.dtype, value.shape) for name, value in tensors.items()}, merges)

    @property
    def nbytes(self) -> int:
        return sum(raw.nbytes for raw, _, _ in self.tensors.values())

    def changed(self, start: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The stock model's weights that differ from those of the folder that came first."""
        with warnings.catch_warnings(action="ignore"):  # Ray's arrays are read-only, and nothing writes to these
            tensors = {
                n: torch.from_numpy(raw).view(kind).view(shape) for n, (raw, kind, shape) in self.tensors.items()
            }
        if not self.merges:
            return tensors
        return {merge.weight: merge.applied(start[merge.weight], tensors) for merge in self.merges}


WeightUpdate = FolderUpdate | TensorUpdate


class WeightTransport:
    """On the first training worker, makes what is sent to the generators."""

    def __init__(self, model: LanguageModel, metadata: ModelMetadata) -> None:
        self._model = model
        self._metadata = metadata
        self._merges = model.adapter.merges() if model.adapter else []
        trained = [name for name, parameter in model.lm.named_parameters() if parameter.requires_grad]
        self._sent = [name for merge in self._merges for name in merge.factors] or trained
        self._changing = {merge.weight for merge in self._merges} or set(trained)
        self.needs_every_weight = True

    def _folder(self, weights: dict[str, Tensor]) -> tuple[FolderUpdate, set[str]]:
        """Saves the weights as a model folder. Also returns the names that they are stored under."""
        with tempfile.TemporaryDirectory(prefix="offrl-") as scratch:
            self._model.save(Path(scratch), weights)
            self._metadata.write(Path(scratch))
            return FolderUpdate.of(Path(scratch)), set(stored_weights(Path(scratch)))

    def prepare(self, network_weights: dict[str, Tensor]) -> list[WeightUpdate]:
        """The updates to apply, in order. A model whose weights are renamed on saving always goes whole."""
        weights = part(network_weights, "lm.")
        tensors = TensorUpdate.of({name: weights[name] for name in self._sent}, self._merges)
        if not self.needs_every_weight:
            return [tensors]
        unadapted = {name: torch.zeros_like(value) for name, value in weights.items() if ".lora_B." in name}
        folder, names = self._folder(weights | unadapted)
        if not self._changing <= names:
            return [self._folder(weights)[0] if unadapted else folder]
        self.needs_every_weight = False
        return [folder, tensors] if unadapted else [folder]
