"""A user's derived column as a feature."""

import json

import numpy as np
import pyarrow as pa
from msgspec import Struct

from epireel.readers.episode import Episode
from epireel.schema import columns
from epireel.schema.spans import Array


def derived_names(data: Episode) -> list[str]:
    return list(json.loads(data.row["derived"]))


class Derived(Struct, frozen=True):
    name: str
    shape: tuple[int, ...]
    """Of a row as it is written."""
    dtype: str

    def numbers(self, data: Episode, start: int, stop: int) -> Array:
        """NaN for an episode that lacks it."""
        if self.name not in data.key_info:
            return np.full((stop - start, *self.shape), np.nan, self.dtype)
        return data.column(self.name)[start:stop].reshape(-1, *self.shape).astype(self.dtype)

    def values(self, data: Episode, start: int, stop: int) -> pa.Array:
        return columns.from_numpy(self.numbers(data, start, stop))
