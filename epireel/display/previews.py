"""Frames made fit to look at: small, RGB, and with depth in colour."""

from contextlib import closing
from functools import lru_cache
from typing import NamedTuple

import cv2
import numpy as np

from epireel.readers.cursor import Cursor
from epireel.readers.episode import Episode
from epireel.schema.spans import Array

Size = tuple[int, int]
_DEPTH_SAMPLES = 5
_THUMBNAIL = (120, 160)


class DepthRange(NamedTuple):
    """The millimetres at the two ends of the colour scale."""

    near: int
    far: int

    def __str__(self) -> str:
        return f"red {self.near:,} mm to blue {self.far:,} mm"


def stream_names(data: Episode) -> list[str]:
    return [name for name, key in data.key_info.items() if key.is_picture]


def size_to_fit(shape: tuple[int, ...], box: Size) -> Size:
    """The largest size of the same proportions in the box."""
    scale = min(box[0] / shape[0], box[1] / shape[1])
    return max(1, round(shape[0] * scale)), max(1, round(shape[1] * scale))


def evenly_spaced(count: int, most: int) -> list[int]:
    """At most `most` evenly spaced numbers below `count`, with the first and the last."""
    return [int(number) for number in np.linspace(0, count - 1, min(count, most)).round()]


def empty_frames(data: Episode, stream: str, count: int, size: Size) -> Array:
    """A cursor scales to the size of what it fills, so no whole frame is ever held."""
    key = data.key_info[stream]
    return np.empty((count, *size, *key.shape[2:]), key.dtype)


def small_frames(data: Episode, stream: str, rows: list[int], box: Size) -> Array:
    frames = empty_frames(data, stream, len(rows), size_to_fit(data.key_info[stream].shape, box))
    with closing(Cursor(data, stream, [rows])) as cursor:
        cursor.fill(frames)
    return frames


def depth_range(frames: Array) -> DepthRange:
    """Zero is no measurement, and a few stray pixels must not flatten the rest."""
    measured = frames[frames > 0]
    near, far = np.percentile(measured, [1, 99]) if measured.size else (0, 1)
    return DepthRange(int(near), max(int(far), int(near) + 1))


def sampled_depth_range(data: Episode, stream: str, rows: Array) -> DepthRange:
    return depth_range(small_frames(data, stream, rows[evenly_spaced(len(rows), _DEPTH_SAMPLES)].tolist(), (120, 160)))


def depth_in_colour(frame: Array, limits: DepthRange) -> Array:
    """Near is red, far is blue, and no measurement is black."""
    return np.asarray(_depth_palette(limits).take(frame, axis=0))


@lru_cache(16)
def _depth_palette(limits: DepthRange) -> Array:
    near, far = limits
    levels = 235 - 215 * ((np.arange(1 << 16) - near) / (far - near)).clip(0, 1)
    palette = cv2.applyColorMap(levels.astype(np.uint8)[:, None], cv2.COLORMAP_TURBO)[:, 0, ::-1].copy()
    palette[0] = 0
    return np.asarray(palette)


class Filmstrip(NamedTuple):
    rows: list[int]
    jpegs: list[bytes]
    width: int
    depth_range: DepthRange | None


def filmstrip(frames: Array, rows: list[int]) -> Filmstrip:
    limits = depth_range(frames) if frames.ndim == 3 else None
    coloured = (depth_in_colour(frame, limits) if limits else frame for frame in frames)
    return Filmstrip(rows, list(map(jpeg, coloured)), frames.shape[2], limits)


def jpeg(picture: Array) -> bytes:
    return bytes(cv2.imencode(".jpg", picture[..., ::-1], [cv2.IMWRITE_JPEG_QUALITY, 85])[1])


def main_stream(data: Episode) -> str:
    """The one that stands for an episode with a camera."""
    return min(stream_names(data), key=lambda name: data.key_info[name].kind != "rgb")


def thumbnail(data: Episode, row: int) -> bytes:
    return filmstrip(small_frames(data, main_stream(data), [row], _THUMBNAIL), [row]).jpegs[0]
