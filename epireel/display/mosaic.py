"""Several streams as tiles of one picture, so that they cannot drift apart while they play."""

import math
from collections.abc import Generator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial

import numpy as np

from epireel.display import previews
from epireel.readers import decoders
from epireel.readers.cursor import Cursor
from epireel.readers.episode import Episode
from epireel.schema import spans
from epireel.schema.spans import Array

NO_ROW = -1
BACKGROUND = 20

_WIDTH = 1280
_NARROWEST_CELL, _NARROWEST_CAPTIONED, _WIDEST_CELL = 160, 320, 480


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


def shown_rows(data: Episode, start: int, stop: int, most: int) -> tuple[Array, int]:
    """One row in each run of `step`, and that step. A run with bad rows shows one, so that none goes unseen."""
    step = math.ceil((stop - start) / most)
    firsts = np.arange(start, stop, step)
    bad = np.append(np.flatnonzero(spans.to_mask(data.bad_rows, stop)), stop)
    next_bad = bad[bad.searchsorted(firsts)]
    return np.where(next_bad < np.minimum(firsts + step, stop), next_bad, firsts), step


class Mosaic:
    """`caption` pixels stay free above each tile, and `header` pixels above them all."""

    def __init__(self, data: Episode, tiles: Sequence[Tile], caption: int = 0, header: int = 0) -> None:
        self._data, self.tiles = data, tiles
        shapes = [data.key_info[tile.stream].shape for tile in tiles]
        columns = min(len(tiles), 3) if len(tiles) in (1, 2, 3, 5, 6, 9) else max(4, math.isqrt(len(tiles)))
        wanted = min(_WIDTH // columns, _WIDEST_CELL, max(shape[1] for shape in shapes))
        self.cell_width = width = max(wanted, _NARROWEST_CAPTIONED if caption else _NARROWEST_CELL) // 16 * 16
        sizes = [previews.size_to_fit(shape, (width * 3 // 4, width)) for shape in shapes]
        height = (max(size[0] for size in sizes) + 1) // 2 * 2 + caption
        self.rects = [
            Rect(header + number // columns * height + caption, number % columns * width, *size)
            for number, size in enumerate(sizes)
        ]
        self.size = (math.ceil(len(tiles) / columns) * height + header, columns * width)
        self.is_reduced = any(size[0] < shape[0] for size, shape in zip(sizes, shapes, strict=True))
        self.depth_ranges = {
            tile.stream: previews.sampled_depth_range(data, tile.stream, tile.rows[tile.rows != NO_ROW])
            for tile in tiles
            if data.key_info[tile.stream].is_16_bit
        }

    def pictures(self, part: slice = slice(None), on_threads: bool = True) -> Generator[Array, None, None]:
        """One pass through each stream, which holds a single picture at a time."""
        with ExitStack() as cursors:
            painters = []
            for tile, rect in zip(self.tiles, self.rects, strict=True):
                requests = [[row] for row in tile.rows[part].tolist() if row != NO_ROW]
                cursor = cursors.enter_context(closing(Cursor(self._data, tile.stream, requests, is_long=True)))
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
        cursor.fill(frames := previews.empty_frames(self._data, tile.stream, 1, (rect.height, rect.width)))
        limits = self.depth_ranges.get(tile.stream)
        rect.crop(picture)[...] = previews.depth_in_colour(frames[0], limits) if limits else frames[0]

    def notices(self, step: int = 1) -> list[str]:
        """How these pictures differ from what the store holds."""
        notices = [f"One row in {step} is shown, a bad one where there is one."] if step > 1 else []
        if self.is_reduced:
            notices.append(f"Pictures are scaled down to at most {max(rect.width for rect in self.rects)} pixels wide.")
        return notices
