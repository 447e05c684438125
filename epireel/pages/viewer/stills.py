"""The viewer's pictures of single rows. They are made when they are requested, and kept in a cache of limited size."""

from contextlib import closing, suppress

import cv2

from epireel.pages import pictures
from epireel.pages.episode import page_mosaic
from epireel.pages.pictures import Mosaic
from epireel.readers.cache import Cache
from epireel.readers.cursor import Cursor
from epireel.readers.episode import Episode
from epireel.schema.errors import OutOfRangeError, StoreError, UnknownKeyError
from epireel.schema.spans import Array

_CACHE_BYTES = 256 << 20
BLOCK_ROWS = 8
"""Previews are made in blocks, since a step back would otherwise decode from the keyframe each time."""
_ENTRY_BYTES = 500
_WIDTHS = (160, 240, 320, 480, 640, 960, 1280, 1920, 2560, 3840)
"""A preview has one of these, or its stream's, so that resizing a window does not empty the cache."""
_QUALITY = 92


class Stills:
    """They are cached by the name of the episode's arrays, which only a shift changes."""

    def __init__(self) -> None:
        self._cache = Cache(_CACHE_BYTES)
        self._last_widths: dict[str, int] = {}

    def preview(self, episode: Episode, stream: str, row: int, least_width: int) -> bytes:
        """A JPEG that is at least so wide, unless the stream is narrower."""
        _require_row(episode, stream, row)
        self._last_widths[stream], shape = least_width, episode.key_info[stream].shape
        width = min([shape[1], *(each for each in _WIDTHS if each >= least_width)])
        size, first = pictures.size_to_fit(shape, (shape[0], width)), row - row % BLOCK_ROWS
        try:
            return self._previews(episode, stream, first, min(first + BLOCK_ROWS, episode.frames), size)[row - first]
        except StoreError:
            return self._previews(episode, stream, row, row + 1, size)[0]  # the damage may be in a neighbour

    def prepare_start(self, episode: Episode) -> None:
        """In the sizes that the last page asked for."""
        with suppress(StoreError):  # the page gets the error when it asks for the picture
            for stream in pictures.stream_names(episode):
                if width := self._last_widths.get(stream):
                    self.preview(episode, stream, 0, width)

    def full_size(self, episode: Episode, stream: str, row: int) -> bytes:
        """A PNG, with exactly the pixels that a reader gets. Depth is in colour."""
        _require_row(episode, stream, row)

        def make() -> bytes:
            height, width, *_ = episode.key_info[stream].shape
            (picture,) = _pictures(episode, stream, [row], (height, width))
            return bytes(cv2.imencode(".png", picture[..., ::-1], [cv2.IMWRITE_PNG_COMPRESSION, 1])[1])

        return self._cache.get((episode.row["arrays"], stream, row), make, lambda png: len(png) + _ENTRY_BYTES)

    def thumbnail(self, episode: Episode) -> bytes:
        """The keyframe nearest to the middle, so that only one frame is decoded."""
        if not pictures.stream_names(episode):
            raise UnknownKeyError(f"{episode.id} has no camera.")
        middle, stream = episode.frames // 2, pictures.main_stream(episode)
        keyframes = next((each["rows"] for each in episode.row["keyframes"] if each["stream"] == stream), [middle])
        row = min(keyframes, key=lambda row: abs(row - middle))
        return self._cache.get(
            episode.row["arrays"], lambda: pictures.thumbnail(episode, row), lambda jpeg: len(jpeg) + _ENTRY_BYTES
        )

    def _previews(self, episode: Episode, stream: str, start: int, stop: int, size: pictures.Size) -> list[bytes]:
        def make() -> list[bytes]:
            return [pictures.jpeg(each, _QUALITY) for each in _pictures(episode, stream, [*range(start, stop)], size)]

        key = (episode.row["arrays"], stream, start, stop, size)
        return self._cache.get(key, make, lambda jpegs: sum(map(len, jpegs)) + _ENTRY_BYTES)


def cached_mosaic(episode: Episode) -> Mosaic | None:
    """For the tiles' sizes and the colours of depth."""
    return episode.cached(("mosaic",), lambda: page_mosaic(episode), lambda _: 10_000 + 24 * episode.frames)


def _mosaic(episode: Episode) -> Mosaic:
    mosaic = cached_mosaic(episode)
    assert mosaic is not None
    return mosaic


def _pictures(episode: Episode, stream: str, rows: list[int], size: pictures.Size) -> list[Array]:
    with closing(Cursor(episode, stream, [rows])) as cursor:
        cursor.fill(frames := pictures.empty_frames(episode, stream, len(rows), size))
    limits = _mosaic(episode).depth_ranges.get(stream)
    return [pictures.depth_in_colour(frame, limits) if limits else frame for frame in frames]


def _require_row(episode: Episode, stream: str, row: int) -> None:
    if stream not in pictures.stream_names(episode):
        raise UnknownKeyError(f"{episode.id} has no picture stream {stream!r}.")
    if not 0 <= row < episode.frames:
        raise OutOfRangeError(f"{episode.id} has {episode.frames} rows, so there is no row {row}.")
