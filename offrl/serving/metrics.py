"""The server's Prometheus metrics. None holds any chat text."""

from collections.abc import Iterator
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from offrl.serving.batcher import Batcher

_ROUTES = ("/suggest", "/complete", "/feedback", "/v1/chat/completions")


class Metrics:
    """The server's Prometheus metrics."""

    def __init__(self, batcher: Batcher) -> None:
        self._batcher = batcher
        self.registry = CollectorRegistry()
        self._requests = Counter("offrl_requests", "Requests.", ["route", "status"], registry=self.registry)
        self.feedback = Counter("offrl_feedback", "Turns with feedback.", ["outcome"], registry=self.registry)
        self.latency = Histogram("offrl_suggest_seconds", "Time to suggest.", registry=self.registry)
        self.without_lists = Counter(
            "offrl_feedback_without_lists", "Turns whose lists this server had not kept.", registry=self.registry
        )
        self.drawn_lists = 0
        self.clicks_given_up = 0.0
        ProcessCollector(registry=self.registry)
        self.registry.register(self)

    def count(self, path: str, status: int) -> None:
        self._requests.labels(path if path in _ROUTES else "other", status).inc()

    def explored(self, expected_loss: float) -> None:
        self.drawn_lists += 1
        self.clicks_given_up += expected_loss

    def collect(self) -> Iterator[Any]:
        batcher = self._batcher
        caches = [model.cache for model in self._batcher.models.values()]
        yield CounterMetricFamily("offrl_passes", "Passes of a model.", batcher.passes)
        yield CounterMetricFamily("offrl_batched_requests", "Requests, summed over passes.", batcher.batched)
        yield CounterMetricFamily("offrl_cached_tokens", "Prompt tokens reused.", sum(c.reused for c in caches))
        yield CounterMetricFamily("offrl_read_tokens", "Prompt tokens computed.", sum(c.read for c in caches))
        yield CounterMetricFamily("offrl_drawn_lists", "Lists drawn by --explore.", self.drawn_lists)
        yield GaugeMetricFamily("offrl_clicks_given_up", "By those, as the model expects.", self.clicks_given_up)
        yield GaugeMetricFamily("offrl_cache_bytes", "Keys and values kept.", sum(c.bytes for c in caches))
