"""A process's environment: changing variables for a while, carrying them to a cluster, and a worker's first steps."""

import base64
import gc
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

ENCODED = "OFFRL_ENCODED_VARIABLES"


def _assign(values: Mapping[str, str | None]) -> None:
    for name, value in values.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


@contextmanager
def environment(changes: Mapping[str, str | None]) -> Iterator[None]:
    """Sets variables for a while. None unsets one."""
    before = {name: os.environ.get(name) for name in changes}
    _assign(changes)
    try:
        yield
    finally:
        _assign(before)


def for_runtime_env(variables: Mapping[str, str]) -> dict[str, str]:
    """Ray expands `$NAME` in a value and has no escape for it, so such values travel encoded."""
    plain = {name: value for name, value in variables.items() if "$" not in value}
    rest = {name: value for name, value in variables.items() if "$" in value}
    if rest:
        plain[ENCODED] = base64.b64encode(json.dumps(rest).encode()).decode()
    return plain


def restore_encoded() -> None:
    """Runs in the driver, and in every worker as it starts."""
    if ENCODED in os.environ:
        os.environ.update(json.loads(base64.b64decode(os.environ[ENCODED])))


def collect_seldom() -> None:
    """Importing torch and transformers makes a million objects, and takes nearly twice as long if each is walked."""
    gc.set_threshold(100_000)


def prepare_worker_process() -> None:
    """Ray calls it in every worker, before any import."""
    collect_seldom()
    restore_encoded()


WORKER_HOOK = {"worker_process_setup_hook": f"{__name__}.{prepare_worker_process.__name__}"}
