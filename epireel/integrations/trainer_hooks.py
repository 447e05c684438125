"""`shuffled()` under Accelerate and Lightning. No trainer is imported.

Neither has an interface for a dataset that splits itself among the ranks, so these hooks rely on their internals. They
were tested with two CPU processes: torch 2.13, torchdata 0.11, Accelerate 1.16 and Lightning 2.6.

Accelerate's `prepare` would have rank 0 decode for all ranks and broadcast, which fails for text. Or every rank would
decode everything and keep a part, padded with repeats. So the loader of a Shuffled, and no other, is prepared as that
of a single process. Accelerate has no setting for that, so its function is wrapped.

Lightning gives the epoch only to samplers, ends an epoch at the loader's length, and restores a loader's state only in
the middle of an epoch. So the dataset takes its position from the Trainer's count of batches, which every checkpoint
holds. It finds the Trainer when that asks for its length.
"""

import copy
import functools
import inspect
import sys
import traceback
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from epireel.readers.training.epochs import ALONE, Epochs, Place, Position, SetBy, process_group
from epireel.readers.training.shuffled import Shuffled, epochs_of, gives_text, name_of
from epireel.schema.errors import UsageError

_AS_ONE_PROCESS = {
    "num_processes": 1,
    "process_index": 0,
    "dispatch_batches": False,
    "split_batches": False,
    "torch_device_mesh": None,
}
_SHARDERS = (
    *("DataLoaderDispatcher.__iter__", "DataLoaderDispatcher.__len__"),
    *("IterableDatasetShard.__iter__", "IterableDatasetShard.__len__"),
)
_ADVICE = (
    "Import accelerate before making the DataLoader, and give it the result of shuffled() itself, without rank or "
    "world_size. In a device mesh, pass the rank and size of data parallelism."
)


class KnownTrainers:
    """Answers the questions of `epochs.Trainers`."""

    def get_ready(self) -> None:
        _wrap_prepare()

    def length_is_asked(self, dataset: object, epochs: Epochs) -> None:
        _join_lightning(dataset, epochs)

    def takes_epoch(self, epochs: Epochs, epoch: int) -> bool:
        return _accelerate_takes_epoch(epochs, epoch)

    def shards_batches(self, epochs: Epochs) -> bool:
        return _accelerate_shards(epochs)

    def loader_keeps_state(self) -> bool:
        return bool(_caller("torchdata"))


def _caller(package: str, *functions: str) -> dict[str, Any]:
    """The variables of the innermost call of one of these, or of any function, in a package. Empty if there is none.

    Trainers tell a dataset nothing about themselves, so it looks up the stack. A forked worker has the stack
    that started it.
    """
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        is_named = not functions or frame.f_code.co_qualname in functions
        if is_named and frame.f_globals.get("__name__", "").partition(".")[0].endswith(package):
            return dict(frame.f_locals)
    return {}


def _wrap_prepare() -> None:
    module: Any = sys.modules.get("accelerate.accelerator")
    original = getattr(module, "prepare_data_loader", None)
    if original and not hasattr(original, "knows_shuffled"):
        wrapper: Any = functools.wraps(original)(functools.partial(_prepare, original))
        wrapper.knows_shuffled = True
        module.prepare_data_loader = wrapper


def _prepare(original: Callable[..., Any], loader: Any, *arguments: Any, **options: Any) -> Any:
    accelerator = _caller("accelerate", "Accelerator.prepare_data_loader").get("self")
    if accelerator is None or not _shares_itself(loader, accelerator.num_processes, options):
        return original(loader, *arguments, **options)
    if options.get("split_batches"):
        loader = copy.copy(loader)
        vars(loader)["batch_size"] //= accelerator.num_processes  # a DataLoader refuses to have it set
    epochs = epochs_of(loader.dataset)
    epochs.join(Place(accelerator.process_index, accelerator.num_processes), loader.batch_size)
    upcoming = epochs.passes.upcoming
    prepared = original(loader, *arguments, **options | _AS_ONE_PROCESS)
    if options.get("use_stateful_dataloader"):
        # Accelerate has asked it for a state, and so begun a pass, before the program could name the epoch.
        prepared.load_state_dict({})
        epochs.move(upcoming)
    prepared._drop_last = True  # nothing is padded, so gather_for_metrics must trim nothing
    name = f"epireel_epoch_{name_of(loader.dataset)}.txt"
    accelerator.register_save_state_pre_hook(functools.partial(_save_epoch, epochs, name))
    accelerator.register_load_state_pre_hook(functools.partial(_load_epoch, epochs, name))
    return prepared


def _shares_itself(loader: Any, processes: int, options: dict[str, Any]) -> bool:
    if not isinstance(getattr(loader, "dataset", None), Shuffled):
        return False
    if options.get("split_batches") and (not loader.batch_size or loader.batch_size % processes):
        return False
    if world_size := epochs_of(loader.dataset).given_world_size:
        return world_size > 1 or processes == 1
    # In a device mesh, only some processes get different data.
    return not options.get("torch_device_mesh")


def _save_epoch(epochs: Epochs, name: str, models: object, weights: object, folder: str) -> None:
    """Accelerate's checkpoints lack the epoch, without which skip_first_batches skips into another order."""
    passes = epochs.passes
    has_ended = passes.since_set > 0 and bool(epochs.prefetching and epochs.prefetching.end_of_dataloader)
    Path(folder, name).write_text(str(passes.position_of(passes.latest).epoch + has_ended))


def _load_epoch(epochs: Epochs, name: str, models: object, folder: str) -> None:
    if (path := Path(folder, name)).exists() and epochs.passes.position.set_by != SetBy.SET_EPOCH:
        if not (text := path.read_bytes().strip()).isdigit():
            raise UsageError(f"{path} holds no epoch. Delete it, and call loader.set_epoch(epoch).")
        epochs.move(Position(int(text), 0, SetBy.TRAINER))


def _accelerate_takes_epoch(epochs: Epochs, epoch: int) -> bool:
    loader = _caller("accelerate", "DataLoaderShard.set_epoch", "DataLoaderDispatcher.set_epoch").get("self")
    if loader is None or epoch != loader.iteration:
        return False
    if not _caller("accelerate", "DataLoaderShard.__iter__", "DataLoaderDispatcher.__iter__"):
        epochs.move(Position(epoch, 0, SetBy.TRAINER))
        return True
    # Each pass begins with a call from Accelerate's own count, which knows of no resume. Ours goes on instead.
    epochs.prefetching = loader
    _check(loader, epochs)
    return True


def _accelerate_shards(epochs: Epochs) -> bool:
    """True where the wrapper has not stepped in, as for a dataset of the user's that holds a Shuffled."""
    sharder = _caller("accelerate", *_SHARDERS).get("self") if "accelerate" in sys.modules else None
    if sharder is None or getattr(sharder, "state", sharder).num_processes == 1:
        return False
    if (epochs.given_world_size or 1) > 1:
        raise UsageError(f"Accelerate would split this rank's share again, and lose windows. {_ADVICE}")
    return True


def _check(loader: Any, epochs: Epochs) -> None:
    if loader.skip_batches and epochs.passes.position.set_by == SetBy.NOBODY and not epochs.passes.latest:
        warnings.warn(
            "Batches are skipped in epoch 0, since no other was named. Call loader.set_epoch(epoch) before "
            "skip_first_batches.",
            stacklevel=2,
        )
    if process_group().world_size == 1 or type(loader).__name__ != "DataLoaderDispatcher":
        return
    if loader.use_stateful_dataloader and hasattr(loader.dataset, "state_dict"):
        raise UsageError(f"Accelerate's state runs ahead of the batches that rank 0 dispatches. {_ADVICE}")
    is_collated_plainly = loader.collate_fn is sys.modules["torch.utils.data"].default_collate
    if is_collated_plainly and isinstance(loader.dataset, Shuffled) and gives_text(loader.dataset):
        raise UsageError(f"Accelerate would broadcast rank 0's batches, and cannot send their text. {_ADVICE}")


@dataclass(frozen=True)
class _Loading:
    epochs: Epochs
    batch_size: int | None
    """Windows in each of the Trainer's batches. None if another dataset is in between."""
    drops_last: bool


def _join_lightning(dataset: object, epochs: Epochs) -> None:
    asking = _caller("lightning", "has_len_all_ranks")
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
    if loop := _caller("lightning", "_FitLoop.setup_data").get("self"):
        windows = (batch_size or 1) * (epochs.whole_batch or 1) if is_direct else None
        loading = _Loading(epochs, windows, getattr(loader, "drop_last", False))
        is_midway, states = _follow(loop, loading)[1], getattr(loop, "_combined_loader_states_to_load", [])
        if is_direct and len(states) == 1 and hasattr(loader, "load_state_dict"):
            states.clear()  # it is wrong at the end of an epoch, and once fit() has returned
        if is_midway and not is_direct and not states:
            warnings.warn(
                "This epoch's windows start over, since another dataset is between shuffled() and the DataLoader. "
                "Use windows(transform=...) in its place, or a StatefulDataLoader.",
                stacklevel=2,
            )
        if getattr(loader, "sampler", None) is None:
            vars(loader)["sampler"] = SimpleNamespace()
        vars(loader)["sampler"].set_epoch = functools.partial(_on_epoch_start, loading)


def _on_epoch_start(loading: _Loading, epoch: int) -> None:
    loop = _caller("lightning", "_FitLoop.on_advance_start").get("self")
    if loop and _follow(loop, loading)[0] and getattr(loop, "is_resuming", loop.restarting):
        # estimated_stepping_batches has begun a pass before the checkpoint was read, and the Trainer would keep it.
        iter(vars(loop)["_data_fetcher"])


def _follow(loop: Any, loading: _Loading) -> tuple[bool, bool]:
    """Move to the Trainer's position. Returns whether that was a change, and whether it is mid-epoch."""
    epochs, batch_size, current = loading.epochs, loading.batch_size or 1, loading.epochs.passes.position
    batches = epochs.share // batch_size if loading.drops_last else -(-epochs.share // batch_size)
    epoch, done = _progress(loop, batches if loading.batch_size else 0)
    start = epochs.share if done is None else min(done * (loading.batch_size or 0), epochs.share)
    position = Position(epoch, start, SetBy.TRAINER, repeats=True)
    if current.set_by in (SetBy.SET_EPOCH, SetBy.STATE):
        # Keep the program's epoch. Only the batches that it does not know to be done are added.
        position = Position(current.epoch, start, current.set_by) if start and current.repeats else current
    if position != current:
        epochs.move(position)
    return position != current, bool(done)


def _progress(loop: Any, batches: int) -> tuple[int, int | None]:
    """The epoch, and how many of its batches are done, or None for all."""
    progress, limit = loop.epoch_loop.batch_progress, loop.trainer.limit_train_batches
    epoch, done = loop.epoch_progress.current.processed, 0
    if loop.restarting and progress.current.processed:
        epoch, done = loop.epoch_progress.current.started - 1, progress.current.processed
    # After a stop at max_steps, the Trainer counts the rest of that epoch as another. So count the batches.
    length = min(batches, limit) if isinstance(limit, int) else int(batches * limit)
    before = progress.total.processed - done
    if length and not before % length:
        epoch = before // length
    if not (done and progress.is_last_batch):
        return epoch, done
    # Saved within its last batch, the epoch is followed by the next. Saved later, it is asked for one batch too many.
    return (epoch + 1, 0) if progress.current.completed < done else (epoch, None)
