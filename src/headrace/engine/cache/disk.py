"""The prompt cache on disk: a tier under the radix cache, which outlives the process.

A full page's file is named by a hash of its tokens and of the page before. The first page follows
the `identity` of the weights and settings. A "point" is a place to resume at. Its file holds the
partly filled page there and the state, if any, and is named `PAGE_BEFORE-TOKEN_COUNT-HASH`.
"""

import hashlib
import time
from collections import defaultdict, deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass

import numpy as np

from headrace.backends.placement import PAGE_TOKENS
from headrace.engine.cache.files import VERSION, CacheFolder, Entry
from headrace.engine.cache.groups import CacheGroup
from headrace.engine.cache.radix import Key, RadixCache, Tokens
from headrace.engine.request_state import RequestState
from headrace.planner.needs import PROMPT_CACHE_BATCH_BYTES

_MOST_UNSAVED = 32
_PATIENCE_SECONDS = 0.005


@dataclass(frozen=True)
class Stored:
    """The files that bring a sequence to `length`: a name for each full page, and maybe a point."""

    length: int
    pages: list[str]
    point: str | None


class DiskCache:
    """Only the writing is on another thread."""

    def __init__(
        self, folder: CacheFolder, identity: str, pages: CacheGroup, states: CacheGroup
    ) -> None:
        self._folder = folder
        self._pages, self._states = pages, states
        self._root = _hash(identity, (VERSION, pages.unit_bytes, states.unit_bytes))
        self._unsaved: deque[Iterator[Entry]] = deque(maxlen=_MOST_UNSAVED)
        self._writer = ThreadPoolExecutor(1, "headrace-prompt-cache")
        self._writing: Future[bool] | None = None

    def close(self) -> None:
        self._writer.shutdown()

    def find(self, key: Key, limit: int, in_memory: int) -> Stored:
        """The furthest a sequence can resume, given that `in_memory` pages need no file."""
        names = self._folder.names()
        pages: list[str] = []
        for name in self._page_names(key, limit):
            if len(pages) >= in_memory and name not in names:
                break
            pages.append(name)
        counts = defaultdict(set)
        for name in names:
            match name.split("-"):
                case [before, digits, _] if digits.isdecimal():
                    counts[before].add(int(digits))
        for depth, before in reversed(list(enumerate([self._root, *pages]))):
            start = depth * PAGE_TOKENS
            for count in sorted(counts[before], reverse=True):
                point = _point_name(before, key(start, start + count))
                if start + count <= limit and point in names:
                    return Stored(start + count, pages[:depth], point)
            if not self._states.unit_bytes:
                return Stored(start, pages[:depth], None)
        return Stored(0, [], None)

    def load(self, stored: Stored, generation: RequestState) -> bool:
        """Fill the sequence's own pages and state. False if a file was damaged; it is then gone."""
        page_bytes, state_bytes = self._pages.unit_bytes, self._states.unit_bytes
        for index in range(len(generation.nodes), len(stored.pages)):
            if (data := self._folder.read(stored.pages[index], page_bytes)) is None:
                return False
            self._pages.import_(generation.pages[index], data)
        if stored.point:
            data = self._folder.read(stored.point, page_bytes + state_bytes)
            if data is None:
                return False
            self._pages.import_(generation.pages[len(stored.pages)], data[:page_bytes])
            self._states.import_(generation.state, data[page_bytes:])
        return True

    def save_later(self, tree: RadixCache, generation: RequestState) -> None:
        """Whatever the radix cache still has of this sequence when its turn comes."""
        if generation.request.reuse and generation.prompt_tokens >= PAGE_TOKENS:
            key = generation.cache_key(0, len(generation.tokens))
            self._unsaved.append(self._entries(tree, key, generation.prompt_tokens - 1))

    def save_some(self, *, patient: bool) -> bool:
        """Hand the writer its next batch, if it is free. False once all has been written."""
        if self._writing:
            if wait([self._writing], _PATIENCE_SECONDS * patient).not_done:
                return True
            writing, self._writing = self._writing, None
            if not writing.result():
                self._unsaved.clear()  # the disk, or the cache, is full
        batch, nbytes = [], 0
        while self._unsaved and nbytes < PROMPT_CACHE_BATCH_BYTES:
            if (entry := next(self._unsaved[0], None)) is None:
                self._unsaved.popleft()
                break  # the next sequence must see which files this one has made
            batch.append(entry)
            nbytes += 0 if entry.data is None else entry.data.nbytes
        if batch:
            self._writing = self._writer.submit(self._folder.write, batch)
        return bool(batch or self._unsaved)

    def _page_names(self, key: Key, limit: int) -> Iterator[str]:
        name = self._root
        for start in range(0, limit - PAGE_TOKENS + 1, PAGE_TOKENS):
            yield (name := _hash(name, key(start, start + PAGE_TOKENS)))

    def _entries(self, tree: RadixCache, tokens: Tokens, prompt_end: int) -> Iterator[Entry]:
        """Other work runs between two entries, so each checks that its page is still cached."""

        def key(start: int, end: int) -> Tokens:
            return tokens[start:end]

        page_bytes, state_bytes = self._pages.unit_bytes, self._states.unit_bytes
        names, now = self._folder.names(), time.time_ns()
        path, matched = tree.match(key, len(tokens))
        snapshots = tree.snapshots_along(path, key, matched)
        # A point is large, so only those that a later prompt is likeliest to need are written.
        points = [end for end, each in snapshots.items() if each.worth == end and not each.retired]
        if not state_bytes:
            points = [prompt_end] if prompt_end <= matched else []
        end = max(points, default=0) if state_bytes else matched
        pages = [self._root, *self._page_names(key, end)]
        files: list[tuple[str, int, int | None]]
        files = [(name, depth, None) for depth, name in enumerate(pages[1:])]
        for point in points:
            depth = point // PAGE_TOKENS
            files.append((_point_name(pages[depth], key(depth * PAGE_TOKENS, point)), depth, point))
        # A file is dated before those that it needs, so that it is removed before them.
        dated = [(now - 1000 * depth, name, depth, at) for name, depth, at in files]
        yield from (Entry(name, used, None) for used, name, _, _ in dated if name in names)
        for used, name, depth, at in dated:
            if name in names:
                continue
            data = np.zeros(page_bytes + (0 if at is None else state_bytes), np.uint8)
            if at is None or at % PAGE_TOKENS:
                if path[depth].parent is None:
                    continue
                self._pages.export(path[depth].page, data[:page_bytes])
            if at is not None and (snapshot := snapshots.get(at)):
                if snapshot not in snapshot.turn:
                    continue
                self._states.export(snapshot.slot, data[page_bytes:])
            yield Entry(name, used, data)


def _hash(before: str, tokens: Tokens) -> str:
    return hashlib.sha256(f"{before}{tokens}".encode(errors="surrogatepass")).hexdigest()


def _point_name(page_before: str, tokens: Tokens) -> str:
    return f"{page_before}-{len(tokens)}-{_hash(page_before, tokens)}"
