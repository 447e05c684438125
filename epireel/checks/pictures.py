"""The rules for pictures: those of any stream, then frozen cameras, then gels."""

from collections.abc import Iterator
from itertools import combinations

import numpy as np

from epireel.checks.evidence import LABELS, Evidence, bridged, most, runs
from epireel.checks.kinds import Limits
from epireel.checks.traces import DRIFT_ROWS, apart_from
from epireel.schema.findings import Finding
from epireel.schema.spans import Array

_SPOILING_EMPTY_SHARE = 0.9
_USUAL_SEAM_ROWS = 0.7
_TEARING_CHANGE = 20
_LEAP, _UNMATCHED = 2.5, 0.4
_TWINS_CONTRAST = 10
_QUIET, _LOUD, _DEAD = 8.0, 20.0, 1.0
"""Levels of change: what noise and encoders stay under, what only motion reaches, and no noise at all."""
_CATCHING_UP, _BOTH_WAYS = 1.25, 0.2
_SOME_MOTION, _MUCH_MOTION = 0.03, 0.7
_LEAST_HOLDS = 3
_GEL_QUIET, _GEL_DEAD = 2.0, 0.02
_CHANGING = 4.0
_FAR_LARGER = 1.5
_EARLY_ROWS = 2
_LONGEST_SPIKE_S = 3.0


def unusable(evidence: Evidence, limits: Limits) -> Iterator[Finding]:
    """Rows that show nothing. The other checks leave them out."""
    for name, trace in evidence.traces.items():
        decodes = ~trace["undecodable"]
        for start, stop in runs(~decodes):
            yield Finding("undecodable", name, start, stop, True, stop - start, 0)
        if evidence.kinds[name] in LABELS:
            continue
        if evidence.kinds[name] == "depth":
            for start, stop in runs(trace["empty"] > limits.empty_depth):
                share = float(np.median(trace["empty"][start:stop]))
                yield Finding(
                    "empty_depth", name, start, stop, share >= _SPOILING_EMPTY_SHARE, share, limits.empty_depth
                )
            continue
        for start, stop in runs(decodes & (trace["bright"] < limits.black)):
            yield Finding("black", name, start, stop, True, float(np.median(trace["bright"][start:stop])), limits.black)
        for start, stop in runs(decodes & (trace["dark"] > limits.blown_out)):
            level = float(np.median(trace["dark"][start:stop]))
            # A small robot before a white ground is no fault, and shows by its motion.
            spoils = bool(np.median(trace["change"][start:stop]) < _TEARING_CHANGE or stop - start < len(evidence) / 2)
            yield Finding("blown_out", name, start, stop, spoils, level, limits.blown_out)


def torn(evidence: Evidence, limits: Limits) -> Iterator[Finding]:
    """A seam across the picture that appears and disappears at once. A table's edge is always there, or moves in.

    A tear is missed while a level edge moves in view, and mostly where its two parts are neighbouring frames.
    """
    for name in evidence.streams("rgb", "tactile"):
        trace = evidence.traces[name]
        widths = _unusual_seams(trace["seam"].astype(np.float32), trace["seam_line"], limits.torn / 2)
        for start, stop in runs(bridged(widths > limits.torn / 2, 2)):
            width = float(np.median(widths[start:stop]))
            stands_out = width > 2 * max(most(widths, start - 3, start), most(widths, stop, stop + 3))
            if most(widths, start, stop) > limits.torn and stands_out and _is_sudden(trace, start, stop, width):
                yield Finding("torn", name, start, stop, True, most(widths, start, stop), limits.torn)


def _is_sudden(trace: dict[str, Array], start: int, stop: int, width: float) -> bool:
    """At each end, the frame outside has no such edge nearby. Or a calm picture leaps, and the seam stays put."""
    change, motion = trace["change"], trace["motion"]
    if stop - start == len(change):
        return bool(np.median(trace["seam_comes"]) > _UNMATCHED * width)
    lines = trace["seam_line"][np.arange(start, stop), trace["seam"][start:stop].argmax(axis=1)]
    ends = [
        (start, most(motion, start - 3, start), trace["seam_comes"]),
        (stop, most(motion, stop + 1, stop + 4), trace["seam_goes"]),
    ]
    return all(
        change[row] > _TEARING_CHANGE
        and (unmatched[row] > _UNMATCHED * width or (motion[row] > _LEAP * beside > 0 and np.ptp(lines) <= 1))
        for row, beside, unmatched in ends
        if 0 < row < len(change)
    )


def _unusual_seams(widths: Array, lines: Array, least: float) -> Array:
    is_usual = np.bincount(lines[widths > least / 2], minlength=256) > _USUAL_SEAM_ROWS * len(widths)
    is_usual = np.convolve(is_usual, np.ones(3), "same") > 0
    return np.asarray(np.where(is_usual[lines], 0, widths).max(axis=1))


def twins(evidence: Evidence, limits: Limits) -> Iterator[Finding]:
    """Only cameras, since two gels at rest look alike."""
    for first, second in combinations(evidence.streams("rgb"), 2):
        trace = evidence.traces[second]
        apart, has_contrast = trace[apart_from(first)], trace["bright"] - trace["dark"] > _TWINS_CONTRAST
        # Each stream's own encoder now and then takes a region further than the limit.
        for start, stop in runs(bridged((apart < limits.twin_cameras) & has_contrast, 3), evidence.rows(0.3, 2)):
            level = float(np.median(apart[start:stop]))
            yield Finding("twin_cameras", second, start, stop, True, level, limits.twin_cameras, first)


def frozen_cameras(evidence: Evidence, limits: Limits, unusable: dict[str, Array]) -> Iterator[Finding]:
    """A frozen frame is not an equal frame, since encoders go on refining it. And a still picture is often right, since
    the robot may move out of view. So we know a freeze by how it begins and ends.
    """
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
                if (spoils := _camera_freeze_spoils(evidence, name, start, stop, unusable)) is not None:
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


def _camera_freeze_spoils(
    evidence: Evidence, name: str, start: int, stop: int, unusable: dict[str, Array]
) -> bool | None:
    """Whether its rows are invalid, or None if it is no fault."""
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


def gel_faults(evidence: Evidence, limits: Limits, unusable: dict[str, Array]) -> Iterator[Finding]:
    """A gel repeats many of its frames, and is still at rest, so it has rules of its own.

    A freeze that begins at rest looks like a sudden touch, and leaves its rows valid. Rest is the smoothest of the
    gel's pictures, so contact throughout an episode is not seen.
    """
    for name in evidence.streams("tactile"):
        trace, is_usable = evidence.traces[name], ~unusable[name]
        if not is_usable.any():
            continue
        spikes = list(_spikes(evidence, name, limits, is_usable))
        for spike in spikes:
            is_usable[spike.start : spike.stop] = False
        yield from spikes
        if (contact := float(trace["contact"][is_usable].max(initial=0))) < limits.no_contact:
            yield Finding("no_contact", name, 0, len(evidence), False, contact, limits.no_contact)
        else:
            yield from _frozen_gel(evidence, name, limits, is_usable)


def _spikes(evidence: Evidence, name: str, limits: Limits, is_usable: Array) -> Iterator[Finding]:
    """Contact dents a part of a gel. A flash changes all of it, and at once."""
    glare = evidence.traces[name]["glare"]
    away = np.abs(glare - np.median(glare[is_usable]))
    for start, stop in runs((away > limits.spike) & is_usable):
        beside = max(away[start - 1] if start else 0, away[stop] if stop < len(away) else 0)
        if stop - start <= evidence.rows(_LONGEST_SPIKE_S) and min(away[start], away[stop - 1]) > 2 * beside:
            yield Finding("spike", name, start, stop, True, most(away, start, stop), limits.spike)


def _frozen_gel(evidence: Evidence, name: str, limits: Limits, is_usable: Array) -> Iterator[Finding]:
    trace = evidence.traces[name]
    stills = runs((trace["change"] < _GEL_QUIET) & is_usable)
    repeats = [stop - start for start, stop in stills if stop - start < evidence.rows(limits.frozen)]
    least = max(evidence.rows(limits.frozen, 3), 2 * int(np.median(repeats or [0])) + 2)
    for start, stop in stills:
        # The frames just before a leap may be coded with a trace of it.
        leaps = np.flatnonzero(trace["change"][stop : stop + _EARLY_ROWS + 1] > _CHANGING)
        stop += int(leaps[0]) if len(leaps) and is_usable[stop : stop + leaps[0]].all() else 0
        spoils = (
            _gel_freeze_spoils(trace, is_usable, start, stop, least // 2, limits) if stop - start >= least else None
        )
        if spoils is not None:
            yield Finding("frozen", name, start, stop, spoils, (stop - start) / evidence.fps, limits.frozen)


def _gel_freeze_spoils(
    trace: dict[str, Array], is_usable: Array, start: int, stop: int, reach: int, limits: Limits
) -> bool | None:
    """Whether the rows of a still run are invalid, or None if it is no fault."""
    change, motion, drift = trace["change"], trace["motion"], trace["drift"]
    has_start, has_end = start > 0 and is_usable[start - 1], stop < len(change) and is_usable[stop]
    is_pressed = np.median(trace["contact"][start:stop]) > limits.no_contact
    was_changing = has_start and most(change, start - reach, start) > _CHANGING
    leaps_on = has_end and change[stop] > _CHANGING
    # A first touch comes out of stillness too, but it grows, and a frozen gel is far into it when it wakes.
    next_steps = most(motion, stop + 1, stop + 1 + reach)
    is_sudden = leaps_on and motion[stop] > _FAR_LARGER * next_steps
    sets_off_gently = leaps_on and next_steps > _FAR_LARGER * motion[stop]
    catches_up = is_sudden and drift[stop - 1] < 2 * _GEL_QUIET
    stays_put = most(drift, start + 8, stop) < 2 * _GEL_QUIET
    is_cut = is_pressed and was_changing and stays_put and (leaps_on or not has_end)
    is_dead = is_pressed and np.percentile(motion[start:stop], 90) < _GEL_DEAD
    if (catches_up and (is_pressed or was_changing)) or (is_cut and (is_dead or (has_end and not sets_off_gently))):
        return True
    return False if catches_up or is_cut or is_dead else None


RULES = (twins,)
"""The rules that need no other rule's findings. `episode` calls the others, in the order that they need."""
