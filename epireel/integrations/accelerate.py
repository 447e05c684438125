"""`shuffled()` under Accelerate.

Left alone, `prepare` has rank 0 decode for everybody and broadcast, which text cannot do, or has every rank decode
everything and keep a part, padded with repeats. A Shuffled shares itself out. So its loader, and no other, is prepared
as that of a single process. Accelerate has no setting for that, hence the wrapper.
"""

import copy
import functools
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from epireel.integrations.callers import caller
from epireel.readers.training.epochs import Chooser, Epochs, Position
from epireel.readers.training.ranks import Place, process_group
from epireel.readers.training.shuffled import Shuffled, epochs_of, gives_text, name_of
from epireel.schema.errors import UsageError

_AS_ONE_PROCESS = {
    "num_processes": 1,
    "process_index": 0,
    "dispatch_batches": False,
    "split_batches": False,
    "torch_device_mesh": None,
}
_DEALERS = (
    *("DataLoaderDispatcher.__iter__", "DataLoaderDispatcher.__len__"),
    *("IterableDatasetShard.__iter__", "IterableDatasetShard.__len__"),
)
_WAY_OUT = (
    "Import accelerate before making the DataLoader, and give it the result of shuffled() itself, without rank or "
    "world_size. In a device mesh, pass those of data parallelism."
)


def wrap_prepare() -> None:
    module: Any = sys.modules.get("accelerate.accelerator")
    original = getattr(module, "prepare_data_loader", None)
    if original and not hasattr(original, "knows_shuffled"):
        wrapper: Any = functools.wraps(original)(functools.partial(_prepare, original))
        wrapper.knows_shuffled = True
        module.prepare_data_loader = wrapper


def _prepare(original: Callable[..., Any], loader: Any, *arguments: Any, **options: Any) -> Any:
    accelerator = caller("accelerate", "Accelerator.prepare_data_loader").get("self")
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
    has_ended = passes.since_chosen > 0 and bool(epochs.prefetching and epochs.prefetching.end_of_dataloader)
    Path(folder, name).write_text(str(passes.position_of(passes.latest).epoch + has_ended))


def _load_epoch(epochs: Epochs, name: str, models: object, folder: str) -> None:
    if (path := Path(folder, name)).exists() and epochs.passes.chosen.chooser != Chooser.SET_EPOCH:
        if not (text := path.read_bytes().strip()).isdigit():
            raise UsageError(f"{path} holds no epoch. Delete it, and call loader.set_epoch(epoch).")
        epochs.move(Position(int(text), 0, Chooser.TRAINER))


def takes_epoch(epochs: Epochs, epoch: int) -> bool:
    loader = caller("accelerate", "DataLoaderShard.set_epoch", "DataLoaderDispatcher.set_epoch").get("self")
    if loader is None or epoch != loader.iteration:
        return False
    if not caller("accelerate", "DataLoaderShard.__iter__", "DataLoaderDispatcher.__iter__"):
        epochs.move(Position(epoch, 0, Chooser.TRAINER))
        return True
    # Each pass begins with a call from Accelerate's own count, which knows of no resume. Ours goes on instead.
    epochs.prefetching = loader
    _check(loader, epochs)
    return True


def deals_out_batches(epochs: Epochs) -> bool:
    """True where the wrapper has not stepped in, as for a dataset of the user's that holds a Shuffled."""
    dealer = caller("accelerate", *_DEALERS).get("self") if "accelerate" in sys.modules else None
    if dealer is None or getattr(dealer, "state", dealer).num_processes == 1:
        return False
    if (epochs.given_world_size or 1) > 1:
        raise UsageError(f"Accelerate would share out this rank's share once more, and lose windows. {_WAY_OUT}")
    return True


def _check(loader: Any, epochs: Epochs) -> None:
    if loader.skip_batches and epochs.passes.chosen.chooser == Chooser.NOBODY and not epochs.passes.latest:
        warnings.warn(
            "Batches are skipped in epoch 0, since no other was named. Call loader.set_epoch(epoch) before "
            "skip_first_batches.",
            stacklevel=2,
        )
    if process_group().world_size == 1 or type(loader).__name__ != "DataLoaderDispatcher":
        return
    if loader.use_stateful_dataloader and hasattr(loader.dataset, "state_dict"):
        raise UsageError(f"Accelerate's state runs ahead of the batches that rank 0 dispatches. {_WAY_OUT}")
    is_collated_plainly = loader.collate_fn is sys.modules["torch.utils.data"].default_collate
    if is_collated_plainly and isinstance(loader.dataset, Shuffled) and gives_text(loader.dataset):
        raise UsageError(f"Accelerate would broadcast rank 0's batches, and cannot send their text. {_WAY_OUT}")
