"""Pictures that a source holds one by one: JPEGs, or plain pixels."""

import io
from collections import Counter
from collections.abc import Callable, Iterator
from fractions import Fraction
from typing import Literal

import numpy as np

from ...schema import spans
from ...schema.errors import DamageError, SourceError
from ...schema.spans import Array
from ...schema.video import remux
from ...schema.video.decoder import Picture, decode_jpeg
from ...schema.video.index import BLOSC, JPEG, Coding
from ...schema.video.remux import Chunk
from .inputs import require_picture_size
from .pictures import Chunks, Pictures, rows_per_chunk, split_rows

_FRAME_HEADERS = (0xC0, 0xC1, 0xC2)


class PixelFrames(Pictures):
    def __init__(self, name: str, count: int, height: int, width: int, read: Callable[[int], Array]) -> None:
        self.name, self.count, self._read = name, count, read
        self.coding = Coding(BLOSC, height, width, "rgb24")

    def decode(self, frames: Array) -> Iterator[Picture]:
        return map(self._read, frames.tolist())


class JpegFrames(Pictures):
    """Each JPEG is decoded once to prove it. `lost` marks those that are empty, cut short or broken."""

    seeks_fast = True

    def __init__(
        self,
        name: str,
        where: str,
        count: int,
        read: Callable[[int], bytes],
        fps: float,
        channels: Literal["rgb", "bgr"],
    ) -> None:
        self.name, self.count, self._read, self._rate = name, count, read, Fraction(fps)
        sizes: list[tuple[int, int] | None] = []
        self._bytes = 0
        for data in map(read, range(count)):
            self._bytes += len(data)
            sizes.append(_proven_size(data, where))
        usual = Counter(size for size in sizes if size).most_common(1)
        if not usual:
            raise SourceError(f"{where} has no JPEG that decodes.")
        self.coding = Coding(JPEG, *usual[0][0], "yuvj420p", channels=channels)
        self.lost = np.array([size != usual[0][0] for size in sizes])
        self._good = np.flatnonzero(~self.lost)

    def nearest_good(self) -> Array:
        return np.asarray(self._good[spans.nearest(self._good, np.arange(self.count))])

    def decode(self, frames: Array) -> Iterator[Picture]:
        return (decode_jpeg(self._read(number), self.coding) for number in frames.tolist())

    def copy(self, rows: Array) -> Chunks:
        length = rows_per_chunk(len(rows), self._bytes)
        return Chunks(length, self._chunks(split_rows(rows, length)))

    def _chunks(self, parts: list[Array]) -> Iterator[Chunk]:
        needed = [np.searchsorted(self._good, [part.min(), part.max() + 1]).tolist() for part in parts]
        for part, (first, stop) in zip(parts, remux.covering_ranges(needed, len(self._good)), strict=True):
            frames, order, file = self._good[first:stop], np.arange(stop - first), io.BytesIO()
            remux.mux(
                file,
                self.coding,
                self._rate,
                map(self._read, frames.tolist()),
                order,
                np.ones(len(order), bool),
            )
            yield remux.to_chunk(file.getvalue(), self.coding, frames, order, part)


def _proven_size(data: bytes, where: str) -> tuple[int, int] | None:
    # OpenCV fills the rest of a JPEG that ends early with grey, so the end marker must be there.
    size = _declared_size(data) if data.startswith(b"\xff\xd8") and data.endswith(b"\xff\xd9") else None
    if size is None or not all(size):
        return None
    require_picture_size(*size, where)
    try:
        decode_jpeg(data, Coding(JPEG, *size, "yuvj420p"))
    except DamageError:
        return None
    return size


def _declared_size(data: bytes) -> tuple[int, int] | None:
    """From the header, so that a huge picture is refused before it is decoded."""
    position = 2
    while position + 9 <= len(data) and data[position] == 0xFF:
        if data[position + 1] in _FRAME_HEADERS:
            return int.from_bytes(data[position + 5 : position + 7]), int.from_bytes(data[position + 7 : position + 9])
        position += 2 + int.from_bytes(data[position + 2 : position + 4])
    return None
