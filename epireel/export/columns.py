"""A segment's `timestamp` column, by which LeRobot finds each row's frame."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated

import numpy as np
from msgspec import Meta

from epireel.export.features import TIMESTAMP
from epireel.export.origin import ANNOTATION, original_numbers
from epireel.readers.episode import Episode
from epireel.schema.spans import Array

# MERGED from times.py: A segment's `timestamp` column, by which LeRobot finds each row's frame.


_TOLERANCE_S = 1e-4
"""How far from a frame LeRobot lets a row's time be."""


@dataclass(frozen=True)
class Clock:
    """What a dataset asks of its times."""

    fps: Annotated[float, Meta(gt=0, le=1e9)]
    dtype: str
    must_be_even: bool
    """And from 0. LeRobot's editing tools and GR00T take an episode's frame i for its row i."""


@dataclass(frozen=True)
class Times:
    seconds: Array
    replace_originals: bool = False


def times_of(data: Episode, start: int, stop: int, clock: Clock) -> Times:
    """An imported episode's own, where LeRobot can find frames by them. Otherwise the row's number over the rate."""
    dtype, even = clock.dtype, np.arange(stop - start) / clock.fps
    if (own := original_numbers(data, TIMESTAMP)) is None:
        return Times(even.astype(dtype))
    own = own[start:stop] - (own[start] if start else 0)
    if np.allclose(own, even, rtol=0, atol=_TOLERANCE_S):
        return Times((even if start else own).astype(dtype))
    if not clock.must_be_even and np.isfinite(own).all():
        return Times(own.astype(dtype))
    # Over 2,048 s, float32 alone misses the tolerance.
    return Times(even.astype(dtype), replace_originals=not np.array_equal(own, even.astype(dtype)))


# MERGED from counters.py: The columns that an export works out, where the others are the store's.


def counters_of(
    data: Episode, start: int, times: Times, tasks: Array, episode: int, first_index: int
) -> dict[str, Array]:
    rows, own_rows = np.arange(len(tasks)), original_numbers(data, "frame_index")
    keeps_own_rows = own_rows is not None and not start and np.isfinite(own_rows).all()
    return {
        TIMESTAMP: times.seconds,
        "frame_index": own_rows[: len(rows)].astype(np.int64) if own_rows is not None and keeps_own_rows else rows,
        "episode_index": np.full_like(rows, episode),
        "index": first_index + rows,
        "task_index": tasks,
    }


def task_annotations(data: Episode, keys: Iterable[str]) -> list[str]:
    """GR00T reads the task from an annotation, so one that gave the rows' task follows a label."""
    if (tasks := original_numbers(data, "task_index")) is None:
        return []
    annotations = {key: original_numbers(data, key) for key in keys if key.startswith(ANNOTATION)}
    return [key for key, own in annotations.items() if own is not None and np.array_equal(own, tasks)]
