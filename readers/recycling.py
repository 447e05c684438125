"""Large arrays whose memory is used again once nobody refers to them.

The C library hands such memory back to the system, and touching it anew costs half as much as decoding a frame.
"""

import math
import weakref

import numpy as np

from epireel.schema.spans import Array

_SMALL_BYTES = 1 << 16
_ALIGNMENT = 64


class Recycler:
    """It needs no lock: an array may die on any thread, at any moment, and each step here is atomic."""

    def __init__(self, most_idle_bytes: float = math.inf, slab_bytes: int = 0) -> None:
        """Slabs get huge pages, which are cheap to touch, but one array that lives on keeps its whole slab."""
        self._most_idle_bytes, self._slab_bytes = most_idle_bytes, slab_bytes
        self._idle: dict[int, list[memoryview]] = {}

    def empty(self, shape: tuple[int, ...], dtype: str) -> Array:
        count = math.prod(shape)
        if count < _SMALL_BYTES:
            return np.empty(shape, dtype)
        # With room to spare, since FFmpeg reads a little past the end of a plane.
        size = (count * np.dtype(dtype).itemsize // _ALIGNMENT + 2) * _ALIGNMENT
        try:
            memory = self._idle[size].pop()
        except (KeyError, IndexError):
            memory, *spare = (row.data for row in np.empty((max(1, self._slab_bytes // size), size), np.uint8))
            self._idle.setdefault(size, []).extend(spare)
        # Every view, and every tensor made from one, keeps this array alive.
        flat = np.frombuffer(memory, dtype, count)
        weakref.finalize(flat, self._take_back, memory)
        return flat.reshape(shape)

    def _take_back(self, memory: memoryview) -> None:
        if sum(size * len(idle) for size, idle in self._idle.copy().items()) > self._most_idle_bytes - len(memory):
            self._idle = {}
        if len(memory) <= self._most_idle_bytes:
            self._idle.setdefault(len(memory), []).append(memory)


for_samples = Recycler(most_idle_bytes=512 << 20)
