"""Runs a job in an empty network namespace, and prints what it did on the network there."""

import json
import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

STRANGER = "import ray, sys; ray._raylet.GcsClient(address=sys.argv[1]).internal_kv_keys(b'', None, timeout=5)"


def unroutable():
    """The kernel counts every packet and connection for which there is no route, so every one off the machine."""
    names, values = (line.split() for line in Path("/proc/net/snmp").read_text().splitlines()[:2])
    six = Path("/proc/net/snmp6").read_text().split() if Path("/proc/net/snmp6").exists() else ["Ip6OutNoRoutes", 0]
    return int(values[names.index("OutNoRoutes")]) + int(six[six.index("Ip6OutNoRoutes") + 1])


plain = {name: value for name, value in os.environ.items() if not name.startswith(("RAY_", "AWS_", "GLOO_", "VLLM_"))}
driver = psutil.Popen([sys.executable, "-m", "offrl", "run", sys.argv[1]], env=plain)
listening, family, stranger = set(), set(), None
while driver.poll() is None:
    with suppress(psutil.Error):
        family |= set(driver.children(recursive=True))
        sockets = [each for each in psutil.net_connections() if each.status == "LISTEN"]
        listening |= {each.laddr.ip for each in sockets}
        ports = [each.laddr.port for each in sockets if each.pid and psutil.Process(each.pid).name() == "gcs_server"]
        if stranger is None and ports:
            command = [sys.executable, "-c", STRANGER, f"127.0.0.1:{ports[0]}"]
            quiet = plain | {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_py_gcs_connect_timeout_s": "2"}
            stranger = subprocess.run(command, env=quiet, capture_output=True, text=True).stderr[:2000]
    time.sleep(0.5)
left = [each.name() for each in psutil.wait_procs(family, 20)[1] if each.status() != "zombie"]
seen = {"listening": sorted(listening), "stranger": stranger, "unroutable": unroutable(), "left": left}
print(json.dumps({"status": driver.returncode, **seen}))
