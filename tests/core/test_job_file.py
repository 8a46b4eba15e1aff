import gzip
import re
from itertools import islice
from pathlib import Path

import pytest
import yaml

from offrl.cli.commands.dry_run import describe_job
from offrl.core.config.parts import Compute
from offrl.core.errors import UserError
from offrl.pipeline.job import KINDS
from offrl.pipeline.job_file import dump_job, load_job
from offrl.pipeline.resources import ClusterResources, Role, plan_resources
from offrl.training.methods.registry import METHODS

ROOT = Path(__file__).parents[2]
SMALLEST = {"out": "run", "data": {"path": "logs"}}


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("modle=x", "unknown key `modle`. Did you mean `model`?"),
        ("base.epoch=2", "base: unknown key `epoch`. Did you mean `epochs`?"),
        ("methods.dt.bin=3", "methods.dt: unknown key `bin`. Did you mean `bins`?"),
        ("methods.tftop={}", "Did you mean `tf_top`?"),
        ("methods.quark.epochs=2", "unknown key `epochs`"),
        ("methods.tfidf.kind=dt", "reserved"),
        ("methods={../x: {kind: dt}}", "names a folder"),
        ("base.epochs=0", "base.epochs: must be greater than or equal to 1, not 0."),
        ("base.lr=.nan", "base.lr: must be a finite number"),
        ("candidates.share=20", "less than or equal to 1"),
        ("reward.kind=bleu", "is no reward"),
        ("methods.tf_top={threshold: 0.5, quantile: 0.5}", "not both"),
        ("evaluate.rankers=[ilql]", "no method `ilql`"),
        ("data=logs", "data: expected keys and values"),
        ("clean.region=UK", "such as US, GB"),
        ("data.dev_share=0", "greater than 0"),
        ("out=s3://me:hunter2/x@bucket/run", "out: a password in a URI"),
        ("data.path=s3://bucket/logs?endpoint_override=x", "AWS_ENDPOINT_URL"),
        ("seed", "is not KEY=VALUE"),
    ],
)
def test_a_fault_is_one_message_that_names_the_key(override, message):
    with pytest.raises(UserError, match=re.escape(message)):
        load_job(SMALLEST, [override])


@pytest.mark.parametrize(
    ("text", "message"), [("a: [", "line 1"), ("out: a\nout: b", "line 2.*twice"), ("", "not a job")]
)
def test_a_broken_file_is_named(tmp_path, text, message):
    (tmp_path / "job.yaml").write_text(text)
    with pytest.raises(UserError, match=f"job.yaml.*{message}"):
        load_job(tmp_path / "job.yaml")


def test_overrides_are_typed_and_the_resolved_job_loads_again():
    job = load_job(SMALLEST, ["base.lr=1e-3", "out=2025", "data.limit=5", "methods.mine.kind=ppo", "methods.tf={}"])
    assert (job.base.lr, job.out, job.data.limit.dev, list(job.methods)) == (0.001, "2025", 5, ["mine"])
    assert load_job(yaml.safe_load(dump_job(job))) == job


def test_yaml_anchors_share_settings(tmp_path):
    (tmp_path / "job.yaml").write_text(
        "out: a\ndata: {path: b}\nmethods:\n  dt: &x {lr: 0.5}\n  dpo: {<<: *x, beta: 2}"
    )
    assert load_job(tmp_path / "job.yaml").methods["dpo"].lr == 0.5


def test_every_kind_has_a_method():
    assert set(METHODS) == {"tf", "value", *KINDS}


def first_chats(source, folder):
    """A plan reads every chat, and again for each point of a sweep."""
    folder.mkdir()
    for split in source.glob("*.jsonl.gz"):
        with gzip.open(split) as lines:
            (folder / split.stem).write_bytes(b"".join(islice(lines, 60)))
    return folder


@pytest.mark.parametrize("path", sorted((ROOT / "jobs").rglob("*.yaml")), ids=lambda path: path.name)
def test_every_shipped_job_plans(path, real_data, toy_run, tmp_path):
    if "multiwoz" in path.name:
        chats = real_data / "multiwoz"
    elif "feedback" in path.name:
        chats = real_data / "taskmaster3-rewards"
    elif "persuasion" in path.name:
        chats = real_data / "persuasion/chats.jsonl.gz"
    else:
        chats = first_chats(real_data / ("star/chats" if "star" in path.name else "abcd"), tmp_path / "chats")
    changes = [f"data.path={chats}", f"out={tmp_path / 'run'}", "data.limit=40"]
    if generates := load_job(path).task == "generate":
        changes.append(f"model={toy_run / 'models/tf'}")
    if "star" in path.name:
        changes.append(f"suggest.macros={real_data / 'star/macros.jsonl'}")
    if "persuasion" in path.name:
        changes.append(f"reward.outcome.table={real_data / 'persuasion/outcomes.csv'}")
    if "ranker" in path.name:  # its selector is another job's result
        changes.append("selector={}")
    if "attention" in path.name:  # and so is this one's model
        changes.append("model=google-bert/bert-base-uncased")
    trained = "attention_pool" if "attention" in path.name else "t"
    assert ("run   generate and score" if generates else f"run   train {trained}") in describe_job(path, changes)
    assert not (tmp_path / "run").exists()


def test_a_worker_fits_on_one_node_and_overlapped_pools_fit_together():
    assert plan_resources(Compute(), ClusterResources((4, 4), 0)).learner == Role(1, 4)
    assert plan_resources(Compute(workers=3), ClusterResources((6, 6), 0)).learner == Role(3, 3)
    assert plan_resources(Compute(), ClusterResources((2,), 0)).overlapped == (Role(1, 1), Role(1, 1))
    assert [(r.workers, r.gpus) for r in plan_resources(Compute(), ClusterResources((8,), 1)).overlapped] == [
        (1, 0.5)
    ] * 2
    assert [(r.workers, r.gpus) for r in plan_resources(Compute(scorers=3), ClusterResources((64,), 8)).overlapped] == [
        (5, 1),
        (3, 1),
    ]


def test_tensor_parallel_generators_take_several_gpus_each():
    def planned(gpus=8, regenerates=False, **compute):
        return plan_resources(
            Compute(tensor_parallel=2, **compute), ClusterResources((64,), gpus, supposed=True), regenerates
        )

    found = planned(layout="separate")
    assert [(role.workers, role.gpus) for role in (found.generating, found.pool, found.generator)] == [
        (4, 2),
        (8, 1),
        (1, 2),
    ]
    assert (found.engine_of(found.generating).devices, found.engine_of(planned().generator).devices) == (2, 1)
    assert [(role.workers, role.gpus) for role in planned(regenerates=True).overlapped] == [(2, 2), (4, 1)]
    with pytest.raises(UserError, match="needs that many whole GPUs"):
        planned(1)
    with pytest.raises(UserError, match="needs vLLM"):
        planned(engine="tree")


def test_gpus_are_used_when_present():
    shared, separate = (
        plan_resources(Compute(layout=layout), ClusterResources((32,), 8)) for layout in ("shared", "separate")
    )
    assert (shared.learner.workers, shared.learner.gpus, shared.pool.workers, shared.zero) == (8, 1, 8, 2)
    assert shared.loop_learner.gpus + shared.generator.gpus + shared.scorer.gpus <= 1
    assert [role.workers for role in (separate.loop_learner, separate.generator, separate.scorer)] == [4, 2, 2]
    assert plan_resources(Compute(gpus=0), ClusterResources((32,), 8)).learner.gpus == 0


@pytest.mark.parametrize(
    ("compute", "gpus", "message"),
    [
        ({"gpus": 1}, 0, "asks for 1 GPU.*there are 0"),
        ({"workers": 4}, 2, "asks for 4.*2 GPU"),
        ({"actors": 64}, 0, "asks for 64.*8 core"),
        ({"layout": "separate"}, 2, "needs 3 GPUs"),
    ],
)
def test_resources_that_do_not_exist_are_refused(compute, gpus, message):
    with pytest.raises(UserError, match=message):
        plan_resources(Compute(**compute), ClusterResources((8,), gpus))
