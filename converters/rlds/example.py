"""A `tf.train.Example`: named lists of bytes, of 32-bit floats or of 64-bit integers.

The message is parsed here, and not by protobuf's library, so that images stay views of the record and numbers go
straight into arrays.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

Blobs = list[memoryview]
Flat = NDArray[Any] | Blobs

_BYTES, _FLOATS, _INTEGERS = 1, 2, 3
_VARINT, _DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}
_LONGEST_VARINT = 10


def parse_example(data: bytes) -> dict[str, Flat]:
    """Raises ValueError."""
    lists = {}
    for features in _members(memoryview(data), 1):
        for entry in _members(features, 1):
            members = dict(_fields(entry))
            lists[str(members.get(1, b""), "utf-8")] = _flat(members.get(2, entry[:0]))
    return lists


def _flat(feature: memoryview) -> Flat:
    values: Flat = []
    for kind, content in _fields(feature):
        # Numbers are usually packed into one field. Joined, those that are not have the same bytes.
        pieces = _members(content, 1)
        if kind == _BYTES:
            values = pieces
        elif kind == _FLOATS:
            values = np.frombuffer(b"".join(pieces), "<f4")
        elif kind == _INTEGERS:
            values = _integers(np.frombuffer(b"".join(pieces), np.uint8))
    return values


def _integers(codes: NDArray[np.uint8]) -> NDArray[np.int64]:
    if codes.max(initial=0) < 0x80:
        return codes.astype(np.int64)
    ends = np.flatnonzero(codes < 0x80)
    lengths = np.diff(ends, prepend=-1)
    if codes[-1] >= 0x80 or lengths.max() > _LONGEST_VARINT:
        raise ValueError("a list of integers is broken")
    values = codes[ends].astype(np.uint64)  # the last byte has the highest bits
    for back in range(1, lengths.max()):
        longer = np.flatnonzero(lengths > back)
        values[longer] = values[longer] << np.uint64(7) | codes[ends[longer] - back] & 0x7F
    return values.view(np.int64)


def _members(message: memoryview, number: int) -> Blobs:
    return [content for found, content in _fields(message) if found == number]


def _fields(message: memoryview) -> Iterator[tuple[int, memoryview]]:
    """Each field's number and bytes."""
    start, size = 0, len(message)
    while start < size:
        tag, start = _varint(message, start)
        if tag & 7 == _DELIMITED:
            length, start = _varint(message, start)
            stop = start + length
        elif tag & 7 == _VARINT:
            stop = _varint(message, start)[1]
        elif tag & 7 in _FIXED_BYTES:
            stop = start + _FIXED_BYTES[tag & 7]
        else:
            raise ValueError("a field is of an unknown type")
        if stop > size:
            raise ValueError("a field is longer than its message")
        yield tag >> 3, message[start:stop]
        start = stop


def _varint(message: memoryview, start: int) -> tuple[int, int]:
    """Its value, and where it stops."""
    value = shift = 0
    for code in message[start : start + _LONGEST_VARINT]:
        value |= (code & 0x7F) << shift
        shift += 7
        if code < 0x80:
            return value, start + shift // 7
    raise ValueError("a number has no end")
