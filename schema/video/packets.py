"""Which bytes of a chunk some rows need, fetched in few ranges and checked packet by packet."""

import zlib
from bisect import bisect_right
from collections.abc import Callable
from concurrent.futures import Executor, Future
from itertools import pairwise
from operator import itemgetter

from epireel.schema.errors import DamageError
from epireel.schema.video.index import ChunkIndex

Fetch = Callable[[int, int], bytes]


def packet_ranges(index: ChunkIndex, wanted: list[int]) -> list[tuple[int, int]]:
    """The packets that decoding `wanted` may feed. Gaps are bridged while that at most doubles the bytes.

    In plain Python, since most calls are for a few packets.
    """
    ranges: list[tuple[int, int]] = []
    for first, stop in sorted({(index.starts.item(packet), index.limits.item(packet)) for packet in wanted}):
        if ranges and first <= ranges[-1][1]:
            first, stop = ranges[-1][0], max(stop, ranges.pop()[1])
        ranges.append((first, stop))
    if len(ranges) == 1:
        return ranges
    places = [(index.offsets.item(first), index.ends.item(stop - 1)) for first, stop in ranges]
    spare = sum(end - begin for begin, end in places)
    gaps = sorted((after[0] - before[1], number) for number, (before, after) in enumerate(pairwise(places)))
    unbridged = sorted(number for gap, number in gaps if (spare := spare - gap) < 0)
    return [(ranges[first + 1][0], ranges[last][1]) for first, last in pairwise([-1, *unbridged, len(ranges) - 1])]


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
                most = index.offsets.item(first) + piece_bytes
                fits = stop if index.ends.item(stop - 1) <= most else int(index.ends.searchsorted(most, side="right"))
                self._pieces.append((first, max(fits, first + 1)))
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
        begin, size = self._index.offsets.item(packet) - self._base, self._index.sizes.item(packet)
        data = self._data[begin : begin + size]
        if len(data) != size or zlib.crc32(data) != self._index.crcs.item(packet):
            raise DamageError(f"packet {packet} does not match its checksum")
        return data

    def _load(self, packet: int) -> None:
        number = bisect_right(self._pieces, packet, key=itemgetter(0)) - 1
        first, stop = self._pieces[number]
        if self._ahead and self._ahead[0] == number:
            data = self._ahead[1].result()
        else:
            first = packet  # a decoder that runs on has had the packets before
            data = self._read(first, stop)
        self._first, self._stop, self._base, self._data = first, stop, self._index.offsets.item(first), memoryview(data)
        self._ahead = None
        if self._pool and number + 1 < len(self._pieces):
            self._ahead = (number + 1, self._pool.submit(self._read, *self._pieces[number + 1]))

    def _read(self, first: int, stop: int) -> bytes:
        return self._fetch(self._index.offsets.item(first), self._index.ends.item(stop - 1))
