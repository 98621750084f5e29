"""Where the GPU's misses come from: a pinned mapping of the files, or RAM slots over the disk."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from headrace.backends.placement import Placement
from headrace.errors import DeviceError
from headrace.experts.layout import least_slot_bytes
from headrace.experts.server import MAILBOX_BYTES, Lease, MailboxServer, Pinned
from headrace.experts.store import ExpertStore
from headrace.layers.ops import MoE
from headrace.sizes import MIB, format_size

if TYPE_CHECKING:
    from headrace.backends.cuda.runtime.driver import Device

MOST_ASSISTS = 2048  # MAX_ASSISTS in experts/mailbox.h
STEP_ASSISTS = 64
ASSIST_BYTES = 16 * MIB  # for a prompt's rows on their way to the CPU and back
BOUNCE_BYTES = 256 * MIB
PIECE_BYTES = 128 * MIB  # that are pinned at a time, under a limit


def assist_rows(moes: Sequence[MoE]) -> int:
    """The most of a layer's results that the CPU gives a prompt."""
    return max(STEP_ASSISTS, min(MOST_ASSISTS, ASSIST_BYTES // (6 * moes[0].width())))


class HostTier:
    """A thread on the host answers the GPU when experts may be on disk or the CPU takes a share."""

    def __init__(
        self,
        device: "Device",
        placement: Placement,
        slot_bytes: int,
        report: Callable[[str], None],
    ) -> None:
        self._device = device
        self._moes, self._step_rows = placement.moes, placement.capacity.step_rows
        self._layers = {moe.layer: moe.experts for moe in self._moes}
        self._owned = ExitStack()
        self._server: MailboxServer | None = None
        self._bounce: Pinned | None = None
        self.mailbox = self.inputs = self.outputs = 0
        self.assist_rows = assist_rows(self._moes)
        self.wave = 0  # the most experts that one request may fetch
        if not self._open_pinned(slot_bytes):
            self._open_partly_pinned(slot_bytes)
            pinned = format_size(sum(each.nbytes for each in self._pinned))
            report(
                f"The driver refused to pin the experts' {format_size(slot_bytes)} of RAM whole. "
                f"{pinned} is pinned, and experts in the rest take one more copy "
                "and are not fetched ahead of their use."
            )

    @property
    def serves_fetches(self) -> bool:
        return not self.store.mapped

    @property
    def demotes(self) -> bool:
        """Whether evicted experts go back to RAM, so that it need keep no copy of the GPU's."""
        return self.serves_fetches and not self._bounce

    def lease(self, reserve: int) -> Lease:
        assert self._server
        return self._server.lease(reserve)

    def device_addresses(self, layer: int) -> NDArray[np.int64]:
        """Every mapped expert's parts, as the GPU reaches them."""
        addresses = self.store.addresses(layer).astype(np.int64)
        starts, _, reached = np.array(self._pinned, np.int64).T
        regions = np.searchsorted(starts, addresses, side="right") - 1
        shifts: NDArray[np.int64] = reached - starts
        return addresses + shifts[regions]

    def serve(self, threads: int) -> None:
        """Start answering the GPU. With `threads`, the CPU can also compute experts."""
        self.mailbox = self._device.allocate_pinned(MAILBOX_BYTES).ctypes.data
        computer = None
        if threads:
            from headrace.backends.cpu.assist import ExpertAssistant

            assistant = ExpertAssistant(self._moes, threads)
            self._owned.callback(assistant.close)
            computer, width = assistant.capsule, self._moes[0].width()
            rows = max(self._step_rows, self.assist_rows)
            self.inputs = self._device.allocate_pinned(2 * rows * width).ctypes.data
            self.outputs = self._device.allocate_pinned(4 * self.assist_rows * width).ctypes.data
        self._server = MailboxServer(
            self.store,
            self.mailbox,
            self._pinned,
            bounce=self._bounce,
            computer=computer,
            inputs_address=self.inputs,
            outputs_address=self.outputs,
        )
        self._owned.callback(self._server.close)

    def wake(self) -> None:
        if self._server:
            self._server.wake()

    def rest(self) -> None:
        """Call once the GPU is idle."""
        if self._server:
            self._server.rest()

    def raise_failure(self) -> None:
        if self._server:
            self._server.raise_failure()

    def abandon(self) -> None:
        """Call once the GPU is idle after a time-out, so that no later request is blamed."""
        if self._server:
            self._server.abandon()

    def close(self) -> None:
        self._owned.close()

    def _open_pinned(self, slot_bytes: int) -> bool:
        with ExitStack() as opened:
            self.store = opened.enter_context(closing(ExpertStore(self._layers, slot_bytes)))
            self._pinned = list(self._pin(sorted(self.store.regions), opened))
            if len(self._pinned) < len(self.store.regions):
                return False
            if self.store.mapped:
                self.store.assume_resident()
            self.wave = self.store.wave
            self._owned.push(opened.pop_all())
        return True

    def _open_partly_pinned(self, slot_bytes: int) -> None:
        """RAM slots, of which those that the driver will not pin are read through a buffer."""
        at_once = self._step_rows * max(moe.top_k for moe in self._moes)
        one_expert = least_slot_bytes(self._layers, 1)
        wanted = max(min(BOUNCE_BYTES, slot_bytes // 8), least_slot_bytes(self._layers, at_once))
        experts = max(1, min(wanted, slot_bytes // 2) // one_expert)
        try:
            address = self._device.allocate_pinned(experts * one_expert).ctypes.data
        except DeviceError:
            raise DeviceError(
                "the driver refuses to pin any RAM for experts; raise --vram or use --device cpu"
            ) from None
        self._bounce = Pinned(address, experts * one_expert, address)
        self.store = ExpertStore(self._layers, slot_bytes - self._bounce.nbytes, may_map=False)
        self.wave = min(self.store.wave, experts)
        ((start, nbytes),) = self.store.regions
        pieces = [
            (start + at, min(PIECE_BYTES, nbytes - at)) for at in range(0, nbytes, PIECE_BYTES)
        ]
        with ExitStack() as opened:
            opened.callback(self.store.close)
            # Held meanwhile, so that the limit leaves room for the buffers that are pinned later.
            with ExitStack() as spare:
                list(self._pin(pieces[:1], spare))
                self._pinned = list(self._pin(pieces[1:], opened))
            self._owned.push(opened.pop_all())

    def _pin(self, regions: Iterable[tuple[int, int]], opened: ExitStack) -> Iterator[Pinned]:
        """Until the driver refuses."""
        for address, nbytes in regions:
            reached = self._device.pin(address, nbytes, read_only=self.store.mapped)
            if reached is None:
                return
            opened.callback(self._device.unpin, address)
            yield Pinned(address, nbytes, reached)
