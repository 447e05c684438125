"""Some windows in a block shuffle: what each reader gets in an epoch. `shuffled()` and `loader()` both read this."""

import hashlib
from collections.abc import Iterator, Mapping
from contextlib import closing
from functools import cached_property
from typing import Any

import numpy as np

from epireel.common.machine import DECODING_THREADS
from epireel.readers.cursor import loader_worker
from epireel.readers.training import order
from epireel.readers.training.buffer import Buffer, Mixing, ahead, pool_of
from epireel.readers.training.collating import Batch
from epireel.readers.training.order import Shares, Weights, plan_budget
from epireel.readers.training.processes import filled_batches, processes_for
from epireel.readers.training.ranks import Place, cores_of_rank
from epireel.readers.windows.samples import empty_pictures
from epireel.readers.windows.windows import Windows
from epireel.schema.errors import UsageError, whole_number
from epireel.schema.spans import Array

State = dict[str, Any]
_MOST_THREADS = 256


class BlockShuffle:
    def __init__(
        self,
        windows: Windows,
        seed: int,
        memory: int,
        weights: Weights | None,
        by: str,
        threads: int | None,
        whole_batch: int | None,
    ) -> None:
        """`whole_batch` is how many windows make one item, where the items are batches."""
        if weights is None and by != "source":
            raise UsageError(f'by={by!r} needs weights. For equal shares, give weights="equal".')
        self.windows, self.seed, self.whole_batch = windows, whole_number("seed", seed, 0), whole_batch
        self._shares = None if weights is None else Shares.checked(windows, weights, by)
        self._memory = whole_number("memory", int(memory) if isinstance(memory, float) else memory)
        self._threads = None if threads is None else whole_number("threads", threads, 0)
        if (self._threads or 0) > _MOST_THREADS:
            raise UsageError(f"threads must be at most {_MOST_THREADS}, not {threads}.")
        plan_budget(windows, self._memory, 1, whole_batch)
        self._blocks = order.plan_blocks(windows)

    def read(self, epoch: int, place: Place, counts: list[int], worker: int, done: int) -> Iterator[tuple[Any, int]]:
        """One worker's items after `done` windows, each with its number of windows. `counts` has each worker's."""
        share = sum(counts)
        blocks = self._epoch_blocks(epoch, share * place.world_size)
        mine = order.slice_blocks(blocks, place.rank * share + sum(counts[:worker]), counts[worker])
        seed = int(np.random.SeedSequence([self.seed, epoch, place.rank, worker]).generate_state(1)[0])
        budget = plan_budget(self.windows, self._memory, len(counts), self.whole_batch)
        mixing = Mixing(self.windows.in_epoch(self.seed, epoch), mine, budget, seed, done)
        threads = self._threads if self.windows.spec.pictures else 0
        threads = _usual_threads() if threads is None else threads
        if not self.whole_batch:
            return _samples(mixing, min(threads, DECODING_THREADS))
        if processes := processes_for(mixing, threads):
            return _batches_of_processes(mixing, self.whole_batch, processes, threads)
        return _batches(mixing, self.whole_batch, min(threads, DECODING_THREADS))

    def _epoch_blocks(self, epoch: int, used: int) -> Array:
        """The blocks of all ranks, in this epoch's order."""
        random, total = np.random.default_rng([self.seed, epoch]), len(self.windows)
        if self._shares is None:
            # Other windows are left out in each epoch.
            first = (int(np.random.default_rng(self.seed).integers(total)) + epoch * (total - used)) % total
            chosen = order.without_range(self._blocks, first, total - used)
        else:
            chosen = self._shares.blocks(self._blocks, used, random)
        return np.asarray(chosen[random.permutation(len(chosen))])

    @cached_property
    def settings(self) -> State:
        """What the order depends on, apart from the ranks and their loaders."""
        windows, spec = self.windows, self.windows.spec
        edges = windows.index.locate((self._blocks - [0, 1]).ravel())[:2]
        rows = [(output.name, *map(int, spec.rows_of(output)), *output.key.shape) for output in spec.outputs]
        return {
            "windows": _digest(windows.store.catalog["id"].to_pylist(), rows, self._blocks, *edges),
            "weights": self._shares and _digest(self._shares.groups, self._shares.shares),
            "seed": self.seed,
            "memory": self._memory,
            "batched": bool(self.whole_batch),
        }


def _usual_threads() -> int:
    """None on one core, and in a DataLoader's worker, since the other workers use the other cores."""
    cores = 1 if loader_worker() else min(cores_of_rank(), _MOST_THREADS)
    return cores if cores > 1 else 0


def _samples(mixing: Mixing, threads: int) -> Iterator[tuple[Any, int]]:
    windows = mixing.windows
    with closing(Buffer(mixing, threads, is_batched=False)) as buffer:
        yield from ((windows.transformed(window.sample(windows.spec, {})), 1) for window in buffer)


def _batches(mixing: Mixing, size: int, threads: int) -> Iterator[tuple[Any, int]]:
    spec, transform = mixing.windows.spec, mixing.windows.transformed
    with closing(Buffer(mixing, threads, is_batched=True)) as buffer:
        batches = (
            Batch(spec, pending, empty_pictures(spec, len(pending)), transform, buffer.pool, threads)
            for pending in iter(lambda: buffer.take(size), [])
        )
        yield from ((batch.stacked(), batch.size) for batch in ahead(batches, min(threads, 1)))


def _batches_of_processes(mixing: Mixing, size: int, processes: int, threads: int) -> Iterator[tuple[Any, int]]:
    spec, transform = mixing.windows.spec, mixing.windows.transformed
    own = min(threads if spec.transform else processes, DECODING_THREADS)
    with pool_of(own) as pool, closing(filled_batches(mixing, size, processes, threads)) as filled:
        for pending in filled:
            yield Batch(spec, pending, empty_pictures(spec, len(pending)), transform, pool, own).stacked(), len(pending)


def require_same_settings(state: Mapping[str, Any], here: State) -> None:
    if differing := [key for key in here if state[key] != here[key]]:
        changes = ", ".join(f"{key} was {state[key]!r} and is {here[key]!r}" for key in differing)
        raise UsageError(
            f"The state was saved with other settings: {changes}. Use the same settings, or start an epoch with "
            "set_epoch()."
        )


def _digest(*parts: object) -> str:
    plain = [part.tolist() if isinstance(part, np.ndarray) else part for part in parts]
    return hashlib.sha256(repr(plain).encode()).hexdigest()[:16]
