"""A sensor that stays on one value while its command moves.

So does a gripper that holds something, and a joint at its stop. But those move on smoothly, and a sensor leaps.
"""

from collections.abc import Iterator

import numpy as np

from epireel.checks.evidence import Evidence, is_switch, most, runs
from epireel.checks.kinds import Finding
from epireel.checks.limits import Limits
from epireel.checks.tracking import Tracking
from epireel.schema.spans import Array

_SOME_MOTION, _MUCH_MOTION = 0.08, 0.5
_NOISE = 0.004


def stuck(evidence: Evidence, limits: Limits, tracking: Tracking | None) -> Iterator[Finding]:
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
                if (spoils := _judge(values, commands, start, stop, least)) is not None:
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
        is_lively = len(state.names) > 2 and others.sum() <= 0.1 * len(others)
        if (leaps or is_lively) and np.count_nonzero(moved > _SOME_MOTION / 2) >= min(2, len(state.names)):
            yield start, stop


def _judge(values: Array, commands: Array, start: int, stop: int, least: int) -> bool | None:
    """Whether it spoils its rows, or None if it is no fault. Values and commands are in scales."""
    own, asked = values[start:stop], commands[max(start - 1, 0) : stop + 1] - commands[max(start - 1, 0)]
    if np.ptp(asked) < _SOME_MOTION or np.ptp(own) > 0.15 * np.ptp(asked):
        return None
    steps = np.abs(np.diff(values, prepend=values[0]))
    others, is_exact = np.concatenate([steps[1:start], steps[stop:]]), np.ptp(own) == 0
    if not len(others):
        return True if is_exact and np.ptp(asked) > _MUCH_MOTION else None
    # A value that is read less often than the rows always leaps, so it may just as well have been held fast.
    is_lively = bool(np.mean(others == 0) < 0.3)
    if stop < len(values):
        leap = values[stop] - values[stop - 1]
        is_sudden = abs(leap) > 2 * most(steps, stop + 1, stop + (4 if is_lively else least))
        catches_up = leap * asked[-1] > 0 and abs(leap) > max(0.5 * abs(asked[-1]), _SOME_MOTION / 2)
        # If the command leaps only as the value does, both were at rest.
        was_asked = np.count_nonzero(np.abs(asked[:-1]) > _SOME_MOTION / 4) >= 2
        if is_lively and is_sudden and catches_up and was_asked:
            return True
        is_left_behind = np.count_nonzero(np.abs(asked) > _SOME_MOTION) >= least
        if not is_lively and is_exact and is_left_behind and abs(leap) > 2 * _SOME_MOTION and not is_switch(values):
            return False
    stops_dead = start > 1 and most(steps, start - 2, start) > _NOISE
    is_asked_both_ways = asked.min() < -_SOME_MOTION and asked.max() > _SOME_MOTION
    is_off_its_stops = values.min() < own[0] < values.max() and np.ptp(asked) > 2 * _SOME_MOTION
    return True if is_lively and is_exact and stops_dead and (is_asked_both_ways or is_off_its_stops) else None
