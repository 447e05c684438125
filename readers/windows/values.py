"""Which rows each key of a window takes, and all of a sample but its pictures."""

from typing import Any

import numpy as np

from ...schema.spans import Array
from ..episode import EpisodeReader
from .outputs import FIELD, Output
from .spec import WindowSpec

Sample = dict[str, Any]


class WindowValues:
    """For the windows of one episode that begin at `starts`."""

    def __init__(self, data: EpisodeReader, spec: WindowSpec, starts: Array, edges: Array) -> None:
        self._data, self._spec, self._starts = data, spec, starts.tolist()
        self.sources = {output.name: output.chosen(data.keys) for output in spec.outputs}
        own_rows = starts[:, None] + spec.rows
        self.rows: dict[str, Array] = {}
        self._padded: dict[str, Array] = {}
        for output in spec.outputs:
            self.rows[output.name] = own_rows
            if output.offsets is not None:
                asked = starts[:, None] + output.offsets
                self.rows[output.name] = rows = self._within_reach(asked, starts, edges)
                self._padded[output.name] = rows != asked
        # Only the rows in reach are kept: with many readers open, whole tables would push each other out of the cache.
        self._base, stop = max(0, int(starts.min()) + spec.reach[0]), int(starts.max()) + spec.reach[1] + 1
        self._columns = {
            output.name: data.column(name)[self._base : stop].copy()
            for output in spec.outputs
            if output.key.kind == "column" and (name := self.sources[output.name])
        }

    def _within_reach(self, asked: Array, starts: Array, edges: Array) -> Array:
        """A row past an edge, or a bad one, gives way to the nearest good row on the side of the window's first."""
        rows = asked.clip(edges[:, :1], edges[:, 1:] - 1)
        bad = self._data.bad_rows
        if not self._spec.skip_bad or not len(bad):
            return rows
        around = bad[(bad[:, 0].searchsorted(rows, side="right") - 1).clip(0)]
        is_bad = (around[..., 0] <= rows) & (rows < around[..., 1])
        return np.where(is_bad, np.where(rows > starts[:, None], around[..., 0] - 1, around[..., 1]), rows)

    def take(self, first: int, count: int) -> list[Sample]:
        """A picture's place holds None."""
        samples: list[Sample] = [{} for _ in range(count)]
        for output in self._spec.outputs:
            self._add(output, samples, first)
        for sample, start in zip(samples, self._starts[first : first + count], strict=True):
            sample["episode"], sample["frame_start"] = self._data.id, start
        return samples

    def _add(self, output: Output, samples: list[Sample], first: int) -> None:
        name, key, source, masks = output.name, output.key, self.sources[output.name], output.masks
        shape = (self.rows[name].shape[1], *key.shape)
        column = self._columns.get(name)
        rows = self.rows[name][first : first + len(samples)] - self._base
        for number, sample in enumerate(samples, first):
            if key.kind == FIELD:
                field = output.choices[0]
                value = self._data.task_at(self._starts[number]) if field == "task" else self._data.row[field]
                sample[name] = "" if value is None else value  # None does not collate
            elif column is None:
                sample[name] = None if key.is_picture else np.zeros(shape, key.dtype)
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
