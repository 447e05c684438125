"""The order of reading and yielding. It is whole numbers alone, so resuming can run through it without any I/O."""

import random
from collections.abc import Iterator
from typing import NamedTuple

from epireel.readers.training.budget import Budget


class Read(NamedTuple):
    """Append a block's next windows to those that wait."""

    block: int
    windows: int
    opened: int
    """How many blocks have been opened so far."""


def schedule(sizes: list[int], budget: Budget, seed: int) -> Iterator[Read | int]:
    """An int says: yield the sample that waits at this place, and move the last one there."""
    # Only random() is promised to give the same numbers in every Python version.
    draw = random.Random(seed).random
    left: dict[int, int] = {}
    opened = waiting = 0
    while True:
        while opened < len(sizes) and len(left) < budget.open_blocks:
            left[opened], opened = sizes[opened], opened + 1
        if left:
            block = _pick(left, draw(), by_size=opened == len(sizes))
            count = min(budget.burst, left[block])
            yield Read(block, count, opened)
            waiting += count
            left[block] -= count
            if not left[block]:
                del left[block]
        is_done = not left and opened == len(sizes)
        while waiting > (0 if is_done else budget.waiting):
            yield int(draw() * waiting)
            waiting -= 1
        if is_done:
            return


def _pick(left: dict[int, int], chance: float, by_size: bool) -> int:
    """Once no block is left to open, longer ones go faster, so that the epoch does not end on a few."""
    if not by_size:
        return list(left)[int(chance * len(left))]
    place = int(chance * sum(left.values()))
    return next(block for block, count in left.items() if (place := place - count) < 0)
