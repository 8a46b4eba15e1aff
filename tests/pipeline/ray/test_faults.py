"""Kills at random moments on a real cluster, a full disk and an S3 outage."""

import random
import subprocess
import sys
import time
from bisect import bisect_right
from collections import Counter
from contextlib import suppress

import psutil
import pytest
import yaml

import offrl
from offrl.core.errors import UserError
from offrl.core.storage.folder import Folder
from offrl.training.learner import Learner
from tests.support import toy
from tests.support.cluster import ADDRESS, ROOT, Cluster, private_disk, until

pytestmark = pytest.mark.cluster
KILLS = 30
TITLES = {"driver": "python -m offrl run", "actor": "ray::MapWorker", "worker": "ray::RayTrainWorker"}


def contents(out):
    """Every model and every data stage's rows."""
    folder = Folder(out)
    names = [name for name in folder.sizes() if name.startswith("stages/") and name.endswith(".parquet")]
    weights = {label: folder.read(f"models/{label}/model.safetensors") for label in ("tf", "dt")}
    return weights | {name: folder.read_table(name).to_pylist() for name in names}


class ChangingCluster(Cluster):
    """Each worker unpacks the job on its own disk, or a new node would delete the folder that the others work in."""

    def _node(self, prefix, *options, **variables):
        own = private_disk(self._folder / "ray/session_latest/runtime_resources") if prefix else []
        return super()._node([*own, *prefix], *options, **variables)


class Chaos:
    def __init__(self, cluster, ledger, job):
        self.cluster, self.ledger, self.job, self.draw = cluster, ledger, job, random.Random(0)
        self.kills, self.marks = Counter(), []

    def begun(self):
        return self.ledger.read_text().splitlines()

    def submit(self, out):
        self.ledger.write_text("")
        self.out = out
        self.resubmit()

    def resubmit(self):
        self.client = self.cluster.command("submit", self.job, f"out={self.out}", "--address", ADDRESS, cwd=ROOT)

    def strike(self, gap):
        """After a random amount of work, or one time in six at any moment, start-up included. False once it is done."""
        goal = len(self.begun()) + self.draw.randint(2, gap)
        deadline = time.monotonic() + (self.draw.uniform(6, 20) if self.draw.random() < 1 / 6 else 1000)
        until(lambda: len(self.begun()) >= goal or time.monotonic() > deadline or self.client.poll() is not None, 600)
        time.sleep(self.draw.uniform(0, 0.5))
        if self.client.poll() is not None:
            return False
        targets = {kind: found for kind, title in TITLES.items() if (found := self.cluster.processes(title))}
        kinds = [*targets, "node"]
        kind = self.draw.choices(kinds, [2 if each in ("actor", "worker") else 1 for each in kinds])[0]
        self.kills[kind] += 1
        if kind == "node":
            self.cluster.replace_worker(self.draw.randrange(2))
        else:
            with suppress(psutil.NoSuchProcess):
                (targets[kind][-1] if kind == "driver" else self.draw.choice(targets[kind])).kill()
        if kind == "driver":
            self.client.communicate()
            assert self.client.returncode == 137
            until(lambda: not self.cluster.job_processes(), 60)
            self.resubmit()
        self.marks.append(len(self.begun()))
        print(time.strftime("%T"), "killed the", kind, "after", self.marks[-1], flush=True)
        return True

    def finish(self):
        log = "".join(self.client.communicate(timeout=900))
        assert self.client.returncode == 0, log
        until(lambda: not self.cluster.job_processes(), 60)


def redone(lines, marks):
    """For each kill and kind of work, how much was begun before that kill and had to be begun again."""
    last, lost = {}, Counter()
    for index, line in enumerate(lines):
        if line in last:
            lost[bisect_right(marks, last[line]), line.split()[0]] += 1
        last[line] = index
    return lost


@pytest.mark.long
def test_a_job_killed_thirty_times_equals_an_unbroken_one(stored_job, tmp_path):
    job = stored_job("unset", methods={"dt": {"lr": 3e-3, "epochs": 4, "batch": 11}})
    job["base"] |= {"epochs": 6, "batch": 11, "validate_every": 3}
    job["data"]["shard_size"], job["evaluate"]["top_k"], job["reward"]["kind"] = 3, 1, "bertclick"
    job["compute"] |= {"runner": "ray", "workers": 2, "actors": 2, "checkpoint_seconds": 0}
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(job))
    ledger = tmp_path / "ledger"
    cluster = ChangingCluster(LEDGER=str(ledger), PYTHONPATH=f"{ROOT}/tests/support/ledger:{ROOT}")
    chaos = Chaos(cluster, ledger, tmp_path / "job.yaml")
    try:
        chaos.submit("s3://bucket/unbroken")
        chaos.finish()
        work = Counter(chaos.begun())
        assert set(work.values()) == {1}
        while chaos.kills.total() < KILLS:
            chaos.marks = []
            chaos.submit(out := f"s3://bucket/broken-{chaos.kills.total()}")
            while chaos.kills.total() < KILLS and chaos.strike(int(1.6 * len(work) / KILLS)):
                pass
            chaos.finish()
            assert set(chaos.begun()) == set(work)
            assert contents(out) == contents("s3://bucket/unbroken")
            # A checkpoint follows every step, so a kill may cost one step, or one shard on each of the two actors.
            lost = redone(chaos.begun(), chaos.marks)
            print(chaos.kills, "cost", lost.total(), "of", len(work))
            assert all(count <= {"step": 1, "shard": 2}[kind] for (_, kind), count in lost.items()), lost
        assert set(chaos.kills) == {"driver", "actor", "worker", "node"}
    finally:
        if chaos.client.poll() is None:  # the job is stuck, and its log says what it waits for
            chaos.client.kill()
            print(*chaos.client.communicate())
        cluster.stop()


def test_an_s3_outage_is_a_clear_error_and_the_job_then_resumes(s3, stored_job, toy_run, monkeypatch):
    job, real, steps = stored_job("s3://bucket/outage", compute={"checkpoint_seconds": 0}), Learner.update, []

    def step(*arguments):
        steps.append(None)
        if len(steps) == 5:
            s3.stop()
        return real(*arguments)

    monkeypatch.setattr(Learner, "update", step)
    try:
        with pytest.raises(UserError, match=r"bucket.*Finished work is kept"):
            offrl.run(job)
    finally:
        s3.start()
    offrl.run(job)
    assert len(steps) == 12 * 3 + 1
    weights = "models/tf/model.safetensors"
    assert Folder("s3://bucket/outage").read(weights) == (toy_run / weights).read_bytes()


@pytest.mark.parametrize("size", ["64k", "600k"])
def test_a_full_disk_is_one_message_and_the_job_resumes_when_there_is_room(s3, toy_job, toy_run, tmp_path, size):
    disk = tmp_path / "disk"
    disk.mkdir()
    job = toy_job(disk / "run")
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(job))
    subprocess.check_call(["mount", "-t", "tmpfs", "-o", f"size={size}", "none", disk])
    try:
        done = subprocess.run(
            [sys.executable, "-m", "offrl", "run", tmp_path / "job.yaml"], capture_output=True, text=True
        )
        assert (done.returncode, "Traceback" in done.stderr) == (2, False), done.stderr
        assert "No space left" in done.stderr.splitlines()[-1]
        subprocess.check_call(["mount", "-t", "tmpfs", "-o", "remount,size=50m", "--options-mode=ignore", "none", disk])
        offrl.run(job)
        weights = "models/tf/model.safetensors"
        assert (disk / "run" / weights).read_bytes() == (toy_run / weights).read_bytes()
    finally:
        subprocess.call(["umount", "--lazy", disk])


def test_a_truncated_shard_on_s3_is_made_again(stored_job, toy_run):
    job = stored_job("s3://bucket/truncated", reuse=[str(toy_run)], evaluate={"top_k": 2, "resamples": 1000})
    expected, folder = offrl.run(job)["methods"], Folder("s3://bucket/truncated")
    name = next(name for name in folder.sizes() if name.startswith("stages/call") and name.endswith(".parquet"))
    folder.write(name, folder.read(name)[:-20])
    assert offrl.run(job)["methods"] == expected
    assert expected["tf"]["reward"]["mean"] == toy.helpful([], toy.USUAL, "")
