"""A command's running time, and the peak memory of its driver and of its largest worker."""

import subprocess
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil


def _peak_megabytes(pid: int) -> float:
    """The kernel's own record, so no peak falls between samples."""
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return sum(int(line.split()[1]) for line in lines if line.startswith("VmHWM")) / 1024


def watched(command: list[Any]) -> dict[str, float]:
    began, peaks = time.monotonic(), {"driver MB": 0.0, "worker MB": 0.0}
    driver = psutil.Popen(command, stdout=subprocess.DEVNULL)
    while driver.poll() is None:
        with suppress(psutil.Error, OSError):
            peaks["driver MB"] = max(peaks["driver MB"], _peak_megabytes(driver.pid))
            for child in driver.children(recursive=True):
                if child.name().startswith("ray::"):
                    peaks["worker MB"] = max(peaks["worker MB"], _peak_megabytes(child.pid))
        time.sleep(1)
    if driver.returncode:
        raise SystemExit(f"{command} failed")
    return {"seconds": time.monotonic() - began, **peaks}
