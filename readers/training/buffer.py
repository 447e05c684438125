"""The buffer of a block shuffle. It follows the schedule, and any number of threads fill it.

Only the caller's thread decides anything, so the order does not depend on the threads. Each read becomes a decoding
task for each stream, and a pending window in the buffer. The threads decode ahead while the program goes on, so a fork
has to wait for them.
"""

import os
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Executor, Future, ThreadPoolExecutor, wait
from itertools import islice
from typing import Any, NamedTuple, TypeVar

import numpy as np

from epireel.readers import cache
from epireel.readers import cursor as decoders
from epireel.readers.cursor import Cursor
from epireel.readers.training.order import Budget, Read, buffers_planes, schedule
from epireel.readers.windows.samples import Sample, SampleReader, empty_picture
from epireel.readers.windows.spec import Output, WindowSpec
from epireel.readers.windows.windows import Windows
from epireel.schema.record import Key
from epireel.schema.spans import Array

# Fork hooks run in reverse order of registration. Ours must run before that of opencv, whose lock our threads may need.
from epireel.schema.video import opencv  # noqa: F401
from epireel.schema.video.chunk import Coding
from epireel.schema.video.decoder import Picture
from epireel.schema.video.pixels import Planes, PlanesPool

T = TypeVar("T")
_Frame = Array | Planes
"""Pixels, or planes that are converted when a window leaves the buffer. Windows that share a row share this."""
_Rows = list[_Frame] | Array
"""A window's rows, or the array that its sample will have."""
_Task = Future[list[_Rows]]
_Decoding = dict[str, _Task]

_BLOCKS_AHEAD = 12
_FETCHING_THREADS = 32
"""More than _BLOCKS_AHEAD, since a pass opens dozens of blocks as it starts, and waits for them."""
_THREAD_NAME = "epireel-mix"
_MOST_WAIT_S = 30
_unfinished: set[Future[Any]] = set()


class Mixing(NamedTuple):
    """One reader's pass: all that its order depends on, and how many of its windows are done."""

    windows: Windows
    blocks: Array
    budget: Budget
    seed: int
    skip: int

    @property
    def left(self) -> int:
        return int((self.blocks[:, 1] - self.blocks[:, 0]).sum()) - self.skip


class Part(NamedTuple):
    """Which of several processes this is. Each follows the whole schedule, and reads every `of`th block."""

    number: int = 0
    of: int = 1


_WHOLE = Part()


class PendingWindow(NamedTuple):
    """A window whose pictures may still be decoding."""

    values: Sample
    decoding: _Decoding
    place: int

    def sample(self, spec: WindowSpec, places: Mapping[str, Array]) -> Sample:
        """Its pictures go to `places`, or to new arrays if that is empty. Call it once, since it frees its frames."""
        sample = dict(self.values)
        for name, task in self.decoding.items():
            windows = task.result()
            sample[name], windows[self.place] = windows[self.place], []
        for output in spec.pictures:
            rows = sample[output.name]
            if isinstance(rows, np.ndarray):
                continue
            out = sample[output.name] = places[output.name] if places else empty_picture(spec, output)
            if rows is None:  # the episode lacks this stream
                out[...] = 0
            for row, frame in enumerate(rows or ()):
                if isinstance(frame, Planes):
                    decoders.convert(frame.frame, frame.coding, out[row])
                else:
                    out[row] = frame
        return sample


class Buffer:
    """Iterating gives the windows in their order, and None for those of another part. Close it after use."""

    def __init__(self, mixing: Mixing, threads: int, is_batched: bool, part: Part = _WHOLE) -> None:
        """With no threads, the caller does all the work."""
        self.pool, self._frames = pool_of(threads), _FrameBuffer(mixing.windows.spec, is_batched)
        self._reading = _OpenBlocks(mixing.windows, mixing.blocks, part, self._frames, self.pool)
        blocks, budget = mixing.blocks, mixing.budget
        events = schedule((blocks[:, 1] - blocks[:, 0]).tolist(), budget, mixing.seed)
        early = min(2 * threads * part.of * budget.burst, budget.prefetch)
        self._windows = ahead(_scheduled(self._reading, events, mixing.skip), early)

    def __iter__(self) -> Iterator[Any]:
        return self._windows

    def take(self, count: int) -> list[PendingWindow | None]:
        return list(islice(self._windows, count))

    def close(self) -> None:
        self._reading.close()
        self.pool.shutdown(wait=False, cancel_futures=True)
        self._frames.close()


def _scheduled(reading: "_OpenBlocks", events: Iterator[Read | int], skip: int) -> Iterator[PendingWindow | None]:
    """Each read starts when the schedule reaches it. Skipping reads nothing."""
    buffer: list[Any] = []
    while skip and (event := next(events, None)) is not None:
        if isinstance(event, Read):
            buffer += [(event.block, number) for number in reading.skip(event)]
        else:
            _take_out(buffer, event)
            skip -= 1
    _read_buffered(reading, buffer)
    for event in events:
        if isinstance(event, Read):
            buffer += reading.read(event)
        else:
            yield _take_out(buffer, event)


def _take_out(buffer: list[Any], place: int) -> Any:
    buffer[place], buffer[-1] = buffer[-1], buffer[place]
    return buffer.pop()


def _read_buffered(reading: "_OpenBlocks", buffer: list[Any]) -> None:
    """After skipping, replace the window numbers in the buffer with pending windows."""
    by_block = defaultdict(list)
    for place, (block, number) in enumerate(buffer):
        by_block[block].append((number, place))
    for block, pairs in by_block.items():
        numbers, places = zip(*sorted(pairs), strict=True)
        for place, window in zip(places, reading.read_all(block, np.array(numbers)), strict=True):
            buffer[place] = window


def ahead(items: Iterable[T], count: int) -> Iterator[T]:
    """The same items, each made `count` turns before it is given."""
    made: deque[T] = deque()
    for item in items:
        made.append(item)
        if len(made) > count:
            yield made.popleft()
    while made:
        yield made.popleft()


class _FrameBuffer:
    """Decodes into the memory of one pass, and keeps each frame as small as it can."""

    def __init__(self, spec: WindowSpec, is_batched: bool) -> None:
        self._spec, self._is_batched, self._memory = spec, is_batched, cache.Slabs()
        self._planes = PlanesPool(self._memory.empty)

    def decode(self, cursor: Cursor, output: Output, stream: Key, windows: int) -> list[_Rows]:
        """The rows of the cursor's next windows."""
        shape, dtype, fast_color = output.key.shape, output.key.dtype, self._spec.fast_color

        def finish(picture: Picture, coding: Coding) -> Array:
            decoders.convert(picture, coding, pixels := self._memory.empty(shape, dtype), fast_color)
            return pixels

        def as_planes(picture: Picture, coding: Coding) -> _Frame:
            return self._planes.copy(picture, coding) or finish(picture, coding)

        if cursor.is_sequential and len(self._spec.rows_of(output)) == 1 and not self._is_batched:
            return [rows[0][None] for rows in cursor.keep(finish, windows)]
        keep: Any = as_planes if buffers_planes(self._spec, output, stream) else finish
        return list(cursor.keep(keep, windows))

    def close(self) -> None:
        self._memory.close()
        self._planes.clear()


class _Block:
    """An open block. The tasks of one stream run one after another."""

    def __init__(self, windows: Windows, numbers: Array, frames: _FrameBuffer, pool: Executor) -> None:
        self._outputs, self._frames, self._pool = windows.spec.pictures, frames, pool
        self.reader: SampleReader = windows.reader(numbers, is_streaming=True)
        self._left = len(numbers)
        self._decoding: _Decoding = {}

    def read(self, count: int) -> list[PendingWindow]:
        self._left -= count
        self._decoding = {
            output.name: self._pool.submit(self._decode, output, count, self._decoding.get(output.name), not self._left)
            for output in self._outputs
            if output.name in self.reader.cursors
        }
        return [
            PendingWindow(values, self._decoding, place) for place, values in enumerate(self.reader.take_values(count))
        ]

    def _decode(self, output: Output, count: int, before: _Task | None, is_last: bool) -> list[_Rows]:
        # Tasks start in their order, so the one before is running or done, and this cannot wait for ever.
        if before:
            before.result()
        cursor = self.reader.cursors[output.name]
        rows = self._frames.decode(cursor, output, self.reader.episode.key_info[cursor.stream], count)
        if is_last:
            cursor.close()
        return rows


class _OpenBlocks:
    """Opens each block at its first read. In a remote store, the next blocks are fetched ahead."""

    def __init__(self, windows: Windows, blocks: Array, part: Part, frames: _FrameBuffer, pool: Executor) -> None:
        self._windows, self._next, self._stops = windows, blocks[:, 0].copy(), blocks[:, 1]
        self._pool, self._frames = pool, frames
        self._own = range(part.number, len(blocks), part.of)
        self._open: dict[int, _Block] = {}
        self._prefetched: dict[int, Future[_Block]] = {}
        self._asked = 0
        self._fetching = ThreadPoolExecutor(_FETCHING_THREADS, "epireel-ahead") if windows.store.is_remote else None

    def skip(self, event: Read) -> range:
        self._next[event.block] += event.windows
        return range(self._next[event.block] - event.windows, self._next[event.block])

    def read(self, event: Read) -> list[Any]:
        number = event.block
        while self._fetching and self._asked < min(event.opened + _BLOCKS_AHEAD, len(self._stops)):
            if self._asked in self._own and self._next[self._asked] < self._stops[self._asked]:
                self._prefetched[self._asked] = self._fetching.submit(self._fetched, self._asked)
            self._asked += 1
        if number not in self._own:
            return [None] * event.windows
        if number not in self._open:
            self._open[number] = self._prefetched.pop(number).result() if self._fetching else self._rest_of(number)
        is_last = self.skip(event).stop == self._stops[number]
        return (self._open.pop(number) if is_last else self._open[number]).read(event.windows)

    def read_all(self, block: int, numbers: Array) -> list[Any]:
        """Windows of one block, outside the schedule."""
        if block not in self._own:
            return [None] * len(numbers)
        return _Block(self._windows, numbers, self._frames, self._pool).read(len(numbers))

    def _rest_of(self, number: int) -> _Block:
        return _Block(self._windows, np.arange(self._next[number], self._stops[number]), self._frames, self._pool)

    def _fetched(self, number: int) -> _Block:
        (block := self._rest_of(number)).reader.fetch_start()
        return block

    def close(self) -> None:
        # A thread may still be using an open block's decoder, so those decoders are dropped, not released.
        if self._fetching:
            self._fetching.shutdown(wait=False, cancel_futures=True)


def pool_of(threads: int) -> Executor:
    return _Threads(threads, _THREAD_NAME) if threads else _Inline()


class _Threads(ThreadPoolExecutor):
    """Tracks its tasks, so that a fork can wait for them."""

    def submit(self, call: Callable[..., T], /, *arguments: Any, **keywords: Any) -> Future[T]:
        _unfinished.add(future := super().submit(call, *arguments, **keywords))
        future.add_done_callback(_unfinished.discard)
        return future


class _Inline(Executor):
    """Runs each task at once, on the caller's thread."""

    def submit(self, call: Callable[..., T], /, *arguments: Any, **keywords: Any) -> Future[T]:
        future: Future[T] = Future()
        future.set_result(call(*arguments, **keywords))
        return future


def _wait_for_tasks() -> None:
    if not threading.current_thread().name.startswith(_THREAD_NAME):
        wait(_unfinished.copy(), _MOST_WAIT_S)


os.register_at_fork(before=_wait_for_tasks, after_in_child=_unfinished.clear)
