"""Choosing the part of the vocabulary that a step's softmax runs over.

Support chats use a small corner of a vocabulary, so most of the output layer's work goes on tokens that never occur.
The commonest targets and the step's own are computed exactly, and a weighted uniform sample stands in for the rest.
"""

import math
from collections import Counter
from itertools import islice

import numpy as np
import torch

from offrl.models.output_layer import VocabSample
from offrl.models.tokens.packing import on_device
from offrl.training.dataset import Dataset

_COUNTED_DIALOGUES = 2000


class VocabSampler:
    """Draws the part of the vocabulary that a step's softmax runs over."""

    def __init__(self, size: int, vocabulary: int, dataset: Dataset) -> None:
        counts: Counter[int] = Counter()
        for index in islice(dataset.indices(), _COUNTED_DIALOGUES):
            counts.update(token for group in dataset.get(*index) for sample in group for token in sample.reply)
        self._common = {token for token, _ in counts.most_common(size // 2)}
        self._size = size
        self._vocabulary = vocabulary

    def draw(self, targets: set[int], seed: int, device: torch.device) -> VocabSample:
        exact = np.zeros(self._vocabulary, bool)
        exact[list(self._common | targets)] = True
        rest = np.flatnonzero(~exact)
        count = min(len(rest), max(self._size - int(exact.sum()), self._size // 4))
        ids = np.union1d(np.flatnonzero(exact), np.random.default_rng(seed).choice(rest, count, replace=False))
        log_weights = np.where(exact[ids], 0, math.log(len(rest) / count) if count else 0).astype(np.float32)
        return VocabSample(on_device(ids, device), on_device(log_weights, device))
