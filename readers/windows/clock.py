"""Finding rows by time, from an episode's own timestamps."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from epireel.readers.episode import Episode
from epireel.schema import limits
from epireel.schema.errors import UsageError
from epireel.schema.spans import Array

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
