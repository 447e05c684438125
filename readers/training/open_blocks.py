"""The blocks that are being read. A read becomes a task for each stream, and a ticket for each window."""

from concurrent.futures import Executor, Future, ThreadPoolExecutor
from typing import NamedTuple, Self

import numpy as np

from epireel.readers.training.schedule import Read
from epireel.readers.training.waiting import Keeper, Waiting
from epireel.readers.windows.outputs import Output
from epireel.readers.windows.samples import SampleReader
from epireel.readers.windows.values import Sample
from epireel.readers.windows.window_set import Windows
from epireel.schema.spans import Array

_BLOCKS_AHEAD = 12
_FETCHING_THREADS = 32
"""More than run ahead, since a pass opens dozens of blocks at once as it starts, and waits for them."""

_Task = Future[list[Waiting]]
_Decoding = dict[str, _Task]


class Ticket(NamedTuple):
    """A window whose pictures may still be decoding."""

    values: Sample
    decoding: _Decoding
    place: int

    def redeem(self) -> Sample:
        """Once only: the read lets go of this window's pictures."""
        sample = dict(self.values)
        for name, task in self.decoding.items():
            kept = task.result()
            sample[name], kept[self.place] = kept[self.place], []
        return sample


class _Block:
    def __init__(self, windows: Windows, numbers: Array, keeper: Keeper, pool: Executor) -> None:
        self._outputs, self._keeper, self._pool = windows.spec.pictures, keeper, pool
        self.reader: SampleReader = windows.reader(numbers, is_long=True)
        self._left = len(numbers)
        self._decoding: _Decoding = {}

    def read(self, count: int) -> list[Ticket]:
        self._left -= count
        self._decoding = {
            output.name: self._pool.submit(self._decode, output, count, self._decoding.get(output.name), not self._left)
            for output in self._outputs
            if output.name in self.reader.cursors
        }
        return [Ticket(values, self._decoding, place) for place, values in enumerate(self.reader.take_values(count))]

    def _decode(self, output: Output, count: int, before: _Task | None, is_last: bool) -> list[Waiting]:
        # Tasks start in their order, so the one before is running or done, and this cannot wait for ever.
        if before:
            before.result()
        cursor = self.reader.cursors[output.name]
        kept = self._keeper.decode(cursor, output, self.reader.data.key_info[cursor.stream], count)
        if is_last:
            cursor.close()
        return kept


class OpenBlocks:
    def __init__(self, windows: Windows, blocks: Array, keeper: Keeper, pool: Executor) -> None:
        self._windows, self._next, self._stops = windows, blocks[:, 0].copy(), blocks[:, 1]
        self._pool, self._keeper = pool, keeper
        self._open: dict[int, _Block] = {}
        self._coming: dict[int, Future[_Block]] = {}
        self._asked = 0
        self._fetching = ThreadPoolExecutor(_FETCHING_THREADS, "epireel-ahead") if windows.store.is_remote else None

    def pass_over(self, event: Read) -> range:
        self._next[event.block] += event.windows
        return range(self._next[event.block] - event.windows, self._next[event.block])

    def read(self, event: Read) -> list[Ticket]:
        number = event.block
        while self._fetching and self._asked < min(event.opened + _BLOCKS_AHEAD, len(self._stops)):
            if self._next[self._asked] < self._stops[self._asked]:
                self._coming[self._asked] = self._fetching.submit(self._fetched, self._asked)
            self._asked += 1
        if number not in self._open:
            self._open[number] = self._coming.pop(number).result() if self._fetching else self._rest_of(number)
        is_last = self.pass_over(event).stop == self._stops[number]
        return (self._open.pop(number) if is_last else self._open[number]).read(event.windows)

    def read_all(self, numbers: Array) -> list[Ticket]:
        """Windows of one episode, outside the schedule."""
        return _Block(self._windows, numbers, self._keeper, self._pool).read(len(numbers))

    def _rest_of(self, number: int) -> _Block:
        return _Block(self._windows, np.arange(self._next[number], self._stops[number]), self._keeper, self._pool)

    def _fetched(self, number: int) -> _Block:
        (block := self._rest_of(number)).reader.fetch_start()
        return block

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        # A thread may still be using an open block's decoder, so those are dropped, and not handed back.
        if self._fetching:
            self._fetching.shutdown(wait=False, cancel_futures=True)
