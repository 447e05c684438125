"""A feature's pictures as a stream, and which frame goes with which row."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from epireel.converters.api import (
    ImageFrames,
    PixelFrames,
    SourceError,
    Span,
    StreamSpec,
    VideoFile,
    doubtful_pairing,
    limits,
    nearest,
    spans_where,
)
from epireel.converters.lerobot.clips import SPARE_FRAMES

_COPIED = (b"\xff\xd8", b"\x89P")
_DECODED = (b"BM", b"II", b"MM", b"RI")
_PNG_BITS = 24


@dataclass
class Paired:
    stream: StreamSpec
    findings: list[Span] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    originals: pa.Array | None = None
    """The images as they came, where the stream is not all that they held."""


def of_video(name: str, video: VideoFile, seconds: NDArray[Any], fps: float, doubt: str | None) -> Paired:
    """`doubt` is why the frames themselves may be the wrong ones, where they were cut from a shared file."""
    paired, unexplained = _paired(name, video, seconds, fps)
    if unexplained > SPARE_FRAMES:
        doubt = doubt or "its frames and rows do not end together, and nothing tells where they part"
    first = 0
    if not doubt and video.skips and video.count < len(seconds):
        first, doubt = video.skips[0][0], "a frame was lost there, and left no hole in its times"
    if doubt:
        paired.findings += doubtful_pairing(name, np.asarray(paired.stream.rows) >= first)
        paired.notes.append(
            f"Its rows{f' from {first} on' if first else ''} are bad, since {name} may show the pictures of other "
            f"rows: {doubt}. If you know that they are right, use "
            f"`epireel label --dismiss doubtful_pairing:{name}`."
        )
    return paired


def _paired(name: str, video: VideoFile, seconds: NDArray[Any], fps: float) -> tuple[Paired, int]:
    """By number where the counts agree. Otherwise by time, as LeRobot reads, unless the file has another rate.

    Also gives the number of frames, too many or too few, that the times do not account for.
    """
    rows = np.arange(len(seconds))
    if video.count == len(rows):
        return Paired(StreamSpec(video, rows)), 0
    period = float(np.median(np.diff(video.seconds))) if video.count > 1 else 1 / fps
    counts = f"{name} has {video.count:,} frames for {len(rows):,} rows."
    if abs(period * fps - 1) > 0.02 and abs(video.count - len(rows)) <= SPARE_FRAMES:
        ended = spans_where(rows >= video.count, f"{name}_ended")
        note = f"{counts} Its own times are at another rate, so it is paired by number."
        return Paired(StreamSpec(video, rows.clip(max=video.count - 1)), ended, [note]), 0
    # A file that starts late has lost its first frames, if there is room for them.
    times = video.seconds + (video.start_s if 0 < round(video.start_s / period) <= len(rows) - video.count else 0)
    frames = nearest(times, seconds)
    lacks, is_late = np.abs(times[frames] - seconds) > 0.51 * period, seconds > times[-1]
    findings = spans_where(lacks & ~is_late, f"{name}_gap") + spans_where(lacks & is_late, f"{name}_ended")
    fate = f"The {lacks.sum():,} rows without a frame are bad." if lacks.any() else "The rest are kept, and not shown."
    step = max(period, 1 / fps)
    surplus = round((times[-1] - seconds.max()) / step)
    if round(seconds[0] / step) > SPARE_FRAMES:  # the rows were cut from a longer take, and their times say where
        surplus = min(surplus, 0)
    return Paired(StreamSpec(video, frames), findings, [f"{counts} They are paired by time. {fate}"]), abs(surplus)


def of_images(name: str, key: str, column: pa.Array, fps: float, unit: Any) -> Paired:
    """JPEGs and 8-bit PNGs are copied. Depth and other formats are decoded, and stored without loss."""
    is_struct = pa.types.is_struct(column.type) and column.type.get_field_index("bytes") >= 0
    images = column.flatten()[column.type.get_field_index("bytes")] if is_struct else column
    if not (pa.types.is_binary(images.type) or pa.types.is_large_binary(images.type)) or images.null_count == len(
        images
    ):
        raise SourceError(f"The images of {key} are not in the table. epireel does not follow their paths.")

    def read(row: int) -> bytes:
        return images[row].as_py() or b""

    starts = {
        (data[:2], data[:2] == _COPIED[1] and data[_PNG_BITS:][:1] > b"\x08")
        for data in map(read, range(len(images)))
        if data
    }
    known = {start for start in starts if start[0] in _COPIED + _DECODED}
    if known in [{(start, False)} for start in _COPIED]:
        return Paired(StreamSpec(ImageFrames(key, len(images), read, fps)))

    def pixels(row: int) -> NDArray[Any]:
        return _as_stored(_decoded(read(row), key, row), unit)

    first = _decoded(read(0), key, 0)
    frames = PixelFrames(key, (len(images), *_as_stored(first, unit).shape), pixels)
    paired = Paired(StreamSpec(frames, kind="depth" if first.dtype.kind == "f" else None))  # floats are read as metres
    is_whole = first.dtype == np.uint8 or (first.dtype == np.uint16 and unit != "m")
    if not is_whole or first.shape[2:] == (4,):
        paired.originals = images
        what = "rounded to millimetres of 16 bits" if first.ndim == 2 else "read without its alpha channel"
        paired.notes.append(f"{name} is {what}. Its images are kept as they came, in the signal {name}_originals.")
    return paired


def _decoded(data: bytes, key: str, row: int) -> NDArray[Any]:
    import cv2

    if (
        data.startswith(_COPIED[1])
        and max(int.from_bytes(data[16:20]), int.from_bytes(data[20:24])) > limits.PICTURE_SIDE
    ):
        raise SourceError(f"The image of {key} in row {row} is over the limit of {limits.PICTURE_SIDE} pixels a side.")
    image = (
        cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_UNCHANGED)
        if 0 < len(data) <= limits.JPEG_BYTES
        else None
    )
    if image is None or (image.ndim == 3 and image.dtype != np.uint8):
        raise SourceError(f"The image of {key} in row {row} does not decode as 8-bit colour or as depth.")
    return np.asarray(image)


def _as_stored(image: NDArray[Any], unit: Any) -> NDArray[Any]:
    """RGB, or millimetres with 0 for no reading. Without a unit, floats are metres and integers millimetres."""
    if image.dtype == np.uint8:
        return np.ascontiguousarray(np.dstack([image] * 3) if image.ndim == 2 else image[..., 2::-1])
    is_metres = unit == "m" or (unit is None and image.dtype.kind == "f")
    millimetres = np.rint(image.astype(np.float64) * (1000 if is_metres else 1))
    return np.where((millimetres >= 0) & (millimetres <= 65535), millimetres, 0).astype(np.uint16)
