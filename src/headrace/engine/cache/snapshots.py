"""State slots, and which snapshots are worth one."""

from collections.abc import Callable
from dataclasses import dataclass
from operator import attrgetter

_SPENT = -(2**62)


@dataclass(eq=False, slots=True)
class Snapshot:
    """A sequence's state at one position. It is filed in `home`, a page's table, under `rest`."""

    home: dict[tuple[int, ...], "Snapshot"]
    rest: tuple[int, ...]
    slot: int
    worth: int  # the tokens that it is expected to save
    turn: list["Snapshot"]  # all that its request took
    ends_turn: bool  # a request that resumes here goes on with that request's conversation
    priority: int = 0
    used: int = 0

    @property
    def retired(self) -> bool:
        return self.priority < 0


class StatePool:
    """Slots `range(slots)` are the backends'. The `ram_slots` after them only hold snapshots.

    Eviction is GreedyDual (Young, 1994): a snapshot's priority is its worth above that of the last
    one evicted, so one that saves much outlasts others, but not for ever. `spill(source, target)`
    copies a slot, and says whether that worked.
    """

    def __init__(self, slots: int, ram_slots: int, spill: Callable[[int, int], bool]) -> None:
        self.slots = slots
        self._all_slots = slots + ram_slots
        self._spill = spill
        # Lowest ids first, and reused first: memory that is never touched is never resident.
        self._free = list(reversed(range(slots)))
        self._free_in_ram = list(reversed(range(slots, slots + ram_slots)))
        self._near: dict[int, Snapshot] = {}  # by slot
        self._in_ram: dict[int, Snapshot] = {}
        self._floor = 0
        self._uses = 0

    @property
    def cached(self) -> int:
        return len(self._near)

    @property
    def available(self) -> int:
        return len(self._free) + len(self._near)

    def take(self, needed: Snapshot | None = None) -> int:
        """Whatever is evicted, the slot that `needed` has now stays unwritten."""
        if not self._free:
            self._make_room(needed)
        return self._free.pop()

    def give_back(self, *slots: int) -> None:
        self._free += slots

    def keep(self, snapshot: Snapshot) -> None:
        snapshot.home[snapshot.rest] = self._near[snapshot.slot] = snapshot
        snapshot.turn.append(snapshot)
        self.touch(snapshot)

    def touch(self, snapshot: Snapshot) -> None:
        self._uses += 1
        snapshot.priority, snapshot.used = self._floor + snapshot.worth, self._uses

    def retire(self, snapshot: Snapshot) -> None:
        """Its conversation has moved on. It goes first, unless it is used again."""
        snapshot.priority = _SPENT + snapshot.used

    def drop(self, snapshot: Snapshot) -> None:
        del snapshot.home[snapshot.rest]
        snapshot.turn.remove(snapshot)
        if self._near.pop(snapshot.slot, None):
            self._free.append(snapshot.slot)
        else:
            del self._in_ram[snapshot.slot]
            self._free_in_ram.append(snapshot.slot)

    def accounts_for(self, snapshots: list[Snapshot], taken: list[int]) -> bool:
        """Whether every slot is free, taken, or holds one of these."""
        kept = [snapshot.slot for snapshot in snapshots]
        everything = sorted(self._free + self._free_in_ram + kept + taken)
        known = sorted([*self._near, *self._in_ram])
        return everything == list(range(self._all_slots)) and sorted(kept) == known

    def _make_room(self, needed: Snapshot | None) -> None:
        by_priority = attrgetter("priority", "used")
        least = min(self._near.values(), key=by_priority)
        if least.retired:
            self.drop(least)
            return
        if not self._free_in_ram:
            in_ram = (each for each in self._in_ram.values() if each is not needed)
            least = min([least, *in_ram], key=by_priority)
            self._floor = max(self._floor, least.priority)
            self.drop(least)
        if not self._free:
            self._move_to_ram(min(self._near.values(), key=attrgetter("used")))

    def _move_to_ram(self, snapshot: Snapshot) -> None:
        if not self._spill(snapshot.slot, self._free_in_ram[-1]):
            self.drop(snapshot)
            return
        del self._near[snapshot.slot]
        self._free.append(snapshot.slot)
        snapshot.slot = self._free_in_ram.pop()
        self._in_ram[snapshot.slot] = snapshot
