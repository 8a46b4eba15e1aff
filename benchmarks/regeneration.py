"""`offrl generate` on many distinct turns and on a tenth as many: python -m benchmarks.regeneration [TURNS]

The model, vocabulary and encoder are tiny and random, so what is measured is offrl's own time and memory.
"""

import json
import sys
import tempfile
from pathlib import Path

import pyarrow.dataset as ds

from benchmarks.memory import watched
from benchmarks.tiny import tiny_reward, write_chats
from tests.support import tiny

if __name__ == "__main__":
    most = int(sys.argv[1]) if sys.argv[1:] else 1_000_000
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        model = tiny.exported(tiny.language_model(folder / "random", spread=0.15, width=16, layers=1), folder / "model")
        reward = f"reward={json.dumps(tiny_reward(folder))}"
        for turns in (most // 10, most):
            chats, out = write_chats(folder / f"{turns}.jsonl", turns // 4), folder / str(turns)
            command = [sys.executable, "-m", "offrl", "generate", model, chats, "--out", out, reward]
            usage = watched([*command, "data.shard_size=256", "max_unusable_share=1"])  # a random model never stops
            table = ds.dataset(out / "candidates").to_table(["dialogue_id", "turn", "rank"])
            distinct = table.group_by(table.column_names).aggregate([]).num_rows
            counts = json.loads((out / "manifest.json").read_text())["counts"]
            print(json.dumps({**counts, "rows": table.num_rows, "distinct rows": distinct, **usage}), flush=True)
