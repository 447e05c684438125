"""One worker's pass over an epoch. It follows the schedule through one buffer, which any number of threads fill.

Only the caller's thread decides anything, so the order does not depend on the threads. Each read becomes a decoding
task for each stream, and a pending window in the buffer. The threads decode ahead while the program goes on, so a fork
has to wait for them.
"""

import os
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor, wait
from itertools import islice
from typing import Any, NamedTuple, TypeVar

import numpy as np

from epireel.readers import cache
from epireel.readers import cursor as decoders
from epireel.readers.cursor import Cursor
from epireel.readers.training.order import Budget, Read, buffers_planes, schedule
from epireel.readers.windows.samples import Sample, SampleReader, empty_picture, empty_pictures
from epireel.readers.windows.spec import Output, WindowSpec
from epireel.readers.windows.windows import Windows
from epireel.schema.record import Key
from epireel.schema.spans import Array

# Fork hooks run in reverse order of registration. Ours must run before that of opencv, whose lock our threads may need.
from epireel.schema.video import opencv  # noqa: F401
from epireel.schema.video.chunk import Coding
from epireel.schema.video.decoder import Picture
from epireel.schema.video.pixels import Planes

T = TypeVar("T")
_Frame = Array | tuple[Planes, Coding]
"""Pixels, or planes that are converted when a window leaves the buffer. Windows that share a row share this."""
_Rows = list[_Frame] | Array
"""A window's rows, or the array that its sample will have."""
_Task = Future[list[_Rows]]
_Decoding = dict[str, _Task]

_SLAB_BYTES = 16 << 20
_BLOCKS_AHEAD = 12
_FETCHING_THREADS = 32
"""More than _BLOCKS_AHEAD, since a pass opens dozens of blocks as it starts, and waits for them."""
_THREAD_NAME = "epireel-mix"
_MOST_WAIT_S = 30
_unfinished: set[Future[Any]] = set()


def mix(
    windows: Windows,
    blocks: Array,
    budget: Budget,
    seed: int,
    skip: int,
    threads: int,
    batch_size: int | None,
) -> Iterator[tuple[Any, int]]:
    """Samples or whole batches, each with its number of windows. With no threads, the caller does all the work."""
    threads = threads if windows.spec.pictures else 0
    frames = _FrameBuffer(windows.spec, is_batched=batch_size is not None)
    pool = _Threads(threads, _THREAD_NAME) if threads else _Inline()
    reading = _OpenBlocks(windows, blocks, frames, pool)
    try:
        events = schedule((blocks[:, 1] - blocks[:, 0]).tolist(), budget, seed)
        pending = _ahead(_scheduled(reading, events, skip), min(2 * threads * budget.burst, budget.prefetch))
        if batch_size is None:
            yield from ((_sample(windows, window, {}), 1) for window in pending)
        else:
            groups = iter(lambda: list(islice(pending, batch_size)), [])
            for batch in _ahead((_Batch(windows, group, pool, threads) for group in groups), min(threads, 1)):
                yield batch.result(), batch.size
    finally:
        reading.close()
        pool.shutdown(wait=False, cancel_futures=True)


class _PendingWindow(NamedTuple):
    """A window whose pictures may still be decoding."""

    values: Sample
    decoding: _Decoding
    place: int

    def result(self) -> Sample:
        """Call it once only: it takes the pictures out of the task's result, so that they can be freed."""
        sample = dict(self.values)
        for name, task in self.decoding.items():
            rows = task.result()
            sample[name], rows[self.place] = rows[self.place], []
        return sample


def _scheduled(reading: "_OpenBlocks", events: Iterator[Read | int], skip: int) -> Iterator[_PendingWindow]:
    """The windows in their order. Each read starts when the schedule reaches it. Skipping reads nothing."""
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
    for pairs in by_block.values():
        numbers, places = zip(*sorted(pairs), strict=True)
        for place, window in zip(places, reading.read_all(np.array(numbers)), strict=True):
            buffer[place] = window


def _ahead(items: Iterable[T], count: int) -> Iterator[T]:
    """The same items, each made `count` turns before it is given."""
    made: deque[T] = deque()
    for item in items:
        made.append(item)
        if len(made) > count:
            yield made.popleft()
    while made:
        yield made.popleft()


class _Batch:
    """Pictures go from the buffer straight into the batch's arrays, unless a transform must see each sample."""

    def __init__(self, windows: Windows, pending: list[_PendingWindow], pool: Executor, threads: int) -> None:
        self.size = len(pending)
        self._pictures = {} if windows.spec.transform else empty_pictures(windows.spec, len(pending))
        views = ({name: whole[n] for name, whole in self._pictures.items()} for n in range(len(pending)))
        each = list(zip(pending, views, strict=True))
        share = -(-len(each) // max(threads, 1))
        self._parts = [pool.submit(_samples, windows, each[n : n + share]) for n in range(0, len(each), share)]

    def result(self) -> Any:
        samples = [sample for part in self._parts for sample in part.result()]
        pictures, self._pictures, self._parts = self._pictures, {}, []
        if not pictures:
            return _stacked(samples)
        return _stacked([sample | dict.fromkeys(pictures, 0) for sample in samples]) | pictures


def _samples(windows: Windows, pending: list[tuple[_PendingWindow, dict[str, Array]]]) -> list[Any]:
    return [_sample(windows, window, pictures) for window, pictures in pending]


def _sample(windows: Windows, pending: _PendingWindow, places: Mapping[str, Array]) -> Any:
    """The finished sample. Its pictures go to `places`, or to new arrays if that is empty."""
    sample, spec = pending.result(), windows.spec
    for output in spec.pictures:
        rows = sample[output.name]
        if isinstance(rows, np.ndarray):
            continue
        out = sample[output.name] = places[output.name] if places else empty_picture(spec, output)
        if rows is None:  # the episode lacks this stream
            out[...] = 0
        for frame, pixels in zip(rows or (), out, strict=False):
            if isinstance(frame, tuple):
                decoders.convert(frame[0].frame(), frame[1], pixels)
            else:
                pixels[...] = frame
    return windows.transformed(sample)


def _stacked(values: Sequence[Any]) -> Any:
    """As torch's default collation, but in NumPy."""
    if isinstance(values[0], Mapping):
        return {name: _stacked([value[name] for value in values]) for name in values[0]}
    if isinstance(values[0], tuple | list):
        return [_stacked(part) for part in zip(*values, strict=True)]
    return list(values) if isinstance(values[0], str | bytes) else np.stack(values)


class _FrameBuffer:
    """Decodes into the memory of one pass, and keeps each frame as small as it can."""

    def __init__(self, spec: WindowSpec, is_batched: bool) -> None:
        self._spec, self._is_batched = spec, is_batched
        # A sample that a user keeps must not keep a whole slab.
        self._memory = cache.Recycler(slab_bytes=_SLAB_BYTES if is_batched else 0)

    def decode(self, cursor: Cursor, output: Output, stream: Key, windows: int) -> list[_Rows]:
        """The rows of the cursor's next windows."""
        shape, fast_color = output.key.shape, self._spec.fast_color

        def finish(picture: Picture, coding: Coding) -> Array:
            decoders.convert(picture, coding, pixels := self._memory.empty(shape, output.key.dtype), fast_color)
            return pixels

        if cursor.is_sequential and len(self._spec.rows_of(output)) == 1 and not self._is_batched:
            return [cursor.keep(finish)[0][None] for _ in range(windows)]
        as_planes = buffers_planes(self._spec, output, stream)

        def keep(picture: Picture, coding: Coding) -> _Frame:
            if as_planes and (planes := Planes.of(picture, self._memory.empty)):
                return planes, coding
            return finish(picture, coding)

        return [cursor.keep(keep) for _ in range(windows)]


class _Block:
    """An open block. The tasks of one stream run one after another."""

    def __init__(self, windows: Windows, numbers: Array, frames: _FrameBuffer, pool: Executor) -> None:
        self._outputs, self._frames, self._pool = windows.spec.pictures, frames, pool
        self.reader: SampleReader = windows.reader(numbers, is_streaming=True)
        self._left = len(numbers)
        self._decoding: _Decoding = {}

    def read(self, count: int) -> list[_PendingWindow]:
        self._left -= count
        self._decoding = {
            output.name: self._pool.submit(self._decode, output, count, self._decoding.get(output.name), not self._left)
            for output in self._outputs
            if output.name in self.reader.cursors
        }
        return [
            _PendingWindow(values, self._decoding, place) for place, values in enumerate(self.reader.take_values(count))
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

    def __init__(self, windows: Windows, blocks: Array, frames: _FrameBuffer, pool: Executor) -> None:
        self._windows, self._next, self._stops = windows, blocks[:, 0].copy(), blocks[:, 1]
        self._pool, self._frames = pool, frames
        self._open: dict[int, _Block] = {}
        self._prefetched: dict[int, Future[_Block]] = {}
        self._asked = 0
        self._fetching = ThreadPoolExecutor(_FETCHING_THREADS, "epireel-ahead") if windows.store.is_remote else None

    def skip(self, event: Read) -> range:
        self._next[event.block] += event.windows
        return range(self._next[event.block] - event.windows, self._next[event.block])

    def read(self, event: Read) -> list[_PendingWindow]:
        number = event.block
        while self._fetching and self._asked < min(event.opened + _BLOCKS_AHEAD, len(self._stops)):
            if self._next[self._asked] < self._stops[self._asked]:
                self._prefetched[self._asked] = self._fetching.submit(self._fetched, self._asked)
            self._asked += 1
        if number not in self._open:
            self._open[number] = self._prefetched.pop(number).result() if self._fetching else self._rest_of(number)
        is_last = self.skip(event).stop == self._stops[number]
        return (self._open.pop(number) if is_last else self._open[number]).read(event.windows)

    def read_all(self, numbers: Array) -> list[_PendingWindow]:
        """Windows of one episode, outside the schedule."""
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
