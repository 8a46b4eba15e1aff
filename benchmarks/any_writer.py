"""`offrl generate` with other people's models, and `offrl export`.

python -m benchmarks.any_writer rate ABCD_FOLDER [DIALOGUES]    # needs vLLM
python -m benchmarks.any_writer endpoint
python -m benchmarks.any_writer export
"""

import gzip
import json
import os
import sys
import tempfile
import time
from itertools import islice
from pathlib import Path

import pyarrow.parquet as pq

from benchmarks.memory import watched
from offrl.data.briefing import USUAL_SYSTEM
from tests.support.endpoint import choice, endpoint

OFFRL = [sys.executable, "-m", "offrl"]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LATENCY = 0.5


def rate(folder, data, dialogues="128"):
    """Five samples for each turn with no reward, from each command's start to its end."""
    chats = folder / "chats.jsonl.gz"
    with gzip.open(f"{data}/train.jsonl.gz") as source, gzip.open(chats, "wb") as target:
        target.writelines(islice(source, int(dialogues)))
    ours = [*OFFRL, "generate", MODEL, chats, "--out", folder / "ours", "reward=none", "max_unusable_share=1"]
    ours += ["context.max_new_tokens=32", "candidates.temperature=0.7", "compute.precision=bf16"]
    sampling = json.dumps({"n": 5, "temperature": 0.7, "max_tokens": 32})
    peer = [sys.executable, "-m", "benchmarks.plain_ray_data", MODEL, chats, folder / "peer", USUAL_SYSTEM, sampling]
    found = {"offrl": watched(ours), "peer": watched(peer)}
    rows = pq.read_table(folder / "peer").to_pylist()
    written = [row["text"] for row in pq.read_table(folder / "ours/candidates").to_pylist() if row["rank"] >= 0]
    replies = {"offrl": written, "peer": [text for row in rows for text in json.loads(row["replies"])]}
    for name, texts in replies.items():
        found[name] |= {"replies": len(texts), "characters": sum(map(len, texts))}
    found["peer"]["seconds in vLLM"] = sum(row["seconds"] for row in rows)
    print(json.dumps(found))


def write_chats(path, dialogues, **reply):
    with path.open("w") as file:
        for n in range(dialogues):
            pair = [
                {"role": "user", "content": f"where is order {n}?"},
                {"role": "assistant", "content": "I will look"},
            ]
            print(json.dumps({"id": n, "messages": [pair[0], pair[1] | reply] * (3 + n % 5)}), file=file)
    return path


def endpoint_use(folder):
    """The calls made, as a share of what the limit allows between the first call's start and the last one's end."""
    for limit in (16, 64):
        ends = []

        def answer(body, ends=ends):
            ends.append(time.monotonic())
            return [choice("One moment, please.")] * body.get("n", 1)

        with endpoint(answer, LATENCY) as server:
            chats = write_chats(folder / "chats.jsonl", 12 * limit)
            options = [f"endpoint={server.url}", f"endpoint.concurrency={limit}", "reward=none"]
            watched([*OFFRL, "generate", "any", chats, "--out", folder / str(limit), *options])
        use = len(ends) * LATENCY / limit / (ends[-1] - ends[0] + LATENCY)
        print(json.dumps({"limit": limit, "calls": len(ends), "most at once": server.most, "use": round(use, 3)}))


def export(folder):
    given = [{"text": f"Reply number {n} is on its way.", "scores": {"judge": n / 4}} for n in range(5)]
    for dialogues in (1500, 15_000):
        chats = write_chats(folder / "chats.jsonl", dialogues, candidates=given)
        made = folder / str(dialogues)
        watched(
            [*OFFRL, "import", chats, "--out", made, "reward=none", "compute.runner=in-process", "data.shard_size=256"]
        )
        usage = watched([*OFFRL, "export", made, "--as", "preference", "--out", folder / f"{dialogues}.parquet"])
        print(json.dumps({"replies": 25 * dialogues, **usage}))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["OFFRL_CACHE"] = f"{scratch}/cache"  # or a second run would make no calls
        {"rate": rate, "endpoint": endpoint_use, "export": export}[sys.argv[1]](Path(scratch), *sys.argv[2:])
