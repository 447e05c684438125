"""A bounded cache that is safe across threads and fork."""

import os
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

T = TypeVar("T")

_ALL: "weakref.WeakSet[Cache]" = weakref.WeakSet()


class Cache:
    """Drops what was used longest ago. It pickles as an empty one."""

    def __init__(self, most_bytes: int) -> None:
        self._most_bytes = most_bytes
        self.clear()
        _ALL.add(self)

    def clear(self) -> None:
        self._items: OrderedDict[Hashable, tuple[Any, int]] = OrderedDict()
        self._making: dict[Hashable, threading.Lock] = {}
        self._bytes, self._guard = 0, threading.Lock()

    def __reduce__(self) -> tuple[type["Cache"], tuple[int]]:
        return Cache, (self._most_bytes,)

    def get(self, key: Hashable, make: Callable[[], T], weigh: Callable[[T], int]) -> T:
        value: T
        with self._guard:
            if key in self._items:
                self._items.move_to_end(key)
                value = self._items[key][0]
                return value
            turn = self._making.setdefault(key, threading.Lock())
        with turn:  # threads that want the same thing fetch it once
            try:
                if known := self._items.get(key):
                    value = known[0]
                else:
                    self._put(key, value := make(), weigh(value))
                return value
            finally:
                self._making.pop(key, None)

    def _put(self, key: Hashable, value: Any, size: int) -> None:
        with self._guard:
            self._bytes += size - self._items.pop(key, (None, 0))[1]
            self._items[key] = (value, size)
            while self._bytes > self._most_bytes and len(self._items) > 1:
                self._bytes -= self._items.popitem(last=False)[1][1]


def _clear_all() -> None:
    # Another thread may have held a lock at the moment of the fork.
    for cache in _ALL:
        cache.clear()


os.register_at_fork(after_in_child=_clear_all)
