"""Windows of one episode into samples. Indexing, shuffling and replay all read through this."""

from collections.abc import Callable, Mapping
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np

from epireel.common import machine
from epireel.readers import cache
from epireel.readers import cursor as decoders
from epireel.readers.cursor import Cursor
from epireel.readers.episode import Episode
from epireel.readers.windows.outputs import Output
from epireel.readers.windows.spec import WindowSpec
from epireel.readers.windows.values import Sample, WindowValues
from epireel.readers.windows.windows import Windows
from epireel.schema.spans import Array

# MERGED from samples.py: Windows of one episode into samples. Indexing, shuffling and replay all read through this.


class SampleReader:
    """Reads the windows at `starts`, in that order. Close it to hand its decoders back."""

    def __init__(self, data: Episode, spec: WindowSpec, starts: Array, edges: Array, is_long: bool = False) -> None:
        self.data, self._spec, self._count, self._taken = data, spec, len(starts), 0
        self._values = WindowValues(data, spec, starts, edges)
        self.rows = self._values.rows
        self.cursors = {
            output.name: Cursor(data, stream, self.rows[output.name].tolist(), spec.fast_color, is_long)
            for output in spec.pictures
            if (stream := self._values.sources[output.name])
        }

    @property
    def detour(self) -> int:
        return max((cursor.detour for cursor in self.cursors.values()), default=0)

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

    def prepare(self, count: int, pictures: Mapping[str, Array]) -> tuple[list[Sample], list[Callable[[], None]]]:
        """The next windows, and for each stream the task that fills in its part of `pictures`."""
        samples = self.take_values(count)
        for name, windows in pictures.items():
            if name not in self.cursors:
                windows[...] = 0
            for place, sample in enumerate(samples):
                sample[name] = windows[place]
        is_last = self._taken == self._count
        return samples, [partial(_fill, cursor, samples, name, is_last) for name, cursor in self.cursors.items()]

    def take(self, count: int) -> list[Sample]:
        samples, tasks = self.prepare(count, empty_pictures(self._spec, count))
        decoders.run_all(tasks)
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


# MERGED from random_access.py: Windows at any places. Those of one episode share their reads and decodes.


def read_windows(windows: Windows, numbers: list[int]) -> tuple[list[Any], int]:
    """The samples, and the longest detour among them."""
    episodes, starts, edges = windows.index.locate(np.array(sorted(numbers), np.int64))
    parts, first = [], 0
    for _, group in groupby(episodes.tolist()):
        parts.append(slice(first, first := first + len(list(group))))
    is_remote, pictures = windows.store.is_remote, empty_pictures(windows.spec, len(numbers))
    fetches_at_once = is_remote and len(parts) > 1

    def opened(part: slice) -> SampleReader:
        reader = SampleReader(windows.store.episode(episodes.item(part.start)), windows.spec, starts[part], edges[part])
        for cursor in reader.cursors.values():
            if fetches_at_once:
                cursor.fetch_start()
            elif not is_remote:
                cursor.find_start()
        return reader

    # All is planned before anything is decoded, since Python is slow just after a decoder has had the CPU's cache.
    readers = list(machine.fetching.map(opened, parts) if fetches_at_once else map(opened, parts))
    prepared = [
        reader.prepare(part.stop - part.start, {name: whole[part] for name, whole in pictures.items()})
        for reader, part in zip(readers, parts, strict=True)
    ]
    decoders.run_all([task for _, tasks in prepared for task in tasks])
    places = sorted(range(len(numbers)), key=numbers.__getitem__)
    by_place = dict(zip(places, (sample for samples, _ in prepared for sample in samples), strict=True))
    detour = max((reader.detour for reader in readers), default=0)
    return [windows.transformed(by_place[place]) for place in range(len(numbers))], detour
