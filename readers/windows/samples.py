"""Reading windows into samples. Indexing reads whole batches. Iterating, shuffling and replay use a SampleReader.

This is the hot path. What is the same for all windows is planned once, and windows of one episode share their reads and
decodes.
"""

from functools import partial
from itertools import pairwise, starmap
from typing import Any, NamedTuple

import numpy as np

from epireel.common import machine
from epireel.readers import cache
from epireel.readers import cursor as decoders
from epireel.readers.cursor import Cursor
from epireel.readers.episode import Episode
from epireel.readers.gathering import Request, gather
from epireel.readers.windows.rows import Offsets
from epireel.readers.windows.signals import SignalWindows
from epireel.readers.windows.spec import FIELD, SIGNAL, Output, WindowSpec
from epireel.readers.windows.windows import Windows
from epireel.schema.catalog import STORE
from epireel.schema.columns import SPAN
from epireel.schema.record import Key
from epireel.schema.spans import Array

Sample = dict[str, Any]

_STEADY_TIMES = ""
"""The name of `Episode.steady_times` among the columns."""


def read_windows(windows: Windows, numbers: list[int]) -> tuple[list[Any], int]:
    """The samples of any windows, and the most extra decodes that one of them needed."""
    spec, places = windows.spec, sorted(range(len(numbers)), key=numbers.__getitem__)
    episodes, starts, edges = windows.index.locate(np.array(sorted(numbers), np.int64))
    parts = list(starmap(slice, pairwise([*np.unique(episodes, return_index=True)[1].tolist(), len(numbers)])))

    def opened(part: slice) -> _WindowValues:
        return _WindowValues(windows.store.episode(episodes.item(part.start)), spec, starts[part], edges[part])

    fetches_at_once = windows.store.is_remote and len(parts) > 1
    pictures, samples, requests = empty_pictures(spec, len(numbers)), list[Sample](), list[Request]()
    for part, values in zip(parts, (machine.fetching.map if fetches_at_once else map)(opened, parts), strict=True):
        samples += values.take(0, part.stop - part.start)
        for name, whole in pictures.items():
            if stream := values.sources[name]:
                requests.append(Request(values.episode, stream, values.rows[name].tolist(), whole[part]))
            else:
                whole[part] = 0
    for name, whole in pictures.items():
        for sample, own in zip(samples, whole, strict=True):
            sample[name] = own
    extra = gather(requests, len(numbers) > 1, spec.fast_color, spec.seek_copy)
    by_place = dict(zip(places, samples, strict=True))
    return [windows.transformed(by_place[place]) for place in range(len(numbers))], extra


class SampleReader:
    """Reads the windows at `starts`, in that order. Close it to release its decoders."""

    def __init__(
        self, episode: Episode, spec: WindowSpec, starts: Array, edges: Array, is_streaming: bool = False
    ) -> None:
        self.episode, self._spec, self._count, self._taken = episode, spec, len(starts), 0
        self._values = _WindowValues(episode, spec, starts, edges)
        self._values.keep_only_rows_in_reach(spec)
        self.rows = self._values.rows
        self.cursors = {
            output.name: Cursor(
                episode, stream, self.rows[output.name].tolist(), spec.fast_color, is_streaming, spec.seek_copy
            )
            for output in spec.pictures
            if (stream := self._values.sources[output.name])
        }

    def fetch_start(self) -> None:
        for cursor in self.cursors.values():
            cursor.fetch_start()

    def verify(self) -> None:
        for cursor in self.cursors.values():
            cursor.verify()

    def take_values(self, count: int) -> list[Sample]:
        """The next windows, with None for each picture. The caller serves those from the cursors."""
        self._taken += count
        return self._values.take(self._taken - count, count)

    def take(self, count: int) -> list[Sample]:
        samples = self.take_values(count)
        for name, windows in empty_pictures(self._spec, count).items():
            if name not in self.cursors:
                windows[...] = 0
            for place, sample in enumerate(samples):
                sample[name] = windows[place]
        is_last = self._taken == self._count
        decoders.run_all([partial(_fill, cursor, samples, name, is_last) for name, cursor in self.cursors.items()])
        return samples

    def close(self) -> None:
        for cursor in self.cursors.values():
            cursor.close()


def empty_pictures(spec: WindowSpec, *lead: int) -> dict[str, Array]:
    return {output.name: empty_picture(spec, output, *lead) for output in spec.pictures}


def empty_picture(spec: WindowSpec, output: Output, *lead: int) -> Array:
    return cache.for_samples.empty((*lead, len(spec.rows_of(output)), *output.key.shape), output.key.dtype)


def _fill(cursor: Cursor, samples: list[Sample], name: str, is_last: bool) -> None:
    for sample in samples:
        cursor.fill(sample[name])
    if is_last:
        cursor.close()  # for the next task, while it is still in the CPU's cache


class _Entry(NamedTuple):
    """An output, as the episodes of one layout give it."""

    name: str
    line: int
    """Which rows it takes: 0 for the window's own, else the number of the plan's offsets, from 1."""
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
        return _Entry(
            output.name,
            line,
            column,
            output.choices[0] if key.kind == FIELD else None,
            ((len(spec.rows_of(output)), *key.shape), key.dtype) if starts_blank else None,
            masks.get("is_pad"),
            masks.get("seconds"),
            (masks["present"], source is not None) if "present" in masks else None,
            (masks["mask"], _mask(key.shape[0], keys[column] if column else None)) if "mask" in masks else None,
        )


def _mask(width: int, key: Key | None) -> Array:
    """Which elements of a sample's vector the episode has."""
    mask = np.arange(width) < (key.shape[0] if key else 0)
    mask[list(key.absent or ()) if key else []] = False
    return mask


class _WindowValues:
    """The samples of one episode, without their pictures. `sources` is shared, and must not be changed."""

    def __init__(self, episode: Episode, spec: WindowSpec, starts: Array, edges: Array) -> None:
        plan: _Plan | None = spec.plans.get(episode.row["keys"])
        if plan is None:
            plan = spec.plans[episode.row["keys"]] = _Plan(spec, episode.key_info)
        self.episode, self._entries, self._starts, self.sources = episode, plan.entries, starts.tolist(), plan.sources
        self._lines = [starts[:, None] + plan.own_rows]
        self._padded: list[Array] = []
        for offsets in plan.offsets:
            rows, is_pad = offsets.taken(episode, starts, edges, spec.skip_bad)
            self._lines.append(rows)
            self._padded.append(is_pad)
        self.rows: dict[str, Array] = {entry.name: self._lines[entry.line] for entry in plan.entries}
        self._signals = [
            SignalWindows(episode, each, spec.skip_bad, spec.rows[-1], starts, edges) for each in spec.signals
        ]
        self._base, self._columns = 0, episode.columns(plan.columns)
        if plan.needs_times:
            self._columns = self._columns | {_STEADY_TIMES: episode.steady_times()}

    def keep_only_rows_in_reach(self, spec: WindowSpec) -> None:
        """With many readers open, whole tables would outlive their cache."""
        self._base, stop = max(0, min(self._starts) + spec.reach[0]), max(self._starts) + spec.reach[1] + 1
        self._columns = {name: values[self._base : stop].copy() for name, values in self._columns.items()}

    def take(self, first: int, count: int) -> list[Sample]:
        """Each picture's value is None."""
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
        sample["episode"], sample["frame_start"] = self.episode.id, start
        return sample

    def _field(self, name: str, start: int) -> Any:
        episode = self.episode
        if name == STORE:
            return episode.storage.name
        if name == SPAN:
            return next((span.reason for span in episode.spans if span.start <= start < span.stop), "")
        value = episode.task_at(start) if name == "task" else episode.row[name]
        return "" if value is None else value  # None does not collate
