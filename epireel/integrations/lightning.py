"""`shuffled()` under Lightning's Trainer.

It names the epoch only to samplers, ends an epoch at the loader's length, and restores a loader's state only in the
middle of an epoch. So the dataset takes its position from the Trainer's own count of batches, which every checkpoint
holds. The Trainer shows itself when it asks for the length.
"""

import functools
import warnings
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from epireel.integrations.callers import caller
from epireel.readers.training.epochs import Chooser, Epochs, Position
from epireel.readers.training.ranks import ALONE, Place


@dataclass(frozen=True)
class _Loading:
    epochs: Epochs
    batch_size: int | None
    """Windows in each of the Trainer's batches. None if another dataset stands in between."""
    drops_last: bool


def join(dataset: object, epochs: Epochs) -> None:
    asking = caller("lightning", "has_len_all_ranks")
    loader = asking.get("dataloader")
    if loader is not dataset and not hasattr(loader, "dataset"):
        return
    ranks = asking["strategy"].lightning_module.trainer.distributed_sampler_kwargs
    is_direct = getattr(loader, "dataset", dataset) is dataset
    batch_size = getattr(loader, "batch_size", None) if is_direct else None
    epochs.join(Place(ranks["rank"], ranks["num_replicas"]) if ranks else ALONE, batch_size)
    if batch_size and (epochs.batch_size or 1) % batch_size and getattr(loader, "num_workers", 0) > 1:
        warnings.warn(
            f"Give shuffled() batch_size={batch_size}, or no rank. Otherwise each worker ends on a short batch, and "
            "Lightning drops those past len(loader).",
            stacklevel=2,
        )
    if loop := caller("lightning", "_FitLoop.setup_data").get("self"):
        windows = (batch_size or 1) * (epochs.whole_batch or 1) if is_direct else None
        loading = _Loading(epochs, windows, getattr(loader, "drop_last", False))
        is_midway, states = _follow(loop, loading)[1], getattr(loop, "_combined_loader_states_to_load", [])
        if is_direct and len(states) == 1 and hasattr(loader, "load_state_dict"):
            states.clear()  # it is wrong at the end of an epoch, and once fit() has returned
        if is_midway and not is_direct and not states:
            warnings.warn(
                "This epoch's windows start over, since another dataset stands between shuffled() and the DataLoader. "
                "Use windows(transform=...) in its place, or a StatefulDataLoader.",
                stacklevel=2,
            )
        if getattr(loader, "sampler", None) is None:
            vars(loader)["sampler"] = SimpleNamespace()
        vars(loader)["sampler"].set_epoch = functools.partial(_on_epoch_start, loading)


def _on_epoch_start(loading: _Loading, epoch: int) -> None:
    loop = caller("lightning", "_FitLoop.on_advance_start").get("self")
    if loop and _follow(loop, loading)[0] and getattr(loop, "is_resuming", loop.restarting):
        # estimated_stepping_batches has begun a pass before the checkpoint was read, and the Trainer would keep it.
        iter(vars(loop)["_data_fetcher"])


def _follow(loop: Any, loading: _Loading) -> tuple[bool, bool]:
    """Go to where the Trainer stands. Says whether that was a move, and whether it is in the middle of an epoch."""
    epochs, batch_size, chosen = loading.epochs, loading.batch_size or 1, loading.epochs.passes.chosen
    batches = epochs.share // batch_size if loading.drops_last else -(-epochs.share // batch_size)
    epoch, done = _progress(loop, batches if loading.batch_size else 0)
    start = epochs.share if done is None else min(done * (loading.batch_size or 0), epochs.share)
    position = Position(epoch, start, Chooser.TRAINER, holds=True)
    if chosen.chooser in (Chooser.SET_EPOCH, Chooser.STATE):
        # The program's epoch stands. Only the batches that it does not know to be done are added.
        position = Position(chosen.epoch, start, chosen.chooser) if start and chosen.holds else chosen
    if position != chosen:
        epochs.move(position)
    return position != chosen, bool(done)


def _progress(loop: Any, batches: int) -> tuple[int, int | None]:
    """The epoch, and how many of its batches are done, or None for all."""
    progress, limit = loop.epoch_loop.batch_progress, loop.trainer.limit_train_batches
    epoch, done = loop.epoch_progress.current.processed, 0
    if loop.restarting and progress.current.processed:
        epoch, done = loop.epoch_progress.current.started - 1, progress.current.processed
    # After a stop at max_steps, the Trainer counts the rest of that epoch as another. The batches do not lie.
    length = min(batches, limit) if isinstance(limit, int) else int(batches * limit)
    before = progress.total.processed - done
    if length and not before % length:
        epoch = before // length
    if not (done and progress.is_last_batch):
        return epoch, done
    # Saved within its last batch, the epoch is followed by the next. Saved later, it is asked for one batch too many.
    return (epoch + 1, 0) if progress.current.completed < done else (epoch, None)
