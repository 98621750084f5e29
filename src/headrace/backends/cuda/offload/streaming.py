"""Bringing in a long prompt's experts a layer ahead of it (streaming.cuh)."""

from typing import TYPE_CHECKING

import numpy as np

from headrace.backends.cuda.offload.residency import MOVE, MOVES_HEADER_BYTES, moves_bytes
from headrace.backends.cuda.runtime.kernel import CudaKernel, template
from headrace.backends.cuda.runtime.launcher import Launcher
from headrace.experts.server import Lease

if TYPE_CHECKING:
    from headrace.backends.cuda.offload.expert_slots import ExpertSlots
    from headrace.backends.cuda.offload.host_tier import HostTier

# Enough warps to fill the link, in few blocks: a prompt's largest kernels cannot share a
# multiprocessor with one.
FETCH_BLOCKS, FETCH_WARPS = 8, 16
DROP = CudaKernel("streaming.cuh", "DropUnchosen")


class LayerStream:
    """Neighbouring layers take turns with two events, lists of moves and leases.

    Of a layer that RAM holds in part, that part is streamed. The disk reads the rest ahead, and
    what the prompt chooses of it is fetched as any miss is.
    """

    def __init__(
        self, launcher: Launcher, slots: "ExpertSlots", host: "HostTier", link: object
    ) -> None:
        self._launcher, self._device = launcher, launcher.device
        self._slots, self._host, self._moes = slots, host, slots.moes
        self._link = link
        self._fetch = CudaKernel(
            "streaming.cuh", template("FetchLayer", FETCH_WARPS, host.serves_fetches)
        )
        self._planned = self._device.new_event()
        self._arrived = [self._device.new_event() for _ in range(2)]
        self._leases: dict[int, Lease] = {}
        self._arriving: list[int] = []
        self._running = 0

    def request(self, layer: int, clock: int) -> None:
        """Start on this layer, unless it is on its way, and then on the next."""
        self._running = layer
        if layer not in self._arriving:
            self.stop()
            self._admit(layer, clock)
        if layer + 1 not in self._arriving and layer + 1 < len(self._moes):
            self._admit(layer + 1, clock)

    @property
    def multiprocessors(self) -> int:
        """That it may be using."""
        return FETCH_BLOCKS if self._arriving else 0

    def drop_unchosen(self, layer: int, chosen: int, count: int) -> None:
        """Spare the link all but the `count` experts at `chosen`, a whole prompt's choices."""
        cache = self._slots.arguments(layer, self._moves(layer))
        arguments = {"cache": cache, "chosen": chosen, "count": count}
        self._launcher.launch("drop unchosen experts", DROP, (1, 1, 1), arguments)

    def await_layer(self, layer: int) -> None:
        self._device.follow(self._arrived[layer % 2])

    def stop(self) -> None:
        """Call before anything else evicts: no slot may change hands while it is being filled."""
        for layer in self._arriving:
            self.await_layer(layer)
            self._end_lease(layer)
        self._arriving = []

    def end_prompt(self) -> None:
        """The last layer's experts seldom run in a prompt, since nobody reads their output."""
        if (unused := self._running + 1) in self._arriving:
            self.drop_unchosen(unused, 0, 0)
            self._host.store.prefetch(self._moes[unused].layer, np.empty(0, np.int32))
        self.stop()

    def _moves(self, layer: int) -> int:
        return self._slots.tables.layer_moves[layer % 2]

    def _admit(self, layer: int, clock: int) -> None:
        slots, moves, cut = self._slots, self._moves(layer), self._slots.cuts[layer]
        is_leased = self._host.serves_fetches and not self._launcher.rehearsing
        if is_leased:
            self._hold(layer)
        admit = CudaKernel("streaming.cuh", template("AdmitLayer", len(self._moes[layer].experts)))
        arguments = {
            "cache": slots.arguments(layer, moves),
            "kept_layer": self._running,
            "clock": clock,
            "sources": cut["sources"],
            "parts": cut["part_count"],
        }
        self._launcher.launch("admit layer", admit, (1, 1, 1), arguments)
        if is_leased:
            self._demote_and_read_ahead(layer)
        self._device.record(self._planned)
        self._device.follow(self._planned, self._link)
        arguments = {"moves": moves, "link": slots.link_arguments(), "cut": cut}
        self._launcher.launch(
            "transfer: a layer", self._fetch, (FETCH_BLOCKS, 1, 1), arguments, stream=self._link
        )
        self._device.record(self._arrived[layer % 2], self._link)
        self._arriving = [*self._arriving[-1:], layer]

    def _hold(self, layer: int) -> None:
        self._end_lease(layer)
        lease = self._leases[layer % 2] = self._host.lease(reserve=self._slots.wave)
        moe, cut = self._moes[layer], self._slots.cuts[layer]
        found = np.array([lease.hold(moe.layer, expert) for expert in range(len(moe.experts))])
        self._device.upload(cut["sources"], found[:, : cut["part_count"]].astype(np.int64))

    def _demote_and_read_ahead(self, layer: int) -> None:
        slots, lease, address = self._slots, self._leases[layer % 2], self._moves(layer)
        residency = slots.tell_host()
        table = self._device.download(address, moves_bytes(slots.experts))
        moves = table[MOVES_HEADER_BYTES:].view(MOVE)[: table.view(np.int32)[0]]
        for move in moves:
            if move["evicted"] >= 0:
                index, expert = divmod(int(move["evicted"]), slots.experts)
                demotion = lease.demote(self._moes[index].layer, expert)
                move["demoted_to"], move["demoted_bytes"] = demotion
        self._device.upload(address, table)
        likeliest = np.argsort(-residency.counts[layer]).astype(np.int32)
        lacking = likeliest[~residency.on_gpu[layer][likeliest]]
        self._host.store.prefetch(self._moes[layer].layer, lacking)

    def _end_lease(self, layer: int) -> None:
        if lease := self._leases.pop(layer % 2, None):
            self._device.await_event(self._arrived[layer % 2])
            lease.end()
