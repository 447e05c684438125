"""Frames that come one by one, kept compressed in a temporary file until their episode is written."""

import hashlib
from typing import IO, Any

import numpy as np

from epireel.converters.formats.checks import require_picture_size
from epireel.converters.formats.images import PixelFrames
from epireel.schema.errors import SourceError
from epireel.schema.spans import Array


class Spool:
    """With no `file` it only checks and hashes, for frames that are in memory already."""

    def __init__(self, name: str, file: IO[bytes] | None) -> None:
        self._name, self._file, self._ends = name, file, [0]
        self._shape: tuple[int, ...] = ()
        self._digest, self.count = hashlib.sha256(), 0

    def add(self, picture: Any) -> None:
        from numcodecs import blosc

        frame = np.asarray(picture)
        is_picture = (frame.dtype.str, frame.ndim, frame.shape[2:]) in (("|u1", 3, (3,)), ("<u2", 2, ()))
        if not is_picture or frame.shape != (self._shape or frame.shape):
            wanted = self._shape or "uint8 RGB of (H, W, 3), or uint16 depth of (H, W)"
            raise SourceError(
                f"Frame {self.count} of {self._name} is {frame.dtype} {frame.shape}, and must be {wanted}."
            )
        require_picture_size(frame.shape[0], frame.shape[1], self._name)
        self._shape, self.count, frame = frame.shape, self.count + 1, np.ascontiguousarray(frame)
        self._digest.update(frame.data)
        if self._file:
            self._ends.append(self._ends[-1] + self._file.write(blosc.compress(frame, b"lz4", 1, blosc.SHUFFLE)))

    @property
    def content(self) -> list[Any]:
        return [self.count, *self._shape, self._digest.hexdigest()]

    def pictures(self, in_memory: Array | None) -> PixelFrames:
        if not self.count:
            raise SourceError(f"{self._name} holds no frames. An iterator can be used only once.")
        return PixelFrames(
            self._name, (self.count, *self._shape), self._read if in_memory is None else in_memory.__getitem__
        )

    def _read(self, number: int) -> Array:
        from numcodecs import blosc

        assert self._file
        self._file.seek(self._ends[number])
        frame = np.empty(self._shape, np.uint8 if len(self._shape) == 3 else np.uint16)
        blosc.decompress(self._file.read(self._ends[number + 1] - self._ends[number]), frame)
        return frame
