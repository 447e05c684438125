"""The simpler checks of state, action and time."""

from collections.abc import Iterator

import numpy as np

from epireel.checks.evidence import Evidence, most, runs
from epireel.checks.kinds import Finding
from epireel.checks.limits import Limits
from epireel.checks.tracking import copied_rows

_SPOILING_GAP_S = 0.3
_IDLE_SCALES, _IDLE_LEVELS = 0.05, 12


def not_finite(evidence: Evidence) -> Iterator[Finding]:
    for key, series in (("state", evidence.state), ("action", evidence.action)):
        is_finite = np.isfinite(series.raw)
        # An element that the episode never has is absent, not faulty.
        is_wrong = ~is_finite & (is_finite.any(axis=0) | np.isinf(series.raw))
        for start, stop in runs(np.asarray(is_wrong.any(axis=1))):
            has_none = key == "action" and bool(np.isnan(series.raw[start:stop]).all())
            if not has_none or 0 < start < stop < len(evidence):
                names = [series.names[each] for each in np.flatnonzero(is_wrong[start:stop].any(axis=0))]
                detail = "all" if len(names) == len(series.names) > 1 else ", ".join(names)
                yield Finding("not_finite", key, start, stop, not has_none, int(is_wrong[start:stop].sum()), 0, detail)


def copied_action(evidence: Evidence) -> Iterator[Finding]:
    for ahead, detail in enumerate(("of the same row", "of the next row")):
        for start, stop in runs(copied_rows(evidence, ahead), evidence.rows(0.3, 3)):
            if np.count_nonzero(evidence.state.speed[start + 1 : stop]) > (stop - start) / 4:
                yield Finding("copied_action", "action", start, stop, False, stop - start, 0, detail)


def times(evidence: Evidence, limits: Limits) -> Iterator[Finding]:
    """The time of a row that is bad already may be anything, so no other row is held against it."""
    for start, stop in runs((evidence.stray_by_s > 0) & ~evidence.is_known_bad):
        yield Finding("stray_timestamp", "timestamp_ns", start, stop, True, most(evidence.stray_by_s, start, stop), 0)
    if evidence.stored_fps != evidence.fps:
        detail = f"it is stored as {evidence.stored_fps:.3g} a second, which cannot be right"
        off = abs(evidence.stored_fps / evidence.fps - 1)
        yield Finding("rate", "timestamp_ns", 0, len(evidence), False, off, limits.rate, detail)
    rows = np.flatnonzero(~evidence.is_known_bad)
    seconds = (evidence.times_ns[rows] - evidence.times_ns[rows[:1]]) / 1e9
    are_neighbours = np.diff(rows) == 1
    steps = np.diff(seconds)[are_neighbours]
    if not (steps > 0).any():
        return
    period, latest = float(np.median(steps[steps > 0])), np.maximum.accumulate(seconds)
    behind = np.full(len(evidence), -np.inf)
    behind[rows[1:]] = latest[:-1] - seconds[1:]
    for start, stop in runs(behind >= 0.01 * period):
        yield Finding("step_back", "timestamp_ns", start, stop, True, most(behind, start, stop), 0)
    gaps = np.diff(latest)
    is_gap = (gaps > limits.gap * period) & are_neighbours
    for row, gap in zip(rows[:-1][is_gap].tolist(), gaps[is_gap].tolist(), strict=True):
        # A window across it would pair moments that lie far apart.
        yield Finding("gap", "timestamp_ns", row, row + 2, gap - period > _SPOILING_GAP_S, gap / period, limits.gap)
    rate = float(1 / steps[(steps >= 0) & (steps <= period + _SPOILING_GAP_S)].mean())
    if (off := abs(rate / evidence.declared_fps - 1)) > limits.rate and evidence.stored_fps == evidence.fps:
        detail = f"{rate:.1f} a second, not {evidence.declared_fps:g}"
        yield Finding("rate", "timestamp_ns", 0, len(evidence), False, off, limits.rate, detail)


def idle(evidence: Evidence, limits: Limits) -> Iterator[Finding]:
    """By the state and the action; without those, by the cameras. A gel that is in use is not idle either."""
    vectors = [series for series in (evidence.state, evidence.action) if series.scale]
    watched = evidence.streams("tactile") if vectors or evidence.state.names else evidence.streams("tactile", "rgb")
    if not (vectors or watched or evidence.state.names):
        return
    ends = []
    for order in (slice(None), slice(None, None, -1)):
        moves = np.zeros(len(evidence), bool)
        for series in vectors:
            values = series.values[order]
            moves |= (np.abs(values - values[0]) > _IDLE_SCALES * np.maximum(series.ranges, series.scale)).any(axis=1)
        for name in watched:
            moves |= evidence.traces[name]["change"][order] > _IDLE_LEVELS
        ends.append(int(moves.argmax()) if moves.any() else len(evidence))
    spans = {(0, ends[0]), (len(evidence) - ends[1], len(evidence))}
    for start, stop in sorted(spans):
        if stop - start >= evidence.rows(limits.idle, 2):
            yield Finding("idle", None, start, stop, False, (stop - start) / evidence.fps, limits.idle)
