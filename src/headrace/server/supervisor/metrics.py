"""The supervisor's Prometheus metrics, and its workers' with a label for the model."""

from collections.abc import Mapping, Sequence

from prometheus_client import CollectorRegistry, Counter, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from headrace.server.metrics import merged, response_counter
from headrace.server.supervisor.pool import ModelPool


class Metrics:
    def __init__(self, names: Sequence[str], pool: ModelPool) -> None:
        self._names, self._pool = names, pool
        self._registry = CollectorRegistry()
        ProcessCollector(registry=self._registry)
        self.responses: Counter = response_counter(self._registry)

    def merged(self, scraped: Mapping[str, str]) -> bytes:
        """`scraped` is the text of each loaded model's own metrics."""
        return merged([*self._registry.collect(), *self._of_models()], scraped, "model")

    def _of_models(self) -> list[Metric]:
        pool, labels = self._pool, ["model"]
        loaded = GaugeMetricFamily("headrace_model_loaded", "1 while in memory", labels=labels)
        loads = CounterMetricFamily("headrace_model_loads", "Attempts to load", labels=labels)
        failures = CounterMetricFamily(
            "headrace_model_failures", "Crashes, and loads that failed", labels=labels
        )
        for name in self._names:
            loaded.add_metric([name], pool.loaded(name) is not None)
            loads.add_metric([name], pool.loads[name])
            failures.add_metric([name], pool.failures[name])
        return [loaded, loads, failures]
