"""Choosing the part of the vocabulary that a step's softmax runs over.

Support chats use a small corner of a vocabulary, so most of the output layer's work goes on tokens that never occur.
The commonest targets and the step's own are computed exactly, and a weighted uniform sample stands in for the rest.
"""

import math
from collections import Counter
from itertools import islice

import numpy as np
import torch

from offrl.models.output_layer import Columns
from offrl.training.dataset import Dataset

_COUNTED_DIALOGUES = 2000


class ColumnSampler:
    def __init__(self, size: int, vocabulary: int, dataset: Dataset) -> None:
        counts: Counter[int] = Counter()
        for place in islice(dataset.places(), _COUNTED_DIALOGUES):
            counts.update(token for turn in dataset.get(*place) for row in turn for token in row.reply)
        self._common = {token for token, _ in counts.most_common(size // 2)}
        self._size, self._vocabulary = size, vocabulary

    def draw(self, targets: set[int], seed: int, device: torch.device) -> Columns:
        exact = np.zeros(self._vocabulary, bool)
        exact[list(self._common | targets)] = True
        rest = np.flatnonzero(~exact)
        count = min(len(rest), max(self._size - int(exact.sum()), self._size // 4))
        ids = np.union1d(np.flatnonzero(exact), np.random.default_rng(seed).choice(rest, count, replace=False))
        log_weights = np.where(exact[ids], 0, math.log(len(rest) / count) if count else 0).astype(np.float32)
        return Columns(torch.as_tensor(ids, device=device), torch.as_tensor(log_weights, device=device))
