"""The windows of a selection, by number."""

import operator
from collections.abc import Iterator
from contextlib import closing
from typing import TYPE_CHECKING, Any

import numpy as np

from epireel.readers.store import Selection
from epireel.readers.windows.index import build_index
from epireel.readers.windows.outputs import ALWAYS
from epireel.readers.windows.spec import WindowSpec
from epireel.readers.windows.survey import surveyed
from epireel.schema.errors import OutOfRangeError
from epireel.schema.spans import Array

if TYPE_CHECKING:
    from epireel.readers.windows.samples import SampleReader

_WINDOWS_A_PASS = 1024


class WindowSet:
    def __init__(self, store: Selection, spec: WindowSpec, valid_actions: bool, where: Any = None) -> None:
        self.store, index = store, build_index(store.catalog, spec, store.part, valid_actions)
        self.spec, self.index = surveyed(store, spec, index, valid_actions, where)

    def __len__(self) -> int:
        return len(self.index)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        for number in range(len(self.store)):
            yield from self.in_order(self.numbers_of(number))

    def names(self) -> list[str]:
        return [name for output in self.spec.outputs for name in (output.name, *output.masks.values())] + list(ALWAYS)

    def checked(self, number: int) -> int:
        if not hasattr(number, "__index__") or not -len(self) <= operator.index(number) < len(self):
            raise OutOfRangeError(f"There is no window {number!r}: give a whole number below {len(self)}.")
        return operator.index(number) % len(self)

    def episode_bounds(self) -> Array:
        return self.index.episode_bounds(len(self.store))

    def numbers_of(self, episode: int) -> Array:
        first, stop = self.index.before[self.index.episodes.searchsorted([episode, episode + 1])]
        return np.arange(first, stop)

    def reader(self, numbers: Array, is_long: bool = False) -> "SampleReader":
        """For windows of one episode."""
        from epireel.readers.windows.samples import SampleReader

        episodes, starts, edges = self.index.locate(numbers)
        return SampleReader(self.store.episode(int(episodes[0])), self.spec, starts, edges, is_long)

    def transformed(self, sample: dict[str, Any]) -> Any:
        return sample if self.spec.transform is None else self.spec.transform(sample)

    def in_order(self, numbers: Array) -> Iterator[dict[str, Any]]:
        for first in range(0, len(numbers), _WINDOWS_A_PASS):
            part = numbers[first : first + _WINDOWS_A_PASS]
            with closing(self.reader(part, is_long=True)) as reader:
                for _ in part:
                    yield self.transformed(reader.take(1)[0])
