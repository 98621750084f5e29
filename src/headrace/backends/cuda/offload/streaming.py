"""Bringing in a long prompt's experts a layer ahead of it (streaming.cuh)."""

from collections.abc import Sequence
from dataclasses import dataclass

from headrace.backends.cuda.runtime.kernel import Arguments, CudaKernel, template
from headrace.backends.cuda.runtime.launcher import Launcher

# A few blocks fill the link and leave the GPU to a prompt.
FETCH_BLOCKS = 32
FETCH = CudaKernel("streaming.cuh", "FetchLayer")
DROP = CudaKernel("streaming.cuh", "DropUnchosen")


@dataclass(frozen=True)
class StreamedLayer:
    """`cache` and `fetching` are kernels' arguments. Neighbours have different lists of moves."""

    experts: int
    cache: Arguments
    fetching: Arguments


class LayerStream:
    def __init__(self, launcher: Launcher, layers: Sequence[StreamedLayer], link: object) -> None:
        self._launcher, self._device = launcher, launcher.device
        self._layers = layers
        self._link = link
        self._planned = self._device.new_event()
        self._arrived = [self._device.new_event() for _ in range(2)]
        self._arriving: list[int] = []
        self._running = 0

    def request(self, layer: int, clock: int) -> None:
        """Start on this layer, unless it is on its way, and then on the next."""
        self._running = layer
        if layer not in self._arriving:
            self.stop()
            self._admit(layer, clock)
        if layer + 1 not in self._arriving and layer + 1 < len(self._layers):
            self._admit(layer + 1, clock)

    def drop_unchosen(self, layer: int, chosen: int, count: int) -> None:
        """Spare the link all but the `count` experts at `chosen`, a whole prompt's choices."""
        arguments = {"cache": self._layers[layer].cache, "chosen": chosen, "count": count}
        self._launcher.launch("drop unchosen experts", DROP, (1, 1, 1), arguments)

    def await_layer(self, layer: int) -> None:
        self._device.follow(self._arrived[layer % 2])

    def stop(self) -> None:
        """Call before anything else evicts: no slot may change hands while it is being filled."""
        for layer in self._arriving:
            self.await_layer(layer)
        self._arriving = []

    def end_prompt(self) -> None:
        """The last layer's experts seldom run in a prompt, since nobody reads their output."""
        if self._running + 1 in self._arriving:
            self.drop_unchosen(self._running + 1, 0, 0)
        self.stop()

    def _admit(self, layer: int, clock: int) -> None:
        streamed = self._layers[layer]
        admit = CudaKernel("streaming.cuh", template("AdmitLayer", streamed.experts))
        arguments = {"cache": streamed.cache, "kept_layer": self._running, "clock": clock}
        self._launcher.launch("admit layer", admit, (1, 1, 1), arguments)
        self._device.record(self._planned)
        self._device.follow(self._planned, self._link)
        self._launcher.launch(
            "transfer: a layer", FETCH, (FETCH_BLOCKS, 1, 1), streamed.fetching, stream=self._link
        )
        self._device.record(self._arrived[layer % 2], self._link)
        self._arriving = [*self._arriving[-1:], layer]
