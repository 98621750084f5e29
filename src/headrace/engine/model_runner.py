"""A model laid over its backends: the host runs the first layers, and a GPU the rest."""

from collections.abc import Iterable, Sequence
from typing import Protocol

from headrace.arrays import Bytes, Floats
from headrace.backends.blocks import Attention, GatedDeltaNet, Mixer
from headrace.backends.placement import Capacity
from headrace.backends.protocol import Backend, Batch, HostBackend, Span, Step
from headrace.backends.sampling import SamplingMetadata
from headrace.experts.counters import TierCounters
from headrace.models.decoder import Layer, Model


class Tiers(Protocol):
    """Whatever holds some layers' experts."""

    def counters(self) -> TierCounters: ...

    def residency(self) -> dict[int, Bytes]: ...


def remember(backend: Backend, mixer: Mixer, batch: Batch) -> None:
    """All that later tokens need of a layer whose output nobody reads: its KV or its state."""
    projected = backend.project(batch, mixer.inputs)
    if isinstance(mixer, Attention):
        backend.attend(batch, mixer, projected)
    else:
        backend.delta_rule(batch, mixer, projected)


class Stage:
    """Consecutive layers on one backend. Calling it runs them."""

    def __init__(self, backend: Backend, layers: Sequence[Layer]) -> None:
        self.backend = backend
        self.layers = tuple(layers)

    def __call__(self, batch: Batch) -> None:
        for layer in self.layers:
            layer.forward(self.backend, batch)


class ModelRunner:
    """With a `gpu`, the host runs the first `host_layers` layers."""

    def __init__(
        self,
        model: Model,
        capacity: Capacity,
        host: HostBackend,
        gpu: Backend | None = None,
        *,
        host_layers: int = 0,
        tiers: Iterable[Tiers] = (),
    ) -> None:
        self.model = model
        self.capacity = capacity
        self.host = host
        self.gpu = gpu
        if gpu is None:
            self.stages: tuple[Stage, ...] = (Stage(host, model.layers),)
        else:
            rest = Stage(gpu, model.layers[host_layers:])
            self.stages = (
                (Stage(host, model.layers[:host_layers]), rest) if host_layers else (rest,)
            )
        self.last = self.stages[-1]
        self._tiers = tuple(tiers)
        self._recurrences = [
            (stage.backend, layer.mixer)
            for stage in self.stages
            for layer in stage.layers
            if isinstance(layer.mixer, GatedDeltaNet)
        ]

    @property
    def recurrent(self) -> bool:
        return bool(self._recurrences)

    def embed(self, tokens: Sequence[int]) -> Floats:
        return self.host.embed(self.model.embedding, tokens)

    def start_step(
        self, spans: Sequence[Span], tokens: Sequence[int], draws: Sequence[SamplingMetadata]
    ) -> Step:
        hidden = self.embed(tokens)
        for stage in self.stages[:-1]:
            batch = stage.backend.batch(spans, hidden)
            stage(batch)
            hidden = stage.backend.read_hidden(batch)
        return self.last.backend.start_step(spans, hidden, self.last, self.model.head, draws)

    def copy_state(self, source: int, target: int) -> None:
        if source != target:
            for backend, block in self._recurrences:
                backend.copy_state(block, source, target)

    def copy_page(self, source: int, target: int) -> None:
        if source != target:
            for stage in self.stages:
                stage.backend.copy_page(source, target)

    def counters(self) -> TierCounters:
        return sum((tiers.counters() for tiers in self._tiers), TierCounters())

    def residency(self) -> dict[int, Bytes]:
        return {layer: row for tiers in self._tiers for layer, row in tiers.residency().items()}
