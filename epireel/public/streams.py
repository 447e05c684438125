"""One picture stream of an episode, sliced like an array and decoded on demand."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from epireel.common.text import printable
from epireel.readers.episode import EpisodeReader
from epireel.schema.spans import Array


class Stream:
    """An episode's pictures, sliced like an array and decoded on demand. Get one by indexing an Episode.

        frames = episode["camera_top"][100:116]

    It is (T, H, W, 3) uint8 RGB, or (T, H, W) uint16 for depth in millimetres and for `grey16`, and has `name`, `kind`,
    `shape`, `dtype` and `ndim`. Rows go by an int, a slice, a list or a mask, and the other axes by slices or ints. A
    row that is not there raises UsageError, which is then an IndexError too, and a damaged file raises StoreError.
    """

    def __init__(self, data: EpisodeReader, name: str) -> None:
        self._data = data
        key = data.keys[name]
        self.name, self.kind = name, key.kind
        self.shape: tuple[int, ...] = (data.frames, *key.shape)
        self.dtype: np.dtype[Any] = np.dtype(key.dtype)
        self.ndim = len(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, selection: Any) -> Array:
        """Rows by an int, a slice, a list or a mask; then slices or ints for the other axes."""
        from epireel.readers.stream import sliced

        return sliced(self._data, self.name, selection)

    def __iter__(self) -> Iterator[Array]:
        from epireel.readers.stream import each_frame

        return each_frame(self._data, self.name, range(len(self)))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return self[:].astype(dtype or self.dtype, copy=False)

    def __repr__(self) -> str:
        return printable(f"<Stream {self.name} of {self._data.id}: {self.kind}, {self.shape} {self.dtype}>")

    def _repr_html_(self) -> str:
        from epireel.display import summaries

        return summaries.stream_html(self._data, self.name)
