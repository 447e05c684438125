"""Finding rows by time, from an episode's own timestamps."""

import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from epireel.common.text import as_list
from epireel.readers.episode import Episode
from epireel.schema import catalog, limits, spans
from epireel.schema.errors import UsageError, suggest
from epireel.schema.record import bounds
from epireel.schema.spans import Array

# MERGED from clock.py: Finding rows by time, from an episode's own timestamps.


MOST_SECONDS = 3600
_BREAK_NS = 2 * MOST_SECONDS * 10**9
"""Further than any offset reaches."""
_NEAR_PERIODS = 0.75
"""Half a period, and room for jitter. The moment of a dropped frame lies a whole one from its neighbours."""
_TIE = 0.499
"""Just under a half, so that the rounding of timestamps does not decide between two rows that are equally near."""


def nanoseconds(name: str, seconds: Any, example: str) -> tuple[int, ...]:
    """An argument that must be a list of seconds."""
    values = np.asarray(limits.listed(name, seconds), object)
    are_numbers = all(isinstance(each, int | float | np.integer | np.floating) for each in values.flat)
    if values.ndim != 1 or not len(values) or not are_numbers or not all(abs(each) <= MOST_SECONDS for each in values):
        raise UsageError(f"{name} must be {example}, and at most {MOST_SECONDS} seconds from the window's first row.")
    return tuple(round(float(each) * 1e9) for each in values)


@dataclass(frozen=True)
class Clock:
    rising_ns: Array
    """A time for each row. Where the timestamps step back, these leap ahead, so that no offset reaches across."""
    period_ns: int

    @classmethod
    def of(cls, data: Episode) -> "Clock":
        def load() -> "Clock":
            steps = np.diff(data.steady_times())
            period = np.median(steps[steps > 0]) if (steps > 0).any() else 1e9 / data.row["fps"]
            return cls(np.concatenate([[0], np.cumsum(np.where(steps < 0, _BREAK_NS, steps))]), round(period))

        return data.cached(("clock",), load, lambda clock: clock.rising_ns.nbytes + 500)

    def rows_at(self, starts: Array, offsets_ns: Array) -> tuple[Array, Array]:
        """For each start and offset, the nearest row, and whether none is near.

        Where none is, it is the last row on the start's side of that moment.
        """
        times, wanted = self.rising_ns, self.rising_ns[starts][:, None] + offsets_ns
        after = times.searchsorted(wanted)
        before, after = np.maximum(after - 1, 0), np.minimum(after, len(times) - 1)
        since, until = np.abs(wanted - times[before]), np.abs(times[after] - wanted)
        is_far = np.minimum(since, until) > _NEAR_PERIODS * self.period_ns
        rows = np.where(np.where(is_far, offsets_ns < 0, until < _TIE * (since + until)), after, before)
        return np.where(offsets_ns, rows, starts[:, None]), is_far  # rows may share a time

    def lasts_ns(self, rows: Array) -> Array:
        """How long each row lasts: until the next, or for one period where that is missing."""
        steps = self.rising_ns[np.minimum(rows + 1, len(self.rising_ns) - 1)] - self.rising_ns[rows]
        has_next = (rows + 1 < len(self.rising_ns)) & (steps <= 2 * _NEAR_PERIODS * self.period_ns)
        return np.where(has_next, steps, self.period_ns)


# MERGED from skipping.py: `skip_bad`: which of the bad rows a window keeps away from.


SkipBad = bool | frozenset[str]
"""All bad rows or none, or those with these reasons."""


def checked_skip_bad(table: pa.Table, asked: Any) -> SkipBad:
    """A check's name stands for its reasons on every key: `black` for `black:camera_top`."""
    if not isinstance(asked, Iterable) or getattr(asked, "ndim", 1) == 0:
        return bool(asked)
    names = as_list(asked)
    if not all(isinstance(name, str) for name in names):
        raise UsageError(f'skip_bad must be True, False or a list of reasons, such as ["black"], not {asked!r:.200}.')
    known, reasons = sorted(set(_reasons(table).to_pylist())), set()
    for name in names:
        reasons |= (found := {reason for reason in known if name in (reason, reason.partition(":")[0])})
        if not found:  # no error, since a reason may well be absent from one side of a split
            warnings.warn(f"No chosen episode has bad rows for {name!r}. {suggest(name, known)}", stacklevel=4)
    return frozenset(reasons)


def skipped_in_catalog(table: pa.Table, skip_bad: SkipBad) -> tuple[Array, Array]:
    """Each interval's episode, and its rows."""
    episodes, rows = catalog.intervals(table, "bad_intervals")
    if isinstance(skip_bad, bool):
        is_skipped = np.full(len(rows), skip_bad)
    else:
        is_skipped = np.array([reason in skip_bad for reason in _reasons(table).to_pylist()], bool)
    return episodes[is_skipped], rows[is_skipped]


def skipped_rows(data: Episode, skip_bad: SkipBad) -> tuple[Array, list[int]]:
    """Merged intervals, and each of their starts and stops in order."""
    if skip_bad is True:
        return data.bad_rows, data.bad_bounds

    def load() -> tuple[Array, list[int]]:
        rows = spans.merge(bounds([span for span in data.bad if span.reason in (skip_bad or ())]))
        return rows, rows.ravel().tolist()

    return data.cached(("skipped", skip_bad), load, lambda found: 500 + 50 * len(found[1]))


def segments(table: pa.Table, skip_bad: SkipBad) -> tuple[Array, Array]:
    """Each segment's episode and rows. Given reasons, segments run on through rows that are bad for others alone."""
    episodes, edges = catalog.intervals(table, "segments")
    if isinstance(skip_bad, bool):
        return episodes, edges
    room = table["frames"].to_numpy() + 1  # all episodes on one line, where no two touch
    bases = np.cumsum(room) - room
    found = skipped_in_catalog(table, True), skipped_in_catalog(table, skip_bad)
    bad, skipped = (rows + bases[owners, None] for owners, rows in found)
    _, tolerated = spans.overlaps(spans.merge(bad), spans.gaps(skipped, 0, int(room.sum())))
    edges = edges + bases[episodes, None]
    # Segments that meet were parted by their source, and stay so.
    cuts = np.concatenate([[0], np.intersect1d(edges[:, 0], edges[:, 1]), [room.sum()]])
    _, edges = spans.overlaps(np.stack([cuts[:-1], cuts[1:]], axis=1), spans.merge(np.concatenate([edges, tolerated])))
    episodes = bases.searchsorted(edges[:, 0], side="right") - 1
    return episodes, edges - bases[episodes, None]


def _reasons(table: pa.Table) -> pa.Array:
    return table["bad_intervals"].combine_chunks().flatten().field("reason")
