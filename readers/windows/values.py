"""Which rows each key of a window takes, and all of a sample but its pictures."""

from typing import Any, NamedTuple

import numpy as np

from epireel.readers.episode import Episode
from epireel.readers.windows.offsets import Offsets
from epireel.readers.windows.outputs import FIELD, SIGNAL, Output
from epireel.readers.windows.signals import SignalWindows
from epireel.readers.windows.spec import WindowSpec
from epireel.schema.catalog import STORE
from epireel.schema.edited import SPAN
from epireel.schema.record import Key
from epireel.schema.spans import Array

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
