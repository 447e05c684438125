"""A typed column for each array, number and text that the replies hold."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from epireel.common.text import valid_text
from epireel.schema.spans import Array

PREFIX = "reply/"
MOST_COLUMNS = 256
"""A server that names its keys anew in each reply would otherwise get a column for each."""
_TEXT = np.dtype(object)


class ReplyColumns:
    """Shown every reply first, since a key can come late or change its type."""

    def __init__(self) -> None:
        self._kinds: dict[str, tuple[np.dtype[Any], int]] = {}

    def see(self, reply: dict[str, Any]) -> None:
        for name, value in _leaves(reply, PREFIX):
            if name not in self._kinds and len(self._kinds) < MOST_COLUMNS:
                self._kinds[name] = value.dtype, value.ndim
            if self._fits(name, value):
                dtype = np.result_type(self._kinds[name][0], value.dtype)
                self._kinds[name] = np.dtype(np.float32) if dtype == np.float16 else dtype, value.ndim

    def of(self, replies: list[dict[str, Any]]) -> dict[str, pa.Array]:
        """A value is null where the reply lacks it, or has another rank than the column's first."""
        leaves = [dict(_leaves(reply, PREFIX)) for reply in replies]
        columns = {}
        for name, (dtype, rank) in self._kinds.items():
            absent = pa.nulls(1, pa.string() if dtype == _TEXT else _nested(np.zeros([1] * rank, dtype)).type)
            values = [
                _nested(own[name].astype(dtype)) if name in own and self._fits(name, own[name]) else absent
                for own in leaves
            ]
            columns[name] = pa.concat_arrays([absent[:0], *values])
        return columns

    def _fits(self, name: str, value: Array) -> bool:
        if name not in self._kinds:
            return False
        dtype, rank = self._kinds[name]
        return rank == value.ndim and (dtype == _TEXT) == (value.dtype == _TEXT)


def _leaves(values: dict[str, Any], prefix: str) -> Iterator[tuple[str, Array]]:
    for key, value in values.items():
        if isinstance(value, dict):
            yield from _leaves(value, f"{prefix}{key}/")
        elif isinstance(value, str):
            yield prefix + key, np.array(valid_text(str(value)), _TEXT)
        else:
            try:
                array = np.asarray(value)
            except ValueError:  # ragged lists
                continue
            if array.dtype.kind in "biuf" and array.size:
                yield prefix + key, array


def _nested(value: Array) -> pa.Array:
    """One row, with a level of lists for each axis."""
    array = pa.array(value.ravel())
    for side in reversed(value.shape):
        array = pa.ListArray.from_arrays(np.arange(0, len(array) + 1, side, dtype=np.int32), array)
    return array
