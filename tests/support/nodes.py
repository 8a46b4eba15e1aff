"""Machines for Ray's real autoscaler to start: processes here, each with its own address and scratch disk.

Ray loads `LocalMachines` as an external node provider. With a `bridge`, each also has its own network namespace.
"""

import json
import subprocess
import threading
from pathlib import Path

import psutil
from ray.autoscaler.node_provider import NodeProvider

from tests.support.cluster import HEAD_ID, kill_family, private_disk, until


def _in_own_network(number, bridge):
    """A command prefix. The namespace is joined to the bridge by a veth pair, and ends with its processes."""
    name = f"node{number}"
    for words in (
        f"netns add {name}",
        f"link add {name} type veth peer name eth0 netns {name}",
        f"link set {name} master {bridge} up",
        f"-n {name} address add 10.9.0.{number}/24 dev eth0",
        f"-n {name} link set eth0 up",
        f"-n {name} link set lo up",
    ):
        subprocess.check_call(["ip", *words.split()])
    return ["nsenter", f"--net=/run/netns/{name}"]


class LocalMachines(NodeProvider):
    def __init__(self, provider_config, cluster_name):
        super().__init__(provider_config, cluster_name)
        head_tags = {"ray-node-type": "head", "ray-user-node-type": "head", "ray-node-status": "up-to-date"}
        self._tags, self._processes, self._lock = {HEAD_ID: head_tags}, {}, threading.RLock()

    def non_terminated_nodes(self, tag_filters):
        with self._lock:
            return [n for n in self._tags if self.is_running(n) and tag_filters.items() <= self._tags[n].items()]

    def is_running(self, node_id):
        return node_id == HEAD_ID or self._processes[node_id].poll() is None

    def is_terminated(self, node_id):
        return not self.is_running(node_id)

    def node_tags(self, node_id):
        return self._tags[node_id]

    def internal_ip(self, node_id):
        return node_id

    def create_node_with_resources_and_labels(self, node_config, tags, count, resources, labels):
        for _ in range(count):
            with self._lock:
                self._start(len(self._tags) + 1, tags, resources)

    def _start(self, number, tags, resources):
        config, name = self.provider_config, f"machine-{number}"
        folder, base = Path(config["folder"]), 11000 + 500 * number
        network = _in_own_network(number, config["bridge"]) if config["bridge"] else []
        address = f"{config['head'].rpartition('.')[0]}.{number}"
        command = [*network, *private_disk(folder / "private"), "ray", "start", "--block"]
        command += [f"--address={config['head']}:6379", f"--node-ip-address={address}"]
        command += [f"--num-cpus={resources['CPU']}", f"--num-gpus={resources['GPU']}"]
        command += [f"--min-worker-port={base + 1}", f"--max-worker-port={base + 499}"]
        command += [f"--dashboard-agent-listen-port={base}", "--object-store-memory=1000000000"]
        own = {"RAY_CLOUD_INSTANCE_ID": name, "RAY_NODE_TYPE_NAME": tags["ray-user-node-type"]}
        variables = json.loads((folder / "variables.json").read_text()) | own | {"TMPDIR": str(folder / "private")}
        variables["PYTHONUNBUFFERED"] = "1"
        log = (folder / f"node{number}.log").open("w")
        self._processes[name] = psutil.Popen(command, env=variables, cwd=folder, stdout=log, stderr=log)
        self._tags[name] = tags | {"ray-node-status": "up-to-date"}
        # One at a time, or they race for Ray's socket names.
        until(lambda: "Ray runtime started" in Path(log.name).read_text() or not self.is_running(name))

    def terminate_node(self, node_id):
        with self._lock:
            if self.is_running(node_id):
                kill_family(self._processes[node_id])
