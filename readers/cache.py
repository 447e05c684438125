"""A cache of bounded size that is safe across threads and fork."""

import os
import threading
import weakref
from collections.abc import Callable, Hashable
from operator import itemgetter
from typing import Any, TypeVar

from cachetools import LRUCache, cached

T = TypeVar("T")
_ALL: "weakref.WeakSet[Cache]" = weakref.WeakSet()


class Cache:
    """Drops what was used longest ago, and threads that want one thing fetch it once. It pickles as an empty one."""

    def __init__(self, most_bytes: int) -> None:
        self._most_bytes = most_bytes
        self.clear()
        _ALL.add(self)

    def clear(self) -> None:
        most = self._most_bytes

        @cached(LRUCache(most, itemgetter(1)), key=lambda key, *_: key, condition=threading.Condition())
        def load(key: Hashable, make: Callable[[], Any], weigh: Callable[[Any], int]) -> tuple[Any, int]:
            return (value := make()), min(weigh(value), most)

        self._load = load

    def __reduce__(self) -> tuple[type["Cache"], tuple[int]]:
        return Cache, (self._most_bytes,)

    def get(self, key: Hashable, make: Callable[[], T], weigh: Callable[[T], int]) -> T:
        value: T = self._load(key, make, weigh)[0]
        return value


def _clear_all() -> None:
    # Another thread may have held a lock at the moment of the fork.
    for cache in _ALL:
        cache.clear()


os.register_at_fork(after_in_child=_clear_all)
