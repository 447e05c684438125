"""A callback that Lightning finds by its entry point, and adds to every Trainer. Without epireel's data it is idle.

Lightning loads no loader's state once `estimated_stepping_batches` has been read, so this loads that of `loader()`.
It also stops a run that would read `shuffled()` from its start again, or give a tensor-parallel group unlike batches.
"""

import importlib
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from epireel.schema.errors import UsageError

_KEY = "epireel_loaders"
# A run that has not imported these has none of their data.
_LOADER, _SHUFFLED = "epireel.readers.training.loader", "epireel.readers.training.shuffled"


def callback(package: str = "lightning.pytorch") -> Any:
    """Lightning has two names, each with a Callback class of its own. Only the one that asks is imported."""

    class EpireelResume(importlib.import_module(package).Callback):  # type: ignore[misc]
        states: list[Any] | None = None
        """Those of the checkpoint that is being resumed."""

        def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
            self.states = None

        def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
            if loaders := _own_loaders(trainer):
                checkpoint[_KEY] = [loader.state_dict() for loader in loaders]

        def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
            self.states = checkpoint.get(_KEY, [])

        def on_train_start(self, trainer: Any, pl_module: Any) -> None:
            _check_ranks(trainer)
            if self.states is not None and trainer.global_step:  # a finder restores its own checkpoint of step 0
                _resume(trainer, self.states)

        def __reduce__(self) -> tuple[Any, ...]:
            return callback, (package,)

    return EpireelResume()


def pytorch_lightning_callback() -> Any:
    return callback("pytorch_lightning")


def _check_ranks(trainer: Any) -> None:
    sizes = {loader.state_dict()["world_size"] for loader in _own_loaders(trainer)}
    sizes |= {sys.modules[_SHUFFLED].world_size_of(each) for each in _shuffled(trainer)}
    replicas = sizes and (trainer.distributed_sampler_kwargs or {}).get("num_replicas")
    if replicas and max(sizes) > replicas and replicas < trainer.world_size:
        raise UsageError(
            f"The windows are shared among {max(sizes)} ranks, and data parallelism has {replicas}, so ranks that need "
            "the same batch would get different ones. In train_dataloader, with place = "
            "self.trainer.distributed_sampler_kwargs, write: "
            'windows.loader(batch_size=..., rank=place["rank"], world_size=place["num_replicas"])'
        )


def _resume(trainer: Any, states: list[Any]) -> None:
    if not all(sys.modules[_SHUFFLED].has_loaded_a_state(each) for each in _shuffled(trainer)):
        raise UsageError(
            "Lightning cannot resume shuffled(), and may repeat windows. Write instead, with a checkpoint from the "
            "end of an epoch: trainer.fit(model, windows.loader(batch_size=...), ckpt_path=...)"
        )
    if trainer.fit_loop.restarting:  # otherwise an epoch begins, and Lightning names it
        for loader, state in zip(_own_loaders(trainer), states, strict=False):
            loader.load_state_dict(state)


def _own_loaders(trainer: Any) -> list[Any]:
    module = sys.modules.get(_LOADER)
    return [each for each in _flattened(trainer.train_dataloader) if isinstance(each, module.Loader)] if module else []


def _shuffled(trainer: Any) -> list[Any]:
    module = sys.modules.get(_SHUFFLED)
    datasets = (getattr(each, "dataset", each) for each in _flattened(trainer.train_dataloader))
    return [each for each in datasets if isinstance(each, module.Shuffled)] if module else []


def _flattened(loaders: Any) -> Iterator[Any]:
    if isinstance(loaders, Mapping | list | tuple):
        for each in loaders.values() if isinstance(loaders, Mapping) else loaders:
            yield from _flattened(each)
    else:
        yield loaders
