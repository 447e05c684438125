"""The rows of a mapped episode, and where intervals of the old rows lie on them.

Old rows are counted from the start of the whole recording, and new ones from the start of their cut.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa

from epireel.converters.formats.paths import require_rows
from epireel.converters.formats.times import times_from_rate
from epireel.converters.mapping.resampling import SAME_TIME_NS, Places
from epireel.schema import columns, spans
from epireel.schema.record import Span, bounds, spans_where
from epireel.schema.spans import Array
from epireel.schema.times import usual_step

Pair = tuple[int, int]


@dataclass(frozen=True)
class Rows:
    """Each array has an entry for each new row."""

    old: slice
    """The old rows that they are made from."""
    edges: Array
    """Their times, and then the end of the last."""
    before: Array
    """The old row at or before it."""
    last: Array
    """The last old row that its values depend on. `before` is the first."""
    nearest: Array
    is_covered: Array
    """False in a gap of the old rows."""

    @classmethod
    def unchanged(cls, times: Array, old: slice) -> Self:
        same = np.arange(old.start, old.stop)
        edges = np.append(times[old], times[old.stop - 1] + round(usual_step(times)))
        return cls(old, edges, same, same, same, np.ones(len(same), bool))

    @classmethod
    def on_grid(cls, times: Array, old: slice, fps: float, sums: bool) -> Self:
        """From the first old row up to the last. `sums` says that a value covers all old rows of its period."""
        first, last, step = int(times[old.start]), int(times[old.stop - 1]), round(usual_step(times[old]))
        require_rows(count := int((last - first + SAME_TIME_NS) * fps / 1e9) + 1, f"At {fps:g} fps, the episode")
        edges = times_from_rate(count + 1, fps, first)
        if step < 1e9 / fps:  # so that no delta is lost
            edges[-1] = max(edges[-1], last + step)
        return cls.at(times, old, edges, sums)

    @classmethod
    def at(cls, times: Array, old: slice, edges: Array, sums: bool = False) -> Self:
        places = Places.of(edges[:-1], times[old], is_signal=False)
        last = np.maximum(places.after, times[old].searchsorted(edges[1:] - SAME_TIME_NS) - 1 if sums else 0)
        before, last, nearest = (old.start + each for each in (places.before, last, places.nearest))
        return cls(old, edges, before, last, nearest, places.is_covered)

    def __len__(self) -> int:
        return len(self.before)

    @property
    def times(self) -> Array:
        return self.edges[:-1]

    def values_of(self, column: pa.ChunkedArray) -> pa.ChunkedArray:
        """The nearest. An event, such as a reward or a flag among zeros, goes to the row in whose period it lies."""
        taken, key = self.nearest.copy(), columns.key_of(column)
        if key and np.prod(key.shape) == 1:
            sizes = np.abs(np.nan_to_num(columns.to_numpy(column, key.shape, "float64").ravel()))
            events = spans.runs(sizes[self.old] > 0) + self.old.start
            for start, stop in events[np.equal(*self.nearest.searchsorted(events.T))].tolist():  # no row shows these
                row, peak = self.during(start, stop)[0][0], start + int(sizes[start:stop].argmax())
                taken[row] = taken[row] if sizes[taken[row]] else peak
        return column.take(taken)

    def touching(self, start: int, stop: int) -> list[Pair]:
        """The rows that depend on these old ones. Those that fall between two rows count for the earlier."""
        return self._or_one(int(self.last.searchsorted(start)), start, stop)

    def during(self, start: int, stop: int) -> list[Pair]:
        """The rows whose times lie in these old ones, or else the one row in whose period those lie."""
        return self._or_one(int(self.before.searchsorted(start)), start, stop)

    def inside(self, start: int, stop: int) -> list[Pair]:
        """The rows that depend on no other old ones."""
        return spans.within(len(self), [(int(self.before.searchsorted(start)), int(self.last.searchsorted(stop)))])

    def _or_one(self, first: int, start: int, stop: int) -> list[Pair]:
        if max(start, self.old.start) >= min(stop, self.old.stop):
            return []
        end = max(int(self.before.searchsorted(stop)), 1)
        return [(min(first, end - 1), end)]

    def bad(self, findings: Iterable[Span]) -> list[Span]:
        return list(dict.fromkeys(Span(*pair, s.reason) for s in findings for pair in self.touching(s.start, s.stop)))

    def texts(self, texts: Iterable[Span]) -> list[Span]:
        """For spans that cover all rows. One that is shorter than a new row may be lost."""
        pairs = ((self.before.searchsorted([span.start, span.stop]).tolist(), span.reason) for span in texts)
        return [Span(start, stop, text) for (start, stop), text in pairs if start < stop]

    def held_out(self, held: list[Span]) -> list[Span]:
        """A row that depends on both sides of the split is for neither."""
        tests = [Span(*pair, "test") for s in held if s.reason == "test" for pair in self.inside(s.start, s.stop)]
        is_held, is_test = (spans.to_mask(bounds(each), len(self)) for each in (self.bad(held), tests))
        return tests + spans_where(is_held & ~is_test, "guard")
