"""One rank's way through the epochs: its share of the windows, and where it stands."""

import os
import warnings
from dataclasses import dataclass
from multiprocessing.context import get_spawning_popen
from typing import Any, Protocol

from epireel.common.text import counted
from epireel.readers.decoders import loader_worker
from epireel.readers.training.passes import Chooser, Passes, Position, Worker
from epireel.readers.training.ranks import ALONE, NotGiven, Place, process_group
from epireel.schema.errors import UsageError, whole_number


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
