"""Pictures that a source holds one by one: JPEGs, PNGs or plain pixels."""

import io
import struct
from collections import Counter
from collections.abc import Callable, Iterator
from fractions import Fraction
from typing import Literal

import numpy as np

from epireel.converters.formats.paths import require_picture_size, require_rows
from epireel.converters.formats.pictures import Chunks, Pictures, rows_per_chunk, split_rows
from epireel.schema import spans
from epireel.schema.errors import DamageError, SourceError
from epireel.schema.spans import Array
from epireel.schema.video import remux
from epireel.schema.video.bitstream import jpeg_frame_header
from epireel.schema.video.chunk import BLOSC, JPEG, PNG, Coding
from epireel.schema.video.decoder import Picture, decode_image
from epireel.schema.video.remux import Chunk

# MERGED from images.py: Pictures that a source holds one by one: JPEGs, PNGs or plain pixels.


_PNG_START, _PNG_END = b"\x89PNG\r\n\x1a\n", b"IEND\xaeB`\x82"


class PixelFrames(Pictures):
    """Plain pixels, read a frame at a time and stored without loss.

        PixelFrames("cam_high", dataset.shape, dataset.__getitem__)

    Args:
        name: the file, or the dataset in it.
        shape: (T, H, W, 3) for uint8 RGB, or (T, H, W) for uint16 depth in millimetres.
        read: gives the frame of a number. One of another shape or type is a SourceError.
    """

    def __init__(self, name: str, shape: tuple[int, ...], read: Callable[[int], Array]) -> None:
        if len(shape) < 3 or shape[3:] not in ((), (3,)):
            raise SourceError(f"{name} has shape {shape}, which is neither (T, H, W, 3) nor depth of (T, H, W).")
        require_rows(shape[0], name)
        require_picture_size(shape[1], shape[2], name)
        self.name, self.count, self._read = name, shape[0], read
        self.coding = Coding(BLOSC, shape[1], shape[2], "rgb24" if shape[3:] else "gray16le")

    def decode(self, frames: Array) -> Iterator[Picture]:
        shape, dtype = self.coding.shape, self.coding.dtype
        for number in frames.tolist():
            if ((frame := np.asarray(self._read(number))).shape, frame.dtype.name) != (shape, dtype):
                raise SourceError(f"Frame {number} of {self.name} is {frame.dtype} {frame.shape}, not {dtype} {shape}.")
            yield frame


class ImageFrames(Pictures):
    """One JPEG or 8-bit PNG a frame, copied as it is. Each is decoded once to prove it.

        ImageFrames("cam_high", len(dataset), lambda row: dataset[row].tobytes(), channels="bgr")

    Args:
        name: the file, or the dataset in it.
        count: how many there are.
        read: gives the bytes of a number. Zeros at their end are padding. An image that is empty, cut short or
            broken is lost: its row is bad, and shows the nearest good one.
        fps: for players of the stored chunks.
        channels: "bgr" where RGB arrays were given to OpenCV's encoder, which swaps red and blue.
    """

    seeks_fast = True

    def __init__(
        self,
        name: str,
        count: int,
        read: Callable[[int], bytes],
        fps: float = 30,
        channels: Literal["rgb", "bgr"] = "rgb",
    ) -> None:
        require_rows(count, name)
        self.name, self.count, self._padded = name, count, read
        self._rate = Fraction(min(max(fps, 1e-3), 1e6)).limit_denominator(1001)  # as much as an MP4 can say
        sizes: list[tuple[str, int, int] | None] = []
        self._bytes = 0
        for data in map(self._read, range(count)):
            self._bytes += len(data)
            sizes.append(_proven_size(data, name))
        usual = Counter(size for size in sizes if size).most_common(1)
        if not usual:
            raise SourceError(f"{name} has no JPEG or PNG that decodes.")
        self.coding = Coding(*usual[0][0], "yuvj420p" if usual[0][0][0] == JPEG else "rgb24", channels=channels)
        self._good = np.flatnonzero([size == usual[0][0] for size in sizes])

    def _read(self, number: int) -> bytes:
        return self._padded(number).rstrip(b"\0")

    def usual_rows(self) -> Array:
        return np.asarray(self._good[spans.nearest(self._good, np.arange(self.count))])

    def decode(self, frames: Array) -> Iterator[Picture]:
        return (decode_image(self._read(number), self.coding) for number in frames.tolist())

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


def _proven_size(data: bytes, where: str) -> tuple[str, int, int] | None:
    """Its codec, height and width."""
    # OpenCV fills the rest of a JPEG that ends early with grey, so the end marker must be there.
    codec, size = JPEG, _declared_size(data) if data.startswith(b"\xff\xd8") and data.endswith(b"\xff\xd9") else None
    if data.startswith(_PNG_START) and data.endswith(_PNG_END) and data[24:25] <= b"\x08":
        codec, size = PNG, (int.from_bytes(data[20:24]), int.from_bytes(data[16:20]))
    if size is None or not all(size):
        return None
    require_picture_size(*size, where)
    try:
        decode_image(data, Coding(codec, *size, "rgb24"))
    except DamageError:
        return None
    return codec, *size


def _declared_size(data: bytes) -> tuple[int, int] | None:
    """From the header, so that a huge picture is refused before it is decoded."""
    header = jpeg_frame_header(memoryview(data))
    return (int.from_bytes(header[5:7]), int.from_bytes(header[7:9])) if header else None


# MERGED from bare_images.py: Whether an image file says anything that its decoded pixels do not.


_PNG, _TIFF = b"\x89PNG\r\n\x1a\n", b"II*\0\x08\0\0\0"
# The bit depth and the colour type of 8-bit grey, 16-bit grey and 8-bit RGB.
_KEPT_WHOLE = (b"\x08\x00", b"\x10\x00", b"\x08\x02")
_TAG = struct.Struct("<H2xII")
_TAGS = 9
_WIDTH, _HEIGHT = 256, 257


def is_only_pixels(image: bytes) -> bool:
    return _is_bare_png(image) if image.startswith(_PNG) else image.startswith(_TIFF) and _is_bare_tiff(image)


def _is_bare_png(image: bytes) -> bool:
    start, kind = len(_PNG), b""
    while kind != b"IEND" and (kind := image[start + 4 : start + 8]) in (b"IHDR", b"IDAT", b"IEND"):
        start += 12 + int.from_bytes(image[start : start + 4])
    return image[24:26] in _KEPT_WHOLE and kind == b"IEND" and start == len(image)


def _is_bare_tiff(image: bytes) -> bool:
    """As Pillow writes depth: one directory, and then one strip of 16-bit grey without compression."""
    stop = len(_TIFF) + 2 + _TAGS * _TAG.size
    if image[len(_TIFF) : len(_TIFF) + 2] != _TAGS.to_bytes(2, "little") or image[stop : stop + 4] != bytes(4):
        return False
    tags = {tag: value for tag, count, value in _TAG.iter_unpack(image[len(_TIFF) + 2 : stop]) if count == 1}
    width, height, start = tags.pop(_WIDTH, 0), tags.pop(_HEIGHT, 0), stop + 4
    # Bits, compression, what 0 means; the strip's start, rows and bytes; the order of planes.
    usual = {258: 16, 259: 1, 262: 1, 273: start, 278: height, 279: 2 * width * height, 284: 1}
    return tags == usual and len(image) == start + 2 * width * height
