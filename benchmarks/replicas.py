"""A steady load on two replicas, while one is killed and then while the model is rolled.

python -m benchmarks.replicas MODEL DATA
"""

import argparse
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import uuid
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import count, islice

import httpx
import numpy as np
import psutil

import offrl
from offrl.data.files import sources

CLIENTS = 4
PAUSE_SECONDS = 0.2
ATTEMPTS = 40
WAIT_SECONDS = 600


class Replicas:
    """The real `offrl serve --replicas 2`, in a process of its own."""

    def __init__(self, model, log, *flags):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        self.log = log
        self.url = f"http://127.0.0.1:{port}"
        command = [sys.executable, "-m", "offrl", "serve", str(model), "--replicas", "2", "--port", str(port)]
        self._process = subprocess.Popen([*command, "--log", log, *flags], stderr=subprocess.PIPE, text=True)
        self._lines = []
        threading.Thread(target=lambda: self._lines.extend(self._process.stderr), daemon=True).start()

    def _wait(self, is_done):
        deadline = time.monotonic() + WAIT_SECONDS
        while not is_done():
            if self._process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError("".join(self._lines))
            time.sleep(0.2)

    def _said(self, text):
        return sum(text in line for line in self._lines)

    def __enter__(self):
        try:
            self._wait(lambda: self._said("Serving 2 replicas"))
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self._process.terminate()
        self._process.wait(120)

    def _ask_around(self, route):
        return [httpx.get(self.url + route, headers={"X-Session-Id": str(n)}, trust_env=False) for n in range(16)]

    def fingerprints(self):
        return {answer.json()["fingerprints"][0] for answer in self._ask_around("/health")}

    def _started_at(self):
        texts = (answer.text for answer in self._ask_around("/metrics"))
        return {line for text in texts for line in text.splitlines() if line.startswith("process_start_time")}

    def kill_one(self):
        """Returns once another has taken its place."""
        earlier = self._started_at()
        children = psutil.Process(self._process.pid).children(recursive=True)
        victim = next(child for child in children if "ServeReplica" in " ".join(child.cmdline()))
        os.kill(victim.pid, signal.SIGKILL)
        self._wait(lambda: time.sleep(2) or self._started_at() - earlier)

    def roll(self):
        done = self._said("has loaded the models again")
        self._process.send_signal(signal.SIGHUP)
        self._wait(lambda: self._said("has loaded the models again") > done)


def _stored(log):
    rows = []
    for file in (file for source in sources(log) for file in source.files):
        with file.text() as text:
            rows += [row for row in map(json.loads, text) if not row["rank"]]
    return rows


def under_load(replicas, chats, event, seconds):
    """Each client asks for suggestions and sends feedback, and retries either. `event` happens halfway."""
    run = uuid.uuid4().hex
    stop = threading.Event()
    numbers = count()
    outcomes = []
    acknowledged = []
    latencies = []

    def post(client, route, body):
        for _ in range(ATTEMPTS):
            try:
                answer = client.post(route, json=body, headers={"X-Session-Id": body["conversation"]})
                if answer.status_code == 200:
                    return answer.json()
            except httpx.TransportError:
                pass
            outcomes.append("retries")
            time.sleep(0.5)
        outcomes.append("requests_lost")
        return None

    def agent():
        with httpx.Client(base_url=replicas.url, timeout=60, trust_env=False) as client:
            while not stop.wait(PAUSE_SECONDS):
                number = next(numbers)
                turn = {"conversation": f"{run}-{number}", "messages": chats[number % len(chats)]}
                began = time.monotonic()
                answer = post(client, "/suggest", turn) or {"suggestions": []}
                latencies.append(time.monotonic() - began)
                shown = [each["text"] for each in answer["suggestions"]]
                if post(client, "/feedback", turn | {"id": "1", "shown": shown, "sent": "Thanks"}):
                    acknowledged.append(turn["conversation"])

    with ThreadPoolExecutor(CLIENTS) as pool:
        agents = [pool.submit(agent) for _ in range(CLIENTS)]
        try:
            time.sleep(seconds / 2)
            began = time.monotonic()
            event()
            event_seconds = time.monotonic() - began
            time.sleep(seconds / 2)
        finally:
            stop.set()
        for each in agents:
            each.result()
    rows = [row for row in _stored(replicas.log) if row["conversation"].startswith(run)]
    stored = Counter(row["conversation"] for row in rows)
    return {
        "turns": len(latencies),
        "retries": outcomes.count("retries"),
        "requests_lost": outcomes.count("requests_lost"),
        "feedback_lost": len(set(acknowledged) - set(stored)),
        "feedback_stored_twice": sum(times > 1 for times in stored.values()),
        "turns_logged_with_their_lists": sum("lists" in row for row in rows),
        "median_seconds": float(np.median(latencies)),
        "slowest_seconds": max(latencies),
        "event_seconds": event_seconds,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("data")
    parser.add_argument("--seconds", type=float, default=20)
    given = parser.parse_args()
    chats = [each["messages"][:4] for each in islice(offrl.read(given.data), 200)]
    with tempfile.TemporaryDirectory() as folder, Replicas(given.model, f"{folder}/") as replicas:
        events = {"one killed": replicas.kill_one, "model rolled": replicas.roll}
        found = {name: under_load(replicas, chats, event, given.seconds) for name, event in events.items()}
    print(json.dumps(found, indent=1))


if __name__ == "__main__":
    main()
