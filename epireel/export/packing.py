"""Packs episodes into the shared files of version 3.0: a camera's video, the rows, and the list of episodes.

A file holds consecutive episodes, since LeRobot's editing tools take the order of episodes for that of their frames.
The next file begins where LeRobot would begin one, and also where a clip cannot follow the one before it.
"""

from collections.abc import Callable
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from epireel.export.cameras import Clip
from epireel.schema.video import remux

_LONGEST_FILE_S = 1024
"""Older releases of LeRobot compare the times in a file as float32, which from here on is coarser than they allow."""


class Place(NamedTuple):
    file: int
    from_timestamp: float
    to_timestamp: float


class VideoPacker:
    """It consumes each clip's file. Call `finish` after the last clip, and `close` in any case."""

    def __init__(self, path_of: Callable[[int], Path], rate: Fraction, most_bytes: int) -> None:
        self._path_of, self._rate, self._most_bytes = path_of, rate, most_bytes
        self._number, self._bytes, self._frames = -1, 0, 0
        self._first: Clip | None = None
        self._joined: remux.Joined | None = None

    def add(self, clip: Clip) -> Place:
        size, frames = clip.path.stat().st_size, len(clip.order)
        is_full = self._bytes + size >= self._most_bytes or self._frames + frames > _LONGEST_FILE_S * self._rate
        if self._first is None or is_full or not clip.can_follow(self._first):
            self.finish()
            self._first, self._number, self._bytes, self._frames = clip, self._number + 1, 0, 0
            self._path_of(self._number).parent.mkdir(parents=True, exist_ok=True)
        else:
            if self._joined is None:
                self._joined = remux.Joined(str(self._path_of(self._number)), self._rate)
                self._append(self._first)
            self._append(clip)
        start, self._frames, self._bytes = self._frames, self._frames + frames, self._bytes + size
        # From whole frames, since a sum of durations would drift.
        return Place(self._number, float(start / self._rate), float(self._frames / self._rate))

    def _append(self, clip: Clip) -> None:
        assert self._joined
        self._joined.append(str(clip.path), clip.order, clip.keys, clip.delay)
        clip.path.unlink()

    def finish(self) -> None:
        """Complete the current file. A clip that stayed alone is that file already."""
        if self._first and not self._joined:
            self._first.path.rename(self._path_of(self._number))
        self.close()

    def close(self) -> None:
        joined, self._joined, self._first = self._joined, None, None
        if joined:
            joined.close()


class TablePacker:
    """Each table is a row group. The first one of a file gives its schema."""

    def __init__(self, path_of: Callable[[int], Path], most_bytes: int) -> None:
        self._path_of, self._most_bytes = path_of, most_bytes
        self._number = self._rows = 0
        self._writer: pq.ParquetWriter | None = None

    def file_for(self, table: pa.Table) -> int:
        """Call it before `add`. As in LeRobot, the table's size is estimated from the file's rows so far."""
        size = self._path_of(self._number).stat().st_size if self._writer else 0
        if self._writer and size * (self._rows + len(table)) >= self._most_bytes * self._rows:
            self.close()
            self._number, self._rows = self._number + 1, 0
        return self._number

    def add(self, table: pa.Table) -> None:
        if self._writer is None:
            (path := self._path_of(self._number)).parent.mkdir(parents=True, exist_ok=True)
            self._writer = pq.ParquetWriter(path, table.schema)
        self._writer.write_table(table)
        self._rows += len(table)

    def close(self) -> None:
        writer, self._writer = self._writer, None
        if writer:
            writer.close()
