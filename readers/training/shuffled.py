"""A block shuffle as an iterable dataset, and its saved state.

A state is a mapping of plain values, so any checkpoint can hold it. It names no rank: all ranks are at the same
position in their shares, so each can load the state of any other.
"""

import gc
import sys
import weakref
from collections.abc import Iterator, Mapping
from multiprocessing.context import get_spawning_popen
from typing import Any, NoReturn

from epireel.readers.cursor import loader_worker
from epireel.readers.training import order
from epireel.readers.training.block_shuffle import BlockShuffle, State, require_same_settings
from epireel.readers.training.epochs import NOT_FOR_ACCELERATE, Epochs, Pass, Position, SetBy, Worker
from epireel.readers.training.ranks import prepared_loader
from epireel.schema.errors import UsageError, whole_number

_POSITION_KEYS = ("epoch", "start", "taken", "workers")
_NO_WORKERS = 0


class Shuffled:
    """Windows in a block shuffle: an iterable dataset. Get one from `Windows.shuffled`.

        for sample in windows.shuffled(seed=0): ...

    Each pass is the next epoch, unless `set_epoch` names one. The order depends on the arguments, the epoch and the
    numbers of ranks and DataLoader workers. `len()` is how many items this rank gets in an epoch, or what remains of
    one that `set_epoch` resumes. An item is a window, or with `batched` a batch.

    A pass counts even if it ends early, as in `next(iter(loader))`. If only some ranks make such a pass, their epochs
    differ and their shares overlap. So look at samples with `windows[0]`, or call `set_epoch` before each epoch.
    """

    def __init__(self, shuffle: BlockShuffle, epochs: Epochs) -> None:
        self.__setstate__({"_shuffle": shuffle, "_epochs": epochs})

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_is_out_of_order": _has_unordered_loader(self) if get_spawning_popen() else None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._shuffle: BlockShuffle = state["_shuffle"]
        self._epochs: Epochs = state["_epochs"]
        self._is_out_of_order: bool | None = state.get("_is_out_of_order")
        """Whether its loader is. It is found out once for each worker."""
        if torch_data := sys.modules.get("torch.utils.data"):  # those who need no torch do not wait for its import
            torch_data.IterableDataset.register(Shuffled)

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
        if prepared_loader(self) is not None:  # it names the epoch as it begins each pass
            raise UsageError(NOT_FOR_ACCELERATE)
        epochs, epoch, start = self._epochs, whole_number("epoch", epoch, 0), whole_number("start", start, 0)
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
            UsageError: workers have read ahead of the loop. Save a StatefulDataLoader's state then.
        """
        epochs, running, passes = self._epochs, self._epochs.running, self._epochs.passes
        if _this_worker() and running:
            if self._is_out_of_order is None:
                self._is_out_of_order = _has_unordered_loader(self)
            if self._is_out_of_order and running.worker.workers > 1:
                raise UsageError(
                    "With in_order=False, a StatefulDataLoader does not save which batches the loop has had, so a "
                    "resume would lose windows. Write instead: StatefulDataLoader(windows.shuffled(...), in_order=True)"
                )
            # The loader knows which of these states its loop has reached, and when an epoch has ended.
            return self._state(running.epoch, running.start, running.taken, running.worker.workers)
        if running and running.number == passes.latest:
            if running.start + running.taken >= epochs.share:
                return self._state(running.epoch + 1)
            return self._state(running.epoch, running.start, running.taken, 1)
        if not passes.since_set:
            position = passes.position
            return self._state(position.epoch, position.start, workers=int(position.is_single_reader))
        raise UsageError(
            "The loader reads ahead of the loop, so the dataset cannot know how far the loop has come. Save the state "
            "of torchdata's StatefulDataLoader instead, or use windows.loader(). Or count the windows in the loop, and "
            "resume with set_epoch(epoch, start)."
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
        here = self._settings | {"workers": workers and (worker.workers if worker else 1)}
        require_same_settings(state, here)
        if start + taken > epochs.share:
            raise UsageError(f"The state's position is past this rank's {epochs.share} windows.")
        if worker:
            epochs.restored = Pass(epoch, start, worker, taken)
        elif epochs.passes.upcoming[:3] == (epoch - 1, 0, SetBy.SET_EPOCH) and not start + taken:
            # A StatefulDataLoader loads late. Its loop has named the epoch at whose last batch it saved.
            epochs.move(Position(epoch - 1, epochs.share, SetBy.STATE))
        else:
            epochs.move(Position(epoch, start + taken, SetBy.STATE, is_single_reader=workers == 1))

    def __len__(self) -> int:
        return -(-self._epochs.length() // (self._shuffle.whole_batch or 1))

    def __getitem__(self, number: object) -> NoReturn:
        raise UsageError(
            "shuffled() can only be iterated over. For a DataLoader, import torch before you call shuffled(), or "
            "write: loader = windows.loader(batch_size=...)"
        )

    def __iter__(self) -> Iterator[dict[str, Any]]:
        if worker := _this_worker():
            return self._counted(self._epochs.begin(worker))
        if not self._epochs.share:
            return iter(())
        begun: list[Pass] = []
        samples = self._without_workers(begun)
        # Not when it is exhausted: a DataLoader finds that out before the loop gets the last batch.
        weakref.finalize(samples, _end, begun)
        return samples

    def _without_workers(self, begun: list[Pass]) -> Iterator[dict[str, Any]]:
        """The pass begins with its first item, since a StatefulDataLoader that resumes drops an iterator unread."""
        begun.append(self._epochs.begin(Worker()))
        yield from self._counted(begun[0])

    def _read(self, current: Pass) -> Iterator[tuple[Any, int]]:
        share, workers, batch_size = self._epochs.share, current.worker.workers, self._epochs.batch_size or 1
        if current.start == share:
            return iter(())
        # A new DataLoader asks its first worker first, so that one takes over from the worker whose turn it was.
        worker = (current.worker.number + current.start // batch_size) % workers
        counts = order.worker_counts(share, workers, batch_size)
        done = order.worker_counts(current.start, workers, batch_size)[worker] + current.taken
        return self._shuffle.read(current.epoch, self._epochs.place, counts, worker, done)

    def _counted(self, current: Pass) -> Iterator[dict[str, Any]]:
        epochs = self._epochs
        first_workers = order.worker_counts(epochs.share, current.worker.workers, epochs.batch_size or 1)[0]
        if is_shared := epochs.place.world_size > 1:
            epochs.note(current, first_workers)
        for item, windows in self._read(current):
            current.taken += windows
            epochs.running = current
            if is_shared:
                epochs.note(current, first_workers)
            yield item

    def _state(self, epoch: int, start: int = 0, taken: int = 0, workers: int = _NO_WORKERS) -> State:
        return dict(zip(_POSITION_KEYS, (epoch, start, taken, workers), strict=True)) | self._settings

    @property
    def _settings(self) -> State:
        """Everything that the order depends on."""
        epochs = self._epochs
        return self._shuffle.settings | {"world_size": epochs.place.world_size, "batch_size": epochs.batch_size}

    def __repr__(self) -> str:
        epochs, (rank, world_size) = self._epochs, self._epochs.place
        place = f"seed {self._shuffle.seed}, epoch {epochs.passes.upcoming.epoch}"
        count = epochs.length() if len(self._shuffle.windows) >= world_size else 0
        return f"<Shuffled: {count:,} windows, {place}, rank {rank} of {world_size}>"


def has_loaded_a_state(shuffled: Shuffled) -> bool:
    return shuffled._epochs.passes.position.set_by == SetBy.STATE


def world_size_of(shuffled: Shuffled) -> int:
    return shuffled._epochs.place.world_size


def _has_unordered_loader(dataset: Shuffled) -> bool:
    """torchdata tells a dataset nothing of `in_order`, and its saved state does not show it. Only the loader has it."""
    if not (torchdata := sys.modules.get("torchdata.stateful_dataloader")):
        return False
    holders = gc.get_referrers(dataset)
    holders += gc.get_referrers(*(each for each in holders if type(each) is dict))
    return any(isinstance(each, torchdata.StatefulDataLoader) and not getattr(each, "in_order", 1) for each in holders)


def _end(passes: list[Pass]) -> None:
    for each in passes:
        each.is_over = True


def _this_worker() -> Worker | None:
    # torch seeds each worker with its loader's seed plus its number.
    return Worker(info.id, info.num_workers, info.seed - info.id) if (info := loader_worker()) else None
