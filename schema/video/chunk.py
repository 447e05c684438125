"""The index at the end of a chunk, and reading packets through it.

The index has all that is needed to find, check and decode the packets of any row, so a read never opens the MP4.
Packets are fetched in a few byte ranges, and each is checked against its CRC-32.
docs/reference/format.md describes the bytes.
"""

import struct
import zlib
from bisect import bisect_right
from collections.abc import Callable
from concurrent.futures import Executor, Future
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from operator import itemgetter
from typing import Annotated, Literal

import msgspec
import numpy as np

from epireel.schema import limits
from epireel.schema.errors import DamageError
from epireel.schema.spans import Array

JPEG = "jpeg"
PNG = "png"
BLOSC = "blosc"
HIDDEN = -1
"""The frame number of a packet that is only there to be decoded, and that no row shows."""
MOST_REORDERED = 16

Fetch = Callable[[int, int], bytes]
"""Gives a chunk's bytes from a start to a stop."""

_BOX_TYPE = b"erix"
_MAGIC = b"epireel1"
_TRAILER = struct.Struct("<II8s")
_COUNTS = struct.Struct("<III")
_PACKET_FIELDS = ("offsets", "sizes", "crcs", "frames", "starts")
_Side = Annotated[int, msgspec.Meta(ge=1, le=limits.PICTURE_SIDE)]
_Tag = Annotated[int, msgspec.Meta(ge=0, le=255)]
_Flag = bool | msgspec.UnsetType


class Coding(msgspec.Struct, frozen=True):
    """How a stream's packets decode. Height and width are as coded, before the rotation."""

    codec: str
    height: _Side
    width: _Side
    pixel_format: str
    extradata: bytes = b""
    reorder_depth: Annotated[int, msgspec.Meta(ge=0, le=MOST_REORDERED)] = 0
    color_range: _Tag = 0
    colorspace: _Tag = 2
    color_primaries: _Tag = 2
    color_trc: _Tag = 2
    rotation: Literal[0, 90, 180, 270] = 0
    channels: Literal["rgb", "bgr"] = "rgb"
    depth_table: bytes | msgspec.UnsetType = msgspec.UNSET
    """For quantised depth, the millimetres of each code, as little-endian uint16."""
    mirrored: _Flag = msgspec.UNSET
    """Left to right, before the rotation."""
    parameters_vary: _Flag = msgspec.UNSET
    """The stream has other parameter sets than the extradata, so each keyframe carries the ones that it needs."""
    colours_vary: _Flag = msgspec.UNSET
    """Some frames have another pixel format, matrix or range than the first, which is the one described here."""

    @property
    def is_upright(self) -> bool:
        return not self.rotation and not self.mirrored

    @property
    def is_depth(self) -> bool:
        return self.pixel_format == "gray16le" or bool(self.depth_table)

    @property
    def shape(self) -> tuple[int, ...]:
        sides = (self.width, self.height) if self.rotation % 180 else (self.height, self.width)
        return sides if self.is_depth else (*sides, 3)

    @property
    def dtype(self) -> str:
        return "uint16" if self.is_depth else "uint8"


@dataclass(frozen=True, eq=False)
class ChunkIndex:
    """The arrays have one entry for each packet, in decoding order; `rows` has one for each row."""

    coding: Coding
    offsets: Array
    sizes: Array
    crcs: Array
    frames: Array
    """The packet's frame number in the source, or HIDDEN."""
    starts: Array
    """The packet from which decoding must start to get this one."""
    rows: Array
    """The packet that the row shows."""

    @cached_property
    def ends(self) -> Array:
        return np.asarray(self.offsets + self.sizes)

    @cached_property
    def limits(self) -> Array:
        """For each packet, where feeding the decoder can stop. Reordering delays a frame, at most to its GOP's end."""
        packets = np.arange(len(self.starts))
        gop_ends = np.append(np.flatnonzero(self.starts == packets), len(packets))
        depth = self.coding.reorder_depth
        # A frame also waits for those that it is predicted from, which may be shown after it.
        overtaken = (np.maximum.accumulate(self.frames) - self.frames).clip(max=MOST_REORDERED + 1)
        delay = np.maximum(4 * depth, overtaken + depth) if depth else 0
        return np.asarray(np.minimum(packets + 1 + delay, gop_ends[np.searchsorted(gop_ends, packets, side="right")]))

    @cached_property
    def last_shown(self) -> int:
        """The last packet that is not hidden."""
        return int(np.flatnonzero(self.frames != HIDDEN)[-1])

    @cached_property
    def longest_gop(self) -> int:
        """The most packets that one frame takes to decode from a fresh start."""
        return int((np.arange(len(self.starts)) - self.starts).max()) + 1

    @property
    def nbytes(self) -> int:
        return 7 * self.offsets.nbytes + self.rows.nbytes + 2000

    def encode(self) -> bytes:
        header = msgspec.json.encode(self.coding)
        arrays = [getattr(self, name) for name in (*_PACKET_FIELDS, "rows")]
        differences = np.concatenate([np.diff(array.astype(np.int64), prepend=0) for array in arrays]).astype("<i8")
        counts = _COUNTS.pack(len(header), len(self.sizes), len(self.rows))
        payload = zlib.compress(counts + header + differences.tobytes(), 1)
        size = 8 + len(payload) + _TRAILER.size
        return struct.pack(">I", size) + _BOX_TYPE + payload + _TRAILER.pack(size, zlib.crc32(payload), _MAGIC)


def box_size(tail: bytes) -> int:
    """The size of the index box at the end of these bytes."""
    if len(tail) < _TRAILER.size or not tail.endswith(_MAGIC):
        raise DamageError("its index is missing: the file is cut off or altered")
    size: int = _TRAILER.unpack(tail[-_TRAILER.size :])[0]
    if not 8 + _TRAILER.size < size <= limits.CHUNK_INDEX_BYTES:
        raise DamageError("its index has an impossible size")
    return size


def payload_crc(box: bytes) -> int:
    return int(_TRAILER.unpack(box[-_TRAILER.size :])[1])


def decode_index(box: bytes) -> ChunkIndex:
    payload = box[8 : -_TRAILER.size]
    if box_size(box) != len(box) or box[4:8] != _BOX_TYPE or zlib.crc32(payload) != payload_crc(box):
        raise DamageError("its index does not match its checksum")
    try:
        data = zlib.decompressobj().decompress(payload, limits.CHUNK_INDEX_BYTES)
        header_size, packets, rows = _COUNTS.unpack_from(data)
        coding = msgspec.json.decode(data[_COUNTS.size : _COUNTS.size + header_size], type=Coding)
        numbers = np.frombuffer(data[_COUNTS.size + header_size :], "<i8")
    except (zlib.error, struct.error, ValueError, RecursionError) as error:
        raise DamageError(f"its index cannot be read: {error}") from None
    if not packets or not rows or len(numbers) != len(_PACKET_FIELDS) * packets + rows:
        raise DamageError("its index has the wrong length")
    parts = np.split(numbers, packets * np.arange(1, len(_PACKET_FIELDS) + 1))
    index = ChunkIndex(coding, *(np.cumsum(part) for part in parts))
    if not _is_consistent(index):
        raise DamageError("its index has values that do not fit together")
    return index


def _is_consistent(index: ChunkIndex) -> bool:
    def within(values: Array, low: int, high: int | Array) -> bool:
        return bool(((values >= low) & (values < high)).all())

    packets = len(index.sizes)
    return (
        within(index.offsets, 0, 1 << 40)
        and within(index.sizes, 1, 1 << 30)
        and within(index.frames, HIDDEN, limits.ROWS)
        and within(index.starts, 0, np.arange(packets) + 1)
        and within(index.rows, 0, packets)
        and bool((index.offsets[1:] >= index.ends[:-1]).all())
        and bool((index.frames[index.rows] != HIDDEN).all())
    )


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


def checked_packets(index: ChunkIndex, fetch: Fetch, first: int, stop: int) -> list[memoryview]:
    """A few packets, in one read."""
    piece = memoryview(fetch(base := index.offsets.item(first), index.ends.item(stop - 1)))
    return [_checked(index, packet, piece, base) for packet in range(first, stop)]


def _checked(index: ChunkIndex, packet: int, piece: memoryview, base: int) -> memoryview:
    begin, size = index.offsets.item(packet) - base, index.sizes.item(packet)
    data = piece[begin : begin + size]
    if len(data) != size or zlib.crc32(data) != index.crcs.item(packet):
        raise DamageError(f"packet {packet} does not match its checksum")
    return data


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
        """Raise DamageError unless every packet matches its checksum."""
        for first, stop in self._pieces:
            for packet in range(first, stop):
                self[packet]

    def __getitem__(self, packet: int) -> memoryview:
        if not self._first <= packet < self._stop:
            self._load(packet)
        return _checked(self._index, packet, self._data, self._base)

    def _load(self, packet: int) -> None:
        number = bisect_right(self._pieces, packet, key=itemgetter(0)) - 1
        first, stop = self._pieces[number]
        if self._ahead and self._ahead[0] == number:
            data = self._ahead[1].result()
        else:
            first = packet  # a decoder that continues has had the earlier packets
            data = self._read(first, stop)
        self._first, self._stop, self._base, self._data = first, stop, self._index.offsets.item(first), memoryview(data)
        self._ahead = None
        if self._pool and number + 1 < len(self._pieces):
            self._ahead = (number + 1, self._pool.submit(self._read, *self._pieces[number + 1]))

    def _read(self, first: int, stop: int) -> bytes:
        return self._fetch(self._index.offsets.item(first), self._index.ends.item(stop - 1))
