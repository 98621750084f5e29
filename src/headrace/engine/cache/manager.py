"""Who owns each KV page and recurrent-state slot: nobody, a sequence, or the prefix cache."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from headrace.backends.placement import PAGE_TOKENS, Capacity
from headrace.engine.cache.radix import Node, RadixCache
from headrace.engine.request_state import RequestState
from headrace.engine.status import Usage


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


@dataclass(frozen=True)
class Prefix:
    """What the cache has of a sequence. A recurrent model can resume only at a snapshot."""

    path: list[Node]
    length: int  # where the sequence can resume
    matched: int  # where it leaves the tokens seen before
    snapshots: dict[int, int]

    @property
    def shared(self) -> list[Node]:
        return self.path[: self.length // PAGE_TOKENS]


@dataclass(frozen=True)
class Restore:
    """(source, target) copies that resume a sequence. The sources may have just been evicted, so
    the copies must come before anything else is written."""

    page: tuple[int, int] | None
    state: tuple[int, int] | None


class KVCacheManager:
    def __init__(self, capacity: Capacity, recurrent: bool) -> None:
        self._capacity = capacity
        self._recurrent = recurrent
        self._slot_count = capacity.state_slots if recurrent else 0
        self._tree = RadixCache()
        # Lowest ids first, and reused first: memory that is never touched is never resident.
        self._free_pages = list(reversed(range(capacity.pages)))
        self._free_slots = list(reversed(range(self._slot_count)))

    @property
    def _available_pages(self) -> int:
        return len(self._free_pages) + self._tree.idle_pages

    @property
    def _available_slots(self) -> int:
        return len(self._free_slots) + self._tree.snapshot_count

    def page_usage(self) -> Usage:
        total = self._capacity.pages
        return Usage(total, total - self._available_pages, self._tree.idle_pages)

    def slot_usage(self) -> Usage:
        total = self._slot_count
        return Usage(total, total - self._available_slots, self._tree.snapshot_count)

    def find(self, generation: RequestState) -> Prefix:
        key = generation.cache_key
        # Logits are not cached, so every position whose logits are wanted must be run.
        limit = generation.scored if generation.owes_scores else len(generation.tokens) - 1
        path, matched = self._tree.match(key, limit if generation.request.reuse else 0)
        if not self._recurrent:
            return Prefix(path, matched, matched, {})
        snapshots = self._tree.snapshots_along(path, key, matched)
        return Prefix(path, max(snapshots, default=0), matched, snapshots)

    def fits(self, generation: RequestState, prefix: Prefix, spare_pages: int) -> bool:
        in_use = sum(node.holders > 0 for node in prefix.shared)
        needed = pages_for(len(generation.tokens)) - in_use + spare_pages
        has_slot = not self._recurrent or self._available_slots > 0
        return has_slot and needed <= self._available_pages

    def admit(self, generation: RequestState, prefix: Prefix) -> Restore:
        generation.computed = prefix.length
        generation.nodes = prefix.shared
        for node in generation.nodes:
            self._tree.hold(node)
        partial = prefix.path[len(generation.nodes)] if prefix.length % PAGE_TOKENS else None
        if partial:
            self._tree.touch(partial)
        state_copy = self._admit_state(generation, prefix) if self._recurrent else None
        generation.pages = tuple(node.page for node in generation.nodes)
        self.grow(generation, len(generation.tokens))
        page_copy = (partial.page, generation.pages[len(generation.nodes)]) if partial else None
        return Restore(page_copy, state_copy)

    def _admit_state(self, generation: RequestState, prefix: Prefix) -> tuple[int, int] | None:
        for position in (prefix.length, *generation.request.snapshots):
            if position in prefix.snapshots:
                self._tree.touch_snapshot(prefix.snapshots[position])
        generation.state = self._take_slot()
        positions = self._snapshot_positions(generation, prefix)[: self._available_slots]
        generation.snapshots = {position: self._take_slot() for position in sorted(positions)}
        return (prefix.snapshots[prefix.length], generation.state) if prefix.length else None

    def _snapshot_positions(self, generation: RequestState, prefix: Prefix) -> list[int]:
        """Where to save the state during this prefill, most useful first."""
        if not generation.request.reuse:
            return []
        last = len(generation.tokens) - 1
        hints = sorted({min(hint, last) for hint in generation.request.snapshots})
        hints = [hint for hint in hints if hint > prefix.length]
        # The last hint serves the next turn, and the first serves other conversations.
        positions = hints[-1:] + hints[:-1]
        # Without hints there are still the place where this prompt left an earlier one, and
        # its end, for when it is sent again.
        for position in (prefix.matched, last):
            nearest = max(other for other in (prefix.length, *positions, 0) if other <= position)
            if position - nearest >= PAGE_TOKENS // 4:
                positions.append(position)
        return positions

    def grow(self, generation: RequestState, tokens: int) -> bool:
        """Give a sequence pages for that many tokens, if there are enough."""
        missing = pages_for(tokens) - len(generation.pages)
        if missing > self._available_pages:
            return False
        if missing > 0:
            generation.pages += tuple(self._take_page() for _ in range(missing))
        return True

    @property
    def spare_trail_slots(self) -> int:
        """How many of a step's tokens it can be made possible to go back to."""
        return self._available_slots if self._recurrent else self._capacity.step_rows**2

    def lend_trail(self, generation: RequestState, tokens: int) -> tuple[int, ...]:
        if self._recurrent:
            generation.trail = tuple(self._take_slot() for _ in range(tokens))
        return generation.trail

    def settle_trail(self, generation: RequestState, kept: int) -> None:
        """Go on from the state after the span's token `kept`, and take the other slots back."""
        if trail := generation.trail:
            self._free_slots += [generation.state, *trail[:kept], *trail[kept + 1 :]]
            generation.state, generation.trail = trail[kept], ()

    def publish(self, generation: RequestState) -> None:
        """Offer what a sequence has computed so far to other sequences."""
        if not generation.request.reuse:
            return
        self._publish_pages(generation)
        for position in [end for end in generation.snapshots if end <= generation.computed]:
            self._keep_snapshot(generation, position, generation.snapshots.pop(position))

    def _publish_pages(self, generation: RequestState) -> None:
        nodes, pages = generation.nodes, list(generation.pages)
        if nodes and len(nodes[-1].tokens) < PAGE_TOKENS:
            self._tree.remove(nodes.pop())  # it has grown since
        for start in range(len(nodes) * PAGE_TOKENS, generation.computed, PAGE_TOKENS):
            tokens = generation.cache_key(start, min(start + PAGE_TOKENS, generation.computed))
            parent = nodes[-1] if nodes else self._tree.root
            twin, shared = parent.closest_child(tokens)
            if shared < len(tokens):
                nodes.append(self._tree.add(parent, tokens, pages[len(nodes)]))
            elif shared == PAGE_TOKENS:
                self._tree.hold(twin)
                self._free_pages.append(pages[len(nodes)])
                pages[len(nodes)] = twin.page
                nodes.append(twin)
            else:
                self._tree.touch(twin)
        generation.pages = tuple(pages)

    def _keep_snapshot(self, generation: RequestState, position: int, slot: int) -> None:
        if not self._tree.add_snapshot(generation.nodes, generation.cache_key, position, slot):
            self._free_slots.append(slot)

    def release(self, generation: RequestState, *, state_valid: bool) -> None:
        """Take everything back. A valid state stays as a snapshot, with the pages before it."""
        if state_valid:
            self.publish(generation)
        if self._recurrent:
            self._free_slots += [*generation.snapshots.values(), *generation.trail]
            if state_valid and generation.request.reuse and generation.computed:
                self._keep_snapshot(generation, generation.computed, generation.state)
            else:
                self._free_slots.append(generation.state)
        self._free_pages += reversed(generation.pages[len(generation.nodes) :])
        for node in reversed(generation.nodes):
            self._tree.let_go(node)
        generation.pages, generation.nodes, generation.snapshots = (), [], {}
        generation.computed, generation.trail, generation.undrafted = 0, (), []

    def _take_page(self) -> int:
        if self._free_pages:
            return self._free_pages.pop()
        page, slots = self._tree.evict_page()
        self._free_slots += slots
        return page

    def _take_slot(self) -> int:
        return self._free_slots.pop() if self._free_slots else self._tree.evict_snapshot()

    def audit(self, running: Iterable[RequestState]) -> None:
        """Raise unless every page and slot has exactly one owner and every count is right."""
        nodes = list(self._tree.nodes())
        pages = self._free_pages + [node.page for node in nodes]
        slots = self._free_slots + [
            slot for node in (self._tree.root, *nodes) for slot in node.snapshots.values()
        ]
        holders: Counter[Node] = Counter()
        for generation in running:
            holders.update(generation.nodes)
            pages += generation.pages[len(generation.nodes) :]
            if self._recurrent:
                slots += [generation.state, *generation.snapshots.values()]
        checks = {
            "pages": sorted(pages) == list(range(self._capacity.pages)),
            "state slots": sorted(slots) == list(range(self._slot_count)),
            "holders": all(node.holders == holders[node] for node in nodes),
            "idle pages": self._tree.idle_pages == len(nodes) - len(holders),
        }
        if wrong := [name for name, holds in checks.items() if not holds]:
            raise RuntimeError(f"the engine has lost count of its {' and '.join(wrong)}")
