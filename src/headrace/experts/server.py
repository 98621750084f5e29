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


class MailboxServer(_store.MailboxServer):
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
        super().__init__(
            store.native,
            mailbox_address,
            computer,
            inputs_address,
            outputs_address,
            sorted(pinned),
            bounce or Pinned(0, 0, 0),
        )
