"""Which rows a window takes: those at its offsets, by count or by time, kept within its edges and off skipped rows."""

from bisect import bisect_right
from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa

from epireel.readers.episode import Episode
from epireel.readers.filters import bad_reasons
from epireel.readers.windows.spec import MOST_SECONDS, Output, SkipBad
from epireel.schema import catalog, spans
from epireel.schema.record import bounds
from epireel.schema.spans import Array

_BREAK_NS = 2 * MOST_SECONDS * 10**9
"""A gap that no offset can cross."""
_NEAR_PERIODS = 0.75
"""Half a period, and room for jitter. A dropped frame is a whole period from its neighbours."""
_TIE = 0.499
"""Just under a half, so that the earlier of two equally near rows wins, however the timestamps were rounded."""


@dataclass(frozen=True)
class Offsets:
    """The offsets of one output."""

    values: Array
    """Rows, or nanoseconds."""
    is_timed: bool
    least: int
    most: int

    @classmethod
    def of(cls, output: Output) -> Self:
        values = output.offsets_ns or output.offsets or (0,)
        return cls(np.array(values), output.offsets_ns is not None, min(values), max(values))

    def taken(self, episode: Episode, starts: Array, edges: Array, skip_bad: SkipBad) -> tuple[Array, Array]:
        """For each start, the rows that it takes, and which of them are padding."""
        if self.is_timed:
            asked, is_pad = Clock.of(episode).rows_at(starts, self.values)
        else:
            asked = starts[:, None] + self.values
            is_pad = np.zeros(asked.shape, bool)
        bad, bad_bounds = skipped_rows(episode, skip_bad)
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
    """Replace each bad row with the nearest good one towards the window's first row."""
    around = bad[np.maximum(bad[:, 0].searchsorted(rows, side="right") - 1, 0)]
    is_bad = (around[..., 0] <= rows) & (rows < around[..., 1])
    return np.where(is_bad, np.where(rows > starts[:, None], around[..., 0] - 1, around[..., 1]), rows)


@dataclass(frozen=True)
class Clock:
    """Finds rows by time, from the episode's own timestamps. Its declared rate is only a fallback."""

    rising_ns: Array
    """A time for each row. Where the timestamps step back, these jump ahead, so that no offset crosses."""
    period_ns: int

    @classmethod
    def of(cls, episode: Episode) -> "Clock":
        def load() -> "Clock":
            steps = np.diff(episode.steady_times())
            period = np.median(steps[steps > 0]) if (steps > 0).any() else 1e9 / episode.row["fps"]
            return cls(np.concatenate([[0], np.cumsum(np.where(steps < 0, _BREAK_NS, steps))]), round(period))

        return episode.cached(("clock",), load, lambda clock: clock.rising_ns.nbytes + 500)

    def rows_at(self, starts: Array, offsets_ns: Array) -> tuple[Array, Array]:
        """For each start and offset, the nearest row, and whether none is near.

        If none is near, the row is the last one before that time, seen from the start.
        """
        times, wanted = self.rising_ns, self.rising_ns[starts][:, None] + offsets_ns
        after = times.searchsorted(wanted)
        before, after = np.maximum(after - 1, 0), np.minimum(after, len(times) - 1)
        since, until = np.abs(wanted - times[before]), np.abs(times[after] - wanted)
        is_far = np.minimum(since, until) > _NEAR_PERIODS * self.period_ns
        rows = np.where(np.where(is_far, offsets_ns < 0, until < _TIE * (since + until)), after, before)
        return np.where(offsets_ns, rows, starts[:, None]), is_far  # rows may share a time

    def durations_ns(self, rows: Array) -> Array:
        """How long each row lasts: until the next, or for one period where that is missing."""
        steps = self.rising_ns[np.minimum(rows + 1, len(self.rising_ns) - 1)] - self.rising_ns[rows]
        has_next = (rows + 1 < len(self.rising_ns)) & (steps <= 2 * _NEAR_PERIODS * self.period_ns)
        return np.where(has_next, steps, self.period_ns)


def skipped_rows(episode: Episode, skip_bad: SkipBad) -> tuple[Array, list[int]]:
    """Merged intervals, and each of their starts and stops in order."""
    if skip_bad is True:
        return episode.bad_rows, episode.bad_bounds

    def load() -> tuple[Array, list[int]]:
        rows = spans.merge(bounds([span for span in episode.bad if span.reason in (skip_bad or ())]))
        return rows, rows.ravel().tolist()

    return episode.cached(("skipped", skip_bad), load, lambda found: 500 + 50 * len(found[1]))


def skipped_in_catalog(table: pa.Table, skip_bad: SkipBad) -> tuple[Array, Array]:
    """Each interval's episode, and its rows."""
    episodes, rows = catalog.intervals(table, "bad_intervals")
    if isinstance(skip_bad, bool):
        is_skipped = np.full(len(rows), skip_bad)
    else:
        is_skipped = np.array([reason in skip_bad for reason in bad_reasons(table)], bool)
    return episodes[is_skipped], rows[is_skipped]


def segments(table: pa.Table, skip_bad: SkipBad) -> tuple[Array, Array]:
    """Each segment's episode and rows. Given reasons, segments continue through rows with only other reasons."""
    episodes, edges = catalog.intervals(table, "segments")
    if isinstance(skip_bad, bool):
        return episodes, edges
    room = table["frames"].to_numpy() + 1  # all episodes on one line, where no two touch
    bases = np.cumsum(room) - room
    found = skipped_in_catalog(table, True), skipped_in_catalog(table, skip_bad)
    bad, skipped = (rows + bases[owners, None] for owners, rows in found)
    _, tolerated = spans.overlaps(spans.merge(bad), spans.gaps(skipped, 0, int(room.sum())))
    edges = edges + bases[episodes, None]
    # Segments that touch were separated by their source, and stay separate.
    cuts = np.concatenate([[0], np.intersect1d(edges[:, 0], edges[:, 1]), [room.sum()]])
    _, edges = spans.overlaps(np.stack([cuts[:-1], cuts[1:]], axis=1), spans.merge(np.concatenate([edges, tolerated])))
    episodes = bases.searchsorted(edges[:, 0], side="right") - 1
    return episodes, edges - bases[episodes, None]
