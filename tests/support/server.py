"""The real `offrl serve`, in a process of its own."""

import os
import re
import subprocess
import sys
from contextlib import contextmanager

import httpx


@contextmanager
def served(*arguments, port=0, **variables):
    """A client, with the server's process as `.process`."""
    command = [sys.executable, "-m", "offrl", "serve", *map(str, arguments), "--port", str(port)]
    environment = os.environ | {"OMP_NUM_THREADS": "1"} | variables
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as process:
        try:
            address = next(filter(None, (re.search(r"http://\S+", line) for line in process.stderr)))[0]
            with httpx.Client(base_url=address, timeout=120, trust_env=False) as client:
                client.process = process
                yield client
        finally:
            process.kill()


def metric(client, name):
    return float(re.search(rf"^{re.escape(name)} (\S+)", client.get("/metrics").text, re.MULTILINE)[1])
