"""Steps that are far larger than those around them. One that comes back marks the rows in between."""

from collections.abc import Iterator

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from epireel.checks.evidence import Evidence, Series, around, is_switch
from epireel.checks.kinds import Finding
from epireel.checks.limits import Limits
from epireel.checks.tracking import Tracking
from epireel.schema.spans import Array

_LEAST_SCALES, _SURE_SCALES = 0.25, 1.0
_AROUND_S, _COMMAND_S, _LONGEST_AWAY_S = 0.35, 0.6, 5.0
_MOST_ROWS_AROUND = 100
_TURNS = (2 * np.pi, 360.0)


def jumps(evidence: Evidence, limits: Limits, tracking: Tracking | None, is_explained: Array) -> Iterator[Finding]:
    """`is_explained` are the rows at which another fault accounts for a step."""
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
                    spoils = bool(series.is_lively[element] or abs(steps[start]) > _SURE_SCALES * series.scale)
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
