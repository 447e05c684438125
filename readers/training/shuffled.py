"""A block shuffle as an iterable dataset."""

import ctypes
import multiprocessing
import sys
from collections.abc import Iterator, Mapping
from multiprocessing.context import get_spawning_popen
from typing import Any

import numpy as np

from ...schema.errors import UsageError, whole_number
from ...schema.spans import Array
from ..decoders import loader_worker
from ..windows.window_set import WindowSet
from . import blocks as blocking
from .budget import plan_budget
from .mixer import mix
from .weights import shares_of, weighted_blocks


class Shuffled:
    """Windows in a block shuffle: an iterable dataset. Get one from `Windows.shuffled`.

        for sample in windows.shuffled(seed=0): ...

    Its order depends on the arguments, the epoch and the number of DataLoader workers. `len()` is how many windows this
    rank gets in the next pass.
    """

    def __init__(
        self,
        windows: WindowSet,
        seed: int,
        memory: int,
        rank: int,
        world_size: int,
        batch_size: int | None,
        weights: Mapping[str, float] | None,
    ) -> None:
        self._windows, self._seed = windows, whole_number("seed", seed, 0)
        self._memory = whole_number("memory", int(memory) if isinstance(memory, float) else memory)
        self._rank, self._world_size = whole_number("rank", rank, 0), whole_number("world_size", world_size)
        if self._rank >= self._world_size:
            raise UsageError(f"rank must be below world_size, and is {rank} of {world_size}.")
        self._batch_size = None if batch_size is None else whole_number("batch_size", batch_size)
        self._shares = None if weights is None else shares_of(windows, weights)
        self._share = len(windows) // self._world_size
        plan_budget(windows, self._memory, 1)
        self._blocks = blocking.plan_blocks(windows)
        # In shared memory, so that set_epoch reaches persistent workers.
        self._position: Any = multiprocessing.RawArray(ctypes.c_int64, 2)

    def set_epoch(self, epoch: int, start: int = 0) -> None:
        """Choose the order of the next pass. It reaches persistent workers too.

            shuffled.set_epoch(3, start=640)

        Args:
            epoch: from 0.
            start: to resume, how many windows this rank has had of that epoch.

        Raises:
            UsageError: `start` is not whole batches, or lies past this rank's windows.
        """
        epoch, start = whole_number("epoch", epoch, 0), whole_number("start", start, 0)
        if start > self._share or (start % (self._batch_size or 1) and start != self._share):
            raise UsageError(
                f"start must be whole batches, and at most this rank's {self._share} windows, not {start}."
            )
        self._position[:] = (epoch, start)

    def __len__(self) -> int:
        return self._share - int(self._position[1])

    def __iter__(self) -> Iterator[dict[str, Any]]:
        epoch, start = self._position
        worker, workers = (info.id, info.num_workers) if (info := loader_worker()) else (0, 1)
        if start == self._share:
            return iter(())
        if start and workers > 1 and self._batch_size is None:
            raise UsageError("To resume with several workers, give shuffled() the DataLoader's batch_size.")
        batch_size = self._batch_size or 1
        # A new DataLoader asks its first worker first, so that one stands in for the worker whose turn it was.
        worker = (worker + start // batch_size) % workers
        counts = blocking.worker_counts(self._share, workers, batch_size)
        mine = blocking.cut_out(
            self._epoch_blocks(epoch), self._rank * self._share + sum(counts[:worker]), counts[worker]
        )
        seed = int(np.random.SeedSequence([self._seed, epoch, self._rank, worker]).generate_state(1)[0])
        done = blocking.worker_counts(start, workers, batch_size)[worker]
        return mix(self._windows, mine, plan_budget(self._windows, self._memory, workers), seed, done)

    def _epoch_blocks(self, epoch: int) -> Array:
        """The blocks of all ranks, in this epoch's order."""
        random = np.random.default_rng([self._seed, epoch])
        total, used = len(self._windows), self._share * self._world_size
        if self._shares is None:
            # The windows that sit out move on each epoch.
            first = (int(np.random.default_rng(self._seed).integers(total)) + epoch * (total - used)) % total
            chosen = blocking.without(self._blocks, first, total - used)
        else:
            chosen = weighted_blocks(self._windows, self._blocks, self._shares, used, random)
        return np.asarray(chosen[random.permutation(len(chosen))])

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        # DataLoader asks isinstance(), which reads this. So torch may be imported at any time, and never by us.
        if data := sys.modules.get("torch.utils.data"):
            data.IterableDataset.register(Shuffled)
        return Shuffled

    def __getstate__(self) -> dict[str, Any]:
        # Shared memory can be pickled only for a process that is being started.
        return self.__dict__ if get_spawning_popen() else {**self.__dict__, "_position": list(self._position)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        if isinstance(self._position, list):
            self._position = multiprocessing.RawArray(ctypes.c_int64, self._position)

    def __repr__(self) -> str:
        place = f"seed {self._seed}, epoch {self._position[0]}, rank {self._rank} of {self._world_size}"
        return f"<Shuffled: {len(self):,} windows, {place}>"
