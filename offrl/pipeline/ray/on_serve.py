"""An HTTP app as replicas on Ray Serve."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from ray import serve
from ray.serve.config import BackpressureConfig, RequestRouterConfig

from offrl.core.errors import UserError

_ROUTER = "ray.serve.experimental.consistent_hash_router.ConsistentHashRouter"
"""It sends requests with one X-Session-Id to one replica, for as long as that replica lives."""
_NO_FALLBACK = {"num_fallback_replicas": 0}
"""Otherwise a replica that is slow to answer a probe would lose a turn's feedback to one that lacks its lists."""
_APPLICATION = "offrl"

Opener = Callable[[ExitStack], tuple[Any, Callable[[], bool]]]
"""In a replica: gives its ASGI app, and a function that says whether it still works."""


class _Replica:
    def __init__(self, opener: Opener) -> None:
        self._app, self._is_alive = opener(ExitStack())

    def __serve_build_asgi_app__(self) -> Any:
        return self._app

    def check_health(self) -> None:
        if not self._is_alive():
            raise RuntimeError("The model has stopped.")


def application(opener: Opener, replicas: int, cpus: float, gpus: float, capacity: int) -> Any:
    """Builds the deployment. An update replaces a few replicas at a time, after their open requests."""
    deployment = serve.deployment(
        serve.ingress()(_Replica),
        name="suggest",
        num_replicas=replicas,
        ray_actor_options={"num_cpus": cpus, "num_gpus": gpus},
        max_ongoing_requests=capacity,
        max_queued_requests=replicas * capacity,
        backpressure_config=BackpressureConfig(status_code=429, retry_after_s=1),
        health_check_period_s=2,
        request_router_config=RequestRouterConfig(request_router_class=_ROUTER, request_router_kwargs=_NO_FALLBACK),
        logging_config={"enable_access_log": False},
    )
    return deployment.bind(opener)


@contextmanager
def listening(host: str, port: int) -> Iterator[None]:
    try:
        serve.start(http_options={"host": host, "port": port})
    except Exception as error:
        raise UserError(f"Cannot listen on {host}:{port}: {str(error).splitlines()[-1]}") from error
    try:
        yield
    finally:
        serve.shutdown()


def deploy(built: Any) -> None:
    """Deploys the application, and waits until every replica runs it."""
    try:
        serve.run(built, name=_APPLICATION)
    except RuntimeError as error:
        raise UserError(f"The replicas did not start: {str(error).strip().splitlines()[-1]}") from error
