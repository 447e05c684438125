"""Cameras that stand still while something moves.

A frozen frame is not an equal frame, since encoders go on refining it. And a still picture is often right: the robot
may move out of view. What tells a freeze is how it begins and ends.
"""

from collections.abc import Iterator

import numpy as np

from epireel.checks.evidence import Evidence, most, runs
from epireel.checks.kinds import Finding
from epireel.checks.limits import Limits
from epireel.checks.traces import DRIFT_ROWS
from epireel.schema.spans import Array

_QUIET, _LOUD, _DEAD = 8.0, 20.0, 1.0
"""Levels of change: what noise and encoders stay under, what only motion reaches, and no noise at all."""
_CATCHING_UP, _BOTH_WAYS = 1.25, 0.2
_SOME_MOTION, _MUCH_MOTION = 0.03, 0.7
_LEAST_HOLDS = 3


def freezes(evidence: Evidence, limits: Limits, unusable: dict[str, Array]) -> Iterator[Finding]:
    for name in evidence.streams("rgb", "depth"):
        change = evidence.traces[name]["change"]
        is_still = (change < _QUIET) & ~unusable[name]
        is_still[0] = is_still[1:2].all()
        stills, is_held = runs(is_still), np.zeros(len(evidence), bool)
        for start, stop, longest in _holds(change, stills, evidence.rows(limits.held, 3)):
            if _something_moves(evidence, name, start, stop, unusable):
                is_held[start:stop] = True
                yield Finding("held", name, start, stop, True, longest / evidence.fps, limits.held)
        for start, stop in stills:
            least = evidence.rows(limits.frozen, 3)
            if stop - start >= least and not is_held[start:stop].all():
                start = _true_start(change, start, stop, least)
                if (spoils := _judge(evidence, name, start, stop, unusable)) is not None:
                    yield Finding("frozen", name, start, stop, spoils, (stop - start) / evidence.fps, limits.frozen)


def _holds(change: Array, stills: list[tuple[int, int]], least: int) -> Iterator[tuple[int, int, int]]:
    """Chains of stills with a single leap between each two, and the usual length of those."""
    chains: list[list[tuple[int, int]]] = [[]]
    for start, stop in stills:
        if stop - start + 1 >= least:
            if not chains[-1] or chains[-1][-1][1] != start - 1:
                chains.append([])
            chains[-1].append((start, stop))
    for chain in chains:
        leaps = [change[stop] for _, stop in chain[:-1]]
        if len(chain) >= _LEAST_HOLDS and np.median(leaps) > _LOUD:
            usual = int(np.median([stop - start + 1 for start, stop in chain]))
            # A pause before or after the holds is not part of them.
            yield max(chain[0][0], chain[0][1] - usual - 1), min(chain[-1][1], chain[-1][0] + usual + 1), usual


def _true_start(change: Array, start: int, stop: int, least: int) -> int:
    """The scene may have been calm before it froze, and yet livelier than the freeze."""
    middle = min((start + stop) // 2, stop - least)
    lively = np.flatnonzero(change[start:middle] > max(2 * most(change, middle, stop), 2.5))
    return start + int(lively[-1]) + 1 if len(lively) > 2 else start


def _something_moves(evidence: Evidence, name: str, start: int, stop: int, unusable: dict[str, Array]) -> bool:
    moves = evidence.state.moved(start - 1, stop + 1).max(initial=0) > _SOME_MOTION
    return bool(moves) or _seen_by_others(evidence, name, start, stop, unusable) > _LOUD


def _seen_by_others(evidence: Evidence, name: str, start: int, stop: int, unusable: dict[str, Array]) -> float:
    others = [other for other in evidence.streams("rgb") if other != name and not unusable[other][start:stop].any()]
    inside = slice(start + 1, max(stop - 1, start + 2))
    return max((float(np.percentile(evidence.traces[other]["change"][inside], 75)) for other in others), default=0.0)


def _judge(evidence: Evidence, name: str, start: int, stop: int, unusable: dict[str, Array]) -> bool | None:
    """Whether it spoils its rows, or None if it is no fault."""
    trace, state, count = evidence.traces[name], evidence.state, len(evidence)
    change, motion = trace["change"], trace["motion"]
    drift = trace["drift"][start + DRIFT_ROWS : stop]
    if (len(drift) and np.median(drift) > _QUIET) or not _something_moves(evidence, name, start, stop, unusable):
        return None
    # The leap into a black picture, or out of one, says nothing.
    has_start, has_end = start > 0 and not unusable[name][start - 1], stop < count and not unusable[name][stop]
    stops_dead = has_start and most(change, start - 2, start) > _LOUD
    leaps_on = has_end and change[stop] > _LOUD
    # What has moved leaves one place and covers another. A lamp that is switched changes the picture one way only.
    has_moved = leaps_on and trace["change_both_ways"][stop] > _BOTH_WAYS * change[stop]
    usual = max(most(motion, stop + 1, stop + 5), most(motion, start - 4, start) / 2)
    if has_moved and motion[stop] > _CATCHING_UP * usual:
        return True
    beside = np.concatenate([state.speed[max(start - 8, 0) : start], state.speed[stop : stop + 8], [0]])
    # Without its largest step, since one jump is no motion.
    goes_on = state.scale > 0 and np.sort(state.speed[start:stop])[:-1].mean() > 0.7 * beside.mean()
    moved = state.moved(start, stop)
    # With only one edge to go by, it takes more motion.
    has_one_edge = (stops_dead and not has_end) or (leaps_on and not has_start)
    if goes_on and ((stops_dead and leaps_on) or (has_one_edge and moved.max() > 10 * _SOME_MOTION)):
        return True
    is_seen = _seen_by_others(evidence, name, start, stop, unusable) > _LOUD
    is_long = stop - start > count / 2
    if not (is_long and (moved.max(initial=0) > _MUCH_MOTION or is_seen)):
        return None
    # The camera of an arm that rests is still too, but it has noise, and that arm's joints rest with it.
    is_dead, is_alone = np.percentile(change[start:stop], 90) < _DEAD, len(evidence.streams("rgb")) == 1
    all_moves = state.scale > 0 and np.mean(moved[state.ranges > 0] > _SOME_MOTION) > 0.7
    return bool(is_dead or is_alone or all_moves)
