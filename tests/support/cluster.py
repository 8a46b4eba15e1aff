"""A real S3 server, and a real Ray cluster whose nodes share no scratch folder. Both are for a network namespace."""

import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
import requests
from pyarrow import fs

ROOT = Path(__file__).parents[2]
S3_SETTINGS = {
    "AWS_ENDPOINT_URL": "http://127.0.0.1:8333",
    "AWS_ACCESS_KEY_ID": "test-" + secrets.token_hex(8),
    "AWS_SECRET_ACCESS_KEY": secrets.token_hex(16),
    "AWS_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
}
ADDRESS = "http://127.0.0.1:8265"


def until(found, seconds=240):
    deadline = time.monotonic() + seconds
    while not (value := found()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.1)
    return value


def listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def kill_family(process):
    with suppress(psutil.NoSuchProcess):
        for each in [process, *process.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                each.kill()
    process.wait()


class S3Server:
    def __init__(self, folder):
        self._folder = folder
        keys = {"accessKey": S3_SETTINGS["AWS_ACCESS_KEY_ID"], "secretKey": S3_SETTINGS["AWS_SECRET_ACCESS_KEY"]}
        user = {"name": "test", "credentials": [keys], "actions": ["Admin", "Read", "Write", "List"]}
        (folder / "users.json").write_text(json.dumps({"identities": [user]}))

    def start(self):
        command = [shutil.which("weed") or ROOT / ".venv-seaweedfs/bin/weed", "server", f"-dir={self._folder}"]
        command += ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false", "-master.electionTimeout=1s"]
        command += ["-master.volumeSizeLimitMB=256", "-volume.max=64", "-s3", f"-s3.config={self._folder}/users.json"]
        self._process = psutil.Popen(command, cwd=self._folder, stderr=(self._folder / "log").open("a"))
        until(lambda: listening(8333))
        until(self._writes)

    def _writes(self):
        with suppress(OSError):
            store = fs.S3FileSystem(endpoint_override=S3_SETTINGS["AWS_ENDPOINT_URL"], allow_bucket_creation=True)
            store.create_dir("bucket")
            with store.open_output_stream("bucket/ready") as stream:
                return stream.write(b"1")

    def stop(self):
        kill_family(self._process)


class Cluster:
    """The head has no CPUs. Each worker has an empty disk of its own at `private`, as its scratch folder."""

    def __init__(self, **variables):
        self._folder = Path(tempfile.mkdtemp(prefix="c", dir="/tmp"))  # Ray's sockets need short paths
        self.private, self.token, self._started = self._folder / "private", secrets.token_hex(32), 0
        self.private.mkdir()
        (self._folder / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        self.variables = os.environ | {
            "HOME": str(self._folder),
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": self.token,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:1",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1",  # or Ray refuses a second node
            "RAY_worker_niceness": "0",
            "RAY_health_check_period_ms": "1000",
            "GLOO_SOCKET_IFNAME": "lo",
            "OMP_NUM_THREADS": "1",
            **variables,
        }
        self.head = self._node(
            [], "--head", "--dashboard-host=127.0.0.1", "--num-cpus=0", f"--temp-dir={self._folder}/ray"
        )
        self.workers = []
        try:
            while until(lambda: self._alive() == 1 + len(self.workers), 90) and len(self.workers) < 2:
                self.workers.append(self.add_worker())  # one at a time, or they race for Ray's socket names
        except BaseException:
            print(*(path.read_text() for path in self._folder.glob("*.log")))
            self.stop()
            raise

    def _node(self, prefix, *options, **variables):
        self._started += 1
        base = 11000 + 500 * self._started
        command = [
            *prefix,
            "ray",
            "start",
            "--block",
            f"--node-ip-address=127.0.1.{self._started}",
            "--object-store-memory=100000000",
        ]
        command += [f"--min-worker-port={base + 1}", f"--max-worker-port={base + 499}", *options]
        command += [f"--dashboard-agent-listen-port={base}"]
        log = (self._folder / f"node{self._started}.log").open("w")
        return psutil.Popen(command, env=self.variables | variables, cwd=self._folder, stdout=log, stderr=log)

    def add_worker(self):
        mount = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"', self.private]
        return self._node(mount, "--address=127.0.1.1:6379", "--num-cpus=1", TMPDIR=str(self.private))

    def _alive(self):
        assert all(node.poll() is None for node in self.workers)
        headers = {"Authorization": f"Bearer {self.token}"}
        with suppress(requests.RequestException, KeyError):
            nodes = requests.get(f"{ADDRESS}/api/v0/nodes", headers=headers).json()["data"]["result"]["result"]
            return sum(node["state"] == "ALIVE" for node in nodes)

    def replace_worker(self, index):
        kill_family(self.workers[index])
        self.workers[index] = self.add_worker()

    def processes(self, title):
        """Those of ours whose command line holds `title`."""
        found = []
        for node in (self.head, *self.workers):
            for child in node.children(recursive=True):
                with suppress(psutil.Error):
                    found += [child] * (title in " ".join(child.cmdline()))
        return found

    def job_processes(self):
        titles = (
            "ray::MapWorker",
            "ray::RayTrainWorker",
            "ray::TrainController",
            "ray::_Host",
            "ray::_Mail",
            "-m offrl",
        )
        return [process for title in titles for process in self.processes(title)]

    def command(self, *words, cwd=None, **variables):
        """The offrl command as a user of this cluster runs it."""
        environment = os.environ | {"RAY_AUTH_TOKEN": self.token} | variables
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen([sys.executable, "-m", "offrl", *map(str, words)], env=environment, cwd=cwd, **pipes)

    def ask(self, *words, **options):
        client = self.command(*words, "--address", ADDRESS, **options)
        out, error = client.communicate(timeout=900)
        return client.returncode, out, error

    def stop(self):
        for node in (*self.workers, self.head):
            kill_family(node)
        shutil.rmtree(self._folder, ignore_errors=True)
