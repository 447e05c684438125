"""The bytes of an HDF5 file, as h5py is given them: cached if they are on a server, and with their heaps checked."""

import io
import os
import struct
from typing import Any

from cachetools import LRUCache

from epireel.converters.formats.paths import SourcePath

_PAGE_BYTES, _MOST_PAGES_AHEAD = 64 << 10, 64
_HEAP_START = b"GCOL\1"
_HEAP_HEADER, _HEAP_OBJECT = struct.Struct("<8xQ"), struct.Struct("<H6xQ")


class Hdf5Bytes(io.RawIOBase):
    """HDF5 reads in small pieces, and goes back to its indexes between them."""

    def __init__(self, file: SourcePath) -> None:
        self._size, self._position, self._is_remote = file.status().size, 0, bool(file.bucket)
        self._pages = LRUCache[int, bytes](4 * _MOST_PAGES_AHEAD)
        self._file = file.open()

    def close(self) -> None:
        if file := getattr(self, "_file", None):  # it is absent if the file did not open
            file.close()

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        out = memoryview(buffer).cast("B")
        done = self._read(self._position, out)
        if out[: len(_HEAP_START)] == _HEAP_START:
            self._require_sound_heap(self._position)
        self._position += done
        return done

    def _require_sound_heap(self, start: int) -> None:
        """A global heap holds texts and ragged rows. HDF5 never returns from one that has an object of no length."""

        def fields(form: struct.Struct, place: int) -> tuple[int, ...]:
            self._read(place, memoryview(data := bytearray(form.size)))
            return form.unpack(data)

        place, stop = start + _HEAP_HEADER.size, min(start + fields(_HEAP_HEADER, start)[0], self._size)
        while place + _HEAP_OBJECT.size <= stop:
            number, length = fields(_HEAP_OBJECT, place)
            step = _HEAP_OBJECT.size + -(-length // 8) * 8 if number else length  # object 0 is the free space
            if not 0 < step <= stop - place:
                raise OSError(f"its heap at byte {start:,} is damaged")
            place += step

    def _read(self, start: int, out: memoryview) -> int:
        if not self._is_remote:
            self._file.seek(start)
            return int(self._file.readinto(out))
        done = 0
        while done < len(out) and start + done < self._size:
            number, skipped = divmod(start + done, _PAGE_BYTES)
            if number not in self._pages:
                self._fetch(number, (skipped + len(out) - done - 1) // _PAGE_BYTES + 1)
            piece = memoryview(self._pages[number])[skipped : skipped + len(out) - done]
            out[done : done + len(piece)] = piece
            done += len(piece)
        return done

    def _fetch(self, first: int, needed: int) -> None:
        """The longer the run of pages that was read up to here, the further ahead."""
        behind = range(_MOST_PAGES_AHEAD)
        run = next((back for back in behind if first - back - 1 not in self._pages), _MOST_PAGES_AHEAD)
        self._file.seek(first * _PAGE_BYTES)
        data = self._file.read(min(max(needed, run), _MOST_PAGES_AHEAD) * _PAGE_BYTES)
        for start in range(0, len(data), _PAGE_BYTES):
            self._pages[first + start // _PAGE_BYTES] = data[start : start + _PAGE_BYTES]
