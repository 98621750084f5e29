"""The flag that a kernel raises when it gives up waiting (fetching.cuh, finders.cuh)."""

import numpy as np

from headrace.backends.cuda.runtime.arena import Ledger
from headrace.backends.cuda.runtime.kernel import Arguments
from headrace.errors import InferenceError

PATIENCE_SECONDS = 120.0  # a host that has not answered by then never will


class Watchdog:
    """The flag is in pinned memory, so reading it after every step costs no call to the driver."""

    def __init__(self, arena: Ledger) -> None:
        self._flag = arena.pinned(4).view(np.uint32)
        self.address: int = self._flag.ctypes.data
        self._patience = PATIENCE_SECONDS

    def arguments(self) -> Arguments:
        """The kernels' `Watchdog`."""
        return {"timed_out": self.address, "patience_nanoseconds": int(self._patience * 1e9)}

    def take_time_out(self) -> InferenceError | None:
        """Lowers the flag. Call once the GPU is idle."""
        if not self._flag[0]:
            return None
        self._flag[0] = 0
        return InferenceError(
            f"the GPU gave up waiting for experts, which may take {self._patience:g} s; "
            "check the disk that holds the model"
        )
