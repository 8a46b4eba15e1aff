"""Real Ray and DeepSpeed against plain torch in one process."""

import gc
import json
from contextlib import ExitStack, closing, contextmanager
from functools import partial

import psutil
import pyarrow.parquet as pq
import pytest
import ray
import torch

import offrl
from offrl.core.config.parts import Compute
from offrl.core.errors import UserError, WorkerError
from offrl.core.storage.folder import Folder
from offrl.data.dialogue import RANK_SCORE
from offrl.models.devices import DeviceSpec
from offrl.models.hardware import CPU
from offrl.models.language_model import LanguageModel
from offrl.models.network import ForwardRequest
from offrl.pipeline.ray.startup import embedded
from offrl.pipeline.resources import Role
from offrl.suggest.scorers import open_scorer
from tests.support import tiny
from tests.support.steps import CASES, PROMPT_FORMAT, assert_same_step, build, one_step, scored_shard

pytestmark = pytest.mark.distributed
STEPS = [("gpt2", kind, 2) for kind in CASES] + [("gpt2", "dt", stage) for stage in (0, 1, 3)]
STEPS += [("gpt2", "ilql", 3), ("gpt2", "ppo", 3), ("gpt2", "quark", 3), ("llama", "tf_all", 3)]
OFFLINE, ONLINE = {"lr": 1e-3, "epochs": 1, "batch": 33}, {"lr": 2e-4, "rounds": 2, "batch": 33}


@pytest.fixture(scope="module")
def cluster():
    with pytest.MonkeyPatch.context() as patch, ExitStack() as stack:
        patch.setenv("RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S", "20")
        stack.enter_context(embedded(2, 0))
        yield


@contextmanager
def on_ray(folder, **compute):
    from offrl.pipeline.ray.on_ray import OnRay
    from offrl.pipeline.ray.relay import relay

    with (
        relay() as mailbox,
        closing(OnRay(mailbox, Folder.at(folder / "ray"), DeviceSpec(), Compute(**compute))) as runner,
    ):
        yield runner


@pytest.fixture(scope="module")
def two_workers(cluster, tiny_model, tmp_path_factory):
    """Starting a process group is slow, so one runs everything and the tests read what it left."""
    from tests.support import workers

    out = tmp_path_factory.mktemp("workers")
    sources = {name: tiny.exported(tiny_model(name, spread=0.1), out / name) for name in ("gpt2", "llama")}
    shard = scored_shard(out, LanguageModel.load(sources["gpt2"], PROMPT_FORMAT, CPU).renderer)
    jobs = [
        partial(job, sources["gpt2"], shard, out)
        for job in (
            workers.in_bf16,
            workers.lone_row,
            workers.ilql_export,
            workers.resumed,
            workers.stopped,
            workers.references,
            workers.masters,
        )
    ]
    jobs.append(partial(workers.large, sources, shard, out))
    steps = partial(workers.steps, [(sources[family], *rest) for family, *rest in STEPS], shard, out)
    with on_ray(out) as runner:
        runner.train(Role(2, 1), partial(workers.all_of, [steps, *jobs]))
    return out, shard


def saved(path):
    return torch.load(path, weights_only=False)


@pytest.mark.parametrize(("family", "kind", "stage"), STEPS)
def test_two_deepspeed_workers_take_the_step_of_one_plain_worker(two_workers, family, kind, stage):
    out, shard = two_workers
    assert_same_step(saved(out / "steps.pt")[out / family, kind, stage], one_step(*build(out / family, kind, shard)))


@pytest.mark.parametrize("stage", range(4))
def test_deepspeed_in_bf16_takes_nearly_the_same_step(two_workers, stage):
    out, shard = two_workers
    assert_same_step(saved(out / "bf16.pt")[stage], one_step(*build(out / "gpt2", "ilql", shard)), 0.1)


def test_zero_3_with_offload_recomputing_and_lora_takes_the_same_step(two_workers):
    from tests.support.workers import LARGE

    out, shard = two_workers
    for family, kind, lora in LARGE:
        assert_same_step(saved(out / "large.pt")[family, kind], one_step(*build(out / family, kind, shard, lora=lora)))


def test_a_worker_with_no_rows_neither_hangs_nor_changes_the_step(two_workers):
    out, shard = two_workers
    learner, dataset = build(out / "gpt2", "tf_all", shard)
    dataset.sizes[0] = 1
    assert_same_step(saved(out / "lone.pt"), one_step(learner, dataset))


def test_zero_3_updates_ilqls_targets_and_exports_whole_tensors(two_workers):
    out, _ = two_workers
    ranker = open_scorer(out / "ilql", CPU)
    for rows, live_q in saved(out / "scores.pt"):  # at a Polyak rate of 1 the stored targets are the Q heads
        passes = ranker._network.over([rows], ForwardRequest(logprobs=False))
        assert [each[RANK_SCORE] for found in passes for each in ranker._measures(*found, None)] == pytest.approx(
            live_q, abs=1e-4
        )


@pytest.mark.parametrize("stage", range(4))
def test_a_deepspeed_checkpoint_resumes_exactly(two_workers, stage):
    torch.testing.assert_close(*saved(two_workers[0] / "resumed.pt")[stage], atol=0, rtol=0)


def test_a_checkpoint_resumes_on_another_number_of_workers_at_another_stage(two_workers):
    from tests.support import workers

    out, shard = two_workers
    with on_ray(out) as runner:
        runner.train(Role(1, 1), partial(workers.taken_up, out / "gpt2", shard, out))
    for stage, precision in workers.ELASTIC:
        expected, found = (saved(out / f"{name}-{stage}-{precision}.pt") for name in ("straight", "taken-up"))
        torch.testing.assert_close(found[0], expected[0], atol=0, rtol=0)
        name = "lm.transformer.h.0.mlp.c_fc.weight"  # without Adam's moments, the gap would be 4e-4
        assert (found[1][name] - expected[1][name]).abs().mean() < (1e-7 if precision == "fp32" else 3e-5)


@pytest.mark.long
@pytest.mark.parametrize(
    "methods",
    [dict.fromkeys(["dt", "dpo", "ilql"], OFFLINE), dict.fromkeys(["quark", "ppo", "grpo"], ONLINE)],
    ids=["offline", "online"],
)
def test_methods_give_the_same_results_on_two_ray_workers_as_in_process(cluster, toy_job, toy_run, tmp_path, methods):
    job = toy_job(tmp_path / "here", methods=methods, reuse=[str(toy_run)], candidates={"count": 4, "search": "sample"})
    job["evaluate"]["top_k"] = 1
    expected = offrl.run(job)
    found = offrl.run(
        job,
        [f"out={tmp_path / 'ray'}", "compute.runner=ray", "compute.workers=2", "compute.zero=3", "compute.actors=1"],
    )
    for label in methods:
        assert found["methods"][label]["reward"] == expected["methods"][label]["reward"]
        for name in ("loss", "gradient_norm", "updates"):
            assert found["training"][label][-1][name] == pytest.approx(
                expected["training"][label][-1][name], rel=0.02, abs=1e-4
            )


@pytest.mark.long
def test_a_selector_trains_on_two_ray_workers_as_in_process(cluster, toy_job, tiny_cross_encoder, tmp_path):
    job = {key: toy_job(tmp_path / "here")[key] for key in ("out", "data", "compute")}
    job |= {"task": "select", "model": tiny_cross_encoder(), "length": 8, "negatives": {"test": 2}}
    job |= {
        "training": {"epochs": 2, "lr": 1e-3, "batch": 33, "dropout": False},
        "methods": {"hierarchical": {"pool": "attention"}},
    }
    on_ray = [f"out={tmp_path / 'ray'}", "compute.runner=ray", "compute.workers=2", "compute.actors=1"]
    here, there = (offrl.run(job, changes)["training"]["hierarchical"][-1] for changes in ([], on_ray))
    for name in ("loss", "validation_loss", "gradient_norm"):
        assert there[name] == pytest.approx(here[name], rel=1e-3)


@pytest.mark.long
def test_two_readers_on_ray_make_the_dataset_that_the_driver_does(cluster, toy_run, tmp_path):
    """Chats without ids, many of them equal, and a bad line in each reader's part."""
    lines = [json.dumps({"messages": tiny.chat(f"hi {n % 150}", "ok").as_dict()["messages"]}) for n in range(200)]
    (tmp_path / "chats.jsonl").write_text("\n".join(["{oops", *lines[:99], "7", *lines[99:]]))
    job = {"task": "generate", "model": str(toy_run / "models/tf"), "data": {"path": str(tmp_path / "chats.jsonl")}}
    found = []
    for name, settings in {"here": {"runner": "in-process"}, "ray": {"readers": 2, "actors": 1}}.items():
        compute = settings | {"precision": "fp32"}  # `auto` may be bf16 in Ray's workers, which tests do not patch
        counts = offrl.run(job | {"out": str(tmp_path / name), "compute": compute})["counts"]
        table = pq.read_table(tmp_path / name / "dialogues")
        quarantine = (tmp_path / name / "quarantine.jsonl").read_text().splitlines()
        found.append([counts, sorted(quarantine), *(sorted(table[key].to_pylist()) for key in ("id", "identity"))])
    assert found[0] == found[1]
    sampled = {name: counts[name] for name in ("empty", "cut off")}
    assert counts == {"dialogues": 200, "turns": 200, "candidates": 1000, "quarantined": 2} | sampled
    with pytest.raises(UserError, match="2 of 202 rows are bad"):
        offrl.run(job | {"out": str(tmp_path / "ray"), "compute": compute, "max_bad_share": 0.001})


@pytest.mark.long
def test_a_broadcast_carries_the_weights_to_the_generator(cluster, toy_job, toy_run, tmp_path):
    compute = {"runner": "ray", "layout": "separate", "sync": "broadcast", "actors": 1}
    job = toy_job(tmp_path, reuse=[str(toy_run)], methods={"grpo": ONLINE}, compute=compute)
    rounds = offrl.run(job, ["suggest.models=[]"])["training"]["grpo"]
    assert rounds[-1]["reply_kl"] != 0
    assert max(each["sync_gap"] for each in rounds) < 1e-4


def test_a_users_error_in_an_actor_reaches_the_caller(cluster, toy_job, toy_run, tmp_path):
    job = toy_job(tmp_path, reuse=[str(toy_run)], compute={"runner": "ray", "actors": 1})
    with pytest.raises(UserError, match="returned nan"):
        offrl.run(job, ["reward.kind=tests.support.toy:undefined"])


def test_a_partitioned_reference_runs_on_filler_packs_and_messages_use_gloo(two_workers):
    out, shard = two_workers
    learner, dataset = build(out / "gpt2", "dpo", shard, lora={})
    assert saved(out / "references.pt") == (pytest.approx(learner.mean_loss(dataset), abs=1e-4), "gloo")


@pytest.mark.parametrize("stage", range(4))
def test_in_bf16_the_master_weights_start_exact_and_keep_a_tiny_update(two_workers, stage):
    out, shard = two_workers
    before, after = saved(out / "masters.pt")[stage]
    torch.testing.assert_close(before, build(out / "gpt2", "ppo", shard)[0].weights(), atol=0, rtol=0)
    name = "lm.transformer.h.0.mlp.c_fc.weight"
    assert (after[name] - before[name]).abs().max() == pytest.approx(1e-6, rel=0.05)


def test_ray_keeps_to_loopback_though_it_was_imported_first(cluster):
    assert [node["NodeManagerAddress"] for node in ray.nodes()] == ["127.0.0.1"]


@pytest.mark.long
def test_a_crash_is_reported_once_with_its_node_and_traceback(cluster, tmp_path):
    from tests.support import workers

    expected = r"(?s)Training worker 1 on node 127.0.0.1 failed.*in crash.*NCCL error: invalid usage"
    with on_ray(tmp_path) as runner, pytest.raises(WorkerError, match=expected):
        runner.train(Role(2, 1), workers.crash)


@pytest.mark.long
def test_every_wait_for_room_ends_and_says_what_it_was_for(cluster, tmp_path):
    huge = Role(1, 1, gpus=1)
    with on_ray(tmp_path, wait_minutes=0.05) as runner:
        with pytest.raises(UserError, match="waiting for room for the actors of a data stage"):
            list(runner.pipe([(huge, lambda: str)], [1]))
        with pytest.raises(UserError, match="waiting for room for the actor loop's"), runner.actors(huge, dict):
            pass
        with pytest.raises(UserError, match="waiting for room for the training workers"):
            runner.train(huge, print)


@pytest.mark.long
def test_an_actor_that_only_garbage_refers_to_gives_up_its_room(cluster, tmp_path):
    """So does a pool that lost a node, through the traceback of that loss."""
    whole_cluster = int(ray.cluster_resources()["CPU"])

    @ray.remote(num_cpus=whole_cluster)
    class Holder:
        pass

    gc.disable()
    try:
        cycle = [Holder.remote()]
        cycle.append(cycle)
        ray.get(cycle[0].__ray_ready__.remote())
        del cycle
        with on_ray(tmp_path, wait_minutes=2) as runner:
            assert list(runner.pipe([(Role(1, 1), lambda: str)], [1])) == ["1"]
    finally:
        gc.enable()


@pytest.mark.long
def test_processes_stay_warm_from_stage_to_stage_until_another_role_needs_their_room(cluster, tmp_path):
    from tests.support import workers

    def pool_processes(items):
        found = dict(runner.pipe([(Role(1, 1), lambda: workers.process_of)], items))
        assert sorted(found) == items
        return set(found.values())

    with on_ray(tmp_path, wait_minutes=47) as runner:
        (first,) = pool_processes([1, 2, 3]) | pool_processes([4])
        for _ in range(2):
            runner.train(Role(1, 1), partial(workers.note_process, tmp_path))
        assert not psutil.wait_procs([psutil.Process(first)] if psutil.pid_exists(first) else [], 30)[1]
    (noted,) = set((tmp_path / "processes").read_text().splitlines())
    assert float(noted.split()[1]) == 47 * 60


def test_parallel_readers_give_the_shards_and_counts_of_one(cluster, toy_job, tmp_path):
    from offrl.pipeline.job_file import load_job
    from offrl.pipeline.run import planned
    from offrl.pipeline.session import Session

    chats = [tiny.chat(f"I am {n}@mail.org, of street {n % 900}", "Hello", id=str(n)).as_dict() for n in range(3500)]
    (tmp_path / "chats.jsonl").write_text("\n".join([*map(json.dumps, chats), "{broken"]))
    data = {"path": str(tmp_path / "chats.jsonl"), "bad_rows": "skip"}
    found = []
    for compute in ({"runner": "ray", "readers": 2}, {}):
        job = load_job(toy_job(tmp_path / "run", data=data, clean={"mask": ["email"]}, compute=compute))
        with planned(job, (), Session.of, in_parallel=True) as (read, _, _):
            found.append(({name: split.key for name, split in read.splits.items()}, read.counts, read.warnings))
    assert found[0] == found[1]
