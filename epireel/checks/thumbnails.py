"""A stream's frames in small grey pictures, a batch at a time. No frame is converted to RGB."""

from collections.abc import Iterator
from contextlib import closing
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from epireel.readers.cursor import Cursor
from epireel.readers.episode import Episode
from epireel.schema.errors import UndecodableError
from epireel.schema.spans import Array
from epireel.schema.video.decoder import Picture
from epireel.schema.video.opencv import with_opencv
from epireel.schema.video.pixels import Greys, millimetres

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


def batches(data: Episode, stream: str) -> Iterator[Batch]:
    """The strips of one are overwritten by the next."""
    with closing(Cursor(data, stream, [list(range(data.frames))], is_long=True)) as cursor:
        shrinker = _Shrinker(data, cursor)
        for first in range(0, data.frames, BATCH_ROWS):
            yield with_opencv(partial(shrinker.batch, range(first, min(first + BATCH_ROWS, data.frames))))


class _Shrinker:
    def __init__(self, data: Episode, cursor: Cursor) -> None:
        self._cursor, self._greys, self._coding = cursor, Greys(), data.index(cursor.stream, 0).coding
        self._step = -(-self._coding.height // _STRIP[0])
        shape = -(-self._coding.height // self._step), min(self._coding.width, _STRIP[1])
        self._strips = np.zeros((BATCH_ROWS, *shape), np.uint8)

    def batch(self, rows: range, cv2: Any) -> Batch:
        coding, strips, pictures = self._coding, self._strips, np.empty((len(rows), *SIZE), np.uint8)
        undecodable, empty = np.zeros(len(rows), bool), np.zeros(len(rows), np.float32)
        for place, row in enumerate(rows):
            if (picture := self._picture(row)) is None:
                lines, undecodable[place] = strips[place - 1], True
            elif coding.is_depth:
                depth = millimetres(picture, coding)[:: self._step, :: -(-coding.width // _STRIP[1])]
                lines, empty[place] = (depth // _MM_A_LEVEL).clip(max=255).astype(np.uint8), (depth == 0).mean()
            else:
                lines = self._greys.lines(picture, self._step)
            _shrink(cv2, lines, strips[place], pictures[place])
        levels = pictures if coding.is_depth else self._greys.to_full_range(pictures)
        return Batch(strips[: len(rows)], levels, undecodable, empty)

    def _picture(self, row: int) -> Picture | None:
        try:
            return self._cursor.picture(row)
        except UndecodableError:
            return None


def _shrink(cv2: Any, lines: Array, strip: Array, picture: Array) -> None:
    cv2.resize(lines, strip.shape[::-1], strip, interpolation=cv2.INTER_LINEAR)
    # Halving twice is many times faster than OpenCV's general mean over areas.
    half = cv2.resize(strip, (SIZE[1], 2 * SIZE[0]), interpolation=cv2.INTER_LINEAR)
    cv2.resize(half, SIZE[::-1], picture, interpolation=cv2.INTER_LINEAR)
