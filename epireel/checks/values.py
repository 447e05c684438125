"""The rules for the state, the action and the timestamps."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from epireel.checks.evidence import Evidence, Series, around, is_switch, most, runs
from epireel.checks.kinds import Limits
from epireel.schema.findings import Finding
from epireel.schema.spans import Array

_LONGEST_DELAY_S = 0.6
_FOLLOWS = 0.7
_MOST_ROWS, _MOST_DELAYS = 2000, 64
_SPOILING_GAP_S = 0.3
_IDLE_SCALES, _IDLE_LEVELS = 0.05, 12
_LEAST_SCALES, _SURE_SCALES = 0.25, 1.0
_AROUND_S, _COMMAND_S, _LONGEST_AWAY_S = 0.35, 0.6, 5.0
_MOST_ROWS_AROUND = 100
_TURNS = (2 * np.pi, 360.0)
_SOME_MOTION, _MUCH_MOTION = 0.08, 0.5
_NOISE = 0.004


def not_finite(evidence: Evidence, _: Limits) -> Iterator[Finding]:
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


def copied_action(evidence: Evidence, _: Limits) -> Iterator[Finding]:
    for ahead, detail in enumerate(("of the same row", "of the next row")):
        for start, stop in runs(_copied_rows(evidence, ahead), evidence.rows(0.3, 3)):
            if np.count_nonzero(evidence.state.speed[start + 1 : stop]) > (stop - start) / 4:
                yield Finding("copied_action", "action", start, stop, False, stop - start, 0, detail)


def times(evidence: Evidence, limits: Limits) -> Iterator[Finding]:
    """The time of a row that is bad already may be anything, so no other row is compared with it."""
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


class Tracking(NamedTuple):
    """How a state follows its action, element by element."""

    delay: int
    commands: Array
    """For each row of the state, the action that should have brought it there."""


def tracking_of(evidence: Evidence) -> Tracking | None:
    """None where the action is of another kind, such as a velocity, or is only a copy of the state."""
    state, action = evidence.state, evidence.action
    if len(state.names) != len(action.names) or not action.scale or not state.scale:
        return None
    moving, rows = action.ranges > 0.25 * action.scale, np.arange(0, len(evidence), -(-len(evidence) // _MOST_ROWS))
    reached = state.values[rows][:, moving]
    longest = evidence.rows(_LONGEST_DELAY_S)
    delays = range(0, longest + 1, -(-longest // _MOST_DELAYS))
    fits = [np.median(_correlations(reached, action.values[(rows - delay).clip(0)][:, moving])) for delay in delays]
    if max(fits) < _FOLLOWS or any(_copied_rows(evidence, ahead).mean() > 0.5 for ahead in (0, 1)):
        return None
    delay = delays[int(np.argmax(fits))]
    return Tracking(delay, action.values[(np.arange(len(evidence)) - delay).clip(0)])


def _copied_rows(evidence: Evidence, ahead: int) -> Array:
    """Where the action is the very state of so many rows later."""
    state, action = evidence.state, evidence.action
    if len(state.names) != len(action.names) or not state.names:
        return np.zeros(len(evidence), bool)
    later = state.raw[(np.arange(len(evidence)) + ahead).clip(max=len(evidence) - 1)]
    return np.asarray(
        ((later == action.raw) | (np.isnan(later) & np.isnan(action.raw))).all(axis=1) & action.is_usable.any(axis=1)
    )


def _correlations(first: Array, second: Array) -> Array:
    first, second = first - first.mean(axis=0), second - second.mean(axis=0)
    spread = np.sqrt(np.square(first).sum(axis=0) * np.square(second).sum(axis=0))
    return np.asarray((first * second).sum(axis=0) / np.where(spread > 0, spread, np.inf))


def jumps(evidence: Evidence, limits: Limits, tracking: Tracking | None, is_explained: Array) -> Iterator[Finding]:
    """Steps far larger than those around them. If the value comes back, the finding has the rows in between.

    Switches such as a gripper's, angles that wrap and quaternions that change sign are not jumps. `is_explained` are
    the rows at which another fault accounts for a step.
    """
    for key, series in (("state", evidence.state), ("action", evidence.action)):
        is_open = ~is_explained & ~_is_sign_flip(series)
        for element, name in enumerate(series.names):
            found = _leaps(evidence, series, element, is_open, limits.jump)
            steps, rows = series.steps[:, element], list(found)
            while rows:
                start = rows.pop(0)
                if key == "state" and _is_commanded(evidence, tracking, element, start):
                    continue
                comes_back = bool(rows) and rows[0] - start <= evidence.rows(_LONGEST_AWAY_S)
                comes_back = comes_back and abs(steps[start] + steps[rows[0]]) < 0.5 * abs(steps[start])
                first, stop = (start, rows.pop(0)) if comes_back else (start - 1, start + 1)
                if key == "state":  # a coarse sensor may have a dead band
                    spoils = bool(series.changes_often[element] or abs(steps[start]) > _SURE_SCALES * series.scale)
                else:  # a command may jump, and is wrong only if it comes back and the robot never heard of it
                    spoils = comes_back and _is_ignored(evidence, tracking, element, start, stop)
                yield Finding("jump", key, first, stop, spoils, found[start], limits.jump, name)


def _leaps(evidence: Evidence, series: Series, element: int, is_open: Array, limit: float) -> dict[int, float]:
    """Their rows, and how many times as large they are as the steps around."""
    sizes, least = np.abs(series.steps[:, element]), _LEAST_SCALES * series.scale
    rows = np.flatnonzero((sizes > least) & is_open) if least else np.zeros(0, int)
    if not len(rows) or is_switch(series.values[:, element]):
        return {}
    # The third largest, since the way back may lie among them.
    reach = min(evidence.rows(_AROUND_S, 3), _MOST_ROWS_AROUND)
    usual = np.sort(around(sizes, reach)[rows], axis=1)[:, -3]
    ratios = sizes[rows] / np.maximum(usual, least / (2 * max(limit, 1)))
    wraps = np.isclose(sizes[rows, None], _TURNS, rtol=0.05).any(axis=1)
    return dict(zip(rows[(ratios > limit) & ~wraps].tolist(), ratios[(ratios > limit) & ~wraps].tolist(), strict=True))


def _is_sign_flip(series: Series) -> Array:
    """A quaternion and its negative are one rotation."""
    if len(series.names) < 4:
        return np.zeros(len(series.raw), bool)
    norms, likeness = (
        sliding_window_view(series.values * other, 4, axis=1).sum(axis=2)
        for other in (series.values, series.values - series.steps)
    )
    return np.asarray((np.isclose(norms, 1, atol=0.01) & (likeness < -0.8)).any(axis=1))


def _is_commanded(evidence: Evidence, tracking: Tracking | None, element: int, row: int) -> bool:
    action, step, first = evidence.action, evidence.state.steps[row, element], max(row - evidence.rows(_COMMAND_S), 0)
    if tracking:
        asked, reached = action.values[first:row, element], evidence.state.values[row, element]
        is_there, has_left = np.abs(asked - reached) < 0.5 * abs(step), np.abs(asked - reached + step) > 0.5 * abs(step)
        # A command that came from there, and has since passed the value before the jump, did not ask for it.
        is_past = is_there[0] and not has_left[-1] and not is_there[is_there.argmin() :].any()
        return bool(is_there.any() and has_left.any() and not is_past)
    # Without knowing which command it obeys: a switch among them was thrown just before.
    thrown = np.flatnonzero((np.abs(action.steps[first : row + 1]) > 0).any(axis=0))
    return any(is_switch(action.values[:, each]) for each in thrown.tolist())


def _is_ignored(evidence: Evidence, tracking: Tracking | None, element: int, start: int, stop: int) -> bool:
    commands = evidence.action.values[:, element]
    # A level that it has elsewhere too is a switch's, which may be thrown too briefly for the state to follow.
    if tracking is None or commands[start] in np.delete(commands, slice(start, stop)):
        return False
    last = min(stop + tracking.delay, len(evidence)) - 1
    # From where the command would have been without its jump.
    step = evidence.action.steps[start, element]
    gone = evidence.state.values[last, element] - evidence.state.values[start - 1, element]
    meant = commands[stop - 1] - step - tracking.commands[start - 1, element]
    return bool(abs(gone - meant) < 0.5 * abs(step))


def stuck(evidence: Evidence, limits: Limits, tracking: Tracking | None) -> Iterator[Finding]:
    """A sensor that stays on one value while its command moves.

    So does a gripper that holds something, and a joint at its stop. But those move on smoothly, and a sensor jumps.
    """
    state, least = evidence.state, evidence.rows(limits.stuck, 3)
    is_judged = state.is_usable & ~evidence.is_known_bad[:, None]
    for start, stop in _whole_state(evidence, least, is_judged):
        is_judged[start:stop] = False
        yield Finding("stuck", "state", start, stop, True, (stop - start) / evidence.fps, limits.stuck, "all")
    if tracking is None:
        return
    for element, name in enumerate(state.names):
        values, commands = state.values[:, element] / state.scale, tracking.commands[:, element] / state.scale
        for noise in (0, _NOISE) if np.ptp(commands) > _SOME_MOTION else ():
            for start, stop in runs(
                (np.abs(state.steps[:, element]) <= noise * state.scale) & is_judged[:, element], least
            ):
                if (spoils := _stuck_spoils(values, commands, start, stop, least)) is not None:
                    is_judged[start:stop, element] = False
                    yield Finding(
                        "stuck", "state", start, stop, spoils, (stop - start) / evidence.fps, limits.stuck, name
                    )


def _whole_state(evidence: Evidence, least: int, is_judged: Array) -> Iterator[tuple[int, int]]:
    """A live robot's values jitter, so when all repeat under a moving action, whatever its kind, they are stale."""
    state, action = evidence.state, evidence.action
    repeats = np.asarray(~state.steps.any(axis=1) & is_judged.any(axis=1))
    for start, stop in runs(repeats, least):
        others = np.concatenate([repeats[:start], repeats[stop:]])
        moved = action.moved(start, max(stop - evidence.rows(0.1), start + 2))
        leaps = stop < len(evidence) and state.speed[stop] > 2 * most(state.speed, stop + 1, stop + 4)
        changes_often = len(state.names) > 2 and others.sum() <= 0.1 * len(others)
        if (leaps or changes_often) and np.count_nonzero(moved > _SOME_MOTION / 2) >= min(2, len(state.names)):
            yield start, stop


def _stuck_spoils(values: Array, commands: Array, start: int, stop: int, least: int) -> bool | None:
    """Whether its rows are invalid, or None if it is no fault. Values and commands are in scales."""
    own, asked = values[start:stop], commands[max(start - 1, 0) : stop + 1] - commands[max(start - 1, 0)]
    if np.ptp(asked) < _SOME_MOTION or np.ptp(own) > 0.15 * np.ptp(asked):
        return None
    steps = np.abs(np.diff(values, prepend=values[0]))
    others, is_exact = np.concatenate([steps[1:start], steps[stop:]]), np.ptp(own) == 0
    if not len(others):
        return True if is_exact and np.ptp(asked) > _MUCH_MOTION else None
    # A value that is read less often than the rows always leaps, so it may just as well have been held fast.
    changes_often = bool(np.mean(others == 0) < 0.3)
    if stop < len(values):
        leap = values[stop] - values[stop - 1]
        is_sudden = abs(leap) > 2 * most(steps, stop + 1, stop + (4 if changes_often else least))
        catches_up = leap * asked[-1] > 0 and abs(leap) > max(0.5 * abs(asked[-1]), _SOME_MOTION / 2)
        # If the command leaps only as the value does, both were at rest.
        was_asked = np.count_nonzero(np.abs(asked[:-1]) > _SOME_MOTION / 4) >= 2
        if changes_often and is_sudden and catches_up and was_asked:
            return True
        is_left_behind = np.count_nonzero(np.abs(asked) > _SOME_MOTION) >= least
        if not changes_often and is_exact and is_left_behind and abs(leap) > 2 * _SOME_MOTION and not is_switch(values):
            return False
    stops_dead = start > 1 and most(steps, start - 2, start) > _NOISE
    is_asked_both_ways = asked.min() < -_SOME_MOTION and asked.max() > _SOME_MOTION
    is_off_its_stops = values.min() < own[0] < values.max() and np.ptp(asked) > 2 * _SOME_MOTION
    return True if changes_often and is_exact and stops_dead and (is_asked_both_ways or is_off_its_stops) else None


RULES = (not_finite, copied_action, idle)
"""The rules that need no other rule's findings. `episode` calls the others, in the order that they need."""
