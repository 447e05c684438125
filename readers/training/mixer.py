"""One worker's epoch: it follows the schedule, and does the reading."""

from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np

from ...schema.spans import Array
from ..windows.samples import SampleReader
from ..windows.values import Sample
from ..windows.window_set import WindowSet
from .budget import Budget
from .schedule import Read, schedule

_BLOCKS_AHEAD = 12


def mix(windows: WindowSet, blocks: Array, budget: Budget, seed: int, skip: int) -> Iterator[Sample]:
    reading = _OpenBlocks(windows, blocks)
    events = schedule((blocks[:, 1] - blocks[:, 0]).tolist(), budget, seed)
    waiting: list[Any] = []
    try:
        while skip and (event := next(events, None)) is not None:
            if isinstance(event, Read):
                waiting += [(event.block, number) for number in reading.pass_over(event)]
            else:
                _take_out(waiting, event)
                skip -= 1
        _read_waiting(windows, waiting)
        for event in events:
            if isinstance(event, Read):
                waiting += reading.read(event)
            else:
                yield _take_out(waiting, event)
    finally:
        reading.close()


def _take_out(waiting: list[Any], place: int) -> Any:
    waiting[place], waiting[-1] = waiting[-1], waiting[place]
    return waiting.pop()


def _read_waiting(windows: WindowSet, waiting: list[Any]) -> None:
    """After skipping, turn the numbers that wait into their samples."""
    by_block = defaultdict(list)
    for place, (block, number) in enumerate(waiting):
        by_block[block].append((number, place))
    for pairs in by_block.values():
        numbers, places = zip(*sorted(pairs), strict=True)
        for place, sample in zip(places, windows.in_order(np.array(numbers)), strict=True):
            waiting[place] = sample


class _OpenBlocks:
    def __init__(self, windows: WindowSet, blocks: Array) -> None:
        self._windows, self._next, self._stops = windows, blocks[:, 0].copy(), blocks[:, 1]
        self._readers: dict[int, SampleReader] = {}
        self._coming: dict[int, Future[SampleReader]] = {}
        self._asked = 0
        self._pool = ThreadPoolExecutor(_BLOCKS_AHEAD, "epireel-ahead") if windows.store.is_remote else None

    def pass_over(self, event: Read) -> range:
        self._next[event.block] += event.windows
        return range(self._next[event.block] - event.windows, self._next[event.block])

    def read(self, event: Read) -> list[Sample]:
        block = event.block
        while self._pool and self._asked < min(event.opened + _BLOCKS_AHEAD, len(self._stops)):
            if self._next[self._asked] < self._stops[self._asked]:
                self._coming[self._asked] = self._pool.submit(self._open, self._asked)
            self._asked += 1
        if block not in self._readers:
            self._readers[block] = self._coming.pop(block).result() if self._pool else self._open(block)
        samples = self._readers[block].take(event.windows)
        if self.pass_over(event).stop == self._stops[block]:
            self._readers.pop(block).close()
        return samples

    def _open(self, block: int) -> SampleReader:
        reader = self._windows.reader(np.arange(self._next[block], self._stops[block]), is_long=True)
        reader.fetch_start()
        return reader

    def close(self) -> None:
        if self._pool:
            self._pool.shutdown(wait=False, cancel_futures=True)
        for reader in self._readers.values():
            reader.close()
