"""A real instruction-tuned model on real chats, by its hub name and behind vLLM's own server."""

import os
import socket
import subprocess
import sys
import time
from collections import Counter
from contextlib import contextmanager, suppress

import httpx
import psutil
import pyarrow.parquet as pq
import pytest

from tests.support import toy

pytestmark = [pytest.mark.vllm, pytest.mark.real_job]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
OFFRL = [sys.executable, "-m", "offrl"]
SMALL = ["data.limit={train: 3, dev: 1, test: 1}", "data.shard_size=1", "candidates.count=2", "max_unusable_share=1"]
SMALL += ["context={max_new_tokens: 16, window: 128}", "system=You are a shop's support agent. Answer in one line."]


def end(process):
    for each in [*process.children(recursive=True), process] if process.poll() is None else []:
        with suppress(psutil.Error):
            each.kill()


@contextmanager
def vllm_server(model, *options):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    # What `vllm serve` runs. That command asks for the version of a package named vllm, which the CPU build is not.
    command = [sys.executable, "-m", "vllm.entrypoints.openai.api_server", f"--model={model}", *options]
    command += ["--host=127.0.0.1", f"--port={port}"]
    command += ["--enforce-eager", "--kv-cache-memory-bytes=1G", "--gpu-memory-utilization=0.1", "--block-size=32"]
    command += ["--no-enable-chunked-prefill", "--no-enable-log-requests"]
    variables = {"VLLM_NO_USAGE_STATS": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind", "TORCH_COMPILE_DISABLE": "1"}
    process = psutil.Popen(command, env=os.environ | variables | {"VLLM_HOST_IP": "127.0.0.1"})
    try:
        with httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=120) as client:
            while process.poll() is None:
                with suppress(httpx.TransportError):
                    if client.get("/health").is_success:
                        break
                time.sleep(1)
            assert process.poll() is None
            yield client
    finally:
        end(process)


def replies(out):
    found = [row for row in pq.read_table(out / "candidates").to_pylist() if row["rank"] >= 0]
    turns = {(row["dialogue_id"], row["turn"]) for row in found}
    assert Counter((row["dialogue_id"], row["turn"], row["rank"]) for row in found).total() == 2 * len(turns)
    assert len({(row["dialogue_id"], row["turn"], row["rank"]) for row in found}) == 2 * len(turns) > 60
    assert sum(len(row["text"].split()) > 2 for row in found) > 0.8 * len(found)
    return found


def test_by_its_hub_name_on_ray_and_vllm(downloaded, real_data, tmp_path):
    command = [*OFFRL, "generate", downloaded(MODEL), real_data / "abcd", "--out", tmp_path / "made", *SMALL]
    subprocess.run([*command, "compute.engine=vllm", "reward.encoder=FacebookAI/roberta-base"], check=True)
    assert len({row["bertscore"] for row in replies(tmp_path / "made")}) > 50


def test_behind_a_server_that_also_judges_and_after_a_kill(downloaded, real_data, tmp_path):
    out = tmp_path / "made"
    with vllm_server(downloaded(MODEL), "--max-model-len=4096") as client:
        url = f"{client.base_url}/v1"
        judge = f"reward.judge={{url: '{url}', model: {MODEL}, cache: {tmp_path}/judge.sqlite}}"
        command = [*OFFRL, "generate", MODEL, real_data / "abcd", "--out", out, *SMALL, f"endpoint={url}", judge]
        first = psutil.Popen(command)
        while first.poll() is None and not list(out.glob("candidates/*/*.parquet")):
            time.sleep(0.2)
        end(first)
        assert first.wait() != 0
        subprocess.run(command, check=True)
    ratings = [row["judge"] for row in replies(out)]
    assert sum(rating in (0, 0.25, 0.5, 0.75, 1) for rating in ratings) > 0.9 * len(ratings)


def test_vllm_serves_an_exported_model_with_its_reward_token(toy_run):
    with vllm_server(toy_run / "models/dt", "--served-model-name=dt", "--dtype=float32") as client:
        asked = {"model": "dt", "messages": [{"role": "user", "content": toy.QUESTIONS[0]}], "temperature": 0}
        (answer,) = client.post("/v1/chat/completions", json=asked).json()["choices"]
    assert (answer["message"]["content"], answer["finish_reason"]) == (toy.GOOD, "stop")
