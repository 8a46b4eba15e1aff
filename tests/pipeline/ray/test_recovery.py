"""The real command on Ray, stopped or hurt part-way."""

import json
import re
import signal
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest
import torch
import yaml
from safetensors.torch import load_file

import offrl

pytestmark = pytest.mark.long


@pytest.fixture
def start():
    drivers = []

    def interruptible():
        signal.signal(signal.SIGINT, signal.default_int_handler)

    def started(job):
        command = [sys.executable, "-m", "offrl", "run", str(job)]
        drivers.append(psutil.Popen(command, stderr=subprocess.PIPE, text=True, preexec_fn=interruptible))
        return drivers[-1]

    yield started
    for driver in drivers:
        if driver.poll() is None:
            driver.kill()


def wait_for(found, driver):
    while not (value := found()):
        assert driver.poll() is None, driver.stderr.read()
        time.sleep(0.2)
    return value


def named(driver, title):
    found = []
    for child in driver.children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            if child.status() != "zombie" and title in child.name():
                found.append(child)
    return found


def assert_all_end(processes):
    alive = psutil.wait_procs(processes, 120)[1]  # after a SIGKILL, two of Ray's agents take a minute to notice
    assert not [process for process in alive if process.status() != "zombie"]


def test_a_job_survives_ctrl_c_a_killed_driver_and_lost_workers(start, toy_job, tmp_path):
    out, path = tmp_path / "run", tmp_path / "job.yaml"
    base = {"epochs": 40, "lr": 2e-3, "batch": 11, "validate_every": 10}
    job = toy_job(out, base=base, compute={"runner": "ray", "checkpoint_seconds": 0})
    path.write_text(yaml.safe_dump(job))

    def updates():
        return sum(json.loads(p.read_text())["position"]["updates"] for p in out.glob("stages/*/checkpoint.json"))

    everyone = []
    for stop, status, reached in [(signal.SIGINT, 130, 5), (signal.SIGKILL, -9, 70)]:
        driver = start(path)
        wait_for(lambda reached=reached: updates() >= reached, driver)
        family = driver.children(recursive=True)
        listening = [c for each in family for c in each.net_connections() if c.status == "LISTEN"]
        assert {c.laddr.ip for c in listening} <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
        driver.send_signal(stop)
        assert driver.wait() == status
        everyone += family
        assert stop == signal.SIGKILL or "Traceback" not in driver.stderr.read()

    driver = start(path)
    worker, before = wait_for(lambda: named(driver, "ray::RayTrain"), driver)[0], updates()
    wait_for(lambda: updates() > before + 5, driver)
    worker.kill()
    wait_for(lambda: named(driver, "ray::MapWorker"), driver)[0].kill()
    error = driver.communicate()[1]
    assert driver.returncode == 0, error
    assert re.search(r"A worker( on node \S+)? died", error), error
    assert_all_end(everyone)
    offrl.run(job, [f"out={tmp_path / 'whole'}", "evaluate.top_k=1"])
    found, expected = (load_file(folder / "models/tf/model.safetensors") for folder in (out, tmp_path / "whole"))
    torch.testing.assert_close(found, expected, atol=0, rtol=0)


def test_the_demo_runs_and_its_model_suggests_replies(downloaded, tmp_path):
    downloaded("FacebookAI/roberta-large")
    downloaded("distilbert/distilgpt2")
    done = subprocess.run([sys.executable, "-m", "offrl", "demo"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "synthetic" in done.stderr
    results = json.loads((tmp_path / "runs/demo/results.json").read_text())
    methods = results["methods"]
    assert "click" in results["verdict"]["beat_tf"]
    assert "     click: " in done.stdout
    assert methods["tf"]["bertclick"]["mean"] > methods["commonest"]["bertclick"]["mean"]
    assert "help" in offrl.load(tmp_path / "runs/demo/models/dt").suggest([], 1)[0]["text"]
