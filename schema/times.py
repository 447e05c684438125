"""What a recording's timestamps say: which of them are outliers ("stray"), and the rate of the rows."""

import numpy as np

from epireel.schema.spans import Array

_SECOND = 10**9
_OTHER_CLOCK = 365 * 86400 * _SECOND
"""No pause is this long."""
_MAX_END_PAUSE = 12 * 3600 * _SECOND
"""A single timestamp at either end may be separated by a pause, but not by a longer one than this."""
_MAX_PAUSE_AFTER_ZERO = 60 * _SECOND
"""The same for a first timestamp of zero."""
_JUMP_STEPS = 10


def stray_times(times_ns: Array) -> Array:
    """A mask of the timestamps that are not on the clock of the others, such as a zero among Unix times.

        is_stray = stray_times(times_ns)

    A pause is not stray, and nor is a clock that steps back and continues from there.
    """
    times = np.asarray(times_ns, np.int64)
    if not len(times) or int(times.max()) - int(times.min()) <= _SECOND:
        return np.zeros(len(times), bool)
    steps = times[1:] - times[:-1]
    if int(times.max()) - int(times.min()) < _OTHER_CLOCK and 0 <= steps.min() <= steps.max() <= _SECOND:  # one run
        return np.zeros(len(times), bool)
    distinct = np.unique(times)  # so that zeros cannot outvote the clock
    is_stray = np.abs(times.astype(np.float64) - float(distinct[len(distinct) // 2])) > _OTHER_CLOCK
    is_stray[~is_stray] = _outliers(times[~is_stray])
    return np.asarray(is_stray)


def without_strays(times_ns: Array) -> Array:
    """The timestamps, with each stray one interpolated from its neighbours.

    frames = nearest(frame_times_ns, without_strays(row_times_ns))
    """
    is_stray = stray_times(times_ns)
    if not is_stray.any():
        return times_ns
    rows, kept, times = np.flatnonzero(is_stray), np.flatnonzero(~is_stray), times_ns.copy()
    since = times[kept] - times[kept[0]]
    step = np.quantile(np.abs(np.diff(since)) / np.diff(kept), 0.5, method="lower") if len(kept) > 1 else 0
    between, beyond = np.interp(rows, kept, since), (rows - rows.clip(kept[0], kept[-1])) * step
    times[rows] = times[kept[0]] + np.rint(between + beyond).astype(np.int64)
    return times


def measured_rate(times_ns: Array) -> float | None:
    """Rows per second, ignoring pauses and jumps of the clock. None if the timestamps span no time."""
    starts, _ = _runs(times_ns)
    span = int((np.maximum.reduceat(times_ns, starts) - np.minimum.reduceat(times_ns, starts)).sum())
    return (len(times_ns) - len(starts)) * 1e9 / span if span else None


def usual_step(times_ns: Array, quantile: float = 0.5) -> float:
    """The typical step between distinct sorted timestamps. 0 if there is only one."""
    steps = np.diff(np.unique(times_ns))
    return float(np.quantile(steps, quantile, method="lower")) if len(steps) else 0.0


def _runs(times: Array) -> tuple[Array, float]:
    """The first row of each run between jumps, and how long a step must be to count as a jump."""
    jump = max(_SECOND, _JUMP_STEPS * usual_step(times))
    return np.append(0, np.flatnonzero(np.abs(np.diff(times)) > jump) + 1), jump


def _outliers(times: Array) -> Array:
    """Compare each run with the nearest runs before and after it in which the clock advances."""
    starts, jump = _runs(times)
    lengths = np.diff(starts, append=len(times))
    first, last, numbers = times[starts], times[starts + lengths - 1], np.arange(len(starts))
    ticks = last > first
    if not len(ticking := np.flatnonzero(ticks)):
        return np.zeros(len(times), bool)
    has_before, has_after = numbers > ticking[0], numbers < ticking[-1]
    before = ticking[(ticking.searchsorted(numbers) - 1).clip(0)]
    after = ticking[ticking.searchsorted(numbers, side="right").clip(max=len(ticking) - 1)]
    since, until = first - last[before], first[after] - last
    is_out_of_order = (has_before & (since < -jump)) | (has_after & (until < -jump))
    is_far = (~has_after & (since > _MAX_END_PAUSE)) | (
        ~has_before & (until > np.where(first == 0, _MAX_PAUSE_AFTER_ZERO, _MAX_END_PAUSE))
    )
    # A run that ticks is stray only if it is short, and the clock then continues from where it was.
    is_short = lengths < np.minimum(lengths[before], lengths[after])
    is_detour = has_before & has_after & is_short & is_out_of_order & (first[after] >= last[before])
    return np.repeat(np.where(ticks, is_detour, is_out_of_order | is_far), lengths)
