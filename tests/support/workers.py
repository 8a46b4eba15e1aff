"""What the distributed tests run inside training workers."""

import os

import torch

from offrl.training.backend import Optimisation
from tests.support.steps import Descent, dataset_of, one_step, task_of

ELASTIC = [(0, "fp32"), (1, "bf16"), (2, "fp32"), (3, "bf16")]
LARGE = [("llama", "dt", None), ("llama", "dpo", {}), ("gpt2", "quark", {})]


def _task(group, source, kind, shard, stage, compute=None, **options):
    # The small budget gives the workers different numbers of packs.
    return task_of(source, kind, shard, {"zero": stage, "pack_tokens": 60} | (compute or {}), group=group, **options)


def _learner(*arguments, **options):
    task = _task(*arguments, **options)
    return task.learner, dataset_of(task)


def steps(cases, shard, out, group):
    found = {
        (source, kind, stage): one_step(*_learner(group, source, kind, shard, stage)) for source, kind, stage in cases
    }
    if group.rank == 0:
        torch.save(found, out / "steps.pt")


def in_bf16(source, shard, out, group):
    found = {}
    for stage in range(4):
        learner, dataset = _learner(group, source, "ilql", shard, stage, compute={"precision": "bf16"})
        found[stage] = one_step(learner, dataset)
        learner.backend.save(out / f"bf16-{stage}")
        learner.backend.load(out / f"bf16-{stage}")
        learner.backend.close()
    if group.rank == 0:
        torch.save(found, out / "bf16.pt")


def large(sources, shard, out, group):
    """As a large model is trained: LoRA or not, with recomputed layers, under ZeRO-3 with offload."""
    found = {}
    for family, kind, lora in LARGE:
        compute = {"offload": True, "recompute": True}
        learner, dataset = _learner(group, sources[family], kind, shard, 3, compute, lora=lora)
        found[family, kind] = one_step(learner, dataset)
    if group.rank == 0:
        torch.save(found, out / "large.pt")


def lone_row(source, shard, out, group):
    """One worker has the step's only dialogue, and the other has nothing."""
    learner, dataset = _learner(group, source, "tf_all", shard, 3)
    dataset.sizes[0] = 1
    found = one_step(learner, dataset)
    if group.rank == 0:
        torch.save(found, out / "lone.pt")


def ilql_export(source, shard, out, group):
    task = _task(group, source, "ilql", shard, 3, rank_by="q")
    learner, dataset = task.learner, dataset_of(task)
    for _ in range(2):
        learner.step(learner.share(dataset, list(dataset.indices())), Descent.lr / 100, 0)
    scores = [(pack.samples, outputs.q.amin(0)[pack.last].tolist()) for pack, outputs in learner.infer(dataset)]
    weights = learner.weights()
    if group.rank == 0:
        task.export(weights, out / "ilql")
        torch.save(scores, out / "scores.pt")


def resumed(source, shard, out, group):
    """Two steps straight through, and the second again from a checkpoint."""
    found = {}
    for stage in range(4):
        runs = [_learner(group, source, "dt", shard, stage, optimisation=Optimisation(1e-3)) for _ in range(2)]
        (first, dataset), (second, _) = runs
        rows = first.share(dataset, list(dataset.indices()))
        first.step(rows, 1e-3, 0)
        if stage == 2:  # as the first release saved it
            first.backend._engine.save_checkpoint(out / "state2", "deepspeed", exclude_frozen_parameters=True)
        else:
            first.backend.save(out / f"state{stage}")
        second.backend.load(out / f"state{stage}")
        for learner in (first, second):
            learner.step(rows, 1e-3, 1)
        found[stage] = first.weights(), second.weights()
    if group.rank == 0:
        torch.save(found, out / "resumed.pt")


def stopped(source, shard, out, group):
    """A step and a checkpoint at each stage, for another number of workers to take up."""
    for stage, precision in ELASTIC:
        options = {"compute": {"precision": precision}, "optimisation": Optimisation(1e-3)}
        learner, dataset = _learner(group, source, "dt", shard, stage, **options)
        rows = learner.share(dataset, list(dataset.indices()))
        learner.step(rows, 1e-3, 0)
        learner.backend.save(out / f"stopped-{stage}-{precision}")
        before = learner.weights()
        learner.step(rows, 1e-3, 1)
        after = learner.weights()
        if group.rank == 0:
            torch.save((before, after), out / f"straight-{stage}-{precision}.pt")


def taken_up(source, shard, out, group):
    for (stage, precision), (other_stage, _) in zip(ELASTIC, reversed(ELASTIC), strict=True):
        options = {"compute": {"precision": precision}, "optimisation": Optimisation(1e-3)}
        learner, dataset = _learner(group, source, "dt", shard, other_stage, **options)
        learner.backend.load(out / f"stopped-{stage}-{precision}")
        before = learner.weights()
        learner.step(learner.share(dataset, list(dataset.indices())), 1e-3, 1)
        torch.save((before, learner.weights()), out / f"taken-up-{stage}-{precision}.pt")


def references(source, shard, out, group):
    """Under ZeRO-3 and LoRA the reference is partitioned, and the workers have unequal numbers of packs."""
    learner, dataset = _learner(group, source, "dpo", shard, 3, lora={})
    loss = learner.mean_loss(dataset)
    if group.rank == 0:
        torch.save((loss, torch.distributed.get_backend(group._control)), out / "references.pt")


def masters(source, shard, out, group):
    """In bf16: the weights before any step, and after one too small for bf16 to hold."""
    found = {}
    for stage in range(4):
        options = {"compute": {"precision": "bf16"}, "optimisation": Optimisation(1e-6)}
        learner, dataset = _learner(group, source, "ppo", shard, stage, **options)
        before = learner.weights()
        learner.step(learner.share(dataset, list(dataset.indices())), 1e-6, 0)
        found[stage] = before, learner.weights()
    if group.rank == 0:
        torch.save(found, out / "masters.pt")


def crash(group):
    if group.rank == 1:
        raise RuntimeError("NCCL error: invalid usage")
    group.barrier()


def all_of(jobs, group):
    for job in jobs:
        job(group)


def note_process(out, group):
    """With the timeout of a group that DeepSpeed makes for itself."""
    import deepspeed

    deepspeed.init_distributed("gloo")
    timeout = deepspeed.comm.new_group([0])._get_backend(torch.device("cpu")).options._timeout
    with (out / "processes").open("a") as notes:
        print(os.getpid(), timeout.total_seconds(), file=notes)


def process_of(item):
    return item, os.getpid()
