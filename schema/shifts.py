"""What a shift does to rows. A shift by n makes row i show what row i + n did."""

from collections.abc import Iterable

import numpy as np

from epireel.schema.spans import Array

PADDING = "shift_padding"


def shifted_rows(count: int, frames: int) -> Array:
    """For each row, the one that it shows. Past either end, that end repeats."""
    return (np.arange(count) + frames).clip(0, count - 1)


def within(count: int, pairs: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    """What of these intervals lies in an episode's rows."""
    return [(max(start, 0), min(stop, count)) for start, stop in pairs if max(start, 0) < min(stop, count)]


def padding(count: int, frames: int) -> list[tuple[int, int]]:
    return within(count, [(count - frames, count) if frames > 0 else (0, -frames)])
