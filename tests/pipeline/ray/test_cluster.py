"""Jobs submitted to a real head and two worker nodes, with only S3 between them."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml
from safetensors.torch import load_file

import offrl
from offrl.core.storage.folder import Folder
from tests.support import toy
from tests.support.cluster import ADDRESS, LIMITED_KEY, ROOT, S3_SETTINGS, Cluster, until

pytestmark = pytest.mark.cluster
HERE = ["compute.runner=in-process", "compute.workers=1"]
REWARD = """
import os
from wording import SCORES

def liked(context, candidate, gold):
    if "PHRASE" in os.environ:
        raise RuntimeError(os.environ["PHRASE"] + os.environ["AWS_SECRET_ACCESS_KEY"])
    return SCORES.get(candidate, 0.0)
"""
WITHOUT_TOKENS = """
from tests.support.cluster import Cluster
Cluster.fixed_workers, Cluster.alive = 0, lambda self: int(self.ask("status", RAY_AUTH_MODE="disabled")[0] == 0)
cluster = Cluster(RAY_AUTH_MODE="disabled")
print(cluster.ask("status")[2] + str(cluster.ask("status", RAY_AUTH_MODE="disabled")[0]))
cluster.stop()
"""


@pytest.fixture(scope="module")
def cluster(s3):
    started = Cluster()
    yield started
    started.stop()


@pytest.fixture
def project(stored_job, tmp_path):
    """A user's folder: chats, a reward in two modules, and a job."""
    toy.write_corpus(tmp_path / "chats")
    (tmp_path / "wording.py").write_text(f"SCORES = { {toy.GOOD: 1.0, toy.USUAL: 0.5} }")
    (tmp_path / "mine.py").write_text(REWARD)
    methods = {"tf_top": {"lr": 2e-3}, "grpo": {"rounds": 2, "lr": 2e-4, "batch": 16}}
    job = stored_job("s3://bucket/run", methods=methods, compute={"runner": "ray", "workers": 2, "actors": 1})
    job["data"]["path"], job["reward"]["kind"], job["evaluate"]["top_k"] = "chats", "mine:liked", 1
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(job))
    return tmp_path


def test_a_submitted_job_trains_on_two_nodes_and_its_results_come_from_s3(cluster, project, toy_run):
    status, name, error = cluster.ask("submit", "job.yaml", "--detach", cwd=project)
    assert status == 0, error
    name = name.strip()
    status, _, error = cluster.ask("submit", "job.yaml", cwd=project)
    assert (status, "s3://bucket/run is in use" in error) == (2, True)
    assert f"{name}  running" in cluster.ask("status")[1]
    status, log, _ = cluster.ask("logs", name, "--follow")
    assert status == 0, log
    assert log.count("Starting the actor loop") == 1
    assert "tf_top     1.000" in log
    assert cluster.ask("fetch", name, "--to", project / "got")[0] == 0
    results = json.loads((project / "got/results.json").read_text())
    assert results["training"]["grpo"][-1]["sync_gap"] < 1e-3
    assert results["verdict"]["text"] in (project / "got/report.html").read_text()
    on_nodes, here = (load_file(folder / "models/tf/model.safetensors") for folder in (project / "got", toy_run))
    assert torch.cosine_similarity(*(each["transformer.wte.weight"].flatten() for each in (on_nodes, here)), 0) > 0.999
    assert toy.first_reply("s3://bucket/run/models/tf_top") == toy.GOOD
    stored = Folder("s3://bucket/run")
    everything = log.encode() + b"".join(map(stored.read, stored.sizes()))
    assert not [key for key in (cluster.token, S3_SETTINGS["AWS_SECRET_ACCESS_KEY"]) if key.encode() in everything]
    until(lambda: not cluster.job_processes(), 30)


def test_what_was_given_arrives(cluster, project):
    (project / "extra").mkdir()
    for name, text in {"extra/.gitignore": "*.txt", "extra/word.txt": "shipped"}.items():
        (project / name).write_text(text)
    reward = "import os\ndef liked(*_):\n    raise KeyError(WORD + os.environ['PHRASE'][::-1])\n"
    (project / "mine.py").write_text("WORD = open('extra/word.txt').read()\n" + reward)
    words = ["out=s3://bucket/given", "methods={}", "base=none", "--with", "extra", "--env", "PHRASE"]
    status, out, error = cluster.ask("submit", "job.yaml", *words, cwd=project, PHRASE="a$HOME${B}")
    assert (status, "shipped}B{$EMOH$a" in error) == (2, True), out + error


def test_a_token_for_a_cluster_without_tokens_gets_advice_that_works(s3):
    command = [sys.executable, "-c", WITHOUT_TOKENS]
    found = subprocess.check_output(["bash", ROOT / "tests/support/isolated.sh", *command], cwd=ROOT, text=True)
    assert found.splitlines()[-2:] == [f"offrl: {ADDRESS} does not use tokens. Set RAY_AUTH_MODE=disabled.", "0"]


def test_a_failing_job_gives_its_status_and_no_secret(cluster, project):
    words = ["methods={}", "out=s3://bucket/failing", "reuse=[s3://bucket/first]", "--env", "PHRASE"]
    offrl.run(project / "job.yaml", ["out=s3://bucket/first", *words[:1], *HERE, f"data.path={project / 'chats'}"])
    (project / "mine.py").write_text(REWARD + "# edited\n")
    status, out, error = cluster.ask("submit", "job.yaml", *words, cwd=project, PHRASE="open sesame")
    assert (status, "RuntimeError: [hidden][hidden]" in error) == (2, True), out + error
    assert "sesame" not in out + error


def test_a_stopped_job_ends_with_its_processes(cluster, project):
    name = cluster.ask("submit", "job.yaml", "out=s3://bucket/stopped", "--detach", cwd=project)[1].strip()
    until(lambda: cluster.processes("ray::TrainController"))
    assert cluster.ask("stop", name)[:2] == (0, f"{name}  stopped\n")
    until(lambda: not cluster.job_processes(), 60)


@pytest.mark.parametrize(("token", "message"), [("0" * 64, "refused the token"), ("", "needs a token")])
def test_a_wrong_token_is_refused(cluster, project, token, message):
    status, _, error = cluster.ask("submit", "job.yaml", cwd=project, RAY_AUTH_TOKEN=token)
    assert (status, error) == (2, f"offrl: {ADDRESS} {message}. Set RAY_AUTH_TOKEN to the cluster's.\n")


def test_what_cannot_work_is_refused_before_it_starts(cluster, project, tiny_model):
    model = shutil.copytree(tiny_model(), cluster.private / "model")
    for change, message in [
        (f"out={cluster.private}/run", f"cannot see {cluster.private}/run"),
        (f"model={model}", f"cannot see {model}"),
        ("compute.gpus=1", "asks for 1 GPU(s), but there are 0"),
    ]:
        status, out, error = cluster.ask("submit", "job.yaml", "out=s3://bucket/no", change, "--detach", cwd=project)
        assert (status, out, message in error) == (2, "", True), error
    assert not (cluster.private / "run").exists()
    assert not Folder("s3://bucket/no").sizes()


def test_another_version_of_offrl_is_refused(cluster, project):
    (project / "newer/offrl-9.0.dist-info").mkdir(parents=True)
    (project / "newer/offrl-9.0.dist-info/METADATA").write_text("Name: offrl\nVersion: 9.0\n")
    status, _, error = cluster.ask("submit", "job.yaml", cwd=project, PYTHONPATH=str(project / "newer"))
    assert (status, "and you have 9.0" in error) == (2, True), error


def test_a_regeneration_runs_on_two_pools_from_s3_to_s3(cluster, project, toy_run, stored_job):
    Folder.at(toy_run / "models/tf").copy_to(Folder("s3://bucket/tf"))
    Folder.at(project / "chats").copy_to(Folder("s3://bucket/chats"))
    job = {"task": "generate", "model": "s3://bucket/tf", "data": {"path": "s3://bucket/chats", "shard_size": 11}}
    job["reward"] = {"encoder": "s3://bucket/encoder", "layer": 2, "baseline": 0.5, "threshold": 0.6}
    (project / "again.yaml").write_text(yaml.safe_dump(job | {"out": "s3://bucket/dataset"}))
    status, out, error = cluster.ask("submit", "again.yaml", cwd=project)
    assert (status, "88 dialogues, 88 turns, 440 candidates" in out) == (0, True), out + error
    assert len(list(offrl.read("s3://bucket/dataset"))) == 88


def test_the_doctor_checks_each_node_and_the_collective_between_them(cluster, project):
    status, out, error = cluster.ask("doctor", "--out", "s3://bucket/checked", "compute.workers=2", cwd=project)
    assert (status, out.count("pairs a second"), out.count("s3://bucket/checked writes")) == (0, 2, 2), out + error
    assert "over 2 worker(s)" in out
    assert Folder("s3://bucket/checked").sizes() == {}


LIMITED = """
import sys, offrl, pytest, yaml
from offrl.core.config.parts import Compute
from offrl.pipeline.ray.cluster import check_nodes
from offrl.pipeline.ray.startup import embedded
from offrl.models.devices import DeviceSpec
from offrl.core.storage.folder import Folder
with pytest.raises(OSError):
    Folder("s3://bucket/team/runs").write("other", "")
with embedded(1, 0):
    check_nodes(Folder("s3://bucket/team/runs/one"), {}, DeviceSpec(), Compute())
    offrl.run(yaml.safe_load(sys.argv[1]))
"""


def test_a_job_writes_nothing_above_its_own_folder_of_the_store(s3, toy_job):
    job = toy_job("s3://bucket/team/runs/one", base={"epochs": 1, "batch": 33}, compute={"runner": "ray"})
    variables = os.environ | {"AWS_ACCESS_KEY_ID": LIMITED_KEY}
    subprocess.run([sys.executable, "-c", LIMITED, yaml.safe_dump(job)], env=variables, cwd=ROOT, check=True)
    assert Folder(job["out"]).has("results.json")


def test_an_interrupted_overwrite_leaves_the_old_object_and_nothing_else(s3):
    folder = Folder("s3://bucket/overwritten")
    folder.write("file", "old")
    for name in ("file", "new"):
        with pytest.raises(KeyboardInterrupt), folder.writing(name) as stream:
            stream.write(b"half")
            raise KeyboardInterrupt
    assert (list(folder.sizes()), folder.read("file")) == (["file"], b"old")
    folder.write("file", "newer")
    assert folder.sizes() == {"file": 5}


def test_an_embedded_run_keeps_to_loopback_and_needs_its_token(s3, toy_job, tmp_path):
    job = toy_job(tmp_path / "run", base={"epochs": 1, "batch": 33}, compute={"runner": "ray", "actors": 1})
    job["reward"]["kind"], job["evaluate"]["top_k"] = "bertclick", 1
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(job))
    command = ["bash", ROOT / "tests/support/isolated.sh", sys.executable, "-m", "tests.support.watch"]
    seen = json.loads(subprocess.check_output([*command, tmp_path / "job.yaml"], cwd=ROOT).splitlines()[-1])
    assert seen["status"] == 0
    assert set(seen["listening"]) <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    assert seen["listening"]
    assert "InvalidAuthToken" in seen["stranger"] or "Authentication" in seen["stranger"], seen["stranger"]
    assert seen["unroutable"] == 0
    assert seen["left"] == []
    assert Path(job["out"], "results.json").exists()
