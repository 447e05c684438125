"""Which epoch each pass over a dataset reads. A rank and its DataLoader workers agree on it through shared memory."""

import ctypes
import multiprocessing
import os
import weakref
from enum import IntEnum
from multiprocessing.context import get_spawning_popen
from typing import Any, NamedTuple

import numpy as np

from epireel.readers.decoders import loader_worker
from epireel.schema.errors import UsageError
from epireel.schema.spans import Array

_MOST_WORKERS = 1024


class Chooser(IntEnum):
    NOBODY = 0
    SET_EPOCH = 1
    STATE = 2
    TRAINER = 3


class Position(NamedTuple):
    epoch: int = 0
    start: int = 0
    chooser: int = Chooser.NOBODY
    holds: bool = False
    """Every pass begins here. Otherwise one does, and those after it are the next epochs, whole."""
    is_unsplit: bool = False
    """`start` was counted in the order of a single reader, which several workers do not have."""


class Worker(NamedTuple):
    number: int = 0
    workers: int = 1
    loader: int = 0
    """The same for the workers that were started together, and for no others as a rule."""


# The rows of the table. The first holds the position, and the number of the pass that begins there.
_HEAD, _BEGUN, _LOADER, _LOADERS_FIRST = _ROWS = range(4)
_PASS_AT_POSITION = len(Position())


class Passes:
    """Passes are numbered from 1.

    There is no lock, since a DataLoader may kill its workers. Worker w of W reads column w and writes columns w, w + W
    and so on. So a pass fills every column, and the next may have another number of workers.
    """

    def __init__(self, position: Position) -> None:
        self._memory: Any = multiprocessing.RawArray(ctypes.c_int64, len(_ROWS) * _MOST_WORKERS)
        self._owner = os.getpid()
        self.move(position)
        _ALL.add(self)

    def table(self) -> Array:
        if self._owner != os.getpid() and not loader_worker():
            # Ranks that were started from one dataset must not count each other's passes.
            self._memory, self._owner = multiprocessing.RawArray(ctypes.c_int64, self._memory[:]), os.getpid()
        return np.frombuffer(self._memory, np.int64).reshape(-1, _MOST_WORKERS)

    @property
    def chosen(self) -> Position:
        return Position(*self.table()[_HEAD, :_PASS_AT_POSITION].tolist())

    @property
    def latest(self) -> int:
        return int(self.table()[_BEGUN].max())

    @property
    def since_chosen(self) -> int:
        """How many passes have begun since the position was chosen."""
        return self.latest + 1 - int(self.table()[_HEAD, _PASS_AT_POSITION])

    @property
    def upcoming(self) -> Position:
        return self.position_of(self.latest + 1)

    def move(self, position: Position, number: int | None = None) -> None:
        """Have the pass of this number, or the next one, begin at `position`."""
        self.table()[_HEAD, : _PASS_AT_POSITION + 1] = (*position, self.latest + 1 if number is None else number)

    def position_of(self, number: int) -> Position:
        chosen, later = self.chosen, number - int(self.table()[_HEAD, _PASS_AT_POSITION])
        return chosen if chosen.holds or later <= 0 else Position(chosen.epoch + later, 0, chosen.chooser)

    def begin(self, worker: Worker) -> int:
        """The number of the pass that this worker begins, also if one of an earlier pass never got this far."""
        if worker.workers > _MOST_WORKERS:
            raise UsageError(f"shuffled() serves at most {_MOST_WORKERS} workers, not {worker.workers}.")
        table, mine = self.table(), slice(worker.number, None, worker.workers)
        loader = hash((worker.loader, worker.workers))
        # The rows are read in the opposite order of their writing, so a sibling is seen whole or not at all.
        number = self.latest + 1
        if table[_LOADER, worker.number] == loader:
            number = int(table[_BEGUN, worker.number]) + 1
        else:
            if len(siblings := np.flatnonzero(table[_LOADER] == loader)):
                number = int(table[_LOADERS_FIRST, siblings[0]])
            table[_LOADERS_FIRST, mine] = number
            table[_LOADER, mine] = loader
        table[_BEGUN, mine] = number
        return number

    def __reduce__(self) -> tuple[Any, ...]:
        # Shared memory can be pickled only for a process that is being started.
        if get_spawning_popen():
            self.table()
            return Passes, (Position(),), self.__dict__
        return Passes, (self.upcoming,)


_ALL: "weakref.WeakSet[Passes]" = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    # A rank may start its workers without ever having touched the dataset.
    os.register_at_fork(before=lambda: [passes.table() for passes in list(_ALL)])
