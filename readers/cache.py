"""The reader's use of memory: a cache of bounded size, and a pool of large arrays. Both are safe across threads."""

import math
import mmap
import os
import threading
import weakref
from collections.abc import Callable, Hashable
from contextlib import suppress
from operator import itemgetter
from typing import Any, TypeVar

import numpy as np
from cachetools import LRUCache

from epireel.schema.spans import Array

T = TypeVar("T")

_SMALL_BYTES = 1 << 16
_SPARE_BYTES = 64
_SLAB_BYTES = 32 << 20
_Piece = tuple[Any, int]
"""A buffer, and where in it the piece starts."""
_ALL: "weakref.WeakSet[Cache]" = weakref.WeakSet()


class Cache:
    """An LRU cache. If several threads want one key, only one makes it. A fork or a pickle empties it."""

    def __init__(self, most_bytes: int) -> None:
        self._most_bytes = most_bytes
        self.clear()
        _ALL.add(self)

    def clear(self) -> None:
        self._entries: LRUCache[Hashable, tuple[Any, int]] = LRUCache(self._most_bytes, itemgetter(1))
        # cachetools can wait for a pending value only from version 6, and openpi pins 5.
        self._pending: set[Hashable] = set()
        self._changed = threading.Condition()

    def __reduce__(self) -> tuple[type["Cache"], tuple[int]]:
        return Cache, (self._most_bytes,)

    def get(self, key: Hashable, make: Callable[[], T], weigh: Callable[[T], int]) -> T:
        entries, pending, changed = self._entries, self._pending, self._changed
        with changed:
            while key in pending:
                changed.wait()
            if key in entries:
                value: T = entries[key][0]
                return value
            pending.add(key)
        try:
            weight = min(weigh(value := make()), self._most_bytes)
            with changed:
                entries[key] = value, weight
            return value
        finally:
            with changed:
                pending.remove(key)
                changed.notify_all()


def _clear_all() -> None:
    # Another thread may have held a lock at the moment of the fork.
    for cache in _ALL:
        cache.clear()


os.register_at_fork(after_in_child=_clear_all)


class Recycler:
    """Large arrays whose memory is reused once nothing refers to them.

    The C library would return such memory to the system, and touching fresh pages costs half as much as decoding a
    frame. There is no lock: an array may be freed on any thread, at any moment, and each step here is atomic.
    """

    def __init__(self, most_idle_bytes: float = math.inf) -> None:
        self._most_idle_bytes = most_idle_bytes
        self._idle: dict[int, list[_Piece]] = {}

    def empty(self, shape: tuple[int, ...], dtype: str) -> Array:
        count = math.prod(shape)
        if count < _SMALL_BYTES:
            return np.empty(shape, dtype)
        # With room to spare, since FFmpeg reads a little past the end of a plane.
        size = ((count * np.dtype(dtype).itemsize + _SPARE_BYTES) // mmap.PAGESIZE + 1) * mmap.PAGESIZE
        try:
            piece = self._idle[size].pop()
        except (KeyError, IndexError):
            piece = self._new(size)
        # Every view, and every tensor made from one, keeps this array alive.
        flat = np.frombuffer(piece[0], dtype, count, piece[1])
        weakref.finalize(flat, self._release, piece, size)
        return flat.reshape(shape)

    def _new(self, size: int) -> _Piece:
        return np.empty(size, np.uint8).data, 0

    def _release(self, piece: _Piece, size: int) -> None:
        if sum(each * len(idle) for each, idle in self._idle.copy().items()) > self._most_idle_bytes - size:
            self._idle = {}
        if size <= self._most_idle_bytes:
            self._idle.setdefault(size, []).append(piece)


class Slabs(Recycler):
    """The many frames of one pass, in huge pages, which are cheap to touch. Once closed, it keeps only live arrays."""

    _is_closed = False

    def _new(self, size: int) -> _Piece:
        slab = mmap.mmap(-1, max(1, _SLAB_BYTES // size) * size, mmap.MAP_PRIVATE)
        with suppress(AttributeError, OSError):  # only some systems have them
            slab.madvise(mmap.MADV_HUGEPAGE)
        self._idle.setdefault(size, []).extend((slab, start) for start in reversed(range(size, len(slab), size)))
        return slab, 0

    def _release(self, piece: _Piece, size: int) -> None:
        if self._is_closed:
            piece[0].madvise(mmap.MADV_DONTNEED, piece[1], size)
        else:
            self._idle.setdefault(size, []).append(piece)

    def close(self) -> None:
        self._is_closed = True
        for size, idle in self._idle.copy().items():
            with suppress(IndexError):  # one at a time, since a thread may still be taking some
                while True:
                    self._release(idle.pop(), size)


for_samples = Recycler(most_idle_bytes=512 << 20)
