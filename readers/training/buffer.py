"""The blocks that are being read. A read becomes a task for each stream, and a ticket for each window."""

import math
import random
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from epireel.common.text import byte_size
from epireel.readers import cache
from epireel.readers import cursor as decoders
from epireel.readers.cursor import PIECE_BYTES, Cursor
from epireel.readers.filters import layouts
from epireel.readers.windows.outputs import FIELD, Output
from epireel.readers.windows.samples import SampleReader, empty_picture
from epireel.readers.windows.spec import WindowSpec
from epireel.readers.windows.values import Sample
from epireel.readers.windows.windows import Windows
from epireel.schema.errors import UsageError
from epireel.schema.record import Key
from epireel.schema.spans import Array
from epireel.schema.video.chunk import Coding
from epireel.schema.video.decoder import Picture
from epireel.schema.video.pixels import Planes, fits_planes

# MERGED from waiting.py: Pictures that wait in the mixing buffer, as small as they can be, and the samples that they
# become.


_SLAB_BYTES = 16 << 20
_MOST_CONVERSIONS = 2

Kept = Array | tuple[Planes, Coding]
"""Finished pixels, or planes that become them on the way out. Windows that share a row share this."""
Waiting = list[Kept] | Array
"""A window's rows, or the very array that its sample will have."""


def waits_as_planes(spec: WindowSpec, output: Output, stream: Key) -> bool:
    """Planes are converted for each window that shows them, so rows that many windows share wait as RGB."""
    return (
        stream.shape == output.key.shape
        and not stream.is_16_bit
        and fits_planes(stream.pixel_format, *stream.shape[:2])
        and len(spec.rows_of(output)) <= _MOST_CONVERSIONS * spec.step
    )


class Keeper:
    """The memory of one pass."""

    def __init__(self, spec: WindowSpec, is_batched: bool) -> None:
        self._spec, self._is_batched = spec, is_batched
        # A sample that a user keeps must not keep a whole slab.
        self._memory = cache.Recycler(slab_bytes=_SLAB_BYTES * is_batched)

    def decode(self, cursor: Cursor, output: Output, stream: Key, windows: int) -> list[Waiting]:
        """The rows of the cursor's next windows."""
        shape, fast_color = output.key.shape, self._spec.fast_color

        def finish(picture: Picture, coding: Coding) -> Array:
            decoders.convert(picture, coding, pixels := self._memory.empty(shape, output.key.dtype), fast_color)
            return pixels

        if cursor.is_plain and len(self._spec.rows_of(output)) == 1 and not self._is_batched:
            return [cursor.keep(finish)[0][None] for _ in range(windows)]
        as_planes = waits_as_planes(self._spec, output, stream)

        def keep(picture: Picture, coding: Coding) -> Kept:
            if as_planes and (planes := Planes.of(picture, self._memory.empty)):
                return planes, coding
            return finish(picture, coding)

        return [cursor.keep(keep) for _ in range(windows)]


def with_pictures(sample: Sample, spec: WindowSpec, places: Mapping[str, Array]) -> Sample:
    """`sample` has what waited in the place of each picture, or None where its episode lacks the stream."""
    for output in spec.pictures:
        waiting = sample[output.name]
        if isinstance(waiting, np.ndarray):
            continue
        out = sample[output.name] = places[output.name] if places else empty_picture(spec, output)
        if waiting is None:
            out[...] = 0
        for kept, pixels in zip(waiting or (), out, strict=False):
            if isinstance(kept, tuple):
                decoders.convert(kept[0].frame(), kept[1], pixels)
            else:
                pixels[...] = kept
    return sample


def stacked(values: Sequence[Any]) -> Any:
    """As torch's default collation, but in NumPy."""
    if isinstance(values[0], Mapping):
        return {name: stacked([value[name] for value in values]) for name in values[0]}
    if isinstance(values[0], tuple | list):
        return [stacked(part) for part in zip(*values, strict=True)]
    return list(values) if isinstance(values[0], str | bytes) else np.stack(values)


# MERGED from budget.py: How to spend a worker's memory: on blocks that are open, and on samples that wait.


_BURST_ROWS = 16
_MOST_BLOCKS = 64
_ENOUGH_WAITING, _MOST_WAITING = 1800, 4096
_WAITING_FOR_ONE_AHEAD = 8
_ARRAY_OVERHEAD = 300
# Measured: reference and reordered frames, and the decoder's own tables.
_FRAMES_IN_A_DECODER = 9


@dataclass(frozen=True)
class Budget:
    open_blocks: int
    burst: int
    """Windows read from a block in one go, which keeps its decoder in the CPU's cache."""
    waiting: int

    @property
    def ahead(self) -> int:
        """How many more windows threads may be decoding."""
        return max(self.burst, self.waiting // _WAITING_FOR_ONE_AHEAD)


def plan_budget(windows: Windows, memory: int, workers: int, batch_size: int | None = None) -> Budget:
    """The budget decides the order, so a released one never changes. That of whole batches is the tighter."""
    spec, mine, distinct = windows.spec, memory // workers, layouts(windows.store.catalog)[0]
    sample = sum(len(spec.rows_of(output)) * _row_bytes(output.key) + _ARRAY_OVERHEAD for output in spec.outputs)
    sample += _ARRAY_OVERHEAD
    block = 1 + max((_block_bytes(spec, keys) for keys in distinct), default=0)
    if batch_size:
        # The next batch is made ahead, but large ones must leave room to mix in.
        mine -= max(0, min(batch_size * sample, mine // 4, mine - block - sample))
        saved = min((_saved_by_planes(spec, keys) for keys in distinct), default=0)
        sample = min(sample, (sample - saved) * (_WAITING_FOR_ONE_AHEAD + 1) // _WAITING_FOR_ONE_AHEAD)
    if mine < block + sample:
        raise UsageError(
            f"memory={memory} is too little: these windows need {byte_size((block + sample) * workers)} for "
            f"{workers} worker(s). Raise it, or use fewer workers, fewer keys or size=."
        )
    # Large samples cannot wait in numbers that would mix them, so then the open blocks do the mixing.
    share = 0.4 if 0.6 * mine / sample >= 64 else 0.75
    open_blocks = max(1, min(_MOST_BLOCKS, int(min(share * mine, mine - sample) // block)))
    if batch_size:
        # Once enough small samples wait to part neighbours, more blocks mix better than more of them would.
        open_blocks = max(open_blocks, min(2 * _MOST_BLOCKS, (mine - _ENOUGH_WAITING * sample) // block))
    room = min(_MOST_WAITING, (mine - open_blocks * block) // sample)
    burst = max(1, min(_BURST_ROWS // spec.step, room // 32))
    return Budget(open_blocks, burst, room - burst)


def _row_bytes(key: Key) -> int:
    return 0 if key.kind == FIELD else math.prod(key.shape) * np.dtype(key.dtype).itemsize


def _saved_by_planes(spec: WindowSpec, keys: dict[str, Key]) -> int:
    return sum(
        len(spec.rows_of(output)) * _row_bytes(output.key) // 2
        for output in spec.pictures
        if (name := output.chosen(keys)) and waits_as_planes(spec, output, keys[name])
    )


def _block_bytes(spec: WindowSpec, keys: dict[str, Key]) -> int:
    total = 0
    for output in spec.pictures:
        if name := output.chosen(keys):
            frame = _row_bytes(keys[name]) // (2 if "420" in (keys[name].pixel_format or "") else 1)
            total += _FRAMES_IN_A_DECODER * frame + min(2 * PIECE_BYTES, 4 * frame)
            total += _rows_held(spec, output) * _row_bytes(output.key)
    return total


def _rows_held(spec: WindowSpec, output: Output) -> int:
    """How many decoded rows a block keeps for its later windows."""
    rows = spec.rows_of(output)
    earliest: dict[int, int] = {}
    for row in sorted(rows):
        earliest.setdefault(row % spec.step, row)
    return sum((max(rows) - row) // spec.step for row in earliest.values()) + (output.offsets is not None)


# MERGED from schedule.py: The order of reading and yielding. It is whole numbers alone, so resuming can run through
# it without any I/O.


class Read(NamedTuple):
    """Append a block's next windows to those that wait."""

    block: int
    windows: int
    opened: int
    """How many blocks have been opened so far."""


def schedule(sizes: list[int], budget: Budget, seed: int) -> Iterator[Read | int]:
    """An int says: yield the sample that waits at this place, and move the last one there."""
    # Only random() is promised to give the same numbers in every Python version.
    draw = random.Random(seed).random
    left: dict[int, int] = {}
    opened = waiting = 0
    while True:
        while opened < len(sizes) and len(left) < budget.open_blocks:
            left[opened], opened = sizes[opened], opened + 1
        if left:
            block = _pick(left, draw(), by_size=opened == len(sizes))
            count = min(budget.burst, left[block])
            yield Read(block, count, opened)
            waiting += count
            left[block] -= count
            if not left[block]:
                del left[block]
        is_done = not left and opened == len(sizes)
        while waiting > (0 if is_done else budget.waiting):
            yield int(draw() * waiting)
            waiting -= 1
        if is_done:
            return


def _pick(left: dict[int, int], chance: float, by_size: bool) -> int:
    """Once no block is left to open, longer ones go faster, so that the epoch does not end on a few."""
    if not by_size:
        return list(left)[int(chance * len(left))]
    place = int(chance * sum(left.values()))
    return next(block for block, count in left.items() if (place := place - count) < 0)


# MERGED from open_blocks.py: The blocks that are being read. A read becomes a task for each stream, and a ticket for
# each window.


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
