"""A segment's `timestamp` column, by which LeRobot finds each row's frame."""

from dataclasses import dataclass
from typing import Annotated

import numpy as np
from msgspec import Meta

from ..readers.episode import EpisodeReader
from ..schema.spans import Array
from .features import TIMESTAMP
from .origin import original_numbers

_TOLERANCE_S = 1e-4
"""How far from a frame LeRobot lets a row's time be."""
_LATEST_START_S = 1


@dataclass(frozen=True)
class Clock:
    """What a dataset asks of its times."""

    fps: Annotated[float, Meta(gt=0, le=1e9)]
    dtype: str
    must_be_even: bool
    may_start_late: bool
    """Whether a video may have frames before its first row's. GR00T takes frame i for row i."""


@dataclass(frozen=True)
class Times:
    seconds: Array
    delay: int = 0
    """How many frames after 0 the first row lies."""
    replace_originals: bool = False


def times_of(data: EpisodeReader, start: int, stop: int, clock: Clock) -> Times:
    """An imported episode's own, where LeRobot can find frames by them. Otherwise the row's number over the rate."""
    fps, dtype, even = clock.fps, clock.dtype, np.arange(stop - start) / clock.fps
    if (own := original_numbers(data, TIMESTAMP)) is None:
        return Times(even.astype(dtype))
    own = own[start:stop] - (own[start] if start else 0)
    delay = round(own[0] * fps) if clock.may_start_late and 0 <= own[0] <= _LATEST_START_S else 0
    is_even = np.allclose(own, even + delay / fps, rtol=0, atol=_TOLERANCE_S)
    if is_even:
        return Times((even if start else own).astype(dtype), delay)
    if not clock.must_be_even and np.isfinite(own).all():
        return Times(own.astype(dtype))
    # Over 2,048 s, float32 alone misses the tolerance.
    return Times(even.astype(dtype), replace_originals=not np.array_equal(own, even.astype(dtype)))
