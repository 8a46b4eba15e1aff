"""Who runs against whom, and the taking of turns."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.speed.contender import Batch
from benchmarks.speed.workload import Inputs

ROOT = Path(__file__).parents[2]
_PYTHONS = {"ours": sys.executable, "with_vllm": ROOT / ".venv-vllm/bin/python"}
_ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 30)}
"""offrl's workers set these for themselves, so the peers get them too."""


@dataclass(frozen=True)
class Contender:
    function: str
    modes: tuple[Any, ...] = (None,)
    """Settings to try first. The fastest runs in the contest."""
    precision: str | None = None
    """Where it differs from the contest's."""


@dataclass(frozen=True)
class Contest:
    unit: str
    dialogues: int
    """In each repeat."""
    contenders: dict[str, Contender]


_SFT_MODES = (
    {"per_device_train_batch_size": 6, "train_sampling_strategy": "sequential"},  # a turn's rows, so little padding
    {"per_device_train_batch_size": 4, "padding_free": True, "max_length": None},
    {"per_device_train_batch_size": 2, "packing": True, "max_length": 576},
)
_DPO_MODES = ({"per_device_train_batch_size": 4}, {"per_device_train_batch_size": 4, "padding_free": True})
CONTESTS = {
    "fine-tune": Contest(
        "rows",
        4,
        {
            "offrl": Contender("ours.fine_tune"),
            "offrl, sampled": Contender("ours.fine_tune_sampled"),
            "TRL": Contender("with_trl.fine_tune", _SFT_MODES),
            "paper": Contender("stock.paper_fine_tune"),
        },
    ),
    "products": Contest(
        "operations",
        4,
        {"offrl": Contender("ours.fine_tune", ("operations",)), "matrix products": Contender("ours.products")},
    ),
    "base": Contest("dialogues", 8, {"offrl": Contender("ours.base"), "paper": Contender("stock.paper_base")}),
    "beam": Contest(
        "turns",
        4,
        {
            "offrl": Contender("ours.beam"),
            "transformers": Contender("stock.beam", (4, 16)),
            "vLLM": Contender("with_vllm.beam"),
            "paper": Contender("stock.paper_beam"),
        },
    ),
    "sample": Contest(
        "turns",
        4,
        {
            "offrl": Contender("ours.sample"),
            "transformers": Contender("stock.sample", (4, 16)),
            "vLLM": Contender("with_vllm.sample"),
        },
    ),
    "score": Contest(
        "pairs",
        8,
        {
            "offrl": Contender("ours.score"),
            "bert_score": Contender("stock.score", precision="fp32"),
            "bert_score in bf16": Contender("stock.score", precision="bf16"),
        },
    ),
    "dpo": Contest("rows", 2, {"offrl": Contender("ours.dpo"), "TRL": Contender("with_trl.dpo", _DPO_MODES)}),
    "grpo": Contest("turns", 2, {"offrl": Contender("ours.grpo"), "TRL": Contender("with_trl.grpo", (2,))}),
}


@contextmanager
def _started(contender: Contender, model: Path, precision: str) -> Iterator[Callable[[Batch, Any], float]]:
    """A function from a batch and a mode to units a second."""
    module, function = contender.function.split(".")
    python = _PYTHONS.get(module, ROOT / ".venv-peers/bin/python")
    command = [python, "-m", "benchmarks.speed.contender", module, function, model, contender.precision or precision]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        tempfile.TemporaryFile("w+") as errors,
        subprocess.Popen(command, cwd=ROOT, env=os.environ | _ALLOCATOR, stderr=errors, **pipes) as child,
    ):

        def rate(batch: Batch, mode: Any) -> float:
            print(json.dumps([batch, mode]), file=child.stdin, flush=True)
            if not (answer := child.stdout.readline()):
                errors.seek(0)
                raise SystemExit(f"{contender.function} failed:\n{errors.read()[-3000:]}")
            units, seconds = json.loads(answer)
            return units / seconds

        yield rate


def hold(contest: Contest, inputs: Inputs, precision: str, repeats: int) -> dict[str, Any]:
    """Each contender's rate in each repeat. A repeat has new dialogues, and only one process works at a time."""
    trial, *batches = inputs.batches([1] + [contest.dialogues] * repeats)
    entrants = {name: each for name, each in contest.contenders.items() if each.precision in (None, "fp32", precision)}
    with ExitStack() as stack:
        runs, modes = {}, {}
        for name, contender in entrants.items():
            runs[name] = run = stack.enter_context(_started(contender, inputs.model, precision))
            if len(contender.modes) > 1:  # so that the first mode does not pay for warming up
                run([trial[0] | {"turns": trial[0]["turns"][:2]}], contender.modes[0])
            modes[name] = [(run(trial, mode), mode) for mode in contender.modes]
        best = {name: max(tried, key=lambda each: each[0])[1] for name, tried in modes.items()}
        rates: dict[str, list[float]] = {name: [] for name in runs}
        for index, batch in enumerate(batches):
            for name in list(runs)[:: -1 if index % 2 else 1]:
                rates[name].append(runs[name](batch, best[name]))
    tried = {name: found for name, found in modes.items() if len(found) > 1}
    return {"unit": contest.unit, "rates": rates, "modes": tried}
