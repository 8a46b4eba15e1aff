"""Sizes that follow the devices."""

from offrl.core.storage.folder import Folder
from offrl.core.storage.run_file import RunFile
from offrl.pipeline.job_file import as_given, load_job
from offrl.pipeline.run import planned
from offrl.pipeline.session import Session
from offrl.pipeline.sizing import with_shards_sized


def plan_on(gpus, job):
    """Through `as_given`, as a submitted job travels."""
    job = load_job(as_given(load_job(job, ["compute.runner=ray", f"compute.gpus={gpus}"])))
    with planned(job, ()) as (_, plan, _):
        return plan.job


def test_default_batches_give_every_gpu_a_dialogue_and_a_given_one_is_kept_with_a_warning(toy_job, tmp_path, caplog):
    job = toy_job(tmp_path, base={}, methods={"dt": {"batch": 4}, "ppo": {}})
    sized = plan_on(24, job)
    ppo = sized.methods["ppo"]
    assert (sized.base.batch, sized.methods["dt"].batch, ppo.batch, ppo.dialogues) == (24, 4, 24, 24)
    idle = [message for message in caplog.messages if "would idle" in message]
    assert len(idle) == 2
    assert "train dt: its `batch` gives a step 4 dialogue(s), so 20 of 24 training workers" in idle[0]
    assert "6 shard(s), so 18 of 24 GPUs" in idle[1]
    assert plan_on(0, job).base.batch == plan_on(2, job).base.batch == 4


def test_a_run_keeps_its_batches_when_it_resumes_on_other_devices(toy_job, tmp_path):
    job = toy_job(tmp_path, base={})
    for began_with, batch in ((16, 16), (1, 4)):
        RunFile(sized_for=began_with).write(Folder.at(tmp_path))
        assert plan_on(8, job).base.batch == batch


def test_a_dataset_has_larger_shards_on_gpus():
    def shard_size(gpus, **data):
        given = {"task": "generate", "model": "m", "out": "o", "data": {"path": "p", **data}, "compute": {"gpus": gpus}}
        job = load_job(as_given(load_job(given)))
        return with_shards_sized(job, Session.supposed(job).resources).data.shard_size

    assert [shard_size(0), shard_size(8), shard_size(8, shard_size=32)] == [32, 256, 32]
