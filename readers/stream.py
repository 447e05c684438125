"""One picture stream of an episode, sliced like an array and decoded on demand."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from types import EllipsisType
from typing import Any

import numpy as np

from epireel.common.text import printable
from epireel.readers.episode import Episode
from epireel.schema.errors import OutOfRangeError
from epireel.schema.spans import Array


class Stream:
    """An episode's pictures, sliced like an array and decoded on demand. Get one by indexing an Episode.

        frames = episode["camera_top"][100:116]

    It is (T, H, W, 3) uint8 RGB, or (T, H, W) uint16 for depth in millimetres and for `grey16`, and has `name`, `kind`,
    `shape`, `dtype` and `ndim`. Rows go by an int, a slice, a list or a mask, and the other axes by slices or ints. A
    row that is not there raises UsageError, which is then an IndexError too, and a damaged file raises StoreError.
    """

    def __init__(self, data: Episode, name: str) -> None:
        self._data = data
        key = data.key_info[name]
        self.name, self.kind = name, key.kind
        self.shape: tuple[int, ...] = (data.frames, *key.shape)
        self.dtype: np.dtype[Any] = np.dtype(key.dtype)
        self.ndim = len(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, selection: Any) -> Array:
        """Rows by an int, a slice, a list or a mask; then slices or ints for the other axes."""
        return _sliced(self._data, self.name, selection)

    def __iter__(self) -> Iterator[Array]:
        return each_frame(self._data, self.name, range(len(self)))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return self[:].astype(dtype or self.dtype, copy=False)

    def __repr__(self) -> str:
        return printable(f"<Stream {self.name} of {self._data.id}: {self.kind}, {self.shape} {self.dtype}>")

    def _repr_html_(self) -> str:
        from epireel.pages import notebook

        return notebook.stream_html(self._data, self.name)


def each_frame(data: Episode, name: str, rows: Sequence[int]) -> Generator[Array, None, None]:
    from epireel.readers.cursor import Cursor  # it loads PyAV

    key = data.key_info[name]
    with closing(Cursor(data, name, [[row] for row in rows], is_long=True)) as cursor:
        for _ in rows:
            cursor.fill(frame := np.empty((1, *key.shape), key.dtype))
            yield frame[0]


def _sliced(data: Episode, name: str, selection: Any) -> Array:
    """What NumPy would give, though only rows can be picked by a list."""
    from epireel.readers.cursor import Cursor

    key, title = data.key_info[name], f"{name} of {data.id}"
    first, *crop = selection if isinstance(selection, tuple) and selection else (selection,)
    if first is Ellipsis:
        first, crop = slice(None), [Ellipsis, *crop]
    rows = _rows(first, data.frames, title)
    if not all(isinstance(part, slice | int | np.integer | EllipsisType | None) for part in crop):
        raise OutOfRangeError(f"{title}: only rows can be picked by a list. Slice the result for the rest.")
    try:
        cropped = np.broadcast_to(np.uint8(0), key.shape)[tuple(crop)].shape
    except IndexError as error:
        raise OutOfRangeError(f"{title} has shape {(data.frames, *key.shape)}: {error}.") from None
    out = np.empty((rows.size, *cropped), key.dtype)
    if rows.size and not crop:
        with closing(Cursor(data, name, [rows.ravel().tolist()])) as cursor:
            cursor.fill(out)
    elif rows.size:
        order = np.argsort(rows, axis=None, kind="stable")
        for place, frame in zip(order, each_frame(data, name, rows.ravel()[order].tolist()), strict=True):
            out[place] = frame[tuple(crop)]
    return out.reshape(rows.shape + cropped)


def _rows(selection: Any, count: int, title: str) -> Array:
    if isinstance(selection, slice):
        return np.arange(*selection.indices(count))
    # A range has no repeats, so a longer one has a row that is outside among these.
    rows = np.asarray(selection[: 2 * count + 1] if isinstance(selection, range) else selection)
    if rows.dtype == bool and rows.shape == (count,):
        return np.flatnonzero(rows)
    if rows.size and rows.dtype.kind not in "iu":
        raise OutOfRangeError(f"{title} takes whole numbers, a slice or a mask of {count}, not {selection!r}.")
    if len(outside := rows[(rows < -count) | (rows >= count)]):
        raise OutOfRangeError(f"{title} has {count} rows, so there is no row {outside[0]}.")
    return np.asarray(rows.astype(np.int64) % count)
