"""A cluster's Ray Jobs API, from outside it."""

import asyncio
import logging
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

import aiohttp
from ray.exceptions import AuthenticationError
from ray.job_submission import JobSubmissionClient

from offrl.core.environment import environment, for_runtime_env
from offrl.core.errors import UserError
from offrl.core.storage.folder import WEB
from offrl.pipeline.ray.waiting import Wait

log = logging.getLogger(__name__)
_RECONNECTS = 12
_PAUSE_SECONDS = 5
_STOP_MINUTES = 5


@dataclass(frozen=True)
class Submitted:
    """A job as the cluster reports it."""

    id: str
    status: str
    started: str
    out: str
    ended: bool
    exit_status: int
    cause: str | None
    """Ray's reason for a failure that the job's own log cannot hold, such as one before the driver started."""

    @classmethod
    def of(cls, details: Any) -> "Submitted":
        status = details.status.value.lower()
        code = details.driver_exit_code or 1
        exit_status = {"succeeded": 0, "stopped": 130}.get(status, code if code > 0 else 128 - code)
        started = f"{datetime.fromtimestamp((details.start_time or 0) / 1000):%Y-%m-%d %H:%M}"
        out = (details.metadata or {}).get("out", "")
        cause = None
        if status == "failed" and details.driver_exit_code not in (1, 2):  # those two come with offrl's own message
            cause = (details.message or "Ray gives no reason").split("last available logs")[0].strip(" ,\n")
        return cls(details.submission_id, status, started, out, details.status.is_terminal(), exit_status, cause)


def _token() -> str:
    """Reads the token from where Ray's own tools look. A cluster without tokens refuses requests that carry one."""
    if os.environ.get("RAY_AUTH_MODE") == "disabled":
        return ""
    path = Path(os.environ.get("RAY_AUTH_TOKEN_PATH") or "~/.ray/auth_token").expanduser()
    return (os.environ.get("RAY_AUTH_TOKEN") or (path.read_text() if path.is_file() else "")).strip()


class JobsApi:
    """A client of Ray's Jobs API."""

    def __init__(self, address: str) -> None:
        if not address.startswith(WEB):
            raise UserError(f"--address must be the cluster's dashboard, such as http://head:8265, not {address}.")
        self._address = address
        token = _token()
        for name in ("ray", "ray.dashboard.modules.dashboard_sdk", "ray.dashboard.modules.job.sdk"):
            logging.getLogger(name).setLevel(logging.ERROR)
        # Ray would let these variables win over the address that was asked for.
        with self._explained(), environment({"RAY_ADDRESS": None, "RAY_API_SERVER_ADDRESS": None}):
            self._client = JobSubmissionClient(address, headers={"Authorization": f"Bearer {token}"} if token else None)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except AuthenticationError as error:
            if _token() and "Forbidden" not in str(error):  # a wrong token gets 403, and an unwanted one 401
                raise UserError(f"{self._address} does not use tokens. Set RAY_AUTH_MODE=disabled.") from error
            fault = "refused the token" if _token() else "needs a token"
            raise UserError(f"{self._address} {fault}. Set RAY_AUTH_TOKEN to the cluster's.") from error
        except (OSError, KeyError) as error:
            raise UserError(f"No Ray dashboard answers at {self._address}.") from error
        except RuntimeError as error:
            raise UserError(f"{self._address}: {str(error).strip().splitlines()[-1]}") from error

    def submit(
        self, name: str, command: str, files: Path | None, variables: dict[str, str], out: str, gpus: int = 0
    ) -> None:
        with self._explained():
            self._client.submit_job(
                submission_id=name,
                entrypoint=command,
                runtime_env={"env_vars": for_runtime_env(variables)} | ({"working_dir": str(files)} if files else {}),
                metadata={"out": out},
                entrypoint_num_gpus=gpus or None,
            )

    def job(self, name: str) -> Submitted:
        with self._explained():
            return Submitted.of(self._client.get_job_info(name))

    def jobs(self) -> list[Submitted]:
        with self._explained():
            found = sorted(self._client.list_jobs(), key=lambda each: each.start_time or 0)
        return [Submitted.of(each) for each in found if "out" in (each.metadata or {})]

    def logs(self, name: str) -> str:
        with self._explained():
            return str(self._client.get_job_logs(name))

    def stop(self, name: str) -> Submitted:
        with self._explained():
            self._client.stop_job(name)
        wait = Wait(f"{name} to stop", _STOP_MINUTES, "See the cluster's dashboard.")
        while not (job := self.job(name)).ended:
            wait.check()
            time.sleep(0.5)
        return job

    def follow(self, name: str, show: Callable[[str], bool]) -> Submitted:
        """Gives `show` each line once, until the job ends or `show` returns False. A dropped link is made again."""
        shown = 0

        def more(lines: list[str]) -> bool:
            nonlocal shown
            for line in lines[shown:]:
                shown += 1
                if not show(line):
                    return False
            return True

        async def tail() -> bool:
            lines = list[str]()
            partial = ""
            async for chunk in self._client.tail_job_logs(name):
                *whole, partial = (partial + chunk).split("\n")
                lines += whole
                if not more(lines):
                    return False
            return True

        if self.job(name).status == "pending":
            log.info("Waiting for Ray to start the job's driver; it gives up after 15 minutes by default")
        failures = 0
        while True:
            before = shown
            try:
                if not asyncio.run(tail()):
                    return self.job(name)
                job = self.job(name)
                if job.ended:
                    more(self.logs(name).removesuffix("\n").split("\n"))  # the stream may close before the last lines
                    return job
            except (aiohttp.ClientError, OSError, RuntimeError, UserError) as error:
                failures = failures + 1 if shown == before else 1
                if failures > _RECONNECTS:
                    raise UserError(f"Lost the link to {self._address}. {name} may still be running.") from error
                time.sleep(_PAUSE_SECONDS)
