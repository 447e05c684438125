"""Episodes without pictures, on clocks of every kind. Row r has state[0] = r, and message n has the number n."""

import statistics
from itertools import pairwise

import numpy as np
import pyarrow as pa
from hypothesis import strategies as st

import epireel
from epireel.readers.store import Store

ROWS = 40


def _episode(seed, steps, fps=None):
    random = np.random.default_rng(seed)
    times = 1_780_000_000 * 10**9 + np.round(np.cumsum(np.broadcast_to(steps, ROWS)) * 1e9).astype(np.int64)
    state = np.column_stack([np.arange(ROWS), random.normal(size=(ROWS, 2))]).astype(np.float32)
    action = state + random.normal(size=state.shape).astype(np.float32)
    action[random.integers(ROWS, size=3)] = np.nan
    sent = random.integers(times.min() - 10**8, times.max() + 10**8, 120)  # out of order too
    sent[:10] = times[::4]
    numbers = np.arange(len(sent))
    return {
        "fps": fps,
        "timestamps_ns": times,
        "state": state,
        "action": action,
        "columns": {"force": random.random(ROWS)},
        "signals": {"joints": {"timestamp_ns": sent, "number": numbers, "position": np.c_[numbers, -numbers] * 1.0}},
    }


def _steps(period, **changed):
    steps = np.full(ROWS, period)
    for row, step in changed.items():
        steps[int(row[1:])] = step
    return steps


EPISODES = {
    "lab/15": _episode(0, 1 / 15),
    "lab/29.6": _episode(1, 1 / 29.6),
    "lab/30": _episode(2, 1 / 30),
    "lab/back": _episode(3, _steps(1 / 30, r12=-0.2, r30=0.5, r31=-0.45)),
    "lab/declared_30_true_10": _episode(4, 1 / 10, fps=30),
    "lab/gaps": _episode(5, _steps(1 / 30, r8=2 / 30, r15=0, r16=0, r22=0.3, r31=1.0)),
    "lab/jitter": _episode(6, np.random.default_rng(0).uniform(0.015, 0.035, ROWS)),
}


def write(path):
    with epireel.writer(path, progress=False) as writer:
        for name, episode in EPISODES.items():
            writer.add(name, **episode)
    return path


def rows_in(intervals):
    return {row for pair in intervals for row in range(*pair)}


def with_intervals(path, drawn, part):
    """The episodes of `drawn`, as if their records gave its segments, and bad, test and guard intervals."""
    real, rows = epireel.open(path).select(episodes=list(drawn)), []
    for row in real.catalog.to_pylist():
        segments, bad, test, guard = drawn[row["id"]]
        held = [(*pair, "test") for pair in test] + [(*pair, "guard") for pair in guard]
        rows.append(row | {"segments": segments, "bad_intervals": [(*pair, "x") for pair in bad], "held_out": held})
    return Store(real.opened, pa.Table.from_pylist(rows, real.catalog.schema), part)


def row_at(times, start, offset_ns):
    """The row, and whether it only stands in."""
    steps = [b - a for a, b in pairwise(times) if b > a]
    low, high = start, start
    while low and times[low - 1] <= times[low]:
        low -= 1
    while high + 1 < len(times) and times[high + 1] >= times[high]:
        high += 1
    wanted = times[start] + offset_ns
    before = max((row for row in range(low, high + 1) if times[row] < wanted), default=low)
    after = min((row for row in range(low, high + 1) if times[row] >= wanted), default=high)
    since, until = abs(wanted - times[before]), abs(times[after] - wanted)
    if not offset_ns:
        return start, False
    if min(since, until) > 0.75 * statistics.median(steps):
        return before if offset_ns > 0 else after, True
    return after if until < 0.499 * (since + until) else before, False


def intervals(most):
    pairs = st.tuples(st.integers(0, ROWS - 1), st.integers(1, most))
    return st.lists(pairs.map(lambda pair: (pair[0], min(ROWS, sum(pair)))), max_size=3)
