"""Workers' log records and progress, carried to the driver."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from logging.handlers import QueueHandler
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

_POLL_SECONDS = 0.5


class _Mailbox:
    def __init__(self) -> None:
        self._records: list[logging.LogRecord] = []

    def put(self, record: logging.LogRecord) -> None:
        self._records.append(record)

    def take(self) -> list[logging.LogRecord]:
        records = self._records
        self._records = []
        return records


class _Forward(QueueHandler):
    def enqueue(self, record: logging.LogRecord) -> None:
        mailbox: Any = self.queue
        mailbox.put.remote(record)


def forward_logs(mailbox: Any) -> None:
    logger = logging.getLogger("offrl")
    logger.handlers = [_Forward(mailbox)]
    logger.propagate = False
    logger.setLevel(logging.INFO)
    logging.getLogger("offrl.core.progress").setLevel(logging.DEBUG)


def deliver(mailbox: Any) -> None:
    with suppress(ray.exceptions.RayError):  # a lost message must not end the job
        for record in ray.get(mailbox.take.remote(), timeout=10):
            logging.getLogger(record.name).handle(record)


@contextmanager
def relay() -> Iterator[Any]:
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    mailbox = ray.remote(num_cpus=0, max_restarts=-1, scheduling_strategy=here)(_Mailbox).remote()
    closed = threading.Event()

    def poll() -> None:
        last = False
        while not last:
            last = closed.wait(_POLL_SECONDS)
            deliver(mailbox)

    thread = threading.Thread(target=poll, daemon=True)
    thread.start()
    try:
        yield mailbox
    finally:
        closed.set()
        thread.join()
        ray.kill(mailbox)
