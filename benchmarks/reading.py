"""Time and peak memory of `offrl convert` on large synthetic files: python benchmarks/reading.py"""

import csv
import json
import os
import subprocess
import sys
import tempfile
import time
from datetime import datetime, timedelta
from itertools import cycle
from pathlib import Path

from offrl.data.synthetic import synthetic_dialogues

CHATS = [dialogue.as_dict()["messages"] * 3 for dialogue in synthetic_dialogues(1000)]


def write_log(path: Path, size: int) -> None:
    bodies = cycle(map(json.dumps, CHATS))
    with path.open("w") as stream:
        written = 0
        while written < size:
            written += stream.write(f'{{"id": "{written}", "messages": {next(bodies)}}}\n')


def write_table(path: Path, rows: int) -> None:
    """Conversations are interleaved, as in an export sorted by time."""
    chats = rows // len(CHATS[0])
    with path.open("w", newline="") as stream:
        writer = csv.writer(stream)
        writer.writerow(["Ticket ID", "Sender Type", "Sent At", "Message"])
        for row in range(chats * len(CHATS[0])):
            message = CHATS[row % chats % len(CHATS)][row // chats]
            writer.writerow(
                [row % chats, message["role"], datetime(2024, 1, 1) + timedelta(seconds=row), message["content"]]
            )


def measure(title: str, path: Path) -> None:
    began = time.monotonic()
    child = subprocess.Popen([sys.executable, "-m", "offrl", "convert", path], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        raise SystemExit(f"{title}: offrl convert failed")
    wall, cpu = time.monotonic() - began, usage.ru_utime + usage.ru_stime
    print(f"{title}: {wall:.1f} s, {cpu:.1f} s of processor time, {usage.ru_maxrss / 1024:.0f} MB", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        for count in (50_000, 500_000):
            write_table(Path(scratch, "table.csv"), count)
            measure(f"CSV of {count:,} rows", Path(scratch, "table.csv"))
        write_log(Path(scratch, "log.jsonl"), 10**9)
        measure("JSONL of 1 GB", Path(scratch, "log.jsonl"))
