"""Who owns each KV page and state slot: nobody, a sequence, or the prefix cache."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from heapq import heappop, heappush

from headrace.backends.placement import PAGE_TOKENS, Capacity
from headrace.engine.cache import scores
from headrace.engine.cache.disk import DiskCache, Stored
from headrace.engine.cache.lingering import STALE_TOKENS, Allowance
from headrace.engine.cache.radix import Node, RadixCache
from headrace.engine.cache.snapshots import Snapshot, StatePool
from headrace.engine.request_state import RequestState
from headrace.engine.requests import PromptScores
from headrace.engine.status import Usage
from headrace.layers.caches import CacheSpec, Recurrent

_NEAR_TOKENS = PAGE_TOKENS // 4  # so few are not worth a snapshot
_UNLIKELY = 64  # how many times less a snapshot is worth that only an edit or a shortcut would use


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


@dataclass(frozen=True)
class Prefix:
    """What the cache has of a sequence. State slots resume only at a snapshot."""

    path: list[Node]
    length: int  # where the sequence can resume
    matched: int  # where it leaves the tokens seen before
    snapshots: dict[int, Snapshot]
    scored: int  # how many of its positions need no logits
    stored: Stored | None  # the files that it resumes from, if they go further than memory

    @property
    def shared(self) -> list[Node]:
        return self.path[: min(self.length, self.matched) // PAGE_TOKENS]


@dataclass(frozen=True)
class Restore:
    """(source, target) copies that resume a sequence. The sources may have just been evicted, so
    the copies must come before anything else is written."""

    page: tuple[int, int] | None
    state: tuple[int, int] | None
    stored: Stored | None
    scores: PromptScores | None  # remembered from an earlier request


class KVCacheManager:
    def __init__(
        self,
        capacity: Capacity,
        caches: Sequence[CacheSpec],
        spill: Callable[[int, int], bool],
        disk: DiskCache | None,
    ) -> None:
        self._capacity = capacity
        self._stateful = any(not cache.paged for cache in caches)
        self._recurrent = any(isinstance(cache, Recurrent) for cache in caches)
        self._disk = disk
        slots = (capacity.state_slots, capacity.ram_state_slots) if self._stateful else (0, 0)
        self._states = StatePool(*slots, spill)
        self._tree = RadixCache()
        self._allowance = Allowance(capacity)
        # A heap. Memory that is never touched is never resident, and a GPU keeps experts in it.
        self._free_pages = list(range(capacity.pages))

    @property
    def free_pages(self) -> Sequence[int]:
        return self._free_pages

    @property
    def _available_pages(self) -> int:
        return len(self._free_pages) + self._tree.idle_pages

    def page_usage(self) -> Usage:
        total = self._capacity.pages
        return Usage(total, total - self._available_pages, self._tree.idle_pages)

    def slot_usage(self) -> Usage:
        total = self._states.slots
        return Usage(total, total - self._states.available, self._states.cached)

    def find(self, generation: RequestState) -> Prefix:
        key, scored = generation.cache_key, generation.scored
        limit = len(generation.tokens) - 1 if generation.request.reuse else 0
        if generation.owes_scores:
            if generation.scores is not None:
                known = scores.recall(generation.scores, *self._tree.match(key, limit + 1))
                scored = max(scored, known - 1)
            limit = min(limit, scored)  # every position whose logits are wanted must be run
        path, matched = self._tree.match(key, limit)
        snapshots = self._tree.snapshots_along(path, key, matched)
        length = max(snapshots, default=0) if self._stateful else matched
        if self._disk and limit - length >= _NEAR_TOKENS:
            stored = self._disk.find(key, limit, matched // PAGE_TOKENS)
            if stored.length > length:
                return Prefix(path, stored.length, matched, snapshots, scored, stored)
        return Prefix(path, length, matched, snapshots, scored, None)

    def fits(self, generation: RequestState, prefix: Prefix, spare_pages: int) -> bool:
        in_use = sum(node.holders > 0 for node in prefix.shared)
        needed = pages_for(len(generation.tokens)) - in_use + spare_pages
        has_slot = not self._stateful or self._states.available > 0
        return has_slot and needed <= self._available_pages

    def admit(self, generation: RequestState, prefix: Prefix) -> Restore:
        generation.computed = prefix.length
        generation.nodes = prefix.shared
        for node in generation.nodes:
            self._tree.hold(node)
        partial = None
        if prefix.length % PAGE_TOKENS and not prefix.stored:
            partial = prefix.path[len(generation.nodes)]
            self._tree.touch(partial)
        state_copy = self._admit_state(generation, prefix) if self._stateful else None
        generation.pages = tuple(node.page for node in generation.nodes)
        self.grow(generation, len(generation.tokens))
        page_copy = (partial.page, generation.pages[len(generation.nodes)]) if partial else None
        recalled = None
        if generation.scores is not None and prefix.scored > generation.scored:
            recalled = scores.read(generation.scores, generation.scored + 1, prefix.scored + 1)
            generation.scored = prefix.scored
        return Restore(page_copy, state_copy, prefix.stored, recalled)

    def _admit_state(self, generation: RequestState, prefix: Prefix) -> tuple[int, int] | None:
        resumed, hints = prefix.snapshots.get(prefix.length), generation.request.snapshots
        if resumed and resumed.ends_turn:
            for snapshot in resumed.turn:
                self._states.retire(snapshot)
            if not (prefix.length in hints or _ends_turn(generation, prefix.length)):
                generation.outgrown = resumed
        for position in (*hints, prefix.length):
            if position in prefix.snapshots:
                self._states.touch(prefix.snapshots[position])
        source = resumed.slot if resumed else None
        generation.state = self._states.take(resumed)
        positions = self._snapshot_positions(generation, prefix)[: self._states.available]
        generation.snapshots = {
            position: self._states.take(resumed) for position in sorted(positions)
        }
        return None if source is None else (source, generation.state)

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
            if position - nearest >= _NEAR_TOKENS:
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

    def spare_trail_slots(self, absent_sequences: int) -> int:
        """How many of a step's drafts can be undone. Absent sequences lend their slots too."""
        if not self._recurrent:
            return self._capacity.step_rows
        return min(self._states.available, self._capacity.trail_slots + absent_sequences)

    def lend_trail(self, generation: RequestState, drafts: int) -> tuple[int, ...]:
        """A span's first token always stands, so the state after it stays in the same slot."""
        if not self._recurrent:
            return ()
        generation.trail = tuple(self._states.take() for _ in range(drafts))
        return generation.state, *generation.trail

    def settle_trail(self, generation: RequestState, kept: int) -> None:
        """Go on from the state after the span's token `kept`, and take the other slots back."""
        if generation.trail:
            slots = [generation.state, *generation.trail]
            generation.state, generation.trail = slots.pop(kept), ()
            self._states.give_back(*slots)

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
                heappush(self._free_pages, pages[len(nodes)])
                pages[len(nodes)] = twin.page
                nodes.append(twin)
            else:
                self._tree.touch(twin)
                break
            if generation.scores is not None:
                end = min(start + len(tokens), generation.scored + 1)
                scores.remember(nodes[-1], generation.scores[start:end])
        generation.pages = tuple(pages)

    def keep_progress(self, generation: RequestState, copy: Callable[[int, int], bool]) -> None:
        """Between two passes of a prompt, take a snapshot that a retry could resume from."""
        unfinished = generation.computed < len(generation.tokens) - 1
        if not (unfinished and generation.request.reuse and self._states.available):
            return
        if copy(generation.state, slot := self._states.take()):
            self._keep_snapshot(generation, generation.computed, slot, passing=True)
        else:
            self._states.give_back(slot)

    def _keep_snapshot(
        self, generation: RequestState, position: int, slot: int, *, passing: bool = False
    ) -> None:
        """File `slot` as the state before `position`, unless that state is already known."""
        depth = position // PAGE_TOKENS
        home = (generation.nodes[depth - 1] if depth else self._tree.root).snapshots
        rest = generation.cache_key(depth * PAGE_TOKENS, position)
        ends_turn = passing or _ends_turn(generation, position)
        if ends_turn and generation.outgrown:
            own = generation.outgrown in generation.turn  # it only marked a pass's end
            (self._states.drop if own else self._states.retire)(generation.outgrown)
            generation.outgrown = None
        if rest in home:
            self._states.touch(home[rest])
            self._states.give_back(slot)
            return
        hints = sorted(set(generation.request.snapshots))
        follows = any(each.ends_turn and not each.retired for each in generation.turn)
        worth = position // _UNLIKELY if follows or position in hints[1:-1] else position
        snapshot = Snapshot(home, rest, slot, worth, generation.turn, ends_turn)
        self._states.keep(snapshot)
        if passing:
            generation.outgrown = snapshot

    def release(self, generation: RequestState, *, state_valid: bool) -> None:
        """Take everything back. A valid state stays as a snapshot, with the pages before it."""
        if state_valid:
            self.publish(generation)
        if self._stateful:
            self._states.give_back(*generation.snapshots.values(), *generation.trail)
            if state_valid and generation.request.reuse and generation.computed:
                self._keep_snapshot(generation, generation.computed, generation.state)
            else:
                self._states.give_back(generation.state)
        for page in generation.pages[len(generation.nodes) :]:
            heappush(self._free_pages, page)
        self._allowance.note(len(generation.nodes), self._tree.clock)
        for node in reversed(generation.nodes):
            self._tree.let_go(node)
        if self._disk:
            self._disk.save_later(self._tree, generation)
        generation.pages, generation.nodes, generation.snapshots = (), [], {}
        generation.computed, generation.trail, generation.undrafted = 0, (), []

    def trim(self, generated_tokens: int, *, expires: bool) -> None:
        """Free the pages that linger beyond the allowance, and if it `expires`, stale ones."""
        tree = self._tree
        tree.clock = generated_tokens
        while tree.idle_pages > self._allowance.pages or (
            expires and tree.longest_idle > STALE_TOKENS
        ):
            heappush(self._free_pages, self._evict())

    def _take_page(self) -> int:
        return heappop(self._free_pages) if self._free_pages else self._evict()

    def _evict(self) -> int:
        node = self._tree.evict()
        for snapshot in list(node.snapshots.values()):
            self._states.drop(snapshot)
        return node.page

    def audit(self, running: Iterable[RequestState]) -> None:
        """Raise unless every page and slot has exactly one owner and every count is right."""
        nodes = list(self._tree.nodes())
        pages = self._free_pages + [node.page for node in nodes]
        snapshots = [each for node in (self._tree.root, *nodes) for each in node.snapshots.values()]
        slots: list[int] = []
        holders: Counter[Node] = Counter()
        for generation in running:
            holders.update(generation.nodes)
            pages += generation.pages[len(generation.nodes) :]
            if self._stateful:
                slots += [generation.state, *generation.snapshots.values()]
        checks = {
            "pages": sorted(pages) == list(range(self._capacity.pages)),
            "state slots": self._states.accounts_for(snapshots, slots),
            "holders": all(node.holders == holders[node] for node in nodes),
            "idle pages": self._tree.idle_pages == len(nodes) - len(holders),
        }
        if wrong := [name for name, holds in checks.items() if not holds]:
            raise RuntimeError(f"the engine has lost count of its {' and '.join(wrong)}")


def _ends_turn(generation: RequestState, position: int) -> bool:
    """Whether only the same conversation is likely to come this far."""
    end = generation.prompt_tokens - 1
    last_hint = min(max(generation.request.snapshots, default=0), end)
    return position >= max(last_hint, end - _NEAR_TOKENS)
