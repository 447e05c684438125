"""The frames of one picture stream."""

from collections.abc import Generator, Sequence
from contextlib import closing
from types import EllipsisType
from typing import Any

import numpy as np

from epireel.readers.cursor import Cursor
from epireel.readers.episode import EpisodeReader
from epireel.schema.errors import OutOfRangeError
from epireel.schema.spans import Array


def each_frame(data: EpisodeReader, name: str, rows: Sequence[int]) -> Generator[Array, None, None]:
    key = data.keys[name]
    with closing(Cursor(data, name, [[row] for row in rows], is_long=True)) as cursor:
        for _ in rows:
            cursor.fill(frame := np.empty((1, *key.shape), key.dtype))
            yield frame[0]


def sliced(data: EpisodeReader, name: str, selection: Any) -> Array:
    """What NumPy would give, though only rows can be picked by a list."""
    key, title = data.keys[name], f"{name} of {data.id}"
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
