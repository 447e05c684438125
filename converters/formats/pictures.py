"""The pictures of one stream, as a source holds them: the base class, plain pixels, and JPEG or PNG images."""

import io
import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from itertools import islice
from typing import Literal, NamedTuple, Self

import numpy as np

from epireel.converters.formats.paths import require_picture_size, require_rows
from epireel.schema import spans
from epireel.schema.errors import DamageError, SourceError
from epireel.schema.spans import Array
from epireel.schema.video import remux
from epireel.schema.video.bitstream import jpeg_frame_header
from epireel.schema.video.chunk import BLOSC, JPEG, PNG, Coding
from epireel.schema.video.decoder import Picture, decode_image, is_whole_jpeg
from epireel.schema.video.remux import Chunk

PNG_START = b"\x89PNG\r\n\x1a\n"

_PNG_END = b"IEND\xaeB`\x82"
JPEG_START, JPEG_END = b"\xff\xd8", b"\xff\xd9"
_JPEG_SCAN = b"\xff\xda"
_JPEG_MARKER = re.compile(rb"\xff[^\0\xd0-\xd7]")  # but for those that belong in a scan
_MOST_ROWS = 4096
_DEPTH_FRAMES = 32
_AIMED_BYTES = 48 << 20


@dataclass(frozen=True)
class Chunks:
    """The chunks of one stream, made one at a time."""

    rows: int
    """In each chunk, except perhaps the last."""
    each: Iterator[Chunk]
    lossy: bool = False


class Anomaly(NamedTuple):
    """Something unusual about a video. It goes into the episode's record."""

    kind: str
    note: str = ""
    """What a user should know, as the rest of a sentence that starts with the file's name."""
    unreadable: Sequence[int] = ()
    """The frames that cannot be read because of it."""
    damaged: Sequence[int] = ()
    """The frames that may look wrong because of it."""


class Pictures(ABC):
    """The frames of one stream, which the writer either copies or decodes."""

    name: str
    """The source's file, or the dataset in it."""
    count: int
    coding: Coding
    lossy = False
    """Some earlier conversion has changed the pixels."""
    seeks_fast = False
    """The `seek` profile has nothing to gain by encoding it again."""
    anomalies: Sequence[Anomaly] = ()

    @abstractmethod
    def decode(self, frames: Array) -> Iterator[Picture]:
        """The pictures with these frame numbers, which must be in ascending order."""

    def usual_rows(self) -> Array:
        """The frame that each row shows unless the source says otherwise: its own, or the nearest if that is lost."""
        return np.arange(self.count)

    def copy(self, rows: Array, kept: range | None = None) -> Chunks | None:
        """Chunks of the source's own packets, or None if it has none. They hold the `kept` frames, or else all."""
        return None


class PixelFrames(Pictures):
    """Plain pixels, read a frame at a time and stored without loss.

        PixelFrames("cam_high", dataset.shape, dataset.__getitem__)

    Args:
        name: the file, or the dataset in it.
        shape: (T, H, W, 3) for uint8 RGB, or (T, H, W) for uint16 depth in millimetres.
        read: gives the frame with a given number. A frame of another shape or type is a SourceError.
        lost: the numbers of frames that cannot be read. Their rows are marked bad, and show the nearest good frame.
    """

    def __init__(
        self, name: str, shape: tuple[int, ...], read: Callable[[int], Array], lost: Sequence[int] = ()
    ) -> None:
        if len(shape) < 3 or shape[3:] not in ((), (3,)):
            raise SourceError(f"{name} has shape {shape}, which is neither (T, H, W, 3) nor depth of (T, H, W).")
        require_rows(shape[0], name)
        require_picture_size(shape[1], shape[2], name)
        self.name, self.count, self._read = name, shape[0], read
        self.coding = Coding(BLOSC, shape[1], shape[2], "rgb24" if shape[3:] else "gray16le")
        self._good = np.delete(np.arange(self.count), list(lost))
        require_rows(len(self._good), name)

    def usual_rows(self) -> Array:
        return np.asarray(self._good[spans.nearest(self._good, np.arange(self.count))])

    def decode(self, frames: Array) -> Iterator[Picture]:
        shape, dtype = self.coding.shape, self.coding.dtype
        for number in frames.tolist():
            if ((frame := np.asarray(self._read(number))).shape, frame.dtype.name) != (shape, dtype):
                raise SourceError(f"Frame {number} of {self.name} is {frame.dtype} {frame.shape}, not {dtype} {shape}.")
            yield frame


class ImageFrames(Pictures):
    """One JPEG or 8-bit PNG a frame, copied as it is. Each is checked to decode.

        ImageFrames("cam_high", len(dataset), lambda row: dataset[row].tobytes(), channels="bgr")

    Args:
        name: the file, or the dataset in it.
        count: how many there are.
        read: gives the bytes of the image with a given number. Zeros at their end are padding. If an image is empty,
            cut off or broken, its row is marked bad and shows the nearest good image.
        fps: for players of the stored chunks.
        channels: "bgr" where RGB arrays were given to OpenCV's encoder, which swaps red and blue.
        is_16_bit: they are grey PNGs of 16 bits, such as depth in millimetres.
    """

    seeks_fast = True

    def __init__(
        self,
        name: str,
        count: int,
        read: Callable[[int], bytes],
        fps: float = 30,
        channels: Literal["rgb", "bgr"] = "rgb",
        is_16_bit: bool = False,
    ) -> None:
        require_rows(count, name)
        self.name, self.count, self._padded = name, count, read
        self._rate = Fraction(min(max(fps, 1e-3), 1e6)).limit_denominator(1001)  # within what an MP4 can state
        kinds: list[_ImageKind | None] = []
        self._bytes, before = 0, None
        for image in map(self._read, range(count)):
            self._bytes += len(image)
            headers = _headers_of_one_scan(image)
            is_alike = headers and headers == before and kinds[-1]
            kinds.append(kinds[-1] if is_alike else _kind_of(image, name, is_16_bit))
            before = headers
        if not any(kinds):
            raise SourceError(f"{name} has no JPEG or PNG that decodes.")
        ((usual, _),) = Counter(kind for kind in kinds if kind).most_common(1)
        pixel_format = "gray16le" if is_16_bit else "yuvj420p" if usual.codec == JPEG else "rgb24"
        self.coding = Coding(*usual, pixel_format, channels=channels)
        self._good = np.flatnonzero([kind == usual for kind in kinds])

    def without_torn(self) -> Self:
        """For a camera's own JPEGs, of which a lost USB packet leaves both ends. It costs half a decode each.

        If all fail, the camera more likely has a habit that only the strict decoder minds.
        """
        if self.coding.codec == JPEG and any(are_whole := [is_whole_jpeg(self._read(n)) for n in self._good.tolist()]):
            self._good = self._good[are_whole]
        return self

    def _read(self, number: int) -> bytes:
        return self._padded(number).rstrip(b"\0")

    def usual_rows(self) -> Array:
        return np.asarray(self._good[spans.nearest(self._good, np.arange(self.count))])

    def decode(self, frames: Array) -> Iterator[Picture]:
        return (decode_image(self._read(number), self.coding) for number in frames.tolist())

    def copy(self, rows: Array, kept: range | None = None) -> Chunks:
        good = self._good[slice(*self._good.searchsorted([kept.start, kept.stop]))] if kept else self._good
        length = rows_per_chunk(len(rows), self._bytes * len(good) / len(self._good))
        return Chunks(length, self._chunks(split_rows(rows, length), good))

    def _chunks(self, parts: list[Array], good: Array) -> Iterator[Chunk]:
        needed = [np.searchsorted(good, [part.min(), part.max() + 1]).tolist() for part in parts]
        for part, (first, stop) in zip(parts, remux.covering_ranges(needed, len(good)), strict=True):
            yield self._chunk(good[first:stop], part)

    def _chunk(self, frames: Array, rows: Array) -> Chunk:
        order, file = np.arange(len(frames)), io.BytesIO()
        remux.mux(file, self.coding, self._rate, map(self._read, frames.tolist()), order, np.ones(len(order), bool))
        return remux.to_chunk(file.getvalue(), self.coding, frames, order, rows)


def millimetres_in_unit(read: Callable[[int], Array], count: int) -> int:
    """For float depth of no stated unit: 1000 for metres, or 1 if most readings would then be too far for 16 bits.

        scale = millimetres_in_unit(lambda row: dataset[row], len(dataset))

    Args:
        read: gives the frame with a given number.
        count: how many there are. Up to 32 that have readings decide, from all over the episode.
    """
    spread = sorted(range(count), key=lambda row: row % -(-count // _DEPTH_FRAMES))
    readings = (frame[np.isfinite(frame) & (frame > 0)] for frame in map(read, spread))
    usual = [np.median(each.astype(np.float64)) for each in islice(filter(len, readings), _DEPTH_FRAMES)]
    return 1 if usual and np.median(usual) * 1000 >= 1 << 16 else 1000


def rows_per_chunk(rows: int, total_bytes: float) -> int:
    """Equal chunks, long enough that few packets repeat, and small enough to hold in memory."""
    most = max(1, min(_MOST_ROWS, int(_AIMED_BYTES * rows / max(total_bytes, 1))))
    return -(-rows // -(-rows // most))


def split_rows(rows: Array, length: int) -> list[Array]:
    return [rows[start : start + length] for start in range(0, len(rows), length)]


class _ImageKind(NamedTuple):
    codec: str
    height: int
    width: int


def _headers_of_one_scan(image: bytes) -> bytes | None:
    """All that decides whether such a JPEG decodes, since libjpeg only warns of faults within a scan."""
    if not image.startswith(JPEG_START) or not image.endswith(JPEG_END) or (scan := image.find(_JPEG_SCAN)) < 0:
        return None
    start = scan + 2 + int.from_bytes(image[scan + 2 : scan + 4])
    marker = _JPEG_MARKER.search(image, start)
    return image[:start] if marker and start < marker.start() == len(image) - 2 else None


def jpeg_size(image: bytes) -> tuple[int, int]:
    """The height and width in its header, or zeros."""
    header = jpeg_frame_header(memoryview(image))
    return int.from_bytes(header[5:7]), int.from_bytes(header[7:9])


def png_size(image: bytes) -> tuple[int, int]:
    return int.from_bytes(image[20:24]), int.from_bytes(image[16:20])


def _kind_of(image: bytes, where: str, is_16_bit: bool) -> _ImageKind | None:
    """None unless it is a complete JPEG or PNG of those bits that decodes."""
    has_the_bits = image[24:26] == b"\x10\0" if is_16_bit else image[24:25] <= b"\x08"
    # OpenCV fills the rest of a JPEG that ends early with grey, so the end marker must be there.
    if image.startswith(JPEG_START) and image.endswith(JPEG_END) and not is_16_bit:
        kind = _ImageKind(JPEG, *jpeg_size(image))
    elif image.startswith(PNG_START) and image.endswith(_PNG_END) and has_the_bits:
        kind = _ImageKind(PNG, *png_size(image))
    else:
        return None
    if not kind.height or not kind.width:
        return None
    require_picture_size(kind.height, kind.width, where)  # before a huge picture is decoded
    try:
        decode_image(image, Coding(*kind, "gray16le" if is_16_bit else "rgb24"))
    except DamageError:
        return None
    return kind
