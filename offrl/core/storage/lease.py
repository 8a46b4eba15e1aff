"""A lease that keeps two drivers out of one run folder, on file systems with no locks."""

import _thread
import logging
import os
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import psutil

from offrl.core.errors import UserError
from offrl.core.storage.folder import Folder

log = logging.getLogger(__name__)
_FILE = "lease.json"
_LATELY_SECONDS = 60
_released: set[object] = set()
"""This process's past leases, whose files an outage may have left behind."""


def _read(folder: Folder) -> dict[str, Any] | None:
    try:
        return dict(folder.read_json(_FILE))
    except FileNotFoundError:
        return None


def _has_died(holder: dict[str, Any]) -> bool:
    return holder["host"] == socket.gethostname() and not psutil.pid_exists(holder["pid"])


def is_held(folder: Folder) -> bool:
    """Whether a driver has renewed its lease lately."""
    holder = _read(folder)
    return bool(holder and not _has_died(holder) and time.time() - holder.get("renewed", 0) < _LATELY_SECONDS)


def _refusal(folder: Folder, holder: dict[str, Any]) -> UserError:
    return UserError(
        f"{folder} is in use by process {holder['pid']} on {holder['host']}. Wait for it, or choose another `out`."
    )


def _wait_out(folder: Folder, patience: float) -> None:
    first = _read(folder)
    if first is None or first["id"] in _released:
        return
    if _has_died(first):
        return
    log.info("Another driver may hold %s; watching its lease for up to %.0f s", folder, patience)
    deadline = time.monotonic() + patience
    while time.monotonic() < deadline:
        time.sleep(patience / 60)
        current = _read(folder)
        if current is None:
            return
        if current != first:
            raise _refusal(folder, current)


@contextmanager
def lease(folder: Folder, patience: float = 30.0) -> Iterator[None]:
    """Refuse if the holder renews its lease within `patience` seconds, and otherwise take over."""
    _wait_out(folder, patience)
    mine = {"id": uuid.uuid4().hex, "host": socket.gethostname(), "pid": os.getpid(), "renewed": time.time()}
    folder.write_json(_FILE, mine)
    time.sleep(patience / 150)  # of two drivers that start together, the later writer wins
    holder = _read(folder)
    if holder and holder["id"] != mine["id"]:
        raise _refusal(folder, holder)
    released = threading.Event()

    def renew() -> None:
        while not released.wait(patience / 10):
            with suppress(OSError):  # an outage is reported by the stage that it stops
                holder = _read(folder)
                if holder and holder["id"] != mine["id"]:
                    log.warning("This driver stalled, and another has taken over: %s", _refusal(folder, holder))
                    _thread.interrupt_main()
                    return
                folder.write_json(_FILE, {**mine, "renewed": time.time()})

    thread = threading.Thread(target=renew, daemon=True)
    thread.start()
    try:
        yield
    finally:
        released.set()
        thread.join()
        _released.add(mine["id"])
        with suppress(OSError):
            if (_read(folder) or mine)["id"] == mine["id"]:
                folder.remove(_FILE)
