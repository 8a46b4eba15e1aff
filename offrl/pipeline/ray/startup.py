"""An embedded Ray that listens on loopback only, needs a token, and contacts nothing."""

import logging
import os
import secrets
import signal
import sys
import tempfile
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import psutil

from offrl.core.environment import WORKER_HOOK, environment
from offrl.core.errors import UserError

log = logging.getLogger(__name__)
_TOKEN = secrets.token_hex(32)
"""One for the process, because Ray keeps the first token that it reads."""
_STORE_BYTES = 1 << 30
SUBMISSION = "OFFRL_SUBMISSION"
"""The variable in which `offrl submit` tells the driver about its client."""
ACCEPTED = "The cluster can run this job"
_JOB_SETTINGS = {
    "RAY_DISABLE_FAILURE_SIGNAL_HANDLER": "1",
    "RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": "60",
    # Ray Data would have the autoscaler double a busy cluster, beyond compute.gpus, for pools that cannot grow.
    "RAY_DATA_DEFAULT_CLUSTER_SCALING_UP_CPU_UTIL_THRESHOLD": "100",
    "RAY_DATA_DEFAULT_CLUSTER_SCALING_UP_GPU_UTIL_THRESHOLD": "100",
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5",
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
    "RAY_TRAIN_METRICS_ENABLED": "0",
}


def job_settings(verbose: bool) -> dict[str, str]:
    """Variables for a driver to set, less those that the user has."""
    quiet = {} if verbose else {"RAY_BACKEND_LOG_LEVEL": "fatal"}  # Ray Data trips a harmless error
    return {name: value for name, value in (_JOB_SETTINGS | quiet).items() if name not in os.environ}


def logging_options(verbose: bool) -> dict[str, Any]:
    return {"log_to_driver": verbose, "logging_level": logging.INFO if verbose else logging.ERROR}


def require_training_extra(names: Sequence[str] = ("ray", "deepspeed", "tensorboard")) -> None:
    if missing := [name for name in names if find_spec(name) is None]:
        raise UserError(f"Running a job needs {' and '.join(missing)}. Run: pip install 'offrl[train]'")


def is_connected() -> bool:
    return "ray" in sys.modules and sys.modules["ray"].is_initialized()


def is_submitted() -> bool:
    """Whether this is the entry point of a Ray job, and has yet to join its cluster."""
    return "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ and not is_connected()


def announce_accepted() -> None:
    """Logs the line that a detaching client waits for."""
    if SUBMISSION in os.environ:
        log.info(ACCEPTED)


@contextmanager
def keeping_handler(number: signal.Signals) -> Iterator[None]:
    """Restores a signal's handler afterwards, since Ray installs one that exits at once."""
    handler = signal.getsignal(number)
    try:
        yield
    finally:
        if threading.current_thread() is threading.main_thread():
            signal.signal(number, handler)


def _descendants(parents: set[psutil.Process]) -> list[psutil.Process]:
    found = []
    for parent in parents:
        with suppress(psutil.NoSuchProcess):
            found += parent.children(recursive=True)
    return found


@contextmanager
def embedded(cores: int, gpus: int, verbose: bool = False) -> Iterator[None]:
    if is_connected():
        yield
        return
    settings = {
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # selects the loopback address
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": _TOKEN,
        "RAY_worker_niceness": "0",
        # Spare workers and figures for a dashboard that is off would take time from the few cores here.
        "RAY_enable_worker_prestart": "0",
        "RAY_prestart_worker_first_driver": "0",
        "RAY_enable_metrics_collection": "0",
        "RAY_task_events_report_interval_ms": "0",
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        "VLLM_HOST_IP": "127.0.0.1",
    }
    # Ray would refuse a rehearsal's supposed GPUs where the real ones are hidden. Its workers hide them again.
    unhidden = {"CUDA_VISIBLE_DEVICES": None} if gpus and not os.environ.get("CUDA_VISIBLE_DEVICES") else {}
    log.info("Starting Ray")
    with (
        environment({**job_settings(verbose), **settings, **unhidden}),
        tempfile.TemporaryDirectory(prefix="offrl-") as home,
        ExitStack() as stack,
    ):
        import ray

        from offrl.pipeline.ray.ray_internals import on_loopback

        stack.enter_context(on_loopback())
        # Unless its home holds this file, Ray's head asks the cloud metadata addresses which cloud it is on.
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        for_workers = {"env_vars": {"HOME": str(Path.home())}, **WORKER_HOOK}
        earlier = set(psutil.Process().children())
        daemons = set[psutil.Process]()
        try:
            with environment({"HOME": home}), keeping_handler(signal.SIGTERM):
                ray.init(
                    address="local",
                    num_cpus=2 * max(cores, gpus) + 2,  # a warm pool idles beside the learners, and Ray needs some too
                    num_gpus=gpus,
                    resources={"cores": cores},
                    object_store_memory=None if gpus else _STORE_BYTES,
                    include_dashboard=False,
                    runtime_env=for_workers,
                    **logging_options(verbose),
                )
            daemons = set(psutil.Process().children()) - earlier
            yield
        finally:
            workers = _descendants(daemons)
            ray.shutdown()
            # Ray forgets a worker that has begun to exit, and Train's controller sometimes hangs there.
            for worker in workers:
                with suppress(psutil.NoSuchProcess):
                    worker.kill()
