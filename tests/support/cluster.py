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
HEAD_ID = "machine-1"
BRIDGE, BRIDGE_ADDRESS = "bridge0", "10.9.0.1"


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
    with suppress(psutil.TimeoutExpired):  # one that another process started is that one's to reap
        process.wait(10)


def private_disk(path):
    """A command prefix that mounts an empty disk which no other node sees."""
    return ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"', path]


LIMITED_KEY = "limited-" + secrets.token_hex(8)


class S3Server:
    def __init__(self, folder):
        self._folder = folder
        keys = {"accessKey": S3_SETTINGS["AWS_ACCESS_KEY_ID"], "secretKey": S3_SETTINGS["AWS_SECRET_ACCESS_KEY"]}
        user = {"name": "test", "credentials": [keys], "actions": ["Admin", "Read", "Write", "List"]}
        allowed = ["List:bucket", "Read:bucket", "Write:bucket/team/runs/one/*"]  # as the manual gives them
        limited = {"name": "limited", "credentials": [keys | {"accessKey": LIMITED_KEY}], "actions": allowed}
        (folder / "users.json").write_text(json.dumps({"identities": [user, limited]}))

    def start(self):
        command = [shutil.which("weed") or ROOT / ".venv-seaweedfs/bin/weed", "server", f"-dir={self._folder}"]
        command += ["-ip=127.0.0.1", "-ip.bind=0.0.0.0", "-master.telemetry=false", "-master.electionTimeout=1s"]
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

    fixed_workers, network = 2, "127.0.1"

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
        self.variables = {name: value for name, value in self.variables.items() if value is not None}
        self.workers = []
        self.head = self._start_head()
        try:
            while until(lambda: self.alive() == 1 + len(self.workers), 90) and len(self.workers) < self.fixed_workers:
                self.workers.append(self.add_worker())  # one at a time, or they race for Ray's socket names
        except BaseException:
            print(*(path.read_text() for path in self._folder.glob("*.log")))
            self.stop()
            raise

    def _start_head(self, *options, **variables):
        own = ["--head", "--dashboard-host=127.0.0.1", "--num-cpus=0", f"--temp-dir={self._folder}/ray"]
        return self._node([], *own, *options, **variables)

    def _node(self, prefix, *options, **variables):
        self._started += 1
        base = 11000 + 500 * self._started
        command = [
            *prefix,
            "ray",
            "start",
            "--block",
            f"--node-ip-address={self.network}.{self._started}",
            "--object-store-memory=100000000",
        ]
        command += [f"--min-worker-port={base + 1}", f"--max-worker-port={base + 499}", *options]
        command += [f"--dashboard-agent-listen-port={base}"]
        log = (self._folder / f"node{self._started}.log").open("w")
        return psutil.Popen(command, env=self.variables | variables, cwd=self._folder, stdout=log, stderr=log)

    def add_worker(self):
        options = ["--address=127.0.1.1:6379", "--num-cpus=1"]
        return self._node(private_disk(self.private), *options, TMPDIR=str(self.private))

    def alive(self):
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
            "ray::Host",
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
        out, error = client.communicate(timeout=3600)
        return client.returncode, out, error

    def stop(self):
        for node in (*self.workers, self.head):
            kill_family(node)
        shutil.rmtree(self._folder, ignore_errors=True)


class AutoscalingCluster(Cluster):
    """A head alone, whose autoscaler may start two nodes with one logical GPU each.

    With `namespaces`, each node has its own network, and reaches the head and S3 over a bridge.
    """

    fixed_workers = 0

    def __init__(self, namespaces=False, **variables):
        self._namespaces = namespaces
        if namespaces:
            subprocess.check_call(["mount", "-t", "tmpfs", "none", "/run"])  # where `ip netns` keeps its names
            for words in (f"link add {BRIDGE} type bridge", f"address add {BRIDGE_ADDRESS}/24 dev {BRIDGE}"):
                subprocess.check_call(["ip", *words.split()])
            subprocess.check_call(["ip", "link", "set", BRIDGE, "up"])
            self.network = BRIDGE_ADDRESS.rpartition(".")[0]
            variables |= {"AWS_ENDPOINT_URL": f"http://{BRIDGE_ADDRESS}:8333", "GLOO_SOCKET_IFNAME": None}
        own = {"RAY_enable_autoscaler_v2": "1", "AUTOSCALER_UPDATE_INTERVAL_S": "1", "PYTHONPATH": str(ROOT)}
        super().__init__(**own | variables)

    def _start_head(self):
        provider = {"type": "external", "module": "tests.support.nodes.LocalMachines", "disable_node_updaters": True}
        provider |= {"folder": str(self._folder), "head": f"{self.network}.1", "bridge": self._namespaces and BRIDGE}
        gpu = {"resources": {"CPU": 2, "GPU": 1}, "node_config": {}, "min_workers": 0, "max_workers": 2}
        kinds = {"head": {"resources": {"CPU": 0}, "node_config": {}, "max_workers": 0}, "gpu": gpu}
        config = {"cluster_name": "test", "provider": provider, "auth": {}, "max_workers": 2}
        config |= {"available_node_types": kinds, "head_node_type": "head", "idle_timeout_minutes": 10}
        config |= {"file_mounts": {}, "cluster_synced_files": [], "worker_start_ray_commands": []}
        config |= {key: [] for key in ("setup_commands", "head_setup_commands", "worker_setup_commands")}
        (self._folder / "autoscaling.yaml").write_text(json.dumps(config))
        (self._folder / "variables.json").write_text(json.dumps(self.variables))
        option = f"--autoscaling-config={self._folder}/autoscaling.yaml"
        return super()._start_head(option, RAY_CLOUD_INSTANCE_ID=HEAD_ID, RAY_NODE_TYPE_NAME="head")

    def machines(self):
        return [process for process in self.processes("ray start") if "--head" not in process.cmdline()]

    def stop(self):
        print(*(path.read_text()[-3000:] for path in self._folder.glob("ray/session_latest/logs/monitor.err")))
        super().stop()
        if self._namespaces:
            subprocess.call(["ip", "-all", "netns", "delete"])
            subprocess.call(["ip", "link", "delete", BRIDGE])
            subprocess.call(["umount", "--lazy", "/run"])
            until(lambda: [name for _, name in socket.if_nameindex()] == ["lo"], 30)
