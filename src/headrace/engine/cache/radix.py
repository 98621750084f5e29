"""Which token prefixes have their KV pages, and their recurrent state, still in memory."""

from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from operator import attrgetter

import numpy as np
from numpy.typing import NDArray

from headrace.backends.placement import PAGE_TOKENS
from headrace.engine.cache.snapshots import Snapshot

Tokens = tuple[int, ...]
Key = Callable[[int, int], Tokens]  # a sequence's tokens from one position to another

_BY_TOKENS = attrgetter("tokens")


@dataclass(eq=False, slots=True)
class Node:
    """One page. A partly filled one has no children, and is copied rather than shared.

    A snapshot hangs on the last full page before it, under the tokens that follow that page. It
    then serves every child that starts with those tokens, whichever sequence made it.
    """

    parent: "Node | None"  # None for the root, and once it has been removed
    tokens: Tokens
    page: int
    holders: int = 0
    children: list["Node"] = field(default_factory=list)  # sorted by tokens
    snapshots: dict[Tokens, Snapshot] = field(default_factory=dict)
    scores: NDArray[np.float64] | None = None  # of its first tokens; see scores.py

    def closest_child(self, tokens: Tokens) -> tuple["Node", int]:
        """The child that shares the most leading tokens, and how many; (self, 0) if none does."""
        if tokens and self.children and self.children[0].tokens == tokens:  # as all along a chat
            return self.children[0], len(tokens)
        index = bisect_left(self.children, tokens, key=_BY_TOKENS)
        closest, most = self, 0
        for child in self.children[max(0, index - 1) : index + 1]:
            if (shared := _shared_length(child.tokens, tokens)) > most:
                closest, most = child, shared
        return closest, most


def _shared_length(first: Tokens, second: Tokens) -> int:
    if first == second:
        return len(first)
    pairs = enumerate(zip(first, second, strict=False))
    return next((i for i, (a, b) in pairs if a != b), min(len(first), len(second)))


class RadixCache:
    """Sequences hold whole paths from the root, and let go of them leaf first. So among the
    nodes that nobody holds, the least recently used one is always a leaf."""

    def __init__(self) -> None:
        self.root = Node(None, (), -1)
        self.clock = 0
        self._idle: OrderedDict[Node, int] = OrderedDict()  # each with the time of its last use

    @property
    def idle_pages(self) -> int:
        return len(self._idle)

    @property
    def longest_idle(self) -> int:
        """By the clock."""
        return self.clock - next(iter(self._idle.values()), self.clock)

    def nodes(self) -> Iterator[Node]:
        stack = list(self.root.children)
        while stack:
            node = stack.pop()
            stack += node.children
            yield node

    def match(self, key: Key, limit: int) -> tuple[list[Node], int]:
        """The longest cached prefix of at most `limit` tokens: its nodes, and its length."""
        path: list[Node] = []
        node, length, shared = self.root, 0, PAGE_TOKENS
        while shared == PAGE_TOKENS:
            wanted = key(length, min(length + PAGE_TOKENS, limit))
            node, shared = node.closest_child(wanted)
            if shared:
                path.append(node)
                length += shared
        return path, length

    def snapshots_along(self, path: Sequence[Node], key: Key, limit: int) -> dict[int, Snapshot]:
        """By position, every snapshot of a prefix of at most `limit` tokens."""
        found = {}
        for depth, node in enumerate([self.root, *path[: limit // PAGE_TOKENS]]):
            start = depth * PAGE_TOKENS
            for rest, snapshot in node.snapshots.items():
                end = start + len(rest)
                if end <= limit and key(start, end) == rest:
                    found[end] = snapshot
        return found

    def add(self, parent: Node, tokens: Tokens, page: int) -> Node:
        """The new node is held once."""
        node = Node(parent, tokens, page, holders=1)
        insort(parent.children, node, key=_BY_TOKENS)
        return node

    def remove(self, leaf: Node) -> None:
        assert leaf.parent is not None and not leaf.children
        siblings = leaf.parent.children
        del siblings[bisect_left(siblings, leaf.tokens, key=_BY_TOKENS)]
        leaf.parent = None

    def hold(self, node: Node) -> None:
        node.holders += 1
        self._idle.pop(node, None)

    def let_go(self, node: Node) -> None:
        node.holders -= 1
        if not node.holders:
            self._idle[node] = self.clock

    def touch(self, node: Node) -> None:
        """Mark as just used a node whose parent is held."""
        if not node.holders:
            self._idle[node] = self.clock
            self._idle.move_to_end(node)

    def evict(self) -> Node:
        """Give up the least recently used page."""
        node, _ = self._idle.popitem(last=False)
        self.remove(node)
        return node
