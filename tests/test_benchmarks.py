"""offrl's side of the benchmarks runs. Nothing here is timed."""

import importlib
from pathlib import Path

import pytest

import offrl
from benchmarks.speed import ours, scaling
from benchmarks.speed.contender import Clock
from benchmarks.speed.workload import Inputs

ROOT = Path(__file__).parents[1]


@pytest.fixture(scope="module")
def inputs(toy_job, tmp_path_factory):
    out = tmp_path_factory.mktemp("bench")
    job = toy_job(out, base={"epochs": 1}, methods={"tf_all": {"epochs": 1}})
    offrl.run(job, ["reward.kind=bertclick", "evaluate.top_k=1"])
    return Inputs.of_run(out)


def test_every_benchmark_imports():
    paths = [path for path in ROOT.glob("benchmarks/**/*.py") if not path.stem.startswith(("with_", "__"))]
    names = [".".join(path.relative_to(ROOT).with_suffix("").parts) for path in paths]
    assert len(list(map(importlib.import_module, names))) > 10


@pytest.mark.parametrize("contest", ["base", "fine_tune", "fine_tune_sampled", "dpo", "beam", "sample", "grpo"])
def test_a_contest_does_some_work(inputs, contest):
    clock = Clock()
    getattr(ours, contest)(inputs.model, "fp32")(inputs.batches([2])[0], None, clock)
    assert clock.units > 0


@pytest.mark.parametrize("kind", ["train", "generate"])
def test_a_stage_can_be_timed_alone(inputs, toy_job, tmp_path, kind):
    assert scaling._stage(kind, toy_job(tmp_path, base={"epochs": 1}), str(inputs.model))["seconds"] > 0
