"""Where a rank stands, as a mapping of plain values that any checkpoint can hold.

A state names no rank. All ranks stand at the same place in their shares, so each may load that of any other.
"""

from collections.abc import Mapping
from typing import Any

from epireel.readers.training.epochs import Epochs, Pass
from epireel.readers.training.passes import Chooser, Position, Worker
from epireel.schema.errors import UsageError, whole_number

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
