"""Where the GPU's misses come from: a pinned mapping of the files, or RAM slots over the disk."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from headrace.errors import DeviceError
from headrace.experts.layout import least_slot_bytes
from headrace.experts.server import MAILBOX_BYTES, MailboxServer
from headrace.experts.store import ExpertStore
from headrace.layers.ops import MoE

if TYPE_CHECKING:
    from headrace.backends.cuda.runtime.driver import Device

MOST_ASSISTS = 64  # MAX_ASSISTS in experts/mailbox.h
RING_BYTES = 256 << 20


class HostTier:
    """A thread on the host answers the GPU when experts may be on disk or the CPU takes a share."""

    def __init__(
        self,
        device: "Device",
        moes: Sequence[MoE],
        slot_bytes: int,
        report: Callable[[str], None],
    ) -> None:
        self._device = device
        self._moes = moes
        self._layers = {moe.layer: moe.experts for moe in moes}
        self._owned = ExitStack()
        self._server: MailboxServer | None = None
        self.mailbox = self.inputs = self.outputs = 0
        if self._open(slot_bytes, direct=True, may_map=True):
            return
        report(
            "The driver refused to pin the experts' RAM, so they pass through a small buffer, "
            "which is slower"
        )
        least = least_slot_bytes(self._layers, max(moe.top_k for moe in moes))
        ring = min(slot_bytes, max(least, RING_BYTES))
        if not self._open(ring, direct=False, may_map=False):
            raise DeviceError("the driver refuses to pin any RAM; raise --vram or use --device cpu")

    @property
    def serves_fetches(self) -> bool:
        return not self.store.mapped

    @property
    def host_to_device(self) -> int:
        """What turns the address of a RAM slot into the GPU's address for it."""
        return int(self._shifts[0])

    def device_addresses(self, layer: int) -> NDArray[np.int64]:
        """Every mapped expert's parts, as the GPU reaches them."""
        addresses = self.store.addresses(layer).astype(np.int64)
        regions = np.searchsorted(self._starts, addresses, side="right") - 1
        return addresses + self._shifts[regions]

    def serve(self, step_rows: int, threads: int) -> None:
        """Start answering the GPU. With `threads`, the CPU can also compute experts."""
        self.mailbox = self._device.allocate_pinned(MAILBOX_BYTES).ctypes.data
        computer = None
        if threads:
            from headrace.backends.cpu.assist import ExpertAssistant

            assistant = ExpertAssistant(self._moes, threads)
            self._owned.callback(assistant.close)
            computer, width = assistant.capsule, self._moes[0].width()
            self.inputs = self._device.allocate_pinned(2 * step_rows * width).ctypes.data
            self.outputs = self._device.allocate_pinned(4 * MOST_ASSISTS * width).ctypes.data
        self._server = MailboxServer(
            self.store,
            self.mailbox,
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

    def close(self) -> None:
        self._owned.close()

    def _open(self, slot_bytes: int, *, direct: bool, may_map: bool) -> bool:
        with ExitStack() as opened:
            self.store = ExpertStore(self._layers, slot_bytes, direct=direct, may_map=may_map)
            opened.callback(self.store.close)
            regions, shifts = sorted(self.store.regions), []
            for address, nbytes in regions:
                reached = self._device.pin(address, nbytes, read_only=self.store.mapped)
                if reached is None:
                    return False
                opened.callback(self._device.unpin, address)
                shifts.append(reached - address)
            if self.store.mapped:
                self.store.assume_resident()
            assert self.store.mapped or len(set(shifts)) == 1
            self._starts = np.array([address for address, _ in regions], np.int64)
            self._shifts = np.array(shifts, np.int64)
            self._owned.push(opened.pop_all())
        return True
