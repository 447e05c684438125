"""A container is its payload, which the store holds as packets or values, and its wrapper, which is every other byte.

The wrapper is kept as it is, so a tag, a box or a record needs nobody to know it. Each format says where its payload
lies, and what of that the store lacks.
"""

from collections.abc import Iterator
from typing import BinaryIO, Protocol

import msgpack

from epireel.converters.formats import wrapper_hdf5, wrapper_matroska, wrapper_mcap, wrapper_mp4, wrapper_parquet
from epireel.converters.formats.payload import Held, Range, gaps, read_at
from epireel.schema.side_files import MOST_BYTES


class Format(Protocol):
    def fits(self, file: BinaryIO, size: int) -> bool: ...

    def payload(self, file: BinaryIO, size: int) -> Iterator[Range]: ...

    def unheld(self, file: BinaryIO, size: int, held: Held) -> Iterator[str]: ...


# HDF5 comes last, since its user block may begin like any other file.
_FORMATS: tuple[Format, ...] = (wrapper_mp4, wrapper_matroska, wrapper_mcap, wrapper_parquet, wrapper_hdf5)


def format_of(file: BinaryIO, size: int) -> Format | None:
    return next((each for each in _FORMATS if each.fits(file, size)), None)


def wrapper_of(file: BinaryIO, size: int) -> bytes | None:
    """A MessagePack list of [offset, bytes]. None for another kind of file, or where it is over the limit."""
    if (kind := format_of(file, size)) is None:
        return None
    ranges = gaps(kind.payload(file, size), size)
    if sum(stop - start for start, stop in ranges) > MOST_BYTES:
        return None
    # The empty piece gives the file's length.
    packed: bytes = msgpack.packb(
        [*([start, read_at(file, start, stop - start)] for start, stop in ranges), [size, b""]]
    )
    return packed if len(packed) <= MOST_BYTES else None
