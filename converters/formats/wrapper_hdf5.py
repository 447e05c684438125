"""An HDF5 file's payload is the values of its datasets."""

import struct
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, BinaryIO

from epireel.converters.formats.payload import Held, Range, read_at

_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_HEAP_ID = struct.Struct("<IQI")
_HEAP_HEADER = struct.Struct("<4s4xQ")
_HEAP_OBJECT = struct.Struct("<H6xQ")


def fits(file: BinaryIO, size: int) -> bool:
    """A user block of 512 bytes, or of that doubled any number of times, may come first."""
    starts = [0, *(1 << power for power in range(9, min(size.bit_length(), 27)))]
    return any(read_at(file, start, len(_SIGNATURE)) == _SIGNATURE for start in starts)


def payload(file: BinaryIO, size: int) -> Iterator[Range]:
    import h5py

    with h5py.File(file, "r") as content:
        for _, dataset in _datasets(content):
            ranges = _ranges(file, dataset, content.userblock_size)
            yield from ranges
            is_ragged = h5py.check_vlen_dtype(dataset.dtype) not in (None, str, bytes)
            is_plain = not dataset.id.get_create_plist().get_nfilters()
            if is_ragged and is_plain and content.id.get_create_plist().get_sizes() == (8, 8):
                yield from _in_heaps(file, size, ranges, content.userblock_size)


def unheld(file: BinaryIO, size: int, held: Held) -> Iterator[str]:
    import h5py

    with h5py.File(file, "r") as content:
        compared = [content[name] for name in held.names]  # a dataset may have several names
        for name, dataset in _datasets(content):
            if dataset not in compared and _ranges(file, dataset, content.userblock_size):
                yield name


def _datasets(content: Any) -> list[tuple[str, Any]]:
    """At any depth, and by hard links alone."""
    import h5py

    found: list[tuple[str, Any]] = []
    content.visititems(lambda name, item: found.append((name, item)))
    return [(name, item) for name, item in found if isinstance(item, h5py.Dataset)]


def _ranges(file: BinaryIO, dataset: Any, user_block: int) -> list[Range]:
    """Nothing for one whose values lie in its header, or in other files."""
    if dataset.is_virtual or dataset.external or not (length := dataset.id.get_storage_size()):
        return []
    if not dataset.chunks:
        return [] if (start := dataset.id.get_offset()) is None else [(start, start + length)]
    chunks: list[Any] = []
    dataset.id.chunk_iter(chunks.append)
    shift, first = 0, chunks[0]
    # Some releases of HDF5 count a chunk's place from the end of the user block.
    if (
        user_block
        and read_at(file, first.byte_offset, first.size) != dataset.id.read_direct_chunk(first.chunk_offset)[1]
    ):
        shift = user_block
    return [(shift + chunk.byte_offset, shift + chunk.byte_offset + chunk.size) for chunk in chunks]


def _in_heaps(file: BinaryIO, size: int, ranges: list[Range], user_block: int) -> Iterator[Range]:
    """Rows of different lengths lie in global heaps, beside the texts of attributes."""
    wanted = defaultdict(set)
    for start, stop in ranges:
        for length, heap, number in _HEAP_ID.iter_unpack(read_at(file, start, min(stop, size) - start)):
            if length:
                wanted[user_block + heap].add(number)
    for heap, numbers in wanted.items():
        signature, length = _HEAP_HEADER.unpack(read_at(file, heap, _HEAP_HEADER.size))
        start = heap + _HEAP_HEADER.size
        while signature == b"GCOL" and start + _HEAP_OBJECT.size <= min(heap + length, size):
            number, used = _HEAP_OBJECT.unpack(read_at(file, start, _HEAP_OBJECT.size))
            if not number:  # the free space
                break
            start += _HEAP_OBJECT.size
            if number in numbers:
                yield start, start + used
            start += -(-used // 8) * 8
