"""The whole batches of a block shuffle, by number, and how far a loop has come in them.

Batch k is a function of the seed, the epoch, k and the number of ranks: it is the (k // ranks)-th of rank k % ranks. So
a trainer can share the numbers out as it does for any map-style dataset. The batch that is expected next is decoded
ahead. A request for another costs time, and never gives a wrong window.
"""

import threading
import time
from collections.abc import Generator, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple, cast

from epireel.readers.training.block_shuffle import BlockShuffle, State, require_same_settings
from epireel.readers.training.ranks import Place, Ranks, cores_of_rank
from epireel.schema.errors import OutOfRangeError, UsageError, whole_number


@dataclass(frozen=True)
class _Saved:
    epoch: int
    batches: int
    follows_a_whole_epoch: bool


class _Reading(NamedTuple):
    next: tuple[int, int]
    """The epoch, and the number within the rank's batches."""
    items: Generator[tuple[Any, int], None, None]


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
        self._epoch = self._given = 0
        """The epoch, and how many of this rank's batches the loop has had."""
        self._named: int | None = None
        self._ahead_of_name = 0
        """A trainer that has resumed may count its epochs from 0 again."""
        self._saved: _Saved | None = None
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
        self._take_saved()
        own, rank = divmod(number, world_size := self._ranks.place.world_size)
        with self.waiting.for_a_batch():
            batch = self.batch(self._epoch, own, Place(rank, world_size))
        self._given = own + 1
        return batch

    def batch(self, epoch: int, number: int, place: Place | None = None) -> Any:
        """One of a rank's batches, by default of this one's."""
        place = place or self._ranks.place
        with self._lock:
            reading = self._readings.pop(place, None)
            if reading and reading.next == (epoch, number):
                items = reading.items
            else:
                del reading  # its buffer goes before the next is filled
                share, cores = self._ranks.share(place.world_size), cores_of_rank()
                read = self._shuffle.read(epoch, place, [share], 0, number * self._size, cores if cores > 1 else 0)
                items = cast(Generator[tuple[Any, int], None, None], read)
            batch = next(items)[0]
            if number + 1 < self.count:
                self._readings[place] = _Reading((epoch, number + 1), items)
            return batch

    def begin_pass(self) -> tuple[int, range]:
        """The epoch and this rank's numbers. A look at the first batch does not count as a pass."""
        self.waiting, saved = Waiting(), self._saved
        if saved and saved.follows_a_whole_epoch and self._named == saved.epoch - 1:
            return self._named, range(0)  # Lightning goes back into the epoch in which it saved
        if not self._take_saved():
            self._epoch += self._named is None and self._given >= min(2, max(self.count, 1))
            self._given = 0
        return self._epoch, range(self._given, self.count)

    def has_given(self, number: int) -> None:
        self._given = number + 1

    def _take_saved(self) -> bool:
        if saved := self._saved:
            self._epoch, self._given, self._saved = saved.epoch, saved.batches, None
            self._ahead_of_name = 0 if self._named is None else saved.epoch - self._named
        return saved is not None

    def set_epoch(self, epoch: int) -> None:
        self._named, self._given, self.waiting = whole_number("epoch", epoch, 0), 0, Waiting()
        self._epoch = max(self._named + self._ahead_of_name, 0)

    def state_dict(self) -> State:
        is_over = 0 < self.count <= self._given
        position = self._saved or _Saved(self._epoch + is_over, 0 if is_over else self._given, is_over)
        return asdict(position) | self._settings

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
        return self.__dict__ | {"_readings": {}, "_lock": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, _lock=threading.Lock())
