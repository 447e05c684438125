"""Which rows each key of a window takes, and all of a sample but its pictures."""

from bisect import bisect_right
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from epireel.readers.episode import Episode
from epireel.readers.windows.outputs import FIELD, SIGNAL, Output
from epireel.readers.windows.rows import Clock, SkipBad, skipped_rows
from epireel.readers.windows.signals import SignalWindows
from epireel.readers.windows.spec import WindowSpec
from epireel.schema.catalog import STORE
from epireel.schema.columns import SPAN
from epireel.schema.record import Key
from epireel.schema.spans import Array

# MERGED from offsets.py: The rows that offsets take, be they in rows or in seconds.


@dataclass(frozen=True)
class Offsets:
    values: Array
    """Rows, or nanoseconds."""
    is_timed: bool
    least: int
    most: int

    @classmethod
    def of(cls, output: Output) -> Self:
        values = output.offsets_ns or output.offsets or (0,)
        return cls(np.array(values), output.offsets_ns is not None, min(values), max(values))

    def taken(self, data: Episode, starts: Array, edges: Array, skip_bad: SkipBad) -> tuple[Array, Array]:
        """A line of rows for each start, and which of them only stand in for what was asked."""
        if self.is_timed:
            asked, is_pad = Clock.of(data).rows_at(starts, self.values)
        else:
            asked = starts[:, None] + self.values
            is_pad = np.zeros(asked.shape, bool)
        bad, bad_bounds = skipped_rows(data, skip_bad)
        if len(starts) == 1 and self._is_clear(asked, int(starts[0]), edges, bad_bounds):
            return asked, is_pad
        rows = np.minimum(np.maximum(asked, edges[:, :1]), edges[:, 1:] - 1)
        if bad_bounds:
            rows = _beside_bad(bad, rows, starts)
        return rows, is_pad | (rows != asked)

    def _is_clear(self, asked: Array, start: int, edges: Array, bad_bounds: list[int]) -> bool:
        """Whether one window is far from edges and bad rows, as most are. Plain numbers are quickest for that."""
        rows = asked[0].tolist() if self.is_timed else (start + self.least, start + self.most)
        least, most, ((low, high),) = min(rows), max(rows), edges.tolist()
        if least < low or most >= high:
            return False
        passed = bisect_right(bad_bounds, least)
        return passed % 2 == 0 and passed == bisect_right(bad_bounds, most)


def _beside_bad(bad: Array, rows: Array, starts: Array) -> Array:
    """A bad row gives way to the nearest good one on the side of the window's first."""
    around = bad[np.maximum(bad[:, 0].searchsorted(rows, side="right") - 1, 0)]
    is_bad = (around[..., 0] <= rows) & (rows < around[..., 1])
    return np.where(is_bad, np.where(rows > starts[:, None], around[..., 0] - 1, around[..., 1]), rows)


# MERGED from values.py: Which rows each key of a window takes, and all of a sample but its pictures.


Sample = dict[str, Any]

_STEADY_TIMES = ""
"""Their place among the columns."""


class _Entry(NamedTuple):
    """An output, as the episodes of one layout give it."""

    name: str
    line: int
    """Whose rows it takes: 0 is the window's own, and the others are the plan's offsets."""
    column: str | None
    field: str | None
    blank: tuple[tuple[int, ...], str] | None
    """The shape and type of the zeros that it starts from, where its values do not fill it."""
    is_pad: str | None
    seconds: str | None
    present: tuple[str, bool] | None
    mask: tuple[str, Array] | None


class _Plan:
    """All that can be decided once for a spec and a layout."""

    def __init__(self, spec: WindowSpec, keys: dict[str, Key]) -> None:
        self.sources = {output.name: output.chosen(keys) for output in spec.outputs}
        self.own_rows = np.array(spec.rows)
        outputs = [output for output in spec.outputs if output.key.kind != SIGNAL]
        shifted = {(output.offsets, output.offsets_ns): output for output in outputs if output.offsets}
        self.offsets = [Offsets.of(output) for output in shifted.values()]
        lines = [(None, None), *shifted]
        self.entries = [self._entry(spec, keys, each, lines.index((each.offsets, each.offsets_ns))) for each in outputs]
        self.columns = tuple(sorted({entry.column for entry in self.entries if entry.column}))
        self.needs_times = any(entry.seconds for entry in self.entries)

    def _entry(self, spec: WindowSpec, keys: dict[str, Key], output: Output, line: int) -> _Entry:
        key, source, masks = output.key, self.sources[output.name], output.masks
        column = source if key.kind == "column" else None
        starts_blank = key.kind == "column" and (column is None or output.width is not None)
        filled = keys[column].shape[0] if column and output.width else 0
        return _Entry(
            output.name,
            line,
            column,
            output.choices[0] if key.kind == FIELD else None,
            ((len(spec.rows_of(output)), *key.shape), key.dtype) if starts_blank else None,
            masks.get("is_pad"),
            masks.get("seconds"),
            (masks["present"], source is not None) if "present" in masks else None,
            (masks["mask"], np.arange(key.shape[0]) < filled) if "mask" in masks else None,
        )


class WindowValues:
    """For the windows of one episode that begin at `starts`. `sources` is shared, and not to be changed."""

    def __init__(self, data: Episode, spec: WindowSpec, starts: Array, edges: Array) -> None:
        plan: _Plan | None = spec.plans.get(data.row["keys"])
        if plan is None:
            plan = spec.plans[data.row["keys"]] = _Plan(spec, data.key_info)
        self._data, self._entries, self._starts, self.sources = data, plan.entries, starts.tolist(), plan.sources
        self._lines = [starts[:, None] + plan.own_rows]
        self._padded: list[Array] = []
        for offsets in plan.offsets:
            rows, is_pad = offsets.taken(data, starts, edges, spec.skip_bad)
            self._lines.append(rows)
            self._padded.append(is_pad)
        self.rows: dict[str, Array] = {entry.name: self._lines[entry.line] for entry in plan.entries}
        self._signals = [
            SignalWindows(data, each, spec.skip_bad, spec.rows[-1], starts, edges) for each in spec.signals
        ]
        self._base, self._columns = 0, data.columns(plan.columns)
        if plan.needs_times:
            self._columns = self._columns | {_STEADY_TIMES: data.steady_times()}
        if len(starts) > 1:
            # Only the rows in reach are kept: with many readers open, whole tables would outlive their cache.
            self._base, stop = max(0, min(self._starts) + spec.reach[0]), max(self._starts) + spec.reach[1] + 1
            self._columns = {name: values[self._base : stop].copy() for name, values in self._columns.items()}

    def take(self, first: int, count: int) -> list[Sample]:
        """A picture's place holds None."""
        return [self._sample(number) for number in range(first, first + count)]

    def _sample(self, number: int) -> Sample:
        sample: Sample = {}
        start, base, columns = self._starts[number], self._base, self._columns
        lines = [rows[number] - base if base else rows[number] for rows in self._lines]
        for name, line, column, field, blank, is_pad, seconds, present, mask in self._entries:
            value = columns[column].take(lines[line], 0) if column else self._field(field, start) if field else None
            if blank:
                value, narrow = np.zeros(*blank), value
                if narrow is not None:
                    value[:, : narrow.shape[1]] = narrow
            sample[name] = value
            if is_pad:
                sample[is_pad] = self._padded[line - 1][number].copy()
            if seconds:
                times = columns[_STEADY_TIMES]
                sample[seconds] = ((times.take(lines[line]) - times[start - base]) / 1e9).astype(np.float32)
            if present:
                sample[present[0]] = present[1]
            if mask:
                sample[mask[0]] = mask[1].copy()
        for signal in self._signals:
            signal.add(sample, number)
        sample["episode"], sample["frame_start"] = self._data.id, start
        return sample

    def _field(self, name: str, start: int) -> Any:
        if name == STORE:
            return self._data.store.storage.name
        data = self._data
        value = data.task_at(start) if name == "task" else data.span_at(start) if name == SPAN else data.row[name]
        return "" if value is None else value  # None does not collate
