"""One picture stream of an episode, sliced like an array and decoded on demand."""

from collections.abc import Iterator
from contextlib import closing
from types import EllipsisType
from typing import Any

import numpy as np

from ..schema.errors import OutOfRangeError
from ..schema.spans import Array
from ..schema.text import printable
from .data import EpisodeData


class Stream:
    """(T, H, W, 3) uint8 RGB, or (T, H, W) uint16 depth in millimetres."""

    def __init__(self, data: EpisodeData, name: str) -> None:
        self._data = data
        key = data.keys[name]
        self.name, self.kind = name, key.kind
        self.shape: tuple[int, ...] = (data.frames, *key.shape)
        self.dtype: np.dtype[Any] = np.dtype(key.dtype)
        self.ndim = len(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, selection: Any) -> Array:
        """Rows by an int, a slice, a list or a mask; then slices or ints for the other axes."""
        from .cursor import Cursor

        first, *crop = selection if isinstance(selection, tuple) and selection else (selection,)
        if first is Ellipsis:
            first, crop = slice(None), [Ellipsis, *crop]
        rows = self._rows(first)
        if not all(isinstance(part, slice | int | np.integer | EllipsisType | None) for part in crop):
            raise OutOfRangeError(f"{self._title}: only rows can be picked by a list. Slice the result for the rest.")
        try:
            cropped = np.broadcast_to(np.uint8(0), self.shape[1:])[tuple(crop)].shape
        except IndexError as error:
            raise OutOfRangeError(f"{self._title} has shape {self.shape}: {error}.") from None
        out = np.empty((rows.size, *cropped), self.dtype)
        if rows.size and not crop:
            with closing(Cursor(self._data, self.name, [rows.ravel().tolist()])) as cursor:
                cursor.fill(out)
        elif rows.size:
            order = np.argsort(rows, axis=None, kind="stable")
            for place, frame in zip(order, self._each(rows.ravel()[order].tolist()), strict=True):
                out[place] = frame[tuple(crop)]
        return out.reshape(rows.shape + cropped)

    def __iter__(self) -> Iterator[Array]:
        return self._each(list(range(len(self))))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return self[:].astype(dtype or self.dtype, copy=False)

    def _each(self, rows: list[int]) -> Iterator[Array]:
        from .cursor import Cursor

        with closing(Cursor(self._data, self.name, [[row] for row in rows], is_long=True)) as cursor:
            for _ in rows:
                cursor.fill(frame := np.empty((1, *self.shape[1:]), self.dtype))
                yield frame[0]

    def _rows(self, selection: Any) -> Array:
        if isinstance(selection, slice):
            return np.arange(*selection.indices(len(self)))
        rows = np.asarray(selection)
        if rows.dtype == bool and rows.shape == (len(self),):
            return np.flatnonzero(rows)
        if rows.size and rows.dtype.kind not in "iu":
            raise OutOfRangeError(
                f"{self._title} takes whole numbers, a slice or a mask of {len(self)}, not {selection!r}."
            )
        if len(outside := rows[(rows < -len(self)) | (rows >= len(self))]):
            raise OutOfRangeError(f"{self._title} has {len(self)} rows, so there is no row {outside[0]}.")
        return np.asarray(rows.astype(np.int64) % len(self))

    @property
    def _title(self) -> str:
        return f"{self.name} of {self._data.id}"

    def __repr__(self) -> str:
        return printable(f"<Stream {self._title}: {self.kind}, {self.shape} {self.dtype}>")

    def _repr_html_(self) -> str:
        from .display import summaries

        return summaries.stream_html(self)
