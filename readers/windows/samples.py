"""Windows of one episode into samples. Indexing, shuffling and replay all read through this."""

from functools import partial
from typing import Any

import numpy as np

from ...schema.spans import Array
from .. import decoders
from ..cursor import Cursor
from ..episode import EpisodeReader
from .outputs import FIELD, Output
from .spec import WindowSpec

Sample = dict[str, Any]


class SampleReader:
    """Reads the windows at `starts`, in that order. Close it to hand its decoders back."""

    def __init__(
        self, data: EpisodeReader, spec: WindowSpec, starts: Array, edges: Array, is_long: bool = False
    ) -> None:
        self.data, self._spec, self._starts, self._taken = data, spec, starts.tolist(), 0
        self._sources = {output.name: output.chosen(data.keys) for output in spec.outputs}
        own_rows = starts[:, None] + spec.rows
        self.rows: dict[str, Array] = {}
        self._padded: dict[str, Array] = {}
        for output in spec.outputs:
            self.rows[output.name] = own_rows
            if output.offsets is not None:
                asked = starts[:, None] + output.offsets
                self.rows[output.name] = rows = self._within_reach(asked, starts, edges)
                self._padded[output.name] = rows != asked
        self._cursors = {
            output.name: Cursor(data, stream, self.rows[output.name].tolist(), spec.fast_color, is_long)
            for output in spec.pictures
            if (stream := self._sources[output.name])
        }
        # Only the rows in reach are kept: with many readers open, whole tables would push each other out of the cache.
        self._base, stop = max(0, int(starts.min()) + spec.reach[0]), int(starts.max()) + spec.reach[1] + 1
        self._columns = {
            output.name: data.column(name)[self._base : stop].copy()
            for output in spec.outputs
            if output.key.kind == "column" and (name := self._sources[output.name])
        }

    def _within_reach(self, asked: Array, starts: Array, edges: Array) -> Array:
        """A row past an edge, or a bad one, gives way to the nearest good row on the side of the window's first."""
        rows = asked.clip(edges[:, :1], edges[:, 1:] - 1)
        bad = self.data.bad_rows
        if not self._spec.skip_bad or not len(bad):
            return rows
        around = bad[(bad[:, 0].searchsorted(rows, side="right") - 1).clip(0)]
        is_bad = (around[..., 0] <= rows) & (rows < around[..., 1])
        return np.where(is_bad, np.where(rows > starts[:, None], around[..., 0] - 1, around[..., 1]), rows)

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
        first, self._taken = self._taken, self._taken + count
        samples: list[Sample] = [{} for _ in range(count)]
        for output in self._spec.outputs:
            self._add(output, samples, first)
        decoders.run_all([partial(_fill, cursor, samples, name) for name, cursor in self._cursors.items()])
        for sample, start in zip(samples, self._starts[first : self._taken], strict=True):
            sample["episode"], sample["frame_start"] = self.data.id, start
        return samples

    def _add(self, output: Output, samples: list[Sample], first: int) -> None:
        name, key, source, masks = output.name, output.key, self._sources[output.name], output.masks
        shape = (self.rows[name].shape[1], *key.shape)
        column = self._columns.get(name)
        rows = self.rows[name][first : first + len(samples)] - self._base
        for number, sample in enumerate(samples, first):
            if key.kind == FIELD:
                field = output.choices[0]
                value = self.data.task_at(self._starts[number]) if field == "task" else self.data.row[field]
                sample[name] = "" if value is None else value  # None does not collate
            elif column is None:
                sample[name] = np.empty(shape, key.dtype) if source else np.zeros(shape, key.dtype)
            elif output.width is None:
                sample[name] = column[rows[number - first]]
            else:
                sample[name] = np.zeros(shape, key.dtype)
                sample[name][:, : column.shape[1]] = column[rows[number - first]]
            if "is_pad" in masks:
                sample[masks["is_pad"]] = self._padded[name][number].copy()
            if "present" in masks:
                sample[masks["present"]] = source is not None
            if "mask" in masks:
                sample[masks["mask"]] = np.arange(key.shape[0]) < (0 if column is None else column.shape[1])

    def close(self) -> None:
        for cursor in self._cursors.values():
            cursor.close()


def _fill(cursor: Cursor, samples: list[Sample], name: str) -> None:
    for sample in samples:
        cursor.fill(sample[name])
