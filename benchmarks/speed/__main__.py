"""python -m benchmarks.speed [PART…] [--run FOLDER] [--json]"""

import argparse
import json
import os
import sys
from functools import partial
from importlib.metadata import version
from pathlib import Path

import torch

import offrl
from benchmarks.speed import overheads, quality, scaling, sharding, table
from benchmarks.speed.contests import CONTESTS, hold
from benchmarks.speed.workload import Inputs
from offrl.models.hardware import Hardware, tune_process

PARTS = [*CONTESTS, "loss", "clicks", "ray", "spare", "workers", "size"]
PARTS += ["sync", "overlap", "tiny", "reading", "shards"]


def main() -> None:
    parser = argparse.ArgumentParser(description="offrl beside its peers, on this machine's processor.")
    parser.add_argument("parts", nargs="*", help=f"some of {', '.join(PARTS)}; all by default")
    parser.add_argument(
        "--run", type=Path, help="a finished run of jobs/experiments/abcd-cpu.yaml; a small one is made without it"
    )
    parser.add_argument("--data", help="a folder of ABCD chats for that small run, in place of a download")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--json", action="store_true", help="print every measurement")
    given = parser.parse_args()
    if unknown := set(given.parts) - set(PARTS):
        parser.error(f"no such part: {', '.join(unknown)}")
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # `make bench-gpu` is for GPUs
    tune_process(torch.get_num_threads(), kernels=1024)  # oneDNN's own default, since the peers inherit it
    if not given.run:
        offrl.run(Path(__file__).with_name("inputs.yaml"), [f"data.path={given.data}"] if given.data else [])
    inputs = Inputs.of_run(given.run or Path("runs/bench"))
    precision = "bf16" if Hardware.detect().dtype == torch.bfloat16 else "fp32"
    parts = {name: partial(hold, contest, inputs, precision, given.repeats) for name, contest in CONTESTS.items()} | {
        "loss": partial(quality.losses, inputs, precision),
        "clicks": partial(quality.clicks, inputs, precision),
        "ray": partial(scaling.under_ray, inputs, given.repeats),
        "spare": partial(scaling.under_ray, inputs, given.repeats, spare_core=True),
        "workers": partial(scaling.two_workers, inputs),
        "size": scaling.ten_times,
        "sync": partial(overheads.syncs, inputs),
        "overlap": partial(overheads.overlap, inputs),
        "tiny": overheads.tiny_job,
        "reading": overheads.reading,
        "shards": sharding.sharded_memory,
    }
    found = {}
    for name in given.parts or PARTS:
        found[name] = parts[name]()
        print(name, json.dumps(found[name]), file=sys.stderr, flush=True)
    setup = {"processor": torch.cpu.get_capabilities()["cpu_name"], "threads": torch.get_num_threads()}
    setup |= {"precision": precision} | {name: version(name) for name in ("torch", "transformers", "ray")}
    if given.json:
        print(json.dumps({"setup": setup, "ratios": table.ratios(found), "measured": found}, indent=1))
        return
    print(
        ", ".join(f"{name} {value}" for name, value in setup.items()), table.markdown(table.ratios(found)), sep="\n\n"
    )
    for name in found.keys() & {"loss", "clicks"}:
        print(f"\n{name}:", ", ".join(f"{key} {value:.4g}" for key, value in found[name].items()))


main()
