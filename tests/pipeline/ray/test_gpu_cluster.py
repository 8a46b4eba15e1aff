"""Jobs submitted to an autoscaling cluster that starts with no workers, and grows to nodes of logical GPUs."""

import json
import os
from importlib.util import find_spec
from pathlib import Path

import pytest
import yaml

from offrl.core.storage.folder import Folder
from tests.support.cluster import ADDRESS, ROOT, AutoscalingCluster, kill_family, until

pytestmark = pytest.mark.cluster


@pytest.fixture
def start(s3):
    clusters = []

    def started(**options):
        hub = os.environ.get("HF_HOME", str(Path.home() / ".cache/huggingface"))
        clusters.append(AutoscalingCluster(HF_HOME=hub, **options))
        return clusters[-1]

    yield started
    for cluster in clusters:
        cluster.stop()


def test_the_autoscaler_is_asked_for_gpus_and_one_that_cuda_cannot_open_is_refused(start, stored_job, tmp_path):
    job = stored_job("s3://bucket/scaled", base={"epochs": 1, "batch": 33}, compute={"runner": "ray", "gpus": None})
    job["reward"]["kind"], job["evaluate"]["top_k"], job["evaluate"]["perplexity"] = "bertclick", 1, None
    (path := tmp_path / "job.yaml").write_text(yaml.safe_dump(job))
    cluster = start()
    status, _, error = cluster.ask("submit", path, "compute.gpus=3")
    assert (status, "asks for 3 GPU(s)" in error, "no autoscaler can" in error) == (2, True, True), error
    status, out, error = cluster.ask("submit", path)  # one node's worth
    assert (status, "Asking the cluster for 1 GPU(s)" in out) == (2, True), out + error
    assert "Node 127.0.1." in error
    assert "driver 580" in error
    assert not Folder("s3://bucket/scaled").sizes()
    status, out, error = cluster.ask("submit", path, "compute.gpus=2", "compute.rehearsal=true", "compute.verbose=true")
    assert (status, len(cluster.machines())) == (0, 2), out + error
    assert "RayTrainWorker" in out  # a worker's own output
    assert "can fulfill cluster constraint: {'CPU'" not in out  # Ray Data asked for no third node
    assert json.loads(Folder("s3://bucket/scaled").read("results.json"))["training"]["tf"]


@pytest.mark.real_job
@pytest.mark.parametrize("namespaces", [False, True], ids=["one-network", "namespaces-and-a-lost-node"])
def test_the_main_job_runs_on_real_chats(start, real_data, downloaded, namespaces):
    assert find_spec("vllm"), "run `make test-real-job`"
    downloaded("FacebookAI/roberta-base")
    cluster, out = start(namespaces=namespaces), Folder(f"s3://bucket/main-{namespaces}")
    assert (cluster.alive(), cluster.machines()) == (1, [])
    changes = [f"data.path={real_data / 'abcd'}", f"out={out}", "compute.rehearsal=true"]
    client = cluster.command("submit", ROOT / "jobs/experiments/cluster-check.yaml", *changes, "--address", ADDRESS)
    log = []
    for line in client.stdout:
        print(line, end="")
        log.append(line)
        if namespaces and line.startswith("train quark, 1 of 2") and not any("died" in each for each in log):
            until(lambda: any(name.startswith("tensorboard/tf/") for name in out.sizes()), 60)
            kill_family(cluster.machines()[0])
    assert client.wait() == 0, client.stderr.read()
    text, results = "".join(log), out.read_json("results.json")
    assert "Generating with vLLM" in text
    assert "Starting the actor loop; the engine is vLLM" in text
    assert ("the stage resumes" in text) == namespaces
    assert results["setup"]["data"]["train"]["dialogues"] == 64
    assert results["verdict"]["text"].encode() in out.read("report.html")
    for label in ("quark", "grpo"):
        assert [point["sync_gap"] < 0.25 for point in results["training"][label]] == [True, True]
    manifests = [out.read_json(name) for name in out.sizes() if name.endswith("manifest.json")]
    assert [(each["setup"]["workers"], each["setup"]["zero"]) for each in manifests if "setup" in each] == [(2, 2)] * 3
