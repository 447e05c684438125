"""A lag from the curves of a group of episodes, or why they cannot give one. A wrong number is worse than none."""

from collections.abc import Iterable

import msgspec
import numpy as np

from ..common.text import counted
from ..schema.spans import Array
from .curves import REACH, Curve

_FEW_EPISODES = 5
_LEAST_CORRELATIONS = {1: 0.65, _FEW_EPISODES: 0.5, 10: 0.4, 20: 0.3}
"""From so many episodes on."""
_LEAST_SIGMAS, _LEAST_SIGMAS_IF_CLEAR, _CLEAR = 5.0, 3.0, 0.7
_RIVAL = 0.75
_WIDEST_INTERVAL, _WIDEST_IF_CLEAR = 5, 10
_AGREEING_FRAMES, _FAR_CLEARER = 3, 0.2
_MOST_BINS, _DRAWS = 200, 400


class Lag(msgspec.Struct, frozen=True):
    episodes: int
    frames: float | None
    interval: tuple[float, float] | None
    correlation: float | None
    why: str | None
    curve: list[float | None]
    """The correlation at each lag from -REACH to REACH."""


class Pool:
    """Its memory does not grow past a few hundred episodes, which are then drawn in bins."""

    def __init__(self) -> None:
        self._bins: list[Array] = []
        self._episodes, self._chance = 0, 0.0

    def add(self, curve: Curve | None) -> None:
        if curve is None:
            return
        sums = np.stack([curve.products, curve.counts], axis=1)
        if len(self._bins) < _MOST_BINS:
            self._bins.append(sums)
        else:
            self._bins[self._episodes % _MOST_BINS] += sums
        self._episodes, self._chance = self._episodes + 1, self._chance + curve.chance

    def lag(self) -> Lag:
        if not self._episodes:
            return Lag(0, None, None, None, "one of the two never changes, or has too few good rows", [])
        is_few, bins = self._episodes < _FEW_EPISODES, np.array(self._bins, np.float64)
        units = bins.reshape(-1, *bins.shape[2:]) if is_few else bins.sum(axis=1)
        curve = _correlations(units.sum(axis=0))
        draws = np.random.default_rng(0).multinomial(len(units), np.full(len(units), 1 / len(units)), _DRAWS)
        peaks = [_peak(_correlations(sums)) for sums in np.tensordot(draws, units, 1)]
        frames, height = _peak(curve), float(np.nanmax(curve))
        # Half a frame at least, since a frame's exposure and its stamp differ by that, in every episode alike.
        low, high = np.percentile(peaks, [2.5, 97.5]) + np.array([-0.5, 0.5])
        sigmas = np.arctanh(np.clip(height, 0, 0.99)) * units[:, 1, REACH].sum() / np.sqrt(self._chance)
        why = _doubt(curve, self._episodes, sigmas, high - low)
        interval = (round(min(float(low), frames), 1), round(max(float(high), frames), 1))
        listed = [None if np.isnan(each) else round(each, 3) for each in curve.tolist()]
        return Lag(
            self._episodes,
            None if why else round(frames, 1) + 0.0,
            None if why else interval,
            round(height, 2),
            why,
            listed,
        )


def best_of(lags: Iterable[Lag]) -> Lag:
    """Of several ways to measure one lag. Those that give a number must agree, unless one is far the clearer."""
    first, *others = sorted(lags, key=lambda lag: (lag.frames is None, -(lag.correlation or 0)))
    for other in others:
        is_rival = other.frames is not None and (first.correlation or 0) - (other.correlation or 0) < _FAR_CLEARER
        if is_rival and abs((first.frames or 0) - (other.frames or 0)) > _AGREEING_FRAMES:
            why = f"its motion and its contact disagree: {first.frames:+g} and {other.frames:+g} frames"
            return Lag(first.episodes, None, None, first.correlation, why, first.curve)
    return first


def _correlations(sums: Array) -> Array:
    """NaN at a lag that leaves too few rows to compare."""
    products, counts = sums
    return np.asarray(np.where(counts >= counts.max() / 2, products / np.maximum(counts, 1), np.nan).clip(-1, 1))


def _peak(curve: Array) -> float:
    top = int(np.nanargmax(curve))
    left, middle, right = np.pad(curve, 1, constant_values=np.nan)[top : top + 3]
    bend = left - 2 * middle + right
    return top - REACH + (float((left - right) / (2 * bend)) if bend < 0 else 0.0)


def _doubt(curve: Array, episodes: int, sigmas: float, width: float) -> str | None:
    top, known = int(np.nanargmax(curve)), np.flatnonzero(~np.isnan(curve))
    height, filled = curve[top], np.nan_to_num(curve, nan=-1)
    least = min(each for count, each in _LEAST_CORRELATIONS.items() if episodes >= count)
    if height < least:
        return (
            f"the two agree too little: {height:.2f} at best, where {counted(episodes, 'episode')} would need {least}"
        )
    if not known[0] + 2 < top < known[-1] - 2:
        return f"they agree best at the edge of the {REACH} frames that are searched, or of the episodes"
    if sigmas < (_LEAST_SIGMAS_IF_CLEAR if height > _CLEAR else _LEAST_SIGMAS):
        return "there is so little motion that they may agree by chance"
    valleys = np.flatnonzero(filled < height / 2)
    first, last = valleys[valleys < top].max(initial=0), valleys[valleys > top].min(initial=len(curve))
    if np.concatenate([filled[:first], filled[last:]]).max(initial=-1) > _RIVAL * height:
        return "they agree about as well at another lag, as when the motion repeats itself"
    if width > (_WIDEST_IF_CLEAR if height > _CLEAR else _WIDEST_INTERVAL):
        return f"the lag differs from one part of the data to the next, over {width:.0f} frames"
    return None
