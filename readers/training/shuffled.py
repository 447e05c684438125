"""A block shuffle as an iterable dataset."""

import hashlib
import sys
import weakref
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

import numpy as np

from epireel.readers.cursor import loader_worker, spare_threads
from epireel.readers.training import blocks as blocking
from epireel.readers.training.blocks import Shares
from epireel.readers.training.buffer import plan_budget
from epireel.readers.training.epochs import Chooser, Epochs, Pass, Position, Worker
from epireel.readers.training.mixer import mix
from epireel.readers.windows.windows import Windows
from epireel.schema.errors import UsageError, whole_number
from epireel.schema.spans import Array

# MERGED from states.py: Where a rank stands, as a mapping of plain values that any checkpoint can hold. A state names
# no rank. All ranks stand at the same place in their shares, so each may load that of any other.


State = dict[str, Any]
_NO_WORKERS = 0


def state_of(epochs: Epochs, order: State, worker: Worker | None) -> State:
    """`order` is all else that the order depends on, and `worker` is None in the rank's own process."""
    running, passes = epochs.running, epochs.passes
    if (worker or epochs.trainers.loader_keeps_state()) and running:
        # The loader knows which of these its loop has reached, and when an epoch has ended.
        return _state(epochs, order, running.epoch, running.start, running.taken, running.worker.workers)
    if running and running.number == passes.latest and not epochs.prefetching:
        if running.start + running.taken >= epochs.share:
            return _state(epochs, order, running.epoch + 1)
        return _state(epochs, order, running.epoch, running.start, running.taken, 1)
    if not passes.since_chosen:
        chosen = passes.chosen
        return _state(epochs, order, chosen.epoch, chosen.start, workers=int(chosen.is_unsplit))
    if epochs.prefetching and epochs.prefetching.end_of_dataloader:
        return _state(epochs, order, passes.position_of(passes.latest).epoch + 1)
    raise UsageError(
        "The loader reads ahead of the loop, so the dataset cannot know how far the loop has come. Save the state of "
        "torchdata's StatefulDataLoader instead (in Accelerate: use_stateful_dataloader=True). Or count the windows "
        "in the loop, and resume with set_epoch(epoch, start)."
    )


def _state(
    epochs: Epochs, order: State, epoch: int, start: int = 0, taken: int = 0, workers: int = _NO_WORKERS
) -> State:
    position = {"epoch": epoch, "start": start, "taken": taken, "workers": workers}
    return position | _settings(epochs, order, workers)


def _settings(epochs: Epochs, order: State, workers: int) -> State:
    # One reader has the same order for any batch size, and a trainer may tell of its own only later.
    batch_size = epochs.batch_size if workers > 1 else epochs.given_batch_size
    return order | {"world_size": epochs.place.world_size, "batch_size": batch_size}


def restore(epochs: Epochs, order: State, worker: Worker | None, state: Mapping[str, Any]) -> None:
    if not isinstance(state, Mapping) or not state.keys() >= _state(epochs, order, 0).keys():
        raise UsageError("This is not a state of shuffled(). Give what its state_dict() returned.")
    epoch, start, taken, workers = (whole_number(key, state[key], 0) for key in ("epoch", "start", "taken", "workers"))
    here = _settings(epochs, order, workers) | {"workers": workers and (worker.workers if worker else 1)}
    if differing := [key for key in here if state[key] != here[key]]:
        changes = ", ".join(f"{key} was {state[key]!r} and is {here[key]!r}" for key in differing)
        raise UsageError(
            f"The state is of another order: {changes}. Resume as it was saved, or begin an epoch with set_epoch()."
        )
    if start + taken > epochs.share:
        raise UsageError(f"The state lies past this rank's {epochs.share} windows.")
    if worker or epochs.trainers.loader_keeps_state():
        epochs.restored = Pass(epoch, start, worker or Worker(), taken)
    else:
        epochs.move(Position(epoch, start + taken, Chooser.STATE, is_unsplit=workers == 1))


# MERGED from shuffled.py: A block shuffle as an iterable dataset.


_MOST_THREADS = 256


class Shuffled:
    """Windows in a block shuffle: an iterable dataset. Get one from `Windows.shuffled`.

        for sample in windows.shuffled(seed=0): ...

    Each pass is the next epoch, unless `set_epoch` names one. The order depends on the arguments, the epoch and the
    numbers of ranks and DataLoader workers. `len()` is how many items this rank gets in an epoch, or what remains of
    one that `set_epoch` resumes. An item is a window, or with `batched` a batch.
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
        self._blocks = blocking.plan_blocks(windows)
        epochs.trainers.get_ready()

    def set_epoch(self, epoch: int, start: int = 0) -> None:
        """Choose the order of every pass until the next call. It reaches persistent workers too.

            shuffled.set_epoch(3, start=640)

        Args:
            epoch: from 0.
            start: to resume, how many windows this rank has had of that epoch. It holds for one pass, and those after
                it are the next epochs, whole.

        Raises:
            UsageError: `start` is not whole batches, or lies past this rank's windows.
        """
        epochs, epoch, start = self._epochs, whole_number("epoch", epoch, 0), whole_number("start", start, 0)
        if not start and epochs.trainers.takes_epoch(epochs, epoch):
            return
        if start > (share := epochs.share) or (start % (epochs.batch_size or 1) and start != share):
            raise UsageError(f"start must be whole batches, and at most this rank's {share} windows, not {start}.")
        epochs.move(Position(epoch, start, Chooser.SET_EPOCH, holds=not start))

    def state_dict(self) -> dict[str, Any]:
        """Where this rank stands. torchdata's StatefulDataLoader asks each of its workers for it.

            torch.save({"model": model.state_dict(), "data": shuffled.state_dict()}, "checkpoint.pt")

        Returns:
            A few plain values, the same on every rank. `"epoch"` is the epoch that goes on, which is the next one once
            all of an epoch's windows have been given.

        Raises:
            UsageError: workers, or Accelerate, have read ahead of the loop. Save a StatefulDataLoader's state then.
        """
        return state_of(self._epochs, self._order, _this_worker())

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Have the next pass go on from a state. `set_epoch` with that state's epoch does not undo it.

            shuffled.load_state_dict(torch.load("checkpoint.pt")["data"])

        Args:
            state_dict: what `state_dict` returned, on any rank.

        Raises:
            UsageError: it was saved with other windows or arguments, or with another number of ranks or workers.
        """
        restore(self._epochs, self._order, _this_worker(), state_dict)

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
        # A new DataLoader asks its first worker first, so that one stands in for the worker whose turn it was.
        worker = (current.worker.number + current.start // batch_size) % workers
        counts = blocking.worker_counts(share, workers, batch_size)
        blocks = self._epoch_blocks(current.epoch, share * world_size)
        mine = blocking.cut_out(blocks, rank * share + sum(counts[:worker]), counts[worker])
        seed = int(np.random.SeedSequence([self._seed, current.epoch, rank, worker]).generate_state(1)[0])
        done = blocking.worker_counts(current.start, workers, batch_size)[worker] + current.taken
        budget = plan_budget(self._windows, self._memory, workers, self._epochs.whole_batch)
        threads = spare_threads() if self._threads is None else self._threads
        return mix(self._windows, mine, budget, seed, done, threads, self._epochs.whole_batch)

    def _counted(self, current: Pass, items: Iterator[tuple[Any, int]]) -> Iterator[dict[str, Any]]:
        for item, windows in items:
            current.taken += windows
            self._epochs.running = current
            yield item

    def _epoch_blocks(self, epoch: int, used: int) -> Array:
        """The blocks of all ranks, in this epoch's order."""
        random, total = np.random.default_rng([self._seed, epoch]), len(self._windows)
        if self._shares is None:
            # The windows that sit out move on each epoch.
            first = (int(np.random.default_rng(self._seed).integers(total)) + epoch * (total - used)) % total
            chosen = blocking.without(self._blocks, first, total - used)
        else:
            chosen = self._shares.blocks(self._blocks, used, random)
        return np.asarray(chosen[random.permutation(len(chosen))])

    @cached_property
    def _order(self) -> State:
        """What the order depends on, beside the ranks and their loaders."""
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
        if data := sys.modules.get("torch.utils.data"):
            data.IterableDataset.register(Shuffled)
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
