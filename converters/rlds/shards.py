"""TFRecord files. A record is a length of 8 bytes, its checksum, the data, and the data's checksum.

They have no index, so a record is reached by stepping from header to header. A worker remembers the steps that it has
taken in its last shard.
"""

import re
import struct
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import IO, NamedTuple

import google_crc32c

from epireel.converters.api import SourceError, SourcePath, remembered, require_file

_HEADER = struct.Struct("<QI")
FRAMING_BYTES = _HEADER.size + 4
_MOST_BYTES = 2 << 30  # protobuf's own limit
_PIECE_BYTES = 16 << 20
_GZIP = b"\x1f\x8b\x08"
# The upper half of a length, a checksum, and the first byte of an Example.
_LIKELY_HEADER = re.compile(rb"\0(?=\0\0\0....\n)", re.DOTALL)


class _Place(NamedTuple):
    """Where a record's data is."""

    start: int
    length: int


@dataclass(frozen=True)
class Shard:
    file: SourcePath
    count: int
    """How many records it should have."""

    def cut(self, number: int, out: Path, hash_of: Callable[[bytes], None]) -> None:
        """Write the data of one record, if its checksum is right."""
        index = remembered("rlds shard", self.file.version, lambda: _Index(self.file))
        with self.file.open() as opened, out.open("wb") as copy:
            place = index.place(opened, number, self.count)
            if not _is_intact(opened, place, hash_of, copy.write):
                raise SourceError(f"Record {number} of {self.file} is damaged: its checksum is wrong. Copy it again.")
            # Further records have no id, and must not be passed over in silence.
            if number == self.count - 1 and _length_in(opened.read(_HEADER.size)) is not None:
                raise SourceError(
                    f"{self.file} has {index.count(opened):,} records, but dataset_info.json lists {self.count:,}. "
                    'Correct its "shardLengths", or remove them to have the records counted.'
                )


def count_records(file: SourcePath) -> int:
    """From their headers alone. A damaged stretch counts as one."""
    if not file.status().size:
        return 0
    index = _Index(file)
    with file.open() as opened:
        return index.count(opened)


def framed(data: bytes) -> bytes:
    length = len(data).to_bytes(8, "little")
    return b"".join(part + _masked(google_crc32c.value(part)).to_bytes(4, "little") for part in (length, data))


def _is_intact(opened: IO[bytes], place: _Place, *readers: Callable[[bytes], object]) -> bool:
    """Whether the data has the checksum that follows it. The readers get it piece by piece."""
    opened.seek(place.start)
    crc = 0
    for done in range(0, place.length, _PIECE_BYTES):
        piece = opened.read(min(_PIECE_BYTES, place.length - done))
        crc = google_crc32c.extend(crc, piece)
        for reader in readers:
            reader(piece)
    return opened.read(4) == _masked(crc).to_bytes(4, "little")


def _masked(crc: int) -> int:
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def _length_in(header: bytes) -> int | None:
    """None unless it is an intact header."""
    if len(header) < _HEADER.size:
        return None
    length, crc = _HEADER.unpack(header)
    return length if crc == _masked(google_crc32c.value(header[:8])) else None


class _Index:
    """The places of a shard's records, found only as far as they are asked for."""

    def __init__(self, file: SourcePath) -> None:
        require_file(file)
        self._file, self._size, self._next = file, file.status().size, 0
        self._places: list[_Place | None] = []
        """None for a stretch without an intact header."""
        self._gaps: list[int] = []
        """Those of the stretches that may have held any number of records."""

    def count(self, opened: IO[bytes]) -> int:
        while self._next < self._size:
            self._step(opened)
        return len(self._places)

    def place(self, opened: IO[bytes], number: int, expected: int) -> _Place:
        while len(self._places) <= number and self._next < self._size:
            self._step(opened)
        found: int | None = number
        if self._gaps and number >= self._gaps[0]:
            # Only the records after the last gap have a certain number, which is counted from the file's end.
            from_end = number - expected + self.count(opened)
            found = from_end if from_end > self._gaps[-1] and self._next == self._size else None
        elif number >= len(self._places):
            raise SourceError(
                f"{self._file} ends before record {number} of the {expected:,} that are listed. It may be cut off."
            )
        if found is None or (place := self._places[found]) is None:
            raise SourceError(f"Record {number} of {self._file} is lost, since the file is damaged. Copy it again.")
        if place.start + place.length + 4 > self._size:
            raise SourceError(f"{self._file} is cut off in record {number}. Copy it again.")
        if place.length > _MOST_BYTES:
            raise SourceError(f"Record {number} of {self._file} is over the limit of {_MOST_BYTES >> 30} GiB.")
        return place

    def _step(self, opened: IO[bytes]) -> None:
        opened.seek(self._next)
        if (length := _length_in(header := opened.read(_HEADER.size))) is not None:
            self._places.append(_Place(self._next + _HEADER.size, length))
            self._next += FRAMING_BYTES + length
            return
        if not self._next and header.startswith(_GZIP):
            raise SourceError(f"{self._file} is compressed with gzip. Unpack it under the same name.")
        start, self._next = self._next, self._next_header(opened, self._next + 1)
        whole = _Place(start + _HEADER.size, self._next - start - FRAMING_BYTES)
        if whole.length < 0 or not _is_intact(opened, whole):
            self._gaps.append(len(self._places))
        self._places.append(None)

    def _next_header(self, opened: IO[bytes], start: int) -> int:
        """The offset of the first intact header from `start` on, or else the file's size."""
        for offset in range(start, self._size, step := 1 << 20):
            opened.seek(offset)
            piece = opened.read(step + _HEADER.size)
            for match in _LIKELY_HEADER.finditer(piece, 4):
                if _length_in(piece[match.start() - 4 : match.start() + 8]) is not None:
                    return offset + match.start() - 4
        return self._size
