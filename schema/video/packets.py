"""Which bytes of a chunk some rows need, fetched in few ranges and checked packet by packet."""

import zlib
from bisect import bisect_right
from collections.abc import Callable
from concurrent.futures import Executor, Future

import numpy as np

from .. import spans
from ..errors import DamageError
from ..spans import Array
from .index import ChunkIndex

Fetch = Callable[[int, int], bytes]


def packet_ranges(index: ChunkIndex, wanted: Array) -> list[tuple[int, int]]:
    """The packets that decoding `wanted` may feed. Gaps are bridged while that at most doubles the bytes."""
    if len(wanted) == 1:
        return [(int(index.starts[wanted[0]]), int(index.limits[wanted[0]]))]
    ranges = spans.merge(np.stack([index.starts[wanted], index.limits[wanted]], axis=1))
    begins, ends = index.offsets[ranges[:, 0]], index.ends[ranges[:, 1] - 1]
    gaps = begins[1:] - ends[:-1]
    order = np.argsort(gaps, kind="stable")
    bridged = order[np.cumsum(gaps[order]) <= (ends - begins).sum()]
    ranges[bridged, 1] = ranges[bridged + 1, 0]
    return spans.as_pairs(spans.merge(ranges))


class PacketFeed:
    """The packets of some ranges. It holds one piece of bytes at a time, and with `pool` the next one too."""

    def __init__(
        self,
        index: ChunkIndex,
        ranges: list[tuple[int, int]],
        fetch: Fetch,
        piece_bytes: int = 1 << 30,
        pool: Executor | None = None,
    ) -> None:
        self._index, self._fetch, self._pool = index, fetch, pool
        self._pieces: list[tuple[int, int]] = []
        for first, stop in ranges:
            while first < stop:
                fits = int(index.ends.searchsorted(index.offsets[first] + piece_bytes, side="right"))
                self._pieces.append((first, min(stop, max(fits, first + 1))))
                first = self._pieces[-1][1]
        self._first = self._stop = self._base = 0
        self._data = memoryview(b"")
        self._ahead: tuple[int, Future[bytes]] | None = None

    def start(self) -> None:
        """Fetch the first piece now."""
        self._load(self._pieces[0][0])

    def verify(self) -> None:
        for first, stop in self._pieces:
            for packet in range(first, stop):
                self[packet]

    def __getitem__(self, packet: int) -> memoryview:
        if not self._first <= packet < self._stop:
            self._load(packet)
        begin = int(self._index.offsets[packet]) - self._base
        size = int(self._index.sizes[packet])
        data = self._data[begin : begin + size]
        if len(data) != size or zlib.crc32(data) != self._index.crcs[packet]:
            raise DamageError(f"packet {packet} does not match its checksum")
        return data

    def _load(self, packet: int) -> None:
        number = bisect_right(self._pieces, packet, key=lambda piece: piece[0]) - 1
        first, stop = self._pieces[number]
        if self._ahead and self._ahead[0] == number:
            data = self._ahead[1].result()
        else:
            first = packet  # a decoder that runs on has had the packets before
            data = self._read(first, stop)
        self._first, self._stop, self._base, self._data = first, stop, int(self._index.offsets[first]), memoryview(data)
        self._ahead = None
        if self._pool and number + 1 < len(self._pieces):
            self._ahead = (number + 1, self._pool.submit(self._read, *self._pieces[number + 1]))

    def _read(self, first: int, stop: int) -> bytes:
        return self._fetch(int(self._index.offsets[first]), int(self._index.ends[stop - 1]))
