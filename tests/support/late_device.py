"""An emulated device that works as late as a driver may, so that a missing wait shows."""

from collections import deque
from threading import Lock
from typing import ClassVar

import numpy as np

from support.emulation import EmulatedDevice


class LateDevice(EmulatedDevice):
    """A stream runs only as far as something waits for it, and reads pinned memory only then.
    It takes work only while it is the current device."""

    current: ClassVar = None

    def __init__(self, ordinal=0):
        super().__init__()
        self._streams, self._pinned = [], []
        self._choosing = Lock()  # several threads load the weights
        self.main = self._stream = self.new_stream()
        self.bind()

    def bind(self):
        LateDevice.current = self

    def new_stream(self, *, urgent=False):
        self._streams.append(deque())
        return self._streams[-1]

    def allocate_pinned(self, nbytes):
        self._pinned.append(super().allocate_pinned(nbytes))
        return self._pinned[-1]

    def upload(self, address, array, stream=None):
        is_pinned = any(np.may_share_memory(array, each) for each in self._pinned)
        self._on(stream, super().upload, address, array if is_pinned else array.copy())

    def download(self, address, nbytes, stream=None):
        self.synchronize(stream)
        return super().download(address, nbytes)

    def launch(self, kernel, grid, arguments, stream=None, *, overlap=False):
        if "StageGuesses" not in getattr(kernel, "struct", ""):  # nothing ever waits for it
            self._on(stream, super().launch, kernel, grid, list(arguments))

    def replay(self, executable):
        for action in executable:
            self._do(action)

    def new_event(self, *, timed=False):
        return [(), None]

    def record(self, event, stream=None):
        self._on(stream, self._do, mark := lambda: None)
        event[:] = self._or_main(stream), mark

    def follow(self, event, stream=None):
        self._on(stream, self._do, lambda recorded=tuple(event): self.await_event(recorded))

    def await_event(self, event):
        stream, mark = event
        while mark in stream:
            stream.popleft()()

    def synchronize(self, stream=None):
        stream = self._or_main(stream)
        while stream:
            stream.popleft()()

    def synchronize_all(self):
        for stream in self._streams:
            self.synchronize(stream)

    def _or_main(self, stream):
        return self.main if stream is None else stream

    def _on(self, stream, method, *arguments):
        with self._choosing:
            self._stream = self._or_main(stream)
            method(*arguments)
            self._stream = self.main

    def _do(self, action):
        assert LateDevice.current is self
        (self._stream if self._recording is None else self._recording).append(action)
