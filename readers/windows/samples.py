"""Windows of one episode into samples. Indexing, shuffling and replay all read through this."""

from functools import partial

import numpy as np

from ...schema.spans import Array
from .. import decoders
from ..cursor import Cursor
from ..episode import EpisodeReader
from .spec import WindowSpec
from .values import Sample, WindowValues


class SampleReader:
    """Reads the windows at `starts`, in that order. Close it to hand its decoders back."""

    def __init__(
        self, data: EpisodeReader, spec: WindowSpec, starts: Array, edges: Array, is_long: bool = False
    ) -> None:
        self.data, self._spec, self._taken = data, spec, 0
        self._values = WindowValues(data, spec, starts, edges)
        self.rows = self._values.rows
        self._cursors = {
            output.name: Cursor(data, stream, self.rows[output.name].tolist(), spec.fast_color, is_long)
            for output in spec.pictures
            if (stream := self._values.sources[output.name])
        }

    @property
    def detour(self) -> int:
        return max((cursor.detour for cursor in self._cursors.values()), default=0)

    def fetch_start(self) -> None:
        for cursor in self._cursors.values():
            cursor.fetch_start()

    def verify(self) -> None:
        for cursor in self._cursors.values():
            cursor.verify()

    def take(self, count: int) -> list[Sample]:
        samples = self._values.take(self._taken, count)
        self._taken += count
        for output in self._spec.pictures:
            new = np.empty if output.name in self._cursors else np.zeros
            for sample in samples:
                sample[output.name] = new((self.rows[output.name].shape[1], *output.key.shape), output.key.dtype)
        decoders.run_all([partial(_fill, cursor, samples, name) for name, cursor in self._cursors.items()])
        return samples

    def close(self) -> None:
        for cursor in self._cursors.values():
            cursor.close()


def _fill(cursor: Cursor, samples: list[Sample], name: str) -> None:
    for sample in samples:
        cursor.fill(sample[name])
