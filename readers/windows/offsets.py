"""The rows that offsets take, be they in rows or in seconds."""

from bisect import bisect_right
from dataclasses import dataclass
from typing import Self

import numpy as np

from epireel.readers.episode import Episode
from epireel.readers.windows.clock import Clock
from epireel.readers.windows.outputs import Output
from epireel.readers.windows.skipping import SkipBad, skipped_rows
from epireel.schema.spans import Array


@dataclass(frozen=True)
class Offsets:
    values: Array
    """Rows, or nanoseconds."""
    is_timed: bool
    least: int
    most: int

    @classmethod
    def of(cls, output: Output) -> Self:
        values = output.offsets_ns or output.offsets or (0,)
        return cls(np.array(values), output.offsets_ns is not None, min(values), max(values))

    def taken(self, data: Episode, starts: Array, edges: Array, skip_bad: SkipBad) -> tuple[Array, Array]:
        """A line of rows for each start, and which of them only stand in for what was asked."""
        if self.is_timed:
            asked, is_pad = Clock.of(data).rows_at(starts, self.values)
        else:
            asked = starts[:, None] + self.values
            is_pad = np.zeros(asked.shape, bool)
        bad, bad_bounds = skipped_rows(data, skip_bad)
        if len(starts) == 1 and self._is_clear(asked, int(starts[0]), edges, bad_bounds):
            return asked, is_pad
        rows = np.minimum(np.maximum(asked, edges[:, :1]), edges[:, 1:] - 1)
        if bad_bounds:
            rows = _beside_bad(bad, rows, starts)
        return rows, is_pad | (rows != asked)

    def _is_clear(self, asked: Array, start: int, edges: Array, bad_bounds: list[int]) -> bool:
        """Whether one window is far from edges and bad rows, as most are. Plain numbers are quickest for that."""
        rows = asked[0].tolist() if self.is_timed else (start + self.least, start + self.most)
        least, most, ((low, high),) = min(rows), max(rows), edges.tolist()
        if least < low or most >= high:
            return False
        passed = bisect_right(bad_bounds, least)
        return passed % 2 == 0 and passed == bisect_right(bad_bounds, most)


def _beside_bad(bad: Array, rows: Array, starts: Array) -> Array:
    """A bad row gives way to the nearest good one on the side of the window's first."""
    around = bad[np.maximum(bad[:, 0].searchsorted(rows, side="right") - 1, 0)]
    is_bad = (around[..., 0] <= rows) & (rows < around[..., 1])
    return np.where(is_bad, np.where(rows > starts[:, None], around[..., 0] - 1, around[..., 1]), rows)
