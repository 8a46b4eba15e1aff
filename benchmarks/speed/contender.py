"""One contender in a process of its own: python -m benchmarks.speed.contender MODULE FUNCTION MODEL PRECISION

Each line of input asks for a batch in a mode, and each line of output gives the units done and the seconds taken.
"""

import importlib
import json
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

Batch = list[dict[str, Any]]


@dataclass
class Clock:
    """Only what runs inside `timing` counts."""

    units: float = 0
    seconds: float = 0

    @contextmanager
    def timing(self, units: float) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self.units, self.seconds = self.units + units, self.seconds + time.perf_counter() - began


Run = Callable[[Batch, Any, Clock], None]


def turns_of(batch: Batch) -> list[dict[str, Any]]:
    return [turn for dialogue in batch for turn in dialogue["turns"]]


def pairs_of(batch: Batch) -> list[tuple[str, str]]:
    """Without empty candidates, on which bert_score fails."""
    pairs = ((reply["text"], turn["replies"][0]["text"]) for turn in turns_of(batch) for reply in turn["replies"][1:])
    return [pair for pair in pairs if pair[0].strip()]


def overlap(context: Any, candidate: str, gold: str) -> float:
    """A reward that costs nothing, so that a round's time is the trainer's own."""
    return len(set(candidate.split()) & set(gold.split())) / (1 + len(gold.split()))


def main(module: str, function: str, model: str, precision: str) -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # libraries print
    torch.set_flush_denormal(True)
    run: Run = getattr(importlib.import_module(f"benchmarks.speed.{module}"), function)(Path(model), precision)
    for line in sys.stdin:
        batch, mode = json.loads(line)
        clock = Clock()
        run(batch, mode, clock)
        print(json.dumps([clock.units, clock.seconds]), file=answers, flush=True)


if __name__ == "__main__":
    from benchmarks.speed import contender

    contender.main(*sys.argv[1:])
