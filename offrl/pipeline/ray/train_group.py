"""Ray Train's workers as one process group, which stays warm from one training stage to the next."""

import logging
import threading
import uuid
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

import ray
from ray.train import FailureConfig, RunConfig, ScalingConfig, TrainingFailedError
from ray.train.torch import TorchTrainer

from offrl.core.storage.folder import Folder, locate
from offrl.pipeline.ray.board import DONE, Board
from offrl.pipeline.ray.failures import DEATHS, first_cause
from offrl.pipeline.ray.rendezvous import BoundTorchConfig
from offrl.pipeline.ray.workers import WORK, WorkerSetup, train_worker
from offrl.pipeline.resources import Role
from offrl.training.worker_group import WorkerGroup

log = logging.getLogger(__name__)
_CLOSING_SECONDS = 90
"""Longer than Train waits for room."""


class TrainGroup:
    """One `fit`, on a thread of its own, whose workers take their work from a board."""

    def __init__(
        self, role: Role, setup: WorkerSetup, scratch: Folder, collective_seconds: int, selectors: list[Any] | None
    ) -> None:
        self.role = role
        self._board = Board.new()
        self._calls = 0
        self._is_working = False
        self._failure: Future[BaseException | None] = Future()
        resources = {"CPU": role.cpus, "GPU": role.gpus} if role.gpus else {"CPU": role.cpus}
        system, path = locate(scratch.uri)
        trainer = TorchTrainer(
            train_worker,
            train_loop_config={"role": role, "setup": setup, "board": self._board},
            torch_config=BoundTorchConfig(backend=setup.device.collective, timeout_s=collective_seconds),
            scaling_config=ScalingConfig(
                num_workers=role.workers,
                use_gpu=bool(role.gpus),
                resources_per_worker=resources,
                label_selector=selectors,
            ),
            run_config=RunConfig(
                name=uuid.uuid4().hex,  # under a name used before, Train would resume on its own
                storage_path=path,
                storage_filesystem=system,
                failure_config=FailureConfig(controller_failure_limit=0),  # or it would try to place them for ever
            ),
        )
        self._thread = threading.Thread(target=self._fit, args=(trainer, scratch), daemon=True)
        self._thread.start()

    def _fit(self, trainer: Any, scratch: Folder) -> None:
        failure = None
        try:
            trainer.fit()
        except Exception as error:
            failure = error
        with suppress(OSError):
            scratch.remove("")
        self._failure.set_result(failure)

    @property
    def has_ended(self) -> bool:
        return self._failure.done()

    def run(self, work: Callable[[WorkerGroup], None]) -> bool:
        """Runs `work` on every worker. False if they found no room."""
        self._is_working = True
        self._board.put((WORK, self._calls), [ray.put(work)])  # by reference, or the board would import transformers
        done = self._board.promise((DONE, self._calls))
        self._calls += 1
        while not self.has_ended:
            if ray.wait([done], timeout=0.2)[0]:
                with suppress(*DEATHS):  # a board that died takes the workers with it, which ends the fit
                    ray.get(done)
                    self._is_working = False
                    return True
                self._thread.join(1)
        error = self._failure.result()
        if not isinstance(error, (TrainingFailedError, *DEATHS)):
            raise error or RuntimeError("The training workers ended before their work.")
        faults = [*getattr(error, "worker_failures", {}).values()] or [getattr(error, "controller_failure", error)]
        if "WorkerGroupStartupTimeout" in f"{faults[0]!r}":
            return False
        raise first_cause(faults) from None

    def close(self) -> None:
        if self._is_working:
            log.info("Stopping the training workers, which can take %d seconds", _CLOSING_SECONDS)
            self._board.close()
        else:
            self._board.put((WORK, self._calls), [])
        self._thread.join(_CLOSING_SECONDS)
        self._board.close()
