"""Prometheus metrics. The engine's are read when they are scraped."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict
from time import perf_counter

from prometheus_client import (
    CONTENT_TYPE_LATEST,
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
    generate_latest,
)
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector
from starlette.responses import Response

from headrace.engine import Engine
from headrace.server.allowance import Allowance
from headrace.server.run import Run

_RESPONSES = "headrace_http_responses"
_SECONDS = (0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 50, 100, 250, 500)


class _EngineCollector(Collector):
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def collect(self) -> Iterator[Metric]:
        status = self._engine.status()
        gauges = {
            "healthy": ("1 while the engine can take requests", status.problem is None),
            "context_tokens": ("Most tokens in one sequence", self._engine.context),
            "sequences_running": ("Sequences in the batch", status.running),
            "sequences_waiting": ("Sequences in the queue", status.waiting),
        }
        for name, (meaning, value) in gauges.items():
            yield GaugeMetricFamily(f"headrace_{name}", meaning, value=float(value))
        for name, usage in (("kv_pages", status.pages), ("state_slots", status.state_slots)):
            pool = GaugeMetricFamily(f"headrace_{name}", "Use of the pool", labels=["state"])
            pool.add_metric(["active"], usage.active)
            pool.add_metric(["cached"], usage.cached)
            pool.add_metric(["free"], usage.total - usage.active - usage.cached)
            yield pool
        for prefix, counts in (("", status.totals), ("expert_", status.counters)):
            for name, count in asdict(counts).items():
                meaning = f"{prefix}{name} since the start".replace("_", " ").capitalize()
                yield CounterMetricFamily(f"headrace_{prefix}{name}", meaning, value=count)


def response_counter(registry: CollectorRegistry) -> Counter:
    return Counter(_RESPONSES, "Responses sent", ["route", "status"], registry=registry)


class Metrics:
    def __init__(self, engine: Engine, allowance: Allowance) -> None:
        self.registry = CollectorRegistry()
        self.registry.register(_EngineCollector(engine))
        ProcessCollector(registry=self.registry)
        self.responses = response_counter(self.registry)
        held = Gauge("headrace_request_bytes", "Of --request-ram, in use", registry=self.registry)
        held.set_function(lambda: allowance.requests.used + allowance.replies.used)
        self._first_token = self._histogram("first_token", "From queueing to the first token")
        self._duration = self._histogram("request", "From queueing to the end of the reply")

    def observe(self, run: Run) -> None:
        if run.first_token_at is not None:
            self._first_token.observe(run.first_token_at - run.started)
        self._duration.observe(perf_counter() - run.started)

    def _histogram(self, name: str, meaning: str) -> Histogram:
        return Histogram(
            f"headrace_{name}_seconds", meaning, buckets=_SECONDS, registry=self.registry
        )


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
            if not family.name.startswith(_RESPONSES):  # this process has counted those
                for sample in family.samples:
                    sample.labels[label] = name
                families.add(family)
    return generate_latest(families)


def metrics_response(text: bytes) -> Response:
    return Response(text, headers={"Content-Type": CONTENT_TYPE_LATEST})
