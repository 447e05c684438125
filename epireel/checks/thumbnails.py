"""A stream's frames in small grey pictures, a batch at a time. No frame is converted to RGB."""

from collections.abc import Iterator
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np

from ..readers.cursor import Cursor
from ..readers.episode import EpisodeReader
from ..schema.errors import UndecodableError
from ..schema.spans import Array
from ..schema.video.opencv import with_opencv
from ..schema.video.pixels import Greys, millimetres

BATCH_ROWS = 32
SIZE = (60, 80)
_STRIP = (240, 160)
_MM_A_LEVEL = 10


class Batch(NamedTuple):
    strips: Array
    """Whole lines of each frame, some apart and none blended, so that a seam stays sharp. In the frame's own levels."""
    pictures: Array
    """Of SIZE, from 0 for black to 255 for white."""
    undecodable: Array
    """Such a row repeats the one before."""
    empty: Array
    """For depth, the share of pixels without a reading."""


def batches(data: EpisodeReader, stream: str) -> Iterator[Batch]:
    chunk_rows, greys = data.record.streams[stream].chunk_rows, Greys()
    coding = data.index(stream, 0).coding
    step = -(-coding.height // _STRIP[0])
    strip = np.zeros((-(-coding.height // step), min(coding.width, _STRIP[1])), np.uint8)
    lost: tuple[int, int, int] | None = None
    with closing(Cursor(data, stream, [list(range(data.frames))], is_long=True)) as cursor:
        for first in range(0, data.frames, BATCH_ROWS):
            count = min(BATCH_ROWS, data.frames - first)
            strips, pictures = np.empty((count, *strip.shape), np.uint8), np.empty((count, *SIZE), np.uint8)
            undecodable, empty = np.zeros(count, bool), np.zeros(count, np.float32)
            for place, row in enumerate(range(first, first + count)):
                try:
                    # Each later frame of its GOP would fail too, after decoding all before it again.
                    undecodable[place] = lost is not None and _follows(lost, _place(data, stream, row, chunk_rows))
                    picture = None if undecodable[place] else cursor.picture(row)
                except UndecodableError:
                    picture, undecodable[place], lost = None, True, _place(data, stream, row, chunk_rows)
                if picture is None:
                    lines = strip
                elif coding.is_depth:
                    depth = millimetres(picture, coding)[::step, :: -(-coding.width // _STRIP[1])]
                    lines, empty[place] = (depth // _MM_A_LEVEL).clip(max=255).astype(np.uint8), (depth == 0).mean()
                else:
                    lines = greys.lines(picture, step)
                strip = strips[place]
                with_opencv(lambda cv2: _shrink(cv2, lines, strips[place], pictures[place]))  # noqa: B023
            yield Batch(strips, pictures if coding.is_depth else greys.to_full_range(pictures), undecodable, empty)


def _shrink(cv2: Any, lines: Array, strip: Array, picture: Array) -> None:
    cv2.resize(lines, strip.shape[::-1], strip, interpolation=cv2.INTER_LINEAR)
    # Halving twice is many times faster than OpenCV's general mean over areas.
    half = cv2.resize(strip, (SIZE[1], 2 * SIZE[0]), interpolation=cv2.INTER_LINEAR)
    cv2.resize(half, SIZE[::-1], picture, interpolation=cv2.INTER_LINEAR)


def _place(data: EpisodeReader, stream: str, row: int, chunk_rows: int) -> tuple[int, int, int]:
    """The row's chunk, GOP and frame."""
    index = data.index(stream, row // chunk_rows)
    packet = index.rows[row % chunk_rows]
    return row // chunk_rows, int(index.starts[packet]), int(index.frames[packet])


def _follows(lost: tuple[int, int, int], place: tuple[int, int, int]) -> bool:
    return place[:2] == lost[:2] and place[2] >= lost[2]
