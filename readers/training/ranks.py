"""Which rank this process is."""

import sys
from typing import NamedTuple


class NotGiven(int):
    """A default that is its number, and yet can be told from the same number given."""


class Place(NamedTuple):
    rank: int
    world_size: int


ALONE = Place(0, 1)
ANY_RANK, ANY_WORLD_SIZE = NotGiven(0), NotGiven(1)


def process_group() -> Place:
    """This process's place in torch's default group. It never imports torch."""
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return Place(distributed.get_rank(), distributed.get_world_size())
    return ALONE
