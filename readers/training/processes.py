"""Decoding in several processes, since the threads of one soon queue for the interpreter's lock.

Each process follows the whole schedule, and buffers only its own blocks. It writes their windows' pictures straight
into batches in shared memory, and sends back the other values. So the order and the mixing are those of one buffer. A
transform stays in the loop's process, and need not pickle.
"""

import copy
import math
import mmap
import os
import subprocess
import sys
import weakref
from collections import deque
from collections.abc import Generator
from contextlib import closing, suppress
from dataclasses import replace
from multiprocessing.connection import Connection, Pipe
from typing import Any

import numpy as np

from epireel.common.machine import DECODING_THREADS, become_worker
from epireel.readers.training.buffer import Buffer, Mixing, Part, PendingWindow
from epireel.readers.training.collating import Batch
from epireel.readers.windows.samples import Sample
from epireel.readers.windows.spec import WindowSpec
from epireel.schema.errors import EpireelError
from epireel.schema.spans import Array

MOST_THREADS_ALONE = 4
_CORES_A_PROCESS = 3
_LEAST_BLOCKS_A_PROCESS = 4
LEAST_FRAMES = 20_000
"""Threads finish a shorter pass before processes have earned their start."""
_AHEAD = 2
_SLOTS = 8
_Filled = tuple[list[PendingWindow], dict[str, Array]]


def processes_for(mixing: Mixing, threads: int) -> int:
    """How many should decode this pass. 0 if this process does. Only Linux has shared memory without a small limit."""
    spec, blocks = mixing.windows.spec, mixing.blocks
    windows = int((blocks[:, 1] - blocks[:, 0]).sum()) - mixing.skip
    frames = windows * sum(len(spec.rows_of(output)) for output in spec.pictures)
    if threads <= MOST_THREADS_ALONE or frames < LEAST_FRAMES or not hasattr(os, "memfd_create"):
        return 0
    open_blocks = min(mixing.budget.open_blocks, len(blocks))
    count = min(-(-threads // _CORES_A_PROCESS), open_blocks // _LEAST_BLOCKS_A_PROCESS)
    return count if count > 1 else 0


def filled_batches(mixing: Mixing, batch_size: int, processes: int, threads: int) -> Generator[_Filled, None, None]:
    """For each batch, its windows without their pictures, and those. The processes last as long as this runs."""
    windows = copy.copy(mixing.windows)
    windows.spec = replace(windows.spec, transform=None)
    bare = Mixing(windows, mixing.blocks, mixing.budget, mixing.seed, mixing.skip)
    left = int((mixing.blocks[:, 1] - mixing.blocks[:, 0]).sum()) - mixing.skip
    sizes = [min(batch_size, left - first) for first in range(0, left, batch_size)]
    # Half as many threads again, since the blocks that are read at one moment fall unevenly on the processes.
    own_threads = min(math.ceil(1.5 * threads / processes), DECODING_THREADS)
    owner, workers = os.getpid(), list[_Worker]()
    slots, asked = _Slots(windows.spec, batch_size, os.memfd_create("epireel-batches")), deque[int]()

    def ask() -> None:
        asked.append(slots.free.pop())
        for worker in workers:
            worker.send(asked[-1])

    try:
        workers.extend(_Worker(slots.file) for _ in range(processes))
        for number, worker in enumerate(workers):
            worker.send((bare, batch_size, own_threads, Part(number, processes)))
        for _ in sizes[:_AHEAD]:
            ask()
        for number, size in enumerate(sizes):
            samples = {place: sample for worker in workers for place, sample in worker.receive()}
            if number + _AHEAD < len(sizes):
                ask()
            yield [PendingWindow(samples[place], {}, 0) for place in range(size)], slots.lend(asked.popleft(), size)
    finally:
        if os.getpid() == owner:  # a forked child must leave its parent's processes alone
            for worker in workers:
                worker.close()
            slots.close(asked)


class _Slots:
    """The pictures of a few batches, in a file that exists only in memory. A slot takes none until it is used."""

    def __init__(self, spec: WindowSpec, batch_size: int, file: int) -> None:
        self.file, self.free, self._size = file, list(range(_SLOTS)), 0
        self._arrays = {}
        for output in spec.pictures:
            shape = (batch_size, len(spec.rows_of(output)), *output.key.shape)
            self._arrays[output.name] = shape, output.key.dtype, self._size
            self._size += -(-math.prod(shape) * np.dtype(output.key.dtype).itemsize // mmap.PAGESIZE) * mmap.PAGESIZE
        os.ftruncate(file, _SLOTS * self._size)
        self._memory = mmap.mmap(file, _SLOTS * self._size)

    def pictures(self, slot: int, count: int) -> tuple[Array, dict[str, Array]]:
        """Also the array that all their views keep alive."""
        whole = np.frombuffer(self._memory, np.uint8, self._size, slot * self._size)
        return whole, {
            name: whole[start:].view(dtype)[: math.prod(shape)].reshape(shape)[:count]
            for name, (shape, dtype, start) in self._arrays.items()
        }

    def lend(self, slot: int, count: int) -> dict[str, Array]:
        """The slot is free again once nothing refers to them. A loop that keeps its batches gets copies."""
        whole, pictures = self.pictures(slot, count)
        weakref.finalize(whole, self.free.append, slot)
        return pictures if self.free else {name: each.copy() for name, each in pictures.items()}

    def close(self, unused: deque[int]) -> None:
        """A batch that the loop still has must not keep the others' memory."""
        for slot in [*self.free, *unused]:
            self._memory.madvise(mmap.MADV_REMOVE, slot * self._size, self._size)
        os.close(self.file)


class _Worker:
    """A new interpreter: a fork of a program with threads or a GPU may hang, and multiprocessing reruns scripts."""

    def __init__(self, memory: int) -> None:
        self._connection, theirs = Pipe()
        with theirs:
            files = theirs.fileno(), memory
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, *map(str, (os.getpid(), *files))],
                env=os.environ
                | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)), "OPENBLAS_NUM_THREADS": "1"},
                stdin=subprocess.DEVNULL,
                pass_fds=files,
                process_group=0,  # Ctrl-C is for the loop
            )

    def send(self, message: object) -> None:
        with suppress(ConnectionError):  # `receive` says why
            self._connection.send(message)

    def receive(self) -> list[tuple[int, Sample]]:
        try:
            answer = self._connection.recv()
        except (EOFError, OSError):
            raise EpireelError(
                f"A decoding process ended with status {self._process.wait()}. If it ran out of memory, lower "
                f"memory= or batch_size. With threads={MOST_THREADS_ALONE} or fewer, no process is started."
            ) from None
        if isinstance(answer, Exception):
            raise answer
        return list(answer)

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._connection.close()


def _serve(connection: Connection, memory: int) -> None:
    mixing, batch_size, threads, part = connection.recv()
    spec = mixing.windows.spec
    slots = _Slots(spec, batch_size, memory)
    filled = dict[str, Any].fromkeys((output.name for output in spec.pictures), ())
    with closing(Buffer(mixing, threads, is_batched=True, part=part)) as buffer:
        pending = buffer.take(batch_size)
        while pending:
            places = [place for place, window in enumerate(pending) if window]
            pictures = slots.pictures(connection.recv(), len(pending))[1]
            batch = Batch(spec, pending, pictures, lambda sample: sample | filled, buffer.pool, threads)
            pending = buffer.take(batch_size)  # this gives the threads their next work before they run out
            connection.send(list(zip(places, batch.samples(), strict=True)))


if __name__ == "__main__":
    parent, pipe, shared_memory = map(int, sys.argv[1:])
    become_worker(parent)
    with Connection(pipe) as to_parent, suppress(EOFError, ConnectionError):
        try:
            _serve(to_parent, shared_memory)
        except EpireelError as error:
            to_parent.send(error)
