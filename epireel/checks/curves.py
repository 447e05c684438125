"""Cross-correlations of one episode: how well two signals agree at each lag. `lags` pools them.

A stream is compared with the state and with each other camera, a gel also with the force columns, and the state with
the action. Bad rows and slow trends are left out.
"""

import re
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from epireel.checks.evidence import Evidence, Series, mask_of
from epireel.schema.findings import Finding
from epireel.schema.spans import Array

REACH = 45
"""Lags are looked for up to so many rows either way. That covers a shift of 15 that was applied twice."""
PIECES = 4
MOTION, CONTACT = "motion", "contact"

_TREND_S = 1.5
_TRIAL_LAG, _TRIAL_ERROR = 4, 1.0
_LEAST_ROWS = 30
_MOST_FORCE_VALUES = 6


class Pair(NamedTuple):
    key: str
    against: str
    by: str
    """MOTION: both change at the same moments. CONTACT: a gel is pressed at slow moments, or at a high force."""


class Curve(NamedTuple):
    products: Array
    """(PIECES, lags): the sums of key[row + lag] * against[row]. Both signals have a variance of 1."""
    counts: Array
    """Likewise, how many rows are in each sum."""
    chance: float
    """The variance that the whole sum would have if the two were unrelated."""


def curves_of(evidence: Evidence, findings: list[Finding]) -> dict[Pair, Curve | None]:
    """None where one of the two never changes, as with a camera that is black throughout, or is too smooth."""

    def prepared(key: str, values: Array, by: str) -> tuple[Array, Array]:
        own = mask_of([each for each in findings if each.spoils and each.key in (key, "timestamp_ns")], len(evidence))
        is_bad = own | evidence.is_known_bad | ~np.isfinite(values)
        is_bad |= np.roll(is_bad, 1)  # the step out of a fault is no motion
        is_bad[0] = True  # and the first row has no step
        # Smoothing spreads these. On steady motion, a dip that both signals have would outweigh all else.
        if by == MOTION:
            is_bad = _smoothed(is_bad) > 0
        values, reach = np.where(is_bad, 0, values), min(evidence.rows(_TREND_S / 2, 3), 2 * REACH)
        return _standardised(values, ~is_bad & _shows_a_lag(values, ~is_bad, reach), reach)

    return {
        pair: _curve(*prepared(pair.key, own, pair.by), *prepared(pair.against, other, pair.by), pair.by)
        for pair, own, other in _pairs(evidence)
    }


def _pairs(evidence: Evidence) -> Iterator[tuple[Pair, Array, Array]]:
    # The root keeps a few violent moments from deciding alone.
    motion = {name: np.sqrt(_smoothed(trace["motion"])) for name, trace in evidence.traces.items()}
    state, cameras = evidence.state, evidence.streams("rgb")
    for name in evidence.streams("rgb", "tactile", "depth", "mask"):
        kind = evidence.kinds[name]
        others = (
            {"state": _motion_of(_timely(_of_its_side(state, name) if kind == "tactile" else state))}
            if state.names
            else {}
        )
        others |= {other: motion[other] for other in (cameras[: cameras.index(name)] if kind == "rgb" else cameras)}
        for against, other in others.items():
            yield Pair(name, against, MOTION), motion[name], other
            if kind == "tactile":
                yield Pair(name, against, CONTACT), evidence.traces[name]["contact"], -other
        forces = [each for each, values in evidence.forces.items() if values.shape[1] <= _MOST_FORCE_VALUES]
        for force in (_sharing_a_word(name, forces) or forces) if kind == "tactile" else []:
            yield (
                Pair(name, force, CONTACT),
                evidence.traces[name]["contact"],
                np.linalg.norm(evidence.forces[force], axis=1),
            )
    if state.names and evidence.action.scale:
        yield Pair("state", "action", MOTION), _motion_of(state), _motion_of(evidence.action)


def _timely(series: Series) -> Series:
    """Elements that are read less often than the rows come late by a varying time, so others count if there are any."""
    has_timely_motion = (series.changes_often & (series.ranges > series.scale / 2)).any()
    return series.part(np.flatnonzero(series.changes_often)) if has_timely_motion else series


def _motion_of(series: Series) -> Array:
    return np.where(series.is_usable.any(axis=1), np.sqrt(_smoothed(series.speed)), np.nan)


def _smoothed(values: Array) -> Array:
    """A camera at half the rows' rate moves in every other row."""
    padded = np.pad(values.astype(np.float64), 1, "edge")
    return np.asarray((padded[:-2] + 2 * padded[1:-1] + padded[2:]) / 4)


def _sharing_a_word(name: str, others: list[str]) -> list[str]:
    words = set(re.split(r"[\W_]+", name.lower())) - {"tactile", "touch", ""}
    return [other for other in others if words & set(re.split(r"[\W_]+", other.lower()))]


def _of_its_side(state: Series, stream: str) -> Series:
    """tactile_left feels what left_x, left_y and so on do."""
    own = [state.names.index(name) for name in _sharing_a_word(stream, state.names)]
    return state.part(np.array(own)) if own else state


def _standardised(values: Array, is_good: Array, reach: int) -> tuple[Array, Array]:
    """Without its slow trend, which all episodes of a task share, and which would make any two agree."""
    window = np.hanning(4 * reach + 1)
    sums, weights = (np.convolve(each, window)[2 * reach : -2 * reach] for each in (values, is_good))
    rest = np.where(is_good, values - sums / np.maximum(weights, 1e-9), 0)
    spread = np.sqrt(np.square(rest).sum() / max(is_good.sum(), 1))
    return (rest / spread, is_good) if spread > 1e-6 * (1e-3 + np.abs(values).max()) else (0 * rest, is_good & False)


def _shows_a_lag(values: Array, is_good: Array, reach: int) -> bool:
    """Whether a lag would be found between this signal and a late copy of itself.

    Of slow, smooth motion, little is left beside the trend but the episode's two ends. Those agree at lag 0, whatever
    the true lag is.
    """
    if np.count_nonzero(is_good) < _LEAST_ROWS:
        return False
    late, early = (
        _standardised(values[rows], is_good[rows], reach) for rows in (np.s_[:-_TRIAL_LAG], np.s_[_TRIAL_LAG:])
    )
    products, counts = _products(*late, *early, MOTION)
    agreement = products.sum(axis=0) / np.maximum(counts.sum(axis=0), 1)
    before, at, after = agreement[REACH : REACH + 2 * _TRIAL_LAG + 1 : _TRIAL_LAG]
    # Through these three, a parabola has its top within so many rows of the true lag.
    return bool(_TRIAL_LAG * abs(before - after) < 2 * _TRIAL_ERROR * (2 * at - before - after))


def _curve(key: Array, key_is_good: Array, against: Array, against_is_good: Array, by: str) -> Curve | None:
    if np.count_nonzero(key_is_good & against_is_good) < _LEAST_ROWS:
        return None
    products, counts = _products(key, key_is_good, against, against_is_good, by)
    # Bartlett's formula: neighbouring rows are alike, so there are far fewer chances than rows.
    own = [_sums(values, values).sum(axis=0) for values in (key, against)]
    spread = max(float(own[0] @ own[1] / (own[0][REACH] * own[1][REACH])), 1.0)
    return Curve(products.astype(np.float32), counts.astype(np.float32), spread * float(counts[:, REACH].sum()))


def _products(key: Array, key_is_good: Array, against: Array, against_is_good: Array, by: str) -> tuple[Array, Array]:
    own, other = key_is_good.astype(float), against_is_good.astype(float)
    products, counts = _sums(key, against), _sums(own, other)
    if by == MOTION:
        # Steady motion leaves its largest values at the ends, and only lag 0 has them all.
        squares = _sums(key**2, other).sum(axis=0) * _sums(own, against**2).sum(axis=0)
        products *= counts.sum(axis=0) / np.sqrt(np.maximum(squares, 1e-9))
    return products, counts


def _sums(key: Array, against: Array) -> Array:
    padded, edges = np.pad(key, REACH), np.linspace(0, len(key), PIECES + 1, dtype=int).tolist()
    sums = np.zeros((PIECES, 2 * REACH + 1))
    for piece, (start, stop) in enumerate(pairwise(edges)):
        if start < stop:
            sums[piece] = np.correlate(padded[start : stop + 2 * REACH], against[start:stop], "valid")
    return sums
