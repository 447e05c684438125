"""Frames made fit to look at: small, RGB, and with depth in colour."""

from collections.abc import Iterable
from contextlib import closing
from functools import lru_cache

import cv2
import numpy as np

from ..readers.cursor import Cursor
from ..readers.episode import EpisodeReader
from ..schema.spans import Array
from .markup import Html, data_uri, tag

Size = tuple[int, int]
DepthRange = tuple[int, int]
"""The millimetres at the two ends of the colour scale."""

_DEPTH_SAMPLES = 5


def stream_names(data: EpisodeReader) -> list[str]:
    return [name for name, key in data.keys.items() if key.is_picture]


def size_to_fit(shape: tuple[int, ...], box: Size) -> Size:
    """The largest size of the same proportions in the box."""
    scale = min(box[0] / shape[0], box[1] / shape[1])
    return max(1, round(shape[0] * scale)), max(1, round(shape[1] * scale))


def evenly_spaced(count: int, most: int) -> list[int]:
    """At most `most` evenly spaced numbers below `count`, with the first and the last."""
    return [int(number) for number in np.linspace(0, count - 1, min(count, most)).round()]


def empty_frames(data: EpisodeReader, stream: str, count: int, size: Size) -> Array:
    """A cursor scales to the size of what it fills, so no whole frame is ever held."""
    key = data.keys[stream]
    return np.empty((count, *size, *key.shape[2:]), key.dtype)


def small_frames(data: EpisodeReader, stream: str, rows: list[int], box: Size) -> Array:
    frames = empty_frames(data, stream, len(rows), size_to_fit(data.keys[stream].shape, box))
    with closing(Cursor(data, stream, [rows])) as cursor:
        cursor.fill(frames)
    return frames


def depth_range(frames: Array) -> DepthRange:
    """Zero is no measurement, and a few stray pixels must not flatten the rest."""
    measured = frames[frames > 0]
    near, far = np.percentile(measured, [1, 99]) if measured.size else (0, 1)
    return int(near), max(int(far), int(near) + 1)


def sampled_depth_range(data: EpisodeReader, stream: str, rows: Array) -> DepthRange:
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


def depth_legend(limits: DepthRange) -> str:
    return f"red {limits[0]:,} mm to blue {limits[1]:,} mm"


def in_colour(frames: Array) -> tuple[Iterable[Array], str | None]:
    """RGB frames, and for depth what the colours mean."""
    if frames.ndim == 4:
        return frames, None
    limits = depth_range(frames)
    return [depth_in_colour(frame, limits) for frame in frames], depth_legend(limits)


def jpeg(frame: Array) -> bytes:
    return bytes(cv2.imencode(".jpg", frame[..., ::-1], [cv2.IMWRITE_JPEG_QUALITY, 85])[1])


def figure(frame: Array, caption: str, reasons: Iterable[str] = ()) -> Html:
    """With `reasons` it is marked as bad."""
    why = ", ".join(reasons)
    return tag(
        "figure.bad" if why else "figure",
        tag("img", src=data_uri("image/jpeg", jpeg(frame)), alt=caption),
        tag("figcaption", caption, tag("b", f" {why}") if why else None),
        style=f"width:{max(frame.shape[1], 64)}px",
    )
