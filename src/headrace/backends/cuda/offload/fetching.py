"""Bringing the experts that a layer has missed into their slots (fetching.cuh)."""

from headrace.backends.cuda.batch import DeviceBatch
from headrace.backends.cuda.runtime.kernel import CudaKernel, template

LOCATE = CudaKernel("fetching.cuh", "LocateExperts")
# A step waits for its misses, and more blocks empty staging buffers sooner.
STEP_BLOCKS, PROMPT_BLOCKS = 64, 32


def fetch_misses(batch: DeviceBatch, layer: int) -> None:
    """Carry out the moves that the router listed."""
    slots = batch.slots
    assert slots and slots.host
    if slots.host.serves_fetches:
        own, following = (
            {"sources": cut["sources"], "parts": cut["part_count"]}
            for cut in (slots.cuts[layer], slots.cuts[(layer + 1) % len(slots.cuts)])
        )
        arguments = {
            "cache": slots.arguments(layer),
            "mailbox": slots.host.mailbox,
            "layer": slots.moes[layer].layer,
            "clock": batch.clock,
            "in_prompt": not batch.is_step,
            "watchdog": slots.tables.watchdog.arguments(),
            "staging": slots.staging(batch.prefetches),
            "own": own,
            "next": following,
        }
        batch.launcher.launch("wait: experts from the host", LOCATE, (1, 1, 1), arguments)
    batch.launcher.launch(
        "transfer: missing experts",
        CudaKernel("fetching.cuh", template("Fetch", slots.host.serves_fetches)),
        (STEP_BLOCKS if batch.is_step else PROMPT_BLOCKS, 1, 1),
        {
            "moves": slots.tables.moves,
            "first_entry": layer * slots.experts,
            "staging": slots.staging(batch.prefetches),
            "link": slots.link_arguments(),
            "cut": slots.cuts[layer],
        },
    )
