"""A Matroska file's payload is its clusters."""

from collections.abc import Collection, Iterator
from typing import BinaryIO, NamedTuple

import numpy as np

from epireel.common.text import counted
from epireel.converters.formats.payload import Held, Range, packet_key, read_at

_SEGMENT, _CLUSTER, _GROUP, _SIMPLE_BLOCK, _BLOCK, _TIMESTAMP = 0x18538067, 0x1F43B675, 0xA0, 0xA3, 0xA1, 0xE7
# CRC-32, Position, PrevSize, BlockDuration and ReferenceBlock.
_STRUCTURE = (0xBF, 0xA7, 0xAB, 0x9B, 0xFB)


class _Element(NamedTuple):
    id: int
    start: int
    body: int
    stop: int
    """Of one that is entered, where its first child starts."""


def fits(file: BinaryIO, size: int) -> bool:
    return read_at(file, 0, 4) == b"\x1a\x45\xdf\xa3"


def payload(file: BinaryIO, size: int) -> Iterator[Range]:
    """A live recorder gives its clusters no length, and their children then come one by one."""
    for element in _elements(file, 0, size, [_SEGMENT]):
        if element.id in (_CLUSTER, _GROUP, _SIMPLE_BLOCK, _TIMESTAMP):
            yield element.start, element.stop


def unheld(file: BinaryIO, size: int, held: Held) -> Iterator[str]:
    keys, times, stray, cluster_time = [], list[float](), 0, 0
    for start, stop in payload(file, size):
        stray += stop - start
        for kind, first, body, end in _elements(file, start, stop, [_CLUSTER, _GROUP]):
            if kind in (_SIMPLE_BLOCK, _BLOCK) and end - body > 4:
                block = read_at(file, body, end - body)
                track = _width(block[0])
                times.append(cluster_time + int.from_bytes(block[track : track + 2], signed=True))
                keys.append(packet_key(memoryview(block)[track + 3 :]))
            elif kind not in (_CLUSTER, _GROUP, _TIMESTAMP, *_STRUCTURE) or end - body > 8:
                continue
            elif kind == _TIMESTAMP:
                cluster_time = int.from_bytes(read_at(file, body, end - body))
            stray -= end - first
    yield from held.lacking_packets(keys)
    if stray:
        yield f"{counted(stray, 'byte')} among its packets"
    shown = np.sort(np.array(times, np.float64)[held.has(keys)])
    if len(shown) and np.abs(shown - np.linspace(0, shown[-1], len(shown))).max() > 1:
        yield "the times of its frames, which are not evenly spaced from 0"


def _elements(file: BinaryIO, start: int, stop: int, entered: Collection[int]) -> Iterator[_Element]:
    """In file order, up to the first that is none. One without a length is entered too."""
    while start < stop:
        head = read_at(file, start, min(12, stop - start))
        id_width = _width(head[0]) if head else 9
        width = _width(head[id_width]) if id_width <= 4 and id_width < len(head) else 9
        if width > 8 or id_width + width > len(head):
            return
        kind, unknown, body = int.from_bytes(head[:id_width]), (1 << 7 * width) - 1, start + id_width + width
        length = int.from_bytes(head[id_width : id_width + width]) & unknown
        end = body if kind in entered or length == unknown else min(body + length, stop)
        yield _Element(kind, start, body, end)
        start = end


def _width(first_byte: int) -> int:
    """Of a number whose leading zeros give its length."""
    return 9 - first_byte.bit_length()
