"""A cache of bounded size that is safe across threads and fork."""

import os
import threading
import weakref
from collections.abc import Callable, Hashable
from operator import itemgetter
from typing import Any, TypeVar

from cachetools import LRUCache

T = TypeVar("T")
_ALL: "weakref.WeakSet[Cache]" = weakref.WeakSet()


class Cache:
    """Drops what was used longest ago, and threads that want one thing fetch it once. It pickles as an empty one."""

    def __init__(self, most_bytes: int) -> None:
        self._most_bytes = most_bytes
        self.clear()
        _ALL.add(self)

    def clear(self) -> None:
        self._held: LRUCache[Hashable, tuple[Any, int]] = LRUCache(self._most_bytes, itemgetter(1))
        # cachetools can wait for a value under way only from release 6 on, and openpi pins 5.
        self._under_way: set[Hashable] = set()
        self._changed = threading.Condition()

    def __reduce__(self) -> tuple[type["Cache"], tuple[int]]:
        return Cache, (self._most_bytes,)

    def get(self, key: Hashable, make: Callable[[], T], weigh: Callable[[T], int]) -> T:
        held, under_way, changed = self._held, self._under_way, self._changed
        with changed:
            while key in under_way:
                changed.wait()
            if key in held:
                value: T = held[key][0]
                return value
            under_way.add(key)
        try:
            weight = min(weigh(value := make()), self._most_bytes)
            with changed:
                held[key] = value, weight
            return value
        finally:
            with changed:
                under_way.remove(key)
                changed.notify_all()


def _clear_all() -> None:
    # Another thread may have held a lock at the moment of the fork.
    for cache in _ALL:
        cache.clear()


os.register_at_fork(after_in_child=_clear_all)
