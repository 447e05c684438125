"""Frames for display: small RGB previews with depth in colour, several streams as tiles, and videos for a browser.

Streams that play together are tiles of one picture, so they always show the same row. Videos are H.264 in 4:2:0, which
browsers play, and have a size limit.
"""

import io
import math
from collections.abc import Generator, Iterable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from fractions import Fraction
from functools import lru_cache, partial
from typing import NamedTuple

import cv2
import msgspec
import numpy as np

from epireel.common.machine import usable_cores
from epireel.readers import cursor as decoders
from epireel.readers.cursor import Cursor
from epireel.readers.episode import Episode
from epireel.schema import spans
from epireel.schema.spans import Array
from epireel.schema.video.chunk import Coding
from epireel.schema.video.encoder import write_video

Size = tuple[int, int]
_DEPTH_SAMPLES = 5
_THUMBNAIL = (120, 160)

NO_ROW = -1
BACKGROUND = 20

_NARROWEST_CELL, _NARROWEST_CAPTIONED = 160, 320

# Limited-range BT.601 of sRGB pixels. Without these tags, browsers would guess by the picture's size.
_COLOURS = {"color_range": 1, "colorspace": 6, "color_primaries": 1, "color_trc": 13}
_HIGHEST_BIT_RATE = 20_000_000


class DepthRange(NamedTuple):
    """The millimetres at the two ends of the colour scale."""

    near: int
    far: int

    def __str__(self) -> str:
        return f"red {self.near:,} mm to blue {self.far:,} mm"


def stream_names(episode: Episode) -> list[str]:
    return [name for name, key in episode.key_info.items() if key.is_picture]


def size_to_fit(shape: tuple[int, ...], box: Size) -> Size:
    """The largest size of the same proportions in the box."""
    scale = min(box[0] / shape[0], box[1] / shape[1])
    return max(1, round(shape[0] * scale)), max(1, round(shape[1] * scale))


def evenly_spaced(count: int, most: int) -> list[int]:
    """At most `most` evenly spaced numbers below `count`, with the first and the last."""
    return [int(number) for number in np.linspace(0, count - 1, min(count, most)).round()]


def empty_frames(episode: Episode, stream: str, count: int, size: Size) -> Array:
    """A cursor scales frames to the size of the array that it fills, so no full-size frame is kept."""
    key = episode.key_info[stream]
    return np.empty((count, *size, *key.shape[2:]), key.dtype)


def small_frames(episode: Episode, stream: str, rows: list[int], box: Size) -> Array:
    frames = empty_frames(episode, stream, len(rows), size_to_fit(episode.key_info[stream].shape, box))
    with closing(Cursor(episode, stream, [rows])) as cursor:
        cursor.fill(frames)
    return frames


def _depth_range(frames: Array) -> DepthRange:
    """Zero is no measurement, and a few stray pixels must not flatten the rest."""
    measured = frames[frames > 0]
    near, far = np.percentile(measured, [1, 99]) if measured.size else (0, 1)
    return DepthRange(int(near), max(int(far), int(near) + 1))


def _sampled_depth_range(episode: Episode, stream: str, rows: Array) -> DepthRange:
    return _depth_range(
        small_frames(episode, stream, rows[evenly_spaced(len(rows), _DEPTH_SAMPLES)].tolist(), (120, 160))
    )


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
    limits = _depth_range(frames) if frames.ndim == 3 else None
    coloured = (depth_in_colour(frame, limits) if limits else frame for frame in frames)
    return Filmstrip(rows, list(map(jpeg, coloured)), frames.shape[2], limits)


def jpeg(picture: Array, quality: int = 85) -> bytes:
    return bytes(cv2.imencode(".jpg", picture[..., ::-1], [cv2.IMWRITE_JPEG_QUALITY, quality])[1])


def main_stream(episode: Episode) -> str:
    """The stream for the thumbnail of an episode that has a camera."""
    return min(stream_names(episode), key=lambda name: episode.key_info[name].kind != "rgb")


def thumbnail(episode: Episode, row: int) -> bytes:
    return filmstrip(small_frames(episode, main_stream(episode), [row], _THUMBNAIL), [row]).jpegs[0]


@dataclass(frozen=True, eq=False)
class Tile:
    stream: str
    rows: Array
    """The row to show in each picture, or NO_ROW to leave the tile blank."""


@dataclass(frozen=True)
class Rect:
    top: int
    left: int
    height: int
    width: int

    def crop(self, picture: Array) -> Array:
        return picture[self.top : self.top + self.height, self.left : self.left + self.width]


def shown_rows(episode: Episode, start: int, stop: int, most: int) -> tuple[Array, int]:
    """One row in each run of `step`, and that step. A run with bad rows shows a bad row, so that it is noticed."""
    step = math.ceil((stop - start) / most)
    firsts = np.arange(start, stop, step)
    bad = np.append(np.flatnonzero(spans.to_mask(episode.bad_rows, stop)), stop)
    next_bad = bad[bad.searchsorted(firsts)]
    return np.where(next_bad < np.minimum(firsts + step, stop), next_bad, firsts), step


class Mosaic:
    """A grid of tiles. `caption` pixels stay free above each tile, and `header` pixels above the grid."""

    def __init__(
        self, episode: Episode, tiles: Sequence[Tile], widest: int, widest_cell: int, caption: int = 0, header: int = 0
    ) -> None:
        self._data, self.tiles = episode, tiles
        shapes = [episode.key_info[tile.stream].shape for tile in tiles]
        columns = min(len(tiles), 3) if len(tiles) in (1, 2, 3, 5, 6, 9) else max(4, math.isqrt(len(tiles)))
        wanted = min(widest // columns, widest_cell, max(shape[1] for shape in shapes))
        self.cell_width = width = max(wanted, _NARROWEST_CAPTIONED if caption else _NARROWEST_CELL) // 16 * 16
        sizes = [size_to_fit(shape, (width * 3 // 4, width)) for shape in shapes]
        height = (max(size[0] for size in sizes) + 1) // 2 * 2 + caption
        self.rects = [
            Rect(header + number // columns * height + caption, number % columns * width, *size)
            for number, size in enumerate(sizes)
        ]
        self.size = (math.ceil(len(tiles) / columns) * height + header, columns * width)
        self.is_reduced = any(size[0] < shape[0] for size, shape in zip(sizes, shapes, strict=True))
        self.depth_ranges = {
            tile.stream: _sampled_depth_range(episode, tile.stream, tile.rows[tile.rows != NO_ROW])
            for tile in tiles
            if episode.key_info[tile.stream].is_16_bit
        }

    def pictures(self, part: slice = slice(None), on_threads: bool = True) -> Generator[Array, None, None]:
        """Decodes each stream once, and holds one picture at a time."""
        with ExitStack() as cursors:
            painters = []
            for tile, rect in zip(self.tiles, self.rects, strict=True):
                requests = [[row] for row in tile.rows[part].tolist() if row != NO_ROW]
                cursor = cursors.enter_context(closing(Cursor(self._data, tile.stream, requests, is_streaming=True)))
                painters.append(partial(self._paint, tile, rect, cursor))
            for number in range(len(self.tiles[0].rows))[part]:
                picture = np.full((*self.size, 3), BACKGROUND, np.uint8)
                if on_threads:
                    decoders.run_all([partial(paint, picture, number) for paint in painters])
                else:
                    for paint in painters:
                        paint(picture, number)
                yield picture

    def _paint(self, tile: Tile, rect: Rect, cursor: Cursor, picture: Array, number: int) -> None:
        if tile.rows[number] == NO_ROW:
            return
        cursor.fill(frames := empty_frames(self._data, tile.stream, 1, (rect.height, rect.width)))
        limits = self.depth_ranges.get(tile.stream)
        rect.crop(picture)[...] = depth_in_colour(frames[0], limits) if limits else frames[0]

    def notices(self, step: int = 1) -> list[str]:
        """How these pictures differ from what the store holds."""
        notices = [f"One row in {step} is shown. Bad rows are preferred."] if step > 1 else []
        if self.is_reduced:
            notices.append(f"Pictures are scaled down to at most {max(rect.width for rect in self.rects)} pixels wide.")
        return notices


def encode_movie(
    pictures: Iterable[Array],
    count: int,
    size: Size,
    rate: Fraction,
    most_bytes: int,
    gop: int,
    on_threads: bool = True,
) -> bytes:
    # The encoder spends at most its rate for the whole time, and one full buffer.
    bit_rate = min(int(0.8 * 8 * most_bytes * rate / count), _HIGHEST_BIT_RATE)
    limits = {"maxrate": str(bit_rate), "bufsize": str(most_bytes)}
    options = {"crf": "24", "preset": "veryfast", "g": str(gop), "bf": "0"} | limits
    coding = msgspec.structs.replace(Coding("h264", *size, "yuv420p"), **_COLOURS)
    threads = min(usable_cores(), 4) if on_threads else 1
    write_video(file := io.BytesIO(), pictures, coding, rate, options, threads=threads)
    return file.getvalue()
