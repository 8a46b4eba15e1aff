"""Makes the stored run of the current format: python -m tests.support.freeze. Never make a released one again."""

import os
import shutil
import tempfile
from pathlib import Path

import offrl
from offrl.core.storage.stage import FORMAT
from tests.support import tiny, toy

JOB = {
    "out": "run",
    "data": {"path": "chats"},
    "model": "model",
    "context": {"max_new_tokens": 6},
    "base": {"epochs": 30, "lr": 1e-2, "batch": 22, "validate_every": 30},
    "candidates": {"count": 3},
    "reward": {"encoder": "encoder", "layer": 2, "baseline": 0.5, "threshold": 0.99},
    "methods": {"dt": {"lr": 3e-3}},
    "selector": {"model": "selector", "length": 16, "epochs": 1},
    "suggest": {"models": ["tf"]},
    "evaluate": {"top_k": 2, "ranked": 2, "resamples": 1000, "perplexity": None},
    "compute": {"runner": "in-process", "precision": "fp32", "gpus": 0},
}

if __name__ == "__main__":
    target = Path(__file__).parents[1] / f"stored/format-{FORMAT}"
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        toy.write_corpus(Path("chats"))
        tiny.language_model("model", positions=32, width=16, layers=1)
        tiny.encoder("encoder")
        tiny.cross_encoder("selector")
        offrl.run(JOB)
        offrl.run(
            {"task": "generate", "out": "dataset", "model": "run/models/tf", **{k: JOB[k] for k in ("data", "compute")}}
        )
        shutil.rmtree("run/tensorboard")  # its files are named after the machine
        shutil.make_archive(str(target), "xztar")
