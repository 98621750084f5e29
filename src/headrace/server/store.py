"""Recent conversations, in memory, for requests that continue one by its id."""

import json
import threading
from typing import Any

from headrace.frontend.images import as_part

_ENTRY_BYTES = 256


class Store:
    """The oldest make way for new ones. Any thread may use it."""

    def __init__(self, nbytes: int) -> None:
        self._nbytes = self._free = nbytes
        self._entries: dict[tuple[str, str], bytes] = {}
        self._lock = threading.Lock()

    def put(self, caller: str, name: str, value: Any) -> bool:
        """False if it is too large to keep."""
        data = json.dumps(value, ensure_ascii=False, default=as_part).encode(errors="replace")
        if (size := len(data) + _ENTRY_BYTES) > self._nbytes:
            return False
        with self._lock:
            while self._free < size:
                self._free += len(self._entries.pop(next(iter(self._entries)))) + _ENTRY_BYTES
            self._entries[caller, name] = data
            self._free -= size
        return True

    def get(self, caller: str, name: str) -> Any:
        data = self._entries.get((caller, name))
        return data and json.loads(data)
