"""Decoding in several processes, since the threads of one soon queue for the interpreter's lock.

Each process follows the whole schedule, and buffers only its own blocks. It writes their windows' pictures straight
into batches in shared memory, and sends back the other values. So the order and the mixing are those of one buffer.
The loop's process copies the pictures out, since shared memory would change under a child that it forks. A transform
stays there too, and need not pickle.
"""

import copy
import math
import mmap
import os
import subprocess
import sys
from collections.abc import Generator
from contextlib import closing, suppress
from dataclasses import replace
from itertools import accumulate
from multiprocessing.connection import Connection, Pipe
from pathlib import Path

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
_SLOTS = _AHEAD + 1


def processes_for(mixing: Mixing, threads: int) -> int:
    """How many should decode this pass. 0 if this process does. Only Linux has shared memory without a small limit."""
    spec = mixing.windows.spec
    frames = mixing.left * sum(len(spec.rows_of(output)) for output in spec.pictures)
    if threads <= MOST_THREADS_ALONE or frames < LEAST_FRAMES or not hasattr(os, "memfd_create"):
        return 0
    open_blocks = min(mixing.budget.open_blocks, len(mixing.blocks))
    count = min(-(-threads // _CORES_A_PROCESS), open_blocks // _LEAST_BLOCKS_A_PROCESS)
    return count if count > 1 else 0


def filled_batches(
    mixing: Mixing, batch_size: int, processes: int, threads: int
) -> Generator[list[PendingWindow], None, None]:
    """Each batch's windows, whose pictures last until the next is asked for. The processes end when this does."""
    windows = copy.copy(mixing.windows)
    windows.spec = replace(windows.spec, transform=None)
    bare = Mixing(windows, mixing.blocks, mixing.budget, mixing.seed, mixing.skip)
    left = mixing.left
    batches = -(-left // batch_size)
    # Half as many threads again, since the blocks that are read at one moment fall unevenly on the processes.
    own_threads = min(math.ceil(1.5 * threads / processes), DECODING_THREADS)
    owner, workers = os.getpid(), list[_Worker]()

    def ask_for(number: int) -> None:
        if number < batches:
            for worker in workers:
                worker.send(number % _SLOTS)

    memory = os.memfd_create("epireel-batches")
    try:
        slots = _slots(windows.spec, batch_size, memory)
        workers.extend(_Worker(memory) for _ in range(processes))
        for number, worker in enumerate(workers):
            worker.send((bare, batch_size, own_threads, Part(number, processes)))
        for number in range(_AHEAD):
            ask_for(number)
        for number in range(batches):
            ask_for(number + _AHEAD)
            samples = {place: sample for worker in workers for place, sample in worker.receive()}
            for name, whole in slots[number % _SLOTS].items():
                for place, sample in samples.items():
                    sample[name] = list(whole[place])
            yield [PendingWindow(samples[place], {}, 0) for place in range(min(batch_size, left - number * batch_size))]
    finally:
        os.close(memory)
        for worker in workers if os.getpid() == owner else ():  # a forked child must leave them alone
            worker.close()


def _slots(spec: WindowSpec, batch_size: int, file: int) -> list[dict[str, Array]]:
    """The pictures of a few batches, in a file that exists only in memory."""
    fields = [
        (each.name, each.key.dtype, (batch_size, len(spec.rows_of(each)), *each.key.shape)) for each in spec.pictures
    ]
    sizes = [math.ceil(math.prod(shape) * np.dtype(dtype).itemsize / 64) * 64 for _, dtype, shape in fields] * _SLOTS
    os.ftruncate(file, sum(sizes))
    memory, starts = mmap.mmap(file, sum(sizes)), accumulate(sizes, initial=0)
    return [
        {name: np.ndarray(shape, dtype, memory, next(starts)) for name, dtype, shape in fields} for _ in range(_SLOTS)
    ]


class _Worker:
    """A new interpreter: a fork of a program with threads or a GPU may hang, and multiprocessing reruns scripts."""

    def __init__(self, memory: int) -> None:
        self._connection, theirs = Pipe()
        with theirs:
            files = theirs.fileno(), memory
            path = os.pathsep.join([str(Path(__file__).parents[3]), *map(os.path.abspath, sys.path)])
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, *map(str, (os.getpid(), *files))],
                env=os.environ | {"PYTHONPATH": path, "OPENBLAS_NUM_THREADS": "1"},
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
    slots = _slots(spec, batch_size, memory)
    filled = dict.fromkeys(output.name for output in spec.pictures)
    with closing(Buffer(mixing, threads, is_batched=True, part=part)) as buffer:
        pending = buffer.take(batch_size)
        while pending:
            places = [place for place, window in enumerate(pending) if window]
            pictures = slots[connection.recv()]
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
