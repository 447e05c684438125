"""Pictures of single rows, made when they are asked for, and kept in a cache of bounded size."""

from contextlib import closing, suppress

import cv2

from epireel.display import previews
from epireel.display.episode_page import page_mosaic
from epireel.display.mosaic import Mosaic
from epireel.readers.cache import Cache
from epireel.readers.cursor import Cursor
from epireel.readers.episode import Episode
from epireel.schema.errors import OutOfRangeError, StoreError, UnknownKeyError
from epireel.schema.spans import Array

CACHE_BYTES = 256 << 20
BLOCK_ROWS = 8
"""Made together, since a step back would otherwise decode from the keyframe each time."""
_ENTRY_BYTES = 500


class Stills:
    """They are kept by the name of the episode's arrays, which a label leaves and a shift changes."""

    def __init__(self) -> None:
        self._cache = Cache(CACHE_BYTES)

    def preview(self, data: Episode, stream: str, row: int) -> bytes:
        """A JPEG of the size of the page's tile."""
        _require(data, stream, row)
        first = row - row % BLOCK_ROWS
        try:
            return self._previews(data, stream, first, min(first + BLOCK_ROWS, data.frames))[row - first]
        except StoreError:
            return self._previews(data, stream, row, row + 1)[0]  # the damage may be in a neighbour

    def prepare_start(self, data: Episode) -> None:
        with suppress(StoreError):  # the page hears of it when it asks
            for stream in previews.stream_names(data):
                self.preview(data, stream, 0)

    def full_size(self, data: Episode, stream: str, row: int) -> bytes:
        """A PNG, with the very pixels that a reader gets. Depth is in colour."""
        _require(data, stream, row)

        def make() -> bytes:
            height, width, *_ = data.key_info[stream].shape
            (picture,) = _pictures(data, stream, [row], (height, width))
            return bytes(cv2.imencode(".png", picture[..., ::-1], [cv2.IMWRITE_PNG_COMPRESSION, 1])[1])

        return self._cache.get((data.row["arrays"], stream, row), make, lambda png: len(png) + _ENTRY_BYTES)

    def thumbnail(self, data: Episode) -> bytes:
        """Of the keyframe nearest to the middle, so that it costs one frame."""
        if not previews.stream_names(data):
            raise UnknownKeyError(f"{data.id} has no camera.")
        middle, stream = data.frames // 2, previews.main_stream(data)
        keyframes = next((each["rows"] for each in data.row["keyframes"] if each["stream"] == stream), [middle])
        row = min(keyframes, key=lambda row: abs(row - middle))
        return self._cache.get(
            data.row["arrays"], lambda: previews.thumbnail(data, row), lambda jpeg: len(jpeg) + _ENTRY_BYTES
        )

    def _previews(self, data: Episode, stream: str, start: int, stop: int) -> list[bytes]:
        def make() -> list[bytes]:
            mosaic = _mosaic(data)
            rect = mosaic.rects[previews.stream_names(data).index(stream)]
            return list(map(previews.jpeg, _pictures(data, stream, [*range(start, stop)], (rect.height, rect.width))))

        key = (data.row["arrays"], stream, start, stop)
        return self._cache.get(key, make, lambda jpegs: sum(map(len, jpegs)) + _ENTRY_BYTES)


def mosaic_of(data: Episode) -> Mosaic | None:
    """For the tiles' sizes and the colours of depth."""
    return data.cached(("mosaic",), lambda: page_mosaic(data), lambda _: 10_000 + 24 * data.frames)


def _mosaic(data: Episode) -> Mosaic:
    mosaic = mosaic_of(data)
    assert mosaic is not None
    return mosaic


def _pictures(data: Episode, stream: str, rows: list[int], size: previews.Size) -> list[Array]:
    with closing(Cursor(data, stream, [rows])) as cursor:
        cursor.fill(frames := previews.empty_frames(data, stream, len(rows), size))
    limits = _mosaic(data).depth_ranges.get(stream)
    return [previews.depth_in_colour(frame, limits) if limits else frame for frame in frames]


def _require(data: Episode, stream: str, row: int) -> None:
    if stream not in previews.stream_names(data):
        raise UnknownKeyError(f"{data.id} has no picture stream {stream!r}.")
    if not 0 <= row < data.frames:
        raise OutOfRangeError(f"{data.id} has {data.frames} rows, and no row {row}.")
