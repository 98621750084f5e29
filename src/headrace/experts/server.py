"""The host's end of mailbox.h: a native thread that answers a running GPU graph."""

from collections.abc import Sequence
from typing import NamedTuple

from headrace.experts import _store
from headrace.experts.store import ExpertStore

MAILBOX_BYTES = _store.MAILBOX_BYTES
Lease = _store.Lease


class Pinned(NamedTuple):
    """Host memory that a GPU can read, at an address of its own."""

    host: int
    nbytes: int
    device: int


class MailboxServer:
    """Serves the zeroed, 64-byte aligned mailbox at `mailbox_address` from `store`.

    What lies outside the `pinned` ranges is copied to `bounce`, which must hold one request.
    `computer` is a "headrace.ExpertComputer" capsule, which applies assists to the rows at
    `inputs_address` and `outputs_address`. Each assist adds one to its expert's use count.
    Close the server before the store, and before any of that memory is freed.
    """

    def __init__(
        self,
        store: ExpertStore,
        mailbox_address: int,
        pinned: Sequence[Pinned],
        *,
        bounce: Pinned | None = None,
        computer: object | None = None,
        inputs_address: int = 0,
        outputs_address: int = 0,
    ) -> None:
        self._native = _store.MailboxServer(
            store.native,
            mailbox_address,
            computer,
            inputs_address,
            outputs_address,
            sorted(pinned),
            bounce or Pinned(0, 0, 0),
        )

    def lease(self, reserve: int) -> Lease:
        """For a transfer that bypasses the mailbox; see native/store/lease.h."""
        return self._native.lease(reserve)

    def wake(self) -> None:
        """Watch the mailbox, which keeps one core busy until `rest`."""
        self._native.wake()

    def rest(self) -> None:
        self._native.rest()

    def raise_failure(self) -> None:
        """Raise the first InferenceError since the last call, and clear the `failed` flag."""
        self._native.raise_failure()

    def abandon(self) -> None:
        """The GPU is idle and has given up on what it posted, so no failure of that is raised."""
        self._native.abandon()

    def close(self) -> None:
        self._native.close()
