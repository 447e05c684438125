"""One rank's way through the epochs: its share of the windows, and where it stands."""

import ctypes
import multiprocessing
import os
import warnings
import weakref
from dataclasses import dataclass
from enum import IntEnum
from multiprocessing.context import get_spawning_popen
from typing import Any, NamedTuple, Protocol

import numpy as np

from epireel.common.text import counted
from epireel.readers.cursor import loader_worker
from epireel.readers.training.ranks import ALONE, NotGiven, Place, process_group
from epireel.schema.errors import UsageError, whole_number
from epireel.schema.spans import Array

# MERGED from passes.py: Which epoch each pass over a dataset reads. A rank and its DataLoader workers agree on it
# through shared memory.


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


# MERGED from epochs.py: One rank's way through the epochs: its share of the windows, and where it stands.


class Trainers(Protocol):
    """What the dataset asks about the framework that is calling it, if one is."""

    def get_ready(self) -> None:
        """The dataset may soon be given to a trainer."""

    def length_is_asked(self, dataset: object, epochs: "Epochs") -> None: ...

    def takes_epoch(self, epochs: "Epochs", epoch: int) -> bool:
        """Whether this call of set_epoch comes from a trainer, which has then dealt with it."""

    def deals_out_batches(self, epochs: "Epochs") -> bool:
        """Whether the caller shares out among the ranks what it reads."""

    def loader_keeps_state(self) -> bool:
        """Whether a loader is the one that saves or loads the state."""


class PrefetchingLoader(Protocol):
    end_of_dataloader: bool


@dataclass
class Pass:
    """What one worker reads in one pass."""

    epoch: int
    start: int
    """How many windows the whole rank had had of the epoch when the pass began."""
    worker: Worker
    taken: int = 0
    """How many this worker has given since."""
    number: int = 0
    is_over: bool = False
    """Known only without workers. They reach their end while the loop still runs, and at no fixed step of it."""


class Epochs:
    def __init__(
        self, windows: int, rank: int, world_size: int, batch_size: int | None, is_batched: bool, trainers: Trainers
    ) -> None:
        self._windows, self.trainers = windows, trainers
        self._given = Place(whole_number("rank", rank, 0), whole_number("world_size", world_size))
        if self._given.rank >= self._given.world_size:
            raise UsageError(f"rank must be below world_size, and is {rank} of {world_size}.")
        self.has_rank, self._has_world_size = not isinstance(rank, NotGiven), not isinstance(world_size, NotGiven)
        self.given_batch_size = None if batch_size is None else whole_number("batch_size", batch_size)
        self.batch_size = self.given_batch_size
        if is_batched and batch_size is None:
            raise UsageError("batched=True needs batch_size.")
        self.whole_batch = self.given_batch_size if is_batched else None
        """How many windows make one item, where the items are batches."""
        self.passes = Passes(Position())
        self.running: Pass | None = None
        """The last that was read in this process."""
        self.restored: Pass | None = None
        """What a loader has loaded, for the next pass."""
        self.prefetching: PrefetchingLoader | None = None
        self._trainers_place: Place | None = None
        self._parents_place: tuple[int, Place] | None = None
        if 0 < windows < world_size:
            warnings.warn(self._too_few(world_size), stacklevel=3)

    @property
    def given_world_size(self) -> int | None:
        return self._given.world_size if self.has_rank or self._has_world_size else None

    def join(self, place: Place, batch_size: int | None) -> None:
        """Take from a trainer what was not given."""
        self._trainers_place = place
        # The batch size bears on the order, which programs that pass a rank are promised.
        if batch_size and not self.has_rank and not self.whole_batch:
            self.batch_size = batch_size

    @property
    def place(self) -> Place:
        """Looked up anew each time, since the process group may start after the dataset is made."""
        if self._parents_place and self._parents_place[0] == os.getpid() and loader_worker():
            return self._parents_place[1]
        found = ALONE if self.trainers.deals_out_batches(self) else self._trainers_place or process_group()
        if self.has_rank:
            return self._given
        if self.given_world_size in (None, found.world_size):
            return found
        if min(self._given.world_size, found.world_size) > 1:
            warnings.warn(
                f"The process group has {found.world_size} ranks, and world_size is {self._given.world_size}. Without "
                "rank, each of them reads the share of rank 0.",
                stacklevel=1,
            )
        return self._given

    @property
    def share(self) -> int:
        """How many windows each rank gets in an epoch."""
        world_size = self.place.world_size
        if 0 < self._windows < world_size and not self.given_world_size:
            raise UsageError(self._too_few(world_size))
        return self._windows // world_size

    def _too_few(self, world_size: int) -> str:
        return (
            f"With {counted(self._windows, 'window')} for {world_size} ranks, no rank gets any. Select more episodes, "
            "use a smaller step, or give every rank all of them with world_size=1."
        )

    def length(self) -> int:
        chosen, is_over = self.passes.chosen, self.passes.since_chosen > 1 or (self.running and self.running.is_over)
        # A trainer asks once, and takes the answer for the length of every epoch.
        is_resuming = chosen.chooser == Chooser.SET_EPOCH and not is_over and not self._trainers_place
        return max(0, self.share - chosen.start * is_resuming)

    def move(self, position: Position) -> None:
        """A loop that names the epoch which a loaded state is about to resume leaves that resume alone."""
        chosen = self.passes.chosen
        is_resuming = chosen.chooser == Chooser.STATE and chosen.start and not self.passes.since_chosen
        if not (is_resuming and position[:2] == (chosen.epoch, 0) and position.chooser != Chooser.STATE):
            self.passes.move(position)
            self.running = None

    def begin(self, worker: Worker) -> Pass:
        number, restored, self.restored = self.passes.begin(worker), self.restored, None
        if restored:
            if not self.passes.chosen.holds:
                self.passes.move(Position(restored.epoch, 0, Chooser.STATE), number)
            self.running = Pass(restored.epoch, restored.start, worker, restored.taken, number)
            return self.running
        position = self.passes.position_of(number)
        if position.start > self.share:
            raise UsageError(f"start must be at most this rank's {self.share} windows, not {position.start}.")
        if 0 < position.start < self.share and worker.workers > 1:
            if position.is_unsplit:
                raise UsageError(f"The state was saved without workers, and {worker.workers} have another order.")
            if self.batch_size is None:
                raise UsageError("To resume with several workers, give shuffled() the DataLoader's batch_size.")
        self.running = Pass(position.epoch, position.start, worker, 0, number)
        return self.running

    def __getstate__(self) -> dict[str, Any]:
        # A spawned worker has no process group to ask.
        place = self.place if get_spawning_popen() else None
        return self.__dict__ | {"running": None, "prefetching": None, "_parents_place": place}

    def __setstate__(self, state: dict[str, Any]) -> None:
        place = state["_parents_place"]
        self.__dict__.update(state, _parents_place=place and (os.getpid(), place))
