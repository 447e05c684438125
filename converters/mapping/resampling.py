"""Samples at other times. Nothing is interpolated across a gap, an invalid value or a bad sample."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from epireel.schema.spans import Array, finite_rows
from epireel.schema.times import usual_step

SAME_TIME_NS = 2000
"""Times that were floats once differ by this much in their rounding alone."""
_GAP_STEPS = 2.5
"""As for `epireel check`. One lost sample is no gap."""
_SIGNAL_REACH_NS = 50_000_000
"""A fast signal may stall for twice this, and begin or end this far from a row."""
_HOLD_NS = 1_000_000_000
"""How long the last message of a signal counts, unless its messages are usually further apart."""
_NEARLY_A_TURN = 0.9


@dataclass(frozen=True)
class Samples:
    """Times are in order. `values` and `valid` have a row for each, and `is_bad` a flag."""

    times: Array
    values: Array
    valid: Array
    is_bad: Array
    is_signal: bool

    def elements(self, chosen: list[int]) -> Self:
        return type(self)(self.times, self.values[:, chosen], self.valid[:, chosen], self.is_bad, self.is_signal)


@dataclass(frozen=True)
class Places:
    """Where some times lie among those of samples. At a sample, or beyond either end, `after` equals `before`."""

    before: Array
    after: Array
    nearest: Array
    """A tie takes the earlier, so that no row shows its future without need."""
    share: Array
    """How far each is on the way from `before` to `after`."""
    is_covered: Array
    """Neither in a gap nor far beyond an end."""
    is_held: Array
    """`before` is a recent sample."""

    @classmethod
    def of(cls, wanted: Array, times: Array, is_signal: bool) -> Self:
        step, last = usual_step(times), len(times) - 1
        gap, reach = longest_step(times, is_signal), max(step, _SIGNAL_REACH_NS if is_signal else 0) + SAME_TIME_NS
        found = times.searchsorted(wanted + SAME_TIME_NS, side="right") - 1
        before = found.clip(0)
        if is_signal and step > _HOLD_NS:  # it is sent when its value changes, so there is nothing between two
            return cls(before, before, before, np.zeros(len(wanted)), found >= 0, found >= 0)
        since = wanted - times[before]
        after = np.where(since <= SAME_TIME_NS, before, np.minimum(before + 1, last))
        length = times[after] - times[before]
        share = np.where(length > 0, since / np.maximum(length, 1), 0)
        nearest = np.where((length > 0) & (2 * since > length + SAME_TIME_NS), after, before)
        is_covered = np.where(length > 0, length <= gap, np.abs(since) <= reach)
        is_held = (found >= 0) & (since <= max(gap, _HOLD_NS) if is_signal else is_covered)
        return cls(before, after, nearest, share, is_covered, is_held)


def longest_step(times: Array, is_signal: bool) -> float:
    """A longer one is a gap."""
    return max(_GAP_STEPS * usual_step(times), 2 * _SIGNAL_REACH_NS if is_signal else 0)


@dataclass(frozen=True)
class Resampled:
    values: Array
    valid: Array
    has_sample: Array
    """For each row. Without one near enough, its values are the nearest, and not valid."""
    is_finite: Array
    """For each row, whether the samples that it was to be made from are."""


def resample(samples: Samples, edges: Array, method: str, turn: float = 2 * np.pi) -> Resampled:
    """`edges` are the times of the rows, and then the end of the last. `turn` is for `angle`."""
    if not len(samples.times):
        shape = (len(edges) - 1, samples.values.shape[1])
        return Resampled(np.zeros(shape), np.zeros(shape, bool), np.zeros(shape[0], bool), np.ones(shape[0], bool))
    if method == "sum":
        return _summed(samples, edges)
    places = Places.of(edges[:-1], samples.times, samples.is_signal)
    chosen, has_sample = (places.before, places.is_held) if method == "hold" else (places.nearest, places.is_covered)
    values, valid = samples.values[chosen], samples.valid[chosen] & has_sample[:, None]
    if method in ("hold", "nearest"):
        return Resampled(values, valid, has_sample, finite_rows(values))
    valid &= samples.valid[places.before] & samples.valid[places.after]
    first, second = (np.where(valid, samples.values[each], 0) for each in (places.before, places.after))
    share = places.share[:, None]
    if method == "slerp":
        valid = np.repeat(valid.reshape(len(valid), -1, 4).all(axis=2), 4, axis=1)
        between = _slerp(first, second, share)
    elif method == "angle":
        between = _turned(first, second, share, turn, samples.values[samples.valid])
    else:
        between = first + share * (second - first)
    is_between = (places.share > 0) & ~samples.is_bad[places.before] & ~samples.is_bad[places.after]
    is_finite = finite_rows(samples.values[places.before]) & finite_rows(samples.values[places.after])
    return Resampled(np.where(valid & is_between[:, None], between, values), valid, has_sample, is_finite)


def _turned(first: Array, second: Array, share: Array, turn: float, known: Array) -> Array:
    """By the shorter way. Where that crosses the seam, the result is put back into the range of the known values."""
    step = (second - first + turn / 2) % turn - turn / 2
    between, low = first + share * step, -turn / 2 if known.min(initial=0) < -0.01 * turn else 0
    return np.asarray(np.where(np.abs(second - first) > turn / 2, (between - low) % turn + low, between))


def _slerp(first: Array, second: Array, share: Array) -> Array:
    """Each four elements are a quaternion, in any order. A result has the sign of the nearer sample."""
    one, other, share = first.reshape(len(first), -1, 4), second.reshape(len(first), -1, 4), share[..., None]
    norms = np.linalg.norm(one, axis=2, keepdims=True) * np.linalg.norm(other, axis=2, keepdims=True)
    cosine = (one * other).sum(axis=2, keepdims=True) / np.where(norms > 0, norms, 1)
    sign, angle = np.where(cosine < 0, -1, 1), np.arccos(np.abs(cosine).clip(0, 1)).clip(1e-9)
    between = (np.sin((1 - share) * angle) * one + np.sin(share * angle) * sign * other) / np.sin(angle)
    return np.asarray(np.where(share > 0.5, sign * between, between)).reshape(first.shape)


def _summed(samples: Samples, edges: Array) -> Resampled:
    """A delta is spread evenly from its time to the next one's, or over a usual step before a gap or the end."""
    times, step = samples.times, max(round(usual_step(samples.times)), 1)
    lengths = np.diff(times, append=times[-1] + step)
    is_gap = lengths > longest_step(times, samples.is_signal)
    lengths = np.where(is_gap, step, lengths)
    is_usable = samples.valid & ~samples.is_bad[:, None]
    deltas = np.where(is_usable, samples.values, 0)

    current = (times.searchsorted(edges + SAME_TIME_NS, side="right") - 1).clip(0)
    since = edges - times[current]
    share = np.where(since <= SAME_TIME_NS, 0, since / np.maximum(lengths[current], 1)).clip(0, 1)
    totals = (np.cumsum(deltas, axis=0) - deltas)[current] + share[:, None] * deltas[current]

    first, stop = current[:-1], np.maximum(current[1:] + (share[1:] > 0), current[:-1] + 1)
    faults = np.cumsum(np.vstack([np.zeros_like(is_usable[:1]), ~is_usable]), axis=0)
    gaps = np.concatenate([[0], np.cumsum(is_gap)])
    ends_in_gap = is_gap[current[1:]] & (since[1:] > step + SAME_TIME_NS)
    has_sample = (gaps[current[1:]] == gaps[first]) & ~ends_in_gap
    has_sample &= (edges[:-1] >= times[0] - step) & (edges[:-1] < times[-1] + step)
    valid = (faults[stop] == faults[first]) & has_sample[:, None]
    return Resampled(np.diff(totals, axis=0), valid, has_sample, np.asarray(valid.all(axis=1) | ~has_sample))


def turn_of(samples: Samples, element: int) -> float | None:
    """A full turn, if the element is plainly an angle that wraps: it moves smoothly but for leaps across the seam."""
    values = samples.values[samples.valid[:, element], element]
    steps = np.abs(np.diff(values))
    for turn in (2 * np.pi, 360.0) if len(steps) > 2 else ():
        slack, is_leap = 1e-3 * turn, steps > _NEARLY_A_TURN * turn
        fits = any(low - slack <= values.min() and values.max() <= low + turn + slack for low in (0, -turn / 2))
        if fits and is_leap.any() and (is_leap | (steps < turn / 4)).all() and steps[~is_leap].any():
            return turn
    return None


def quaternions(samples: Samples, is_named_so: list[bool]) -> list[int]:
    """The first of each four elements that have length 1, and are named as a quaternion or flip their sign.

    A line would pass through 0 there. Where two such fours overlap, the names decide, and then the length.
    """
    candidates, firsts = [], list[int]()
    for first in range(len(is_named_so) - 3):
        four = slice(first, first + 4)
        if len(values := samples.values[samples.valid[:, four].all(axis=1), four]) > 1:
            error, is_named = np.abs(np.linalg.norm(values, axis=1) - 1).max(), all(is_named_so[four])
            if error <= 0.01 and (is_named or ((values[1:] * values[:-1]).sum(axis=1) < -0.8).any()):
                candidates.append((not is_named, error, first))
    for *_, first in sorted(candidates):
        firsts += [first] if all(abs(first - other) >= 4 for other in firsts) else []
    return firsts
