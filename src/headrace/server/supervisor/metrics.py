"""The supervisor's Prometheus metrics, and its workers' with a label for the model."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from prometheus_client import CollectorRegistry, Counter, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector

from headrace.server.metrics import RESPONSES, response_counter
from headrace.server.supervisor.pool import Pool


class _Families(Collector):
    def __init__(self) -> None:
        self._by_name: dict[str, Metric] = {}

    def add(self, family: Metric) -> None:
        if (first := self._by_name.setdefault(family.name, family)) is not family:
            first.samples += family.samples

    def collect(self) -> Iterator[Metric]:
        return iter(self._by_name.values())


def merged(own: Iterable[Metric], scraped: Mapping[str, str], label: str) -> bytes:
    """`scraped` is the text of other processes' metrics, by the value that `label` gets."""
    families = _Families()
    for family in own:
        families.add(family)
    for name, text in scraped.items():
        for family in text_string_to_metric_families(text):
            if not family.name.startswith(RESPONSES):  # this process has counted those
                for sample in family.samples:
                    sample.labels[label] = name
                families.add(family)
    return generate_latest(families)


class Metrics:
    def __init__(self, names: Sequence[str], pool: Pool) -> None:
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
