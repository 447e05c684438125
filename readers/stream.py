"""One picture stream of an episode, sliced like an array and decoded on demand."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from types import EllipsisType
from typing import Any

import numpy as np

from epireel.common.text import printable
from epireel.readers.episode import Episode
from epireel.schema.errors import OutOfRangeError
from epireel.schema.record import Key
from epireel.schema.spans import Array


class Stream:
    """An episode's pictures, sliced like an array and decoded on demand. Get one by indexing an Episode.

        frames = episode["camera_top"][100:116]

    It is (T, H, W, 3) uint8 RGB, or (T, H, W) uint16 for depth in millimetres and for `grey16`, and has `name`, `kind`,
    `shape`, `dtype` and `ndim`. Index rows with an int, a slice, a list or a mask, and the other axes with slices or
    ints. The pixels are those of PyAV's `rgb24`, and of OpenCV for JPEG. A row out of range raises UsageError, which is
    then an IndexError too, and a damaged file raises StoreError.
    """

    def __init__(self, episode: Episode, name: str) -> None:
        self._episode = episode
        key = episode.key_info[name]
        self.name, self.kind = name, key.kind
        self.shape: tuple[int, ...] = (episode.frames, *key.shape)
        self.dtype: np.dtype[Any] = np.dtype(key.dtype)
        self.ndim = len(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, selection: Any) -> Array:
        """Rows by an int, a slice, a list or a mask; then slices or ints for the other axes."""
        from epireel.readers.cursor import Cursor  # it loads PyAV

        episode, name, title = self._episode, self.name, f"{self.name} of {self._episode.id}"
        first, *crop = selection if isinstance(selection, tuple) and selection else (selection,)
        if first is Ellipsis:
            first, crop = slice(None), [Ellipsis, *crop]
        rows = _rows(first, len(self), title)
        if not all(isinstance(part, slice | int | np.integer | EllipsisType | None) for part in crop):
            raise OutOfRangeError(f"{title}: only rows can be picked by a list. Index the result for the other axes.")
        try:
            cropped = np.broadcast_to(np.uint8(0), self.shape[1:])[tuple(crop)].shape
        except IndexError as error:
            raise OutOfRangeError(f"{title} has shape {self.shape}: {error}.") from None
        out = np.empty((rows.size, *cropped), self.dtype)
        if rows.size and not crop:
            with closing(Cursor(episode, name, [rows.ravel().tolist()])) as cursor:
                cursor.fill(out)
        elif rows.size:
            order = np.argsort(rows, axis=None, kind="stable")
            for place, frame in zip(order, each_frame(episode, name, rows.ravel()[order].tolist()), strict=True):
                out[place] = frame[tuple(crop)]
        return out.reshape(rows.shape + cropped)

    def __iter__(self) -> Iterator[Array]:
        return each_frame(self._episode, self.name, range(len(self)))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return self[:].astype(dtype or self.dtype, copy=False)

    def __repr__(self) -> str:
        return printable(f"<Stream {self.name} of {self._episode.id}: {self.kind}, {self.shape} {self.dtype}>")

    def _repr_html_(self) -> str:
        from epireel.pages import notebook

        return notebook.stream_html(self._episode, self.name)


def each_frame(
    episode: Episode, name: str, rows: Sequence[int], like: Key | None = None
) -> Generator[Array, None, None]:
    """Decode these rows in one pass, and give them one at a time, in the size of `like` if that is given."""
    from epireel.readers.cursor import Cursor  # it loads PyAV

    key = like or episode.key_info[name]
    with closing(Cursor(episode, name, [[row] for row in rows], is_streaming=True)) as cursor:
        for _ in rows:
            cursor.fill(frame := np.empty((1, *key.shape), key.dtype))
            yield frame[0]


def _rows(selection: Any, count: int, title: str) -> Array:
    if isinstance(selection, slice):
        return np.arange(*selection.indices(count))
    # Do not expand a huge range. It has no repeats, so its first items already hold a row that is out of range.
    rows = np.asarray(selection[: 2 * count + 1] if isinstance(selection, range) else selection)
    if rows.dtype == bool and rows.shape == (count,):
        return np.flatnonzero(rows)
    if rows.size and rows.dtype.kind not in "iu":
        raise OutOfRangeError(f"{title} takes whole numbers, a slice or a mask of {count}, not {selection!r}.")
    if len(outside := rows[(rows < -count) | (rows >= count)]):
        raise OutOfRangeError(f"{title} has {count} rows, so there is no row {outside[0]}.")
    return np.asarray(rows.astype(np.int64) % count)
