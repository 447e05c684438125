"""A block shuffle as an iterable dataset, and its saved state.

A state is a mapping of plain values, so any checkpoint can hold it. It names no rank: all ranks are at the same
position in their shares, so each can load the state of any other.
"""

import hashlib
import sys
import weakref
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

import numpy as np

from epireel.readers.cursor import loader_worker, spare_threads
from epireel.readers.training import order
from epireel.readers.training.epochs import Epochs, Pass, Position, SetBy, Worker
from epireel.readers.training.mixer import mix
from epireel.readers.training.order import Shares, plan_budget
from epireel.readers.windows.windows import Windows
from epireel.schema.errors import UsageError, whole_number
from epireel.schema.spans import Array

State = dict[str, Any]

_POSITION_KEYS = ("epoch", "start", "taken", "workers")
_NO_WORKERS = 0
_MOST_THREADS = 256


class Shuffled:
    """Windows in a block shuffle: an iterable dataset. Get one from `Windows.shuffled`.

        for sample in windows.shuffled(seed=0): ...

    Each pass is the next epoch, unless `set_epoch` names one. The order depends on the arguments, the epoch and the
    numbers of ranks and DataLoader workers. `len()` is how many items this rank gets in an epoch, or what remains of
    one that `set_epoch` resumes. An item is a window, or with `batched` a batch.

    A pass counts even if it ends early, as in `next(iter(loader))`. If only some ranks make such a pass, their epochs
    differ and their shares overlap. So look at samples with `windows[0]`, or call `set_epoch` before each epoch.
    """

    def __init__(
        self, windows: Windows, seed: int, memory: int, threads: int | None, shares: Shares | None, epochs: Epochs
    ) -> None:
        self._windows, self._seed = windows, whole_number("seed", seed, 0)
        self._memory = whole_number("memory", int(memory) if isinstance(memory, float) else memory)
        self._shares, self._epochs = shares, epochs
        self._threads = None if threads is None else whole_number("threads", threads, 0)
        if (self._threads or 0) > _MOST_THREADS:
            raise UsageError(f"threads must be at most {_MOST_THREADS}, not {threads}.")
        plan_budget(windows, self._memory, 1, epochs.whole_batch)
        self._blocks = order.plan_blocks(windows)
        epochs.trainers.get_ready()

    def set_epoch(self, epoch: int, start: int = 0) -> None:
        """Choose the order of every pass until the next call. It reaches persistent workers too.

            shuffled.set_epoch(3, start=640)

        Args:
            epoch: from 0.
            start: to resume, how many windows this rank has read of that epoch. It applies to one pass, and the passes
                after it read the next epochs in full. With several workers, `shuffled()` needs their `batch_size`.

        Raises:
            UsageError: `start` is not whole batches, or is past this rank's windows.
        """
        epochs, epoch, start = self._epochs, whole_number("epoch", epoch, 0), whole_number("start", start, 0)
        if not start and epochs.trainers.takes_epoch(epochs, epoch):
            return
        if start > (share := epochs.share) or (start % (epochs.batch_size or 1) and start != share):
            raise UsageError(f"start must be whole batches, and at most this rank's {share} windows, not {start}.")
        epochs.move(Position(epoch, start, SetBy.SET_EPOCH, repeats=not start))

    def state_dict(self) -> dict[str, Any]:
        """This rank's position. torchdata's StatefulDataLoader asks each of its workers for it.

            torch.save({"model": model.state_dict(), "data": shuffled.state_dict()}, "checkpoint.pt")

        Returns:
            A few plain values, the same on every rank. `"epoch"` is the epoch to continue, which is the next one once
            all of an epoch's windows have been given.

        Raises:
            UsageError: workers, or Accelerate, have read ahead of the loop. Save a StatefulDataLoader's state then.
        """
        epochs, running, passes = self._epochs, self._epochs.running, self._epochs.passes
        if (_this_worker() or epochs.trainers.loader_keeps_state()) and running:
            # The loader knows which of these states its loop has reached, and when an epoch has ended.
            return self._state(running.epoch, running.start, running.taken, running.worker.workers)
        if running and running.number == passes.latest and not epochs.prefetching:
            if running.start + running.taken >= epochs.share:
                return self._state(running.epoch + 1)
            return self._state(running.epoch, running.start, running.taken, 1)
        if not passes.since_set:
            position = passes.position
            return self._state(position.epoch, position.start, workers=int(position.is_single_reader))
        if epochs.prefetching and epochs.prefetching.end_of_dataloader:
            return self._state(passes.position_of(passes.latest).epoch + 1)
        raise UsageError(
            "The loader reads ahead of the loop, so the dataset cannot know how far the loop has come. Save the state "
            "of torchdata's StatefulDataLoader instead (in Accelerate: use_stateful_dataloader=True). Or count the "
            "windows in the loop, and resume with set_epoch(epoch, start)."
        )

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Continue from a state in the next pass. `set_epoch` with that state's epoch does not undo it.

            shuffled.load_state_dict(torch.load("checkpoint.pt")["data"])

        Args:
            state_dict: what `state_dict` returned, on any rank.

        Raises:
            UsageError: it was saved with other windows or arguments, or with another number of ranks or workers.
        """
        epochs, worker, state = self._epochs, _this_worker(), state_dict
        if not isinstance(state, Mapping) or not state.keys() >= self._state(0).keys():
            raise UsageError("This is not a state of shuffled(). Give what its state_dict() returned.")
        epoch, start, taken, workers = (whole_number(key, state[key], 0) for key in _POSITION_KEYS)
        here = self._settings(workers) | {"workers": workers and (worker.workers if worker else 1)}
        if differing := [key for key in here if state[key] != here[key]]:
            changes = ", ".join(f"{key} was {state[key]!r} and is {here[key]!r}" for key in differing)
            raise UsageError(
                f"The state was saved with other settings: {changes}. Use the same settings, or start an epoch with "
                "set_epoch()."
            )
        if start + taken > epochs.share:
            raise UsageError(f"The state's position is past this rank's {epochs.share} windows.")
        if worker or epochs.trainers.loader_keeps_state():
            epochs.restored = Pass(epoch, start, worker or Worker(), taken)
        else:
            epochs.move(Position(epoch, start + taken, SetBy.STATE, is_single_reader=workers == 1))

    def __len__(self) -> int:
        self._epochs.trainers.length_is_asked(self, self._epochs)
        return -(-self._epochs.length() // (self._epochs.whole_batch or 1))

    def __iter__(self) -> Iterator[dict[str, Any]]:
        current = self._epochs.begin((worker := _this_worker()) or Worker())
        samples = self._counted(current, self._read(current))
        if not worker:
            # Not when it is exhausted: a DataLoader finds that out before the loop gets the last batch.
            weakref.finalize(samples, setattr, current, "is_over", True)
        return samples

    def _read(self, current: Pass) -> Iterator[tuple[Any, int]]:
        (rank, world_size), share, workers = self._epochs.place, self._epochs.share, current.worker.workers
        if current.start == share:
            return iter(())
        batch_size = self._epochs.batch_size or 1
        # A new DataLoader asks its first worker first, so that one takes over from the worker whose turn it was.
        worker = (current.worker.number + current.start // batch_size) % workers
        counts = order.worker_counts(share, workers, batch_size)
        blocks = self._epoch_blocks(current.epoch, share * world_size)
        mine = order.slice_blocks(blocks, rank * share + sum(counts[:worker]), counts[worker])
        seed = int(np.random.SeedSequence([self._seed, current.epoch, rank, worker]).generate_state(1)[0])
        done = order.worker_counts(current.start, workers, batch_size)[worker] + current.taken
        budget = plan_budget(self._windows, self._memory, workers, self._epochs.whole_batch)
        threads = spare_threads() if self._threads is None else self._threads
        windows = self._windows.in_epoch(self._seed, current.epoch)
        return mix(windows, mine, budget, seed, done, threads, self._epochs.whole_batch)

    def _counted(self, current: Pass, items: Iterator[tuple[Any, int]]) -> Iterator[dict[str, Any]]:
        for item, windows in items:
            current.taken += windows
            self._epochs.running = current
            yield item

    def _epoch_blocks(self, epoch: int, used: int) -> Array:
        """The blocks of all ranks, in this epoch's order."""
        random, total = np.random.default_rng([self._seed, epoch]), len(self._windows)
        if self._shares is None:
            # Other windows are left out in each epoch.
            first = (int(np.random.default_rng(self._seed).integers(total)) + epoch * (total - used)) % total
            chosen = order.without_range(self._blocks, first, total - used)
        else:
            chosen = self._shares.blocks(self._blocks, used, random)
        return np.asarray(chosen[random.permutation(len(chosen))])

    def _state(self, epoch: int, start: int = 0, taken: int = 0, workers: int = _NO_WORKERS) -> State:
        return dict(zip(_POSITION_KEYS, (epoch, start, taken, workers), strict=True)) | self._settings(workers)

    def _settings(self, workers: int) -> State:
        """Everything that the order depends on."""
        epochs = self._epochs
        # One reader has the same order for any batch size, and a trainer may report its batch size only later.
        batch_size = epochs.batch_size if workers > 1 else epochs.given_batch_size
        return self._order | {"world_size": epochs.place.world_size, "batch_size": batch_size}

    @cached_property
    def _order(self) -> State:
        """What the order depends on, apart from the ranks and their loaders."""
        windows, spec = self._windows, self._windows.spec
        edges = windows.index.locate((self._blocks - [0, 1]).ravel())[:2]
        rows = [(output.name, *map(int, spec.rows_of(output)), *output.key.shape) for output in spec.outputs]
        return {
            "windows": _digest(windows.store.catalog["id"].to_pylist(), rows, self._blocks, *edges),
            "weights": self._shares and _digest(self._shares.groups, self._shares.shares),
            "seed": self._seed,
            "memory": self._memory,
            "batched": bool(self._epochs.whole_batch),
        }

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        # DataLoader asks isinstance(), which reads this. So torch may be imported at any time, and never by us.
        if torch_data := sys.modules.get("torch.utils.data"):
            torch_data.IterableDataset.register(Shuffled)
        if epochs := vars(self).get("_epochs"):
            epochs.trainers.get_ready()
        return Shuffled

    def __repr__(self) -> str:
        epochs, (rank, world_size) = self._epochs, self._epochs.place
        place = f"seed {self._seed}, epoch {epochs.passes.upcoming.epoch}"
        count = epochs.length() if len(self._windows) >= world_size else 0
        return f"<Shuffled: {count:,} windows, {place}, rank {rank} of {world_size}>"


def epochs_of(shuffled: Shuffled) -> Epochs:
    return shuffled._epochs


def gives_text(shuffled: Shuffled) -> bool:
    """Every sample names its episode, unless a transform has made something else of it."""
    return shuffled._windows.spec.transform is None


def name_of(shuffled: Shuffled) -> str:
    """The same for datasets of the same order."""
    return _digest(shuffled._order)


def _this_worker() -> Worker | None:
    # torch seeds each worker with its loader's seed plus its number.
    return Worker(info.id, info.num_workers, info.seed - info.id) if (info := loader_worker()) else None


def _digest(*parts: object) -> str:
    plain = [part.tolist() if isinstance(part, np.ndarray) else part for part in parts]
    return hashlib.sha256(repr(plain).encode()).hexdigest()[:16]
