"""The whole batches of a block shuffle, by number, and how far a loop has come in them.

Batch k is a function of the seed, the epoch, k and the number of ranks: it is the (k // ranks)-th of rank k % ranks. So
a trainer can share the numbers out as it does for any map-style dataset. The batch that is expected next is decoded
ahead. A request for another costs time, and never gives a wrong window.
"""

import threading
import time
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

from epireel.readers.training.block_shuffle import BlockShuffle, State, require_same_settings
from epireel.readers.training.ranks import Place, Ranks, prepared_loader
from epireel.schema.errors import OutOfRangeError, UsageError, whole_number

_MOST_LOOKED_AT = 2
"""Accelerate asks for one batch more than its loop has had."""


@dataclass(frozen=True)
class _Saved:
    epoch: int
    batches: int
    follows_a_whole_epoch: bool


@dataclass
class Pass:
    epoch: int
    first: int
    stop: int
    given: int
    """How many of this rank's batches of the epoch the loop has had, also before a resume."""


class _Reading(NamedTuple):
    next: tuple[int, int]
    """The epoch, and the number within the rank's batches."""
    items: Iterator[tuple[Any, int]]


class Waiting:
    """How long a loop has waited for its batches, since it asked for the first of the pass."""

    def __init__(self) -> None:
        self.seconds, self._began, self._last = 0.0, 0.0, 0.0

    @contextmanager
    def for_a_batch(self) -> Iterator[None]:
        asked = time.perf_counter()
        self._began = self._began or asked
        yield
        self._last = time.perf_counter()
        self.seconds += self._last - asked

    @property
    def share(self) -> float:
        return self.seconds / (self._last - self._began) if self._last > self._began else 0.0

    def __repr__(self) -> str:
        return f"waited {self.seconds:.1f} s for data, {self.share:.0%} of the time"


class Batches:
    """A map-style dataset of all ranks' batches, in the current epoch."""

    def __init__(self, shuffle: BlockShuffle, ranks: Ranks) -> None:
        assert shuffle.whole_batch
        self._shuffle, self._ranks, self._size = shuffle, ranks, shuffle.whole_batch
        self._named: int | None = None
        self._ahead_of_name = 0
        """A trainer's count of epochs may start again after a resume, or stand still after a pass that ended early."""
        self._saved: _Saved | None = None
        self._last: Pass | None = None
        """The last that counts, since the epoch was named."""
        self._open: list[Pass] = []
        """Those that have given one batch, and may be only a look."""
        self._is_new = True
        """No loop has had more than a look."""
        self._is_chosen = False
        """The program has named the epoch. Accelerate then names it again, and otherwise begins a resumed run at 0."""
        self._readings: dict[Place, _Reading] = {}
        self._lock, self.waiting = threading.Lock(), Waiting()

    @property
    def count(self) -> int:
        """How many each rank gets."""
        return -(-self._ranks.share(self._ranks.place.world_size) // self._size)

    def __len__(self) -> int:
        return self.count * self._ranks.place.world_size

    def __getitem__(self, number: int) -> Any:
        """For a trainer that shares the numbers out."""
        if not 0 <= number < len(self):
            raise OutOfRangeError(f"There is no batch {number}: give a whole number below {len(self)}.")
        own, rank = divmod(number, world_size := self._ranks.place.world_size)
        if self._saved or not (current := self._last):
            current = self._next_pass()
            self._check_start(current, own)
            current.first = own
            self._count(current)
        with self.waiting.for_a_batch():
            batch = self.batch(current.epoch, own, Place(rank, world_size))
        current.given = own + 1
        self._is_new &= own < _MOST_LOOKED_AT
        return batch

    def _check_start(self, current: Pass, first: int) -> None:
        given, processes = self._ranks.given_world_size, getattr(prepared_loader(self), "total_batch_size", None)
        if given and processes and given != processes:
            raise UsageError(
                f"The loader has world_size={given}, and Accelerate shares it out among {processes}, so windows would "
                "be lost or repeated. Leave out rank and world_size: loader = "
                "accelerator.prepare(windows.loader(batch_size=...)). Or keep them, and do not prepare the loader."
            )
        if current.first > 1 and not first:
            raise UsageError(
                f"The loaded state is after {current.first} batches, and the trainer begins at the first. In "
                "Accelerate, resume with use_stateful_dataloader=True, or with set_epoch and skip_first_batches."
            )
        if first and self._is_new and not (self._saved or current.epoch or self._is_chosen):
            # This is right in epoch 0, and Accelerate's checkpoint does not tell that from another.
            message = "Batches are skipped in epoch 0. To resume another, call set_epoch before skip_first_batches."
            warnings.warn(message, stacklevel=1)

    def batch(self, epoch: int, number: int, place: Place | None = None) -> Any:
        """One of a rank's batches, by default of this one's."""
        place = place or self._ranks.place
        with self._lock:
            reading = self._readings.pop(place, None)
            if reading and reading.next == (epoch, number):
                items = reading.items
            else:
                del reading  # its buffer goes before the next is filled
                share = self._ranks.share(place.world_size)
                items = self._shuffle.read(epoch, place, [share], 0, number * self._size)
            batch = next(items)[0]
            if number + 1 < self.count:
                self._readings[place] = _Reading((epoch, number + 1), items)
            return batch

    @contextmanager
    def own_pass(self) -> Iterator[Pass]:
        """For a loop over this rank's batches. It changes nothing before its second, so that a look is no pass."""
        if (saved := self._saved) and saved.follows_a_whole_epoch and self._named == saved.epoch - 1:
            self._saved = None  # Lightning goes back into the epoch in which it saved
            yield Pass(self._named, 0, 0, 0)
            return
        self._open.append(current := self._next_pass())
        self.waiting = Waiting()
        try:
            yield current
            self._count(current)
        finally:
            self._open = [each for each in self._open if each is not current]
            with self._lock:
                for place, reading in list(self._readings.items()):
                    if reading.next == (current.epoch, current.given + 1):
                        del self._readings[place]

    def has_given(self, current: Pass, number: int) -> None:
        current.given = number + 1
        # A trainer that knows the length does not come back after the last batch.
        if number > current.first or (self._named is not None and number == current.stop - 1):
            self._count(current)

    @property
    def _begun(self) -> list[Pass]:
        return [each for each in self._open if each.given > each.first]

    def _next_pass(self) -> Pass:
        if saved := self._saved:
            return Pass(saved.epoch, saved.batches, self.count, saved.batches)
        if self._named is not None:
            return Pass(max(self._named + self._ahead_of_name, 0), 0, self.count, 0)
        return Pass(self._last.epoch + 1 if self._last else 0, 0, self.count, 0)

    def _count(self, current: Pass) -> None:
        if current is not self._last:
            self._ahead_of_name = 0 if self._named is None else current.epoch - self._named
            self._saved, self._last, self._open = None, current, []

    def set_epoch(self, epoch: int) -> None:
        """As trainers call it, before each pass. A loaded state knows the epoch better than they do."""
        epoch, begun = whole_number("epoch", epoch, 0), self._begun
        if self._saved and begun and self._named == epoch - 1:  # a resumed pass of one batch was no look after all
            if self._saved.follows_a_whole_epoch:  # with max_steps, Lightning adds that batch to the epoch before
                self._saved = _Saved(begun[-1].epoch, begun[-1].given, follows_a_whole_epoch=False)
            else:
                self._count(begun[-1])
        last = self._last
        if self._named is None or epoch - self._named not in (0, 1):
            self._ahead_of_name = 0
        elif epoch == self._named and last and (last.first or _MOST_LOOKED_AT < last.given < last.stop):
            self._ahead_of_name += 1  # Accelerate counts only the passes that it has made from end to end
        self._is_chosen = epoch == self._named and not last
        self._named, self._last, self._open, self.waiting = epoch, None, [], Waiting()

    def choose_epoch(self, epoch: int) -> None:
        """As a program calls it. A loaded state holds only if it is of this epoch."""
        self._named = None
        self.set_epoch(epoch)
        self._is_chosen = True
        self._saved = self._saved if self._saved and self._saved.epoch == epoch else None

    def state_dict(self) -> State:
        begun = self._begun
        current = begun[-1] if begun else None if self._saved else self._last
        current = current or self._next_pass()
        is_over = 0 < self.count <= current.given
        position = _Saved(current.epoch + is_over, 0 if is_over else current.given, is_over)
        return asdict(self._saved if self._saved and not begun else position) | self._settings

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        if not isinstance(state_dict, Mapping) or not state_dict.keys() >= self.state_dict().keys():
            raise UsageError("This is not a state of loader(). Give what its state_dict() returned.")
        require_same_settings(state_dict, self._settings)
        epoch, batches = (whole_number(key, state_dict[key], 0) for key in ("epoch", "batches"))
        if batches >= max(self.count, 1):
            raise UsageError(f"The state's position is past this rank's {self.count} batches.")
        self._saved = _Saved(epoch, batches, bool(state_dict["follows_a_whole_epoch"]))

    @property
    def _settings(self) -> State:
        return self._shuffle.settings | {"world_size": self._ranks.place.world_size, "batch_size": self._size}

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_readings": {}, "_open": [], "_lock": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, _lock=threading.Lock())
