"""Half-open row intervals, as (n, 2) int64 arrays, and what a shift does to them.

A shift by n makes row i show what row i + n showed.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

Array = NDArray[Any]

PADDING = "shift_padding"
"""The reason of the rows for which a shift has no frame."""


def as_spans(pairs: ArrayLike) -> Array:
    return np.asarray(pairs, np.int64).reshape(-1, 2)


def as_pairs(spans: Array) -> list[tuple[int, int]]:
    return [(start, stop) for start, stop in spans.tolist()]


def runs(mask: Array) -> Array:
    """The runs of true values."""
    return as_spans(np.flatnonzero(np.diff(mask.astype(bool), prepend=False, append=False)))


def finite_rows(values: Array) -> Array:
    return np.asarray(np.isfinite(values).all(axis=1))


def to_mask(spans: ArrayLike, length: int) -> Array:
    mask = np.zeros(length, bool)
    for start, stop in as_spans(spans).clip(0, length).tolist():
        mask[start:stop] = True
    return mask


def merge(spans: Array) -> Array:
    """The same rows as sorted intervals that neither touch nor are empty."""
    spans = spans[spans[:, 0] < spans[:, 1]]
    if not len(spans):
        return spans
    spans = spans[np.argsort(spans[:, 0], kind="stable")]
    reach = np.maximum.accumulate(spans[:, 1])
    opens = np.concatenate([[True], spans[1:, 0] > reach[:-1]])
    return np.stack([spans[opens, 0], reach[np.roll(opens, -1)]], axis=1)


def gaps(spans: Array, start: int, stop: int) -> Array:
    """The parts of [start, stop) that no span covers."""
    edges = np.concatenate([[start], merge(spans.clip(start, stop)).ravel(), [stop]])
    free = as_spans(edges)
    return as_spans(free[free[:, 0] < free[:, 1]])


def overlaps(spans: Array, merged: Array) -> tuple[Array, Array]:
    """Every overlap of a span with one of `merged`: which span it is, and the rows that they share."""
    first = np.searchsorted(merged[:, 1], spans[:, 0], side="right")
    counts = np.maximum(np.searchsorted(merged[:, 0], spans[:, 1]) - first, 0) * (spans[:, 0] < spans[:, 1])
    owner = np.repeat(np.arange(len(spans)), counts)
    other = merged[first[owner] + _positions_within(counts)]
    return owner, np.stack([np.maximum(spans[owner, 0], other[:, 0]), np.minimum(spans[owner, 1], other[:, 1])], axis=1)


def _positions_within(counts: Array) -> Array:
    """0..count-1 for each count, joined."""
    return np.asarray(np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts))


def nearest(sorted_values: Array, wanted: Array) -> Array:
    """The index of the nearest value for each of `wanted`. A tie takes the later one.

    frames = nearest(frame_times_ns, row_times_ns)
    """
    after = np.searchsorted(sorted_values, wanted).clip(0, len(sorted_values) - 1)
    before = np.maximum(after - 1, 0)
    return np.where(np.abs(sorted_values[before] - wanted) < np.abs(sorted_values[after] - wanted), before, after)


def shifted_rows(count: int, frames: int) -> Array:
    """For each row, the one that it shows. Past either end, that end repeats."""
    return (np.arange(count) + frames).clip(0, count - 1)


def within(count: int, pairs: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    """These intervals clipped to `count` rows, without the empty ones."""
    return [(max(start, 0), min(stop, count)) for start, stop in pairs if max(start, 0) < min(stop, count)]


def padding(count: int, frames: int) -> list[tuple[int, int]]:
    """The rows that only repeat an end."""
    return within(count, [(count - frames, count) if frames > 0 else (0, -frames)])
