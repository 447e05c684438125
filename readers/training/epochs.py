"""One rank's progress through the epochs: its share of the windows, and the position at which each pass begins.

A pass is one iteration over the dataset. A rank and its DataLoader workers agree on the epoch of each pass through
shared memory.
"""

import multiprocessing
import os
import sys
import weakref
from dataclasses import dataclass
from enum import IntEnum
from multiprocessing.context import get_spawning_popen
from typing import Any, NamedTuple

import numpy as np

from epireel.readers.cursor import loader_worker
from epireel.readers.training.ranks import Place, Ranks
from epireel.schema.errors import UsageError, whole_number
from epireel.schema.spans import Array

NOT_FOR_ACCELERATE = (
    "Accelerate cannot resume shuffled(), and with several processes it would lose windows. Write instead: loader = "
    "accelerator.prepare(windows.loader(batch_size=...)). For the Trainer of transformers, return that from "
    "get_train_dataloader."
)
_MOST_WORKERS = 1024
# The rows of the table. The first holds the position, and the number of the pass that begins there.
_POSITION, _BEGUN, _LOADER, _FIRST_PASS, _ENDS = _ROWS = range(5)
# The last row holds three numbers of passes, or 0: the one that is not yet half read, the last that was left so, and
# the last that was read whole.
_UNDER_HALF, _LEFT, _WHOLE = range(3)
_MOST_PREFETCHED = 4
"""Batches that a worker may read for a loop that only looks at one."""
_ALL: "weakref.WeakSet[Epochs]" = weakref.WeakSet()


class SetBy(IntEnum):
    """What set the position."""

    NOBODY = 0
    SET_EPOCH = 1
    STATE = 2


class Position(NamedTuple):
    """Where a pass begins: the epoch, and how many of its windows this rank has already read."""

    epoch: int = 0
    start: int = 0
    set_by: int = SetBy.NOBODY
    repeats: bool = False
    """Every pass begins here. Otherwise only one does, and the passes after it read the next epochs in full."""
    is_single_reader: bool = False
    """`start` was counted in the order of a single reader, which several workers do not have."""


_PASS_AT_POSITION = len(Position())


class Worker(NamedTuple):
    number: int = 0
    workers: int = 1
    loader: int = 0
    """The same for the workers that were started together, and almost certainly different for others."""


@dataclass
class Pass:
    """What one worker reads in one pass."""

    epoch: int
    start: int
    """How many windows the whole rank had already read of the epoch when the pass began."""
    worker: Worker
    taken: int = 0
    """How many this worker has given since."""
    number: int = 0
    is_over: bool = False
    """Known only without workers. Workers finish while the loop still runs, at no fixed step."""


class Epochs:
    """This rank's place, its share of the windows, and its passes."""

    def __init__(self, ranks: Ranks, batch_size: int | None) -> None:
        self._ranks = ranks
        self.batch_size = None if batch_size is None else whole_number("batch_size", batch_size)
        self.passes = PassCounter(Position())
        self.running: Pass | None = None
        """The last pass that was read in this process."""
        self.restored: Pass | None = None
        """What a loader has loaded into this worker, for the next pass."""
        self._parents_place: tuple[int, Place] | None = None
        _ALL.add(self)

    @property
    def place(self) -> Place:
        """Looked up each time, since the process group may start after the dataset is made."""
        if self._parents_place and self._parents_place[0] == os.getpid() and loader_worker():
            return self._parents_place[1]
        return self._ranks.place

    @property
    def share(self) -> int:
        """How many windows each rank gets in an epoch."""
        world_size, accelerate = self.place.world_size, sys.modules.get("accelerate.state")
        if world_size > 1 and accelerate and accelerate.is_initialized():
            raise UsageError(NOT_FOR_ACCELERATE)
        return self._ranks.share(world_size)

    def length(self) -> int:
        position = self.passes.position
        is_over = self.passes.since_set > 1 or (self.running and self.running.is_over)
        is_resuming = position.set_by == SetBy.SET_EPOCH and not is_over
        return max(0, self.share - (position.start if is_resuming else 0))

    def move(self, position: Position) -> None:
        """Set the position, unless it only names the epoch that a loaded state is about to resume."""
        current = self.passes.position
        is_resuming = current.set_by == SetBy.STATE and current.start and not self.passes.since_set
        if not (is_resuming and position[:2] == (current.epoch, 0) and position.set_by != SetBy.STATE):
            self.passes.move(position)
            self.running = None

    def begin(self, worker: Worker) -> Pass:
        number, restored, self.restored = self.passes.begin(worker), self.restored, None
        if restored:
            if not self.passes.position.repeats:
                self.passes.move(Position(restored.epoch, 0, SetBy.STATE), number)
            self.running = Pass(restored.epoch, restored.start, worker, restored.taken, number)
            return self.running
        position = self.passes.position_of(number)
        if position.start > self.share:
            raise UsageError(f"start must be at most this rank's {self.share} windows, not {position.start}.")
        if 0 < position.start < self.share and worker.workers > 1:
            if position.is_single_reader:
                raise UsageError(
                    f"The state was saved without workers, and {worker.workers} workers read in another order. "
                    "Resume with num_workers=0."
                )
            if self.batch_size is None:
                raise UsageError("To resume with several workers, give shuffled() the DataLoader's batch_size.")
        self.running = Pass(position.epoch, position.start, worker, 0, number)
        return self.running

    def note(self, current: Pass, windows: int) -> None:
        """How far a rank's first reader is in its `windows`, in a run that leaves the counting of epochs to passes."""
        is_too_short = loader_worker() and windows <= _MOST_PREFETCHED * (self.batch_size or windows)
        if current.worker.number or is_too_short or self.passes.position.set_by != SetBy.NOBODY:
            return
        ends = self.passes.table()[_ENDS]
        if not current.taken:
            ends[_LEFT] = ends[_UNDER_HALF] or ends[_LEFT]
        ends[_UNDER_HALF] = current.number if 2 * current.taken < windows else 0
        if current.taken == windows:
            ends[_WHOLE] = current.number
        if current.taken in (0, windows):
            self.compare_passes()

    def compare_passes(self) -> None:
        """Only the rank's own process can, so with workers it is done when they start."""
        for column in (_LEFT, _WHOLE):
            if number := int(self.passes.table()[_ENDS, column]):
                self._ranks.compare_pass(number - 1, column == _WHOLE)

    def __getstate__(self) -> dict[str, Any]:
        place = None
        if get_spawning_popen():  # a spawned worker has no process group to ask
            self.compare_passes()
            place = self.place
        return self.__dict__ | {"running": None, "_parents_place": place}

    def __setstate__(self, state: dict[str, Any]) -> None:
        place = state["_parents_place"]
        self.__dict__.update(state, _parents_place=place and (os.getpid(), place))
        _ALL.add(self)


class PassCounter:
    """Counts passes, from 1, in memory that a rank shares with its workers.

    There is no lock, since a DataLoader may kill its workers. Worker w of W reads column w and writes columns w, w + W
    and so on. So a pass fills every column, and the next may have another number of workers.
    """

    def __init__(self, position: Position) -> None:
        self._memory: Any = multiprocessing.RawArray("q", len(_ROWS) * _MOST_WORKERS)
        self._owner = os.getpid()
        self.move(position)

    def table(self) -> Array:
        if self._owner != os.getpid() and not loader_worker():
            # Ranks that were started from one dataset must not count each other's passes.
            self._memory, self._owner = multiprocessing.RawArray("q", self._memory[:]), os.getpid()
        return np.frombuffer(self._memory, np.int64).reshape(-1, _MOST_WORKERS)

    @property
    def position(self) -> Position:
        return Position(*self.table()[_POSITION, :_PASS_AT_POSITION].tolist())

    @property
    def latest(self) -> int:
        return int(self.table()[_BEGUN].max())

    @property
    def since_set(self) -> int:
        """How many passes have begun since the position was set."""
        return self.latest + 1 - int(self.table()[_POSITION, _PASS_AT_POSITION])

    @property
    def upcoming(self) -> Position:
        return self.position_of(self.latest + 1)

    def move(self, position: Position, number: int | None = None) -> None:
        """Have the pass of this number, or the next one, begin at `position`."""
        self.table()[_POSITION, : _PASS_AT_POSITION + 1] = (*position, self.latest + 1 if number is None else number)

    def position_of(self, number: int) -> Position:
        position, later = self.position, number - int(self.table()[_POSITION, _PASS_AT_POSITION])
        return position if position.repeats or later <= 0 else Position(position.epoch + later, 0, position.set_by)

    def begin(self, worker: Worker) -> int:
        """The number of the pass that this worker begins, even if a worker of an earlier pass never started."""
        if worker.workers > _MOST_WORKERS:
            raise UsageError(f"shuffled() serves at most {_MOST_WORKERS} workers, not {worker.workers}.")
        table, mine = self.table(), slice(worker.number, None, worker.workers)
        loader = hash((worker.loader, worker.workers))
        # Rows are read in the reverse order of writing, so another worker's entry is seen whole or not at all.
        number = self.latest + 1
        if table[_LOADER, worker.number] == loader:
            number = int(table[_BEGUN, worker.number]) + 1
        else:
            if len(siblings := np.flatnonzero(table[_LOADER] == loader)):
                number = int(table[_FIRST_PASS, siblings[0]])
            table[_FIRST_PASS, mine] = number
            table[_LOADER, mine] = loader
        table[_BEGUN, mine] = number
        return number

    def __reduce__(self) -> tuple[Any, ...]:
        # Shared memory can be pickled only for a process that is being started.
        if get_spawning_popen():
            self.table()
            return PassCounter, (Position(),), self.__dict__
        return PassCounter, (self.upcoming,)


def _before_a_fork() -> None:
    """A rank may start its workers without ever having touched the dataset. This also gives it a table of its own."""
    for epochs in list(_ALL):
        epochs.compare_passes()


os.register_at_fork(before=_before_a_fork)
