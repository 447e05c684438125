"""What the accounts of all containers share: ranges of bytes, and what the store holds of a payload."""

import zlib
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np

from epireel.common.text import counted
from epireel.schema.spans import Array

Range = tuple[int, int]


@dataclass(frozen=True)
class Held:
    names: Collection[str]
    """The topics, datasets or columns whose values were compared."""
    packets: Sequence[Array]
    """The keys of the packets in the store's chunks."""

    def has(self, keys: Sequence[int]) -> Array:
        return np.isin(np.array(keys, np.int64), np.concatenate([np.empty(0, np.int64), *self.packets]))

    def lacking_packets(self, keys: Sequence[int]) -> Iterator[str]:
        if lacking := int((~self.has(keys)).sum()):
            yield f"{lacking:,} of its {counted(len(keys), 'packet')}"


def packet_keys(sizes: Any, crcs: Any) -> Any:
    return sizes << 32 | crcs


def packet_key(data: Any) -> int:
    return int(packet_keys(memoryview(data).nbytes, zlib.crc32(data)))


def read_at(file: BinaryIO, start: int, length: int) -> bytes:
    file.seek(start)
    return file.read(length)


def gaps(ranges: Iterable[Range], size: int) -> list[Range]:
    """What the ranges, in any order, leave of a file."""
    joined: list[Range] = []
    for start, stop in ranges:  # most follow the one before, and there may be millions
        if joined and joined[-1][1] == start:
            start = joined.pop()[0]
        joined.append((start, stop))
    left, reached = [], 0
    for start, stop in [*sorted(joined), (size, size)]:
        if reached < min(start, size):
            left.append((reached, min(start, size)))
        reached = max(reached, start, stop)
    return left
