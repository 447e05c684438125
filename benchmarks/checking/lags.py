"""Planted shifts against the number of episodes, and streams that are paired with another episode's state."""

from dataclasses import replace
from itertools import pairwise

import numpy as np

import epireel
from epireel.checks import cache
from epireel.checks.curves import MOTION, Curve, Pair, curves_of
from epireel.checks.evidence import Evidence, Series
from epireel.checks.lags import Lag, Pool
from epireel.readers.store import open_store

from .. import subjects
from ..measure import Bench

_SHIFTS = range(-20, 21, 4)
_COUNTS = (1, 3, 5, 10, 20, 30)
_DRAWS, _MISMATCHES = 20, 200


def lags(bench: Bench, half: int) -> None:
    """The traces are those of a real check. A shift pairs their rows with others, as a late camera would."""
    store = subjects.real(bench).store()
    epireel.check(store, progress=False)
    episodes = [Evidence.of(data, cache.load_traces(data) or {}) for data in open_store(store)][half::2]
    random = np.random.default_rng(half)
    own = _pooled([_curve(each, each, 0) for each in episodes])
    bench.tell(
        "the camera's own lag, frames",
        own.frames or np.nan,
        f"{own.interval}, at {own.correlation} over {own.episodes}",
    )
    curves = {shift: [_curve(each, each, shift) for each in episodes] for shift in _SHIFTS}
    for count in [count for count in _COUNTS if count <= len(episodes)]:
        draws = [random.choice(len(episodes), count, replace=False) for _ in range(_DRAWS)]
        found = [(shift, _pooled([curves[shift][each] for each in drawn])) for shift in _SHIFTS for drawn in draws]
        numbers = [(lag, shift + (own.frames or np.nan)) for shift, lag in found if lag.frames is not None]
        errors = np.abs([(lag.frames or 0) - true for lag, true in numbers] or [np.nan])
        covered = sum(bool(lag.interval and lag.interval[0] <= true <= lag.interval[1]) for lag, true in numbers)
        detail = f"{len(numbers)} of {len(found)} gave a number; error {np.median(errors):.2f}, "
        detail += f"at most {errors.max():.1f}; {covered} in the interval"
        bench.tell(
            f"shifts found within a frame, from {count}",
            np.sum(errors <= 1) / len(found),
            detail,
            0.99 if count == 30 else None,
        )
    _half_shifted(bench, curves[0], curves[12], random)
    strangers = {
        (a, b): _curve(episodes[a], episodes[b], 0)
        for a in range(len(episodes))
        for b in range(len(episodes))
        if a != b
    }
    for count in [count for count in _COUNTS if count < len(episodes)]:
        orders = [random.permutation(len(episodes)).tolist() for _ in range(_MISMATCHES)]
        found = [(0, _pooled([strangers[pair] for pair in pairwise(order[: count + 1])])) for order in orders]
        detail = f"of {_MISMATCHES}; the highest correlation is {max(lag.correlation or 0 for _, lag in found)}"
        bench.tell(
            f"no number with another's state, from {count}",
            float(np.mean([lag.frames is None for _, lag in found])),
            detail,
            0.99,
        )


def _half_shifted(
    bench: Bench, true: list[Curve | None], late: list[Curve | None], random: np.random.Generator
) -> None:
    for count in [count for count in (10, 20, 40) if count <= len(true)]:
        draws = [random.choice(len(true), count, replace=False) for _ in range(_DRAWS)]
        divided = sum(bool(_pooled([true[each] for each in drawn]).parts) for drawn in draws)
        found = [_pooled([(true, late)[n % 2][each] for n, each in enumerate(drawn)]) for drawn in draws]
        pairs = [lag.parts for lag in found if len(lag.parts) == 2]
        named = [int(each) % 2 == side for parts in pairs for side, part in enumerate(parts) for each in part.episodes]
        detail = f"{len(pairs)} of {_DRAWS} gave both lags, {sum(named)} of {len(named)} named rightly; "
        detail += f"{divided} divided with no shift"
        silent = float(np.mean([lag.frames is not None for lag in found]))
        bench.tell(f"one lag where half are shifted, from {count}", silent, detail, most=0)


def _curve(filmed: Evidence, moved: Evidence, late: int) -> Curve | None:
    count = min(len(filmed), len(moved)) - abs(late)
    pictures, values = slice(max(-late, 0), max(-late, 0) + count), slice(max(late, 0), max(late, 0) + count)
    camera = filmed.streams("rgb")[0]
    joined = replace(
        filmed,
        times_ns=filmed.times_ns[:count],
        state=Series(moved.state.raw[values], moved.state.is_valid[values], moved.state.names),
        action=Series(np.zeros((count, 0)), np.zeros((count, 0), bool), []),
        kinds={camera: "rgb"},
        traces={camera: {"motion": filmed.traces[camera]["motion"][pictures]}},
        is_known_bad=np.zeros(count, bool),
    )
    return curves_of(joined, [])[Pair(camera, "state", MOTION)]


def _pooled(curves: list[Curve | None]) -> Lag:
    pool = Pool(MOTION)
    for number, curve in enumerate(curves):
        pool.add(str(number), curve)
    return pool.lag()
