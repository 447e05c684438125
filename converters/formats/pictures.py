"""The pictures of one stream, as a source holds them."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from epireel.schema.spans import Array
from epireel.schema.video.chunk import Coding
from epireel.schema.video.remux import Chunk

if TYPE_CHECKING:
    from epireel.schema.video.decoder import Picture

_MOST_ROWS = 4096
_AIMED_BYTES = 48 << 20


@dataclass(frozen=True)
class Chunks:
    rows: int
    each: Iterator[Chunk]
    lossy: bool = False


class Oddity(NamedTuple):
    """Something unusual about a video, which its episode's record tells."""

    kind: str
    note: str = ""
    """What a user should know, as the rest of a sentence that starts with the file's name."""
    unreadable: Sequence[int] = ()
    """The frames that cannot be served because of it."""
    damaged: Sequence[int] = ()
    """The frames that may look wrong because of it."""


class Pictures(ABC):
    name: str
    """The source's file, or the dataset in it."""
    count: int
    coding: Coding
    lossy = False
    """Some earlier conversion has changed the pixels."""
    seeks_fast = False
    """The `seek` profile has nothing to gain by encoding it again."""
    oddities: Sequence[Oddity] = ()

    @abstractmethod
    def decode(self, frames: Array) -> Iterator["Picture"]:
        """The pictures with these numbers, which ascend."""

    def usual_rows(self) -> Array:
        """The frame that each row shows unless the source says otherwise: its own, or the nearest if that is lost."""
        return np.arange(self.count)

    def copy(self, rows: Array) -> Chunks | None:
        """Chunks of the source's own packets, or None if it has none."""
        return None


def rows_per_chunk(rows: int, total_bytes: float) -> int:
    """Equal chunks, long enough that few packets repeat, and small enough to hold in memory."""
    most = max(1, min(_MOST_ROWS, int(_AIMED_BYTES * rows / max(total_bytes, 1))))
    return -(-rows // -(-rows // most))


def split_rows(rows: Array, length: int) -> list[Array]:
    return [rows[start : start + length] for start in range(0, len(rows), length)]
