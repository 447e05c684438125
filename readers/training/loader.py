"""The DataLoader of `Windows.loader`. It is the only reader that imports torch, and it knows no trainer.

Iterating over it gives this rank's batches. Accelerate makes a loader of its own from `dataset` and `batch_sampler`,
which have those of all ranks, and shares them out. Lightning leaves a loader alone if its sampler is a
DistributedSampler, names each epoch to that, and saves and loads `state_dict`.
"""

from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch.utils.data import DataLoader, DistributedSampler, default_convert

from epireel.readers.training.batches import Batches, Waiting
from epireel.readers.training.block_shuffle import State
from epireel.schema.errors import UsageError


class _InOrder(DistributedSampler):  # type: ignore[misc]
    def __init__(self, batches: Batches) -> None:
        super().__init__(range(0), num_replicas=1, rank=0, shuffle=False)
        self._batches = batches

    def __iter__(self) -> Iterator[int]:
        return iter(range(len(self)))

    def __len__(self) -> int:
        return len(self._batches)

    def set_epoch(self, epoch: int) -> None:
        self._batches.set_epoch(epoch)


def _as_tensors(items: list[Any]) -> Any:
    (batch,) = items
    return default_convert(batch)


class Loader(DataLoader):  # type: ignore[misc]
    def __init__(self, dataset: Batches, device: Any = None, **_: Any) -> None:
        """Lightning makes it again for `predict`, with arguments that have no effect here."""
        try:
            self.device = None if device is None else torch.device(device)
        except (RuntimeError, TypeError) as error:
            raise UsageError(f"device={device!r} is not a device: {error}.") from None
        has_gpu = torch.cuda.is_available()
        if self.device and self.device.type == "cuda" and not has_gpu:
            raise UsageError(f"device={device!r} needs a GPU, and torch finds none.")
        self._batches = dataset
        super().__init__(dataset, batch_size=1, sampler=_InOrder(dataset), collate_fn=_as_tensors, pin_memory=has_gpu)

    def __len__(self) -> int:
        return self._batches.count

    def __iter__(self) -> Iterator[Any]:
        """The pass begins only with the first batch, since Lightning names the epoch after it has called this."""
        copier = _Copier(self.device, self.pin_memory)

        def made(epoch: int, number: int) -> Any:
            return copier.sent(default_convert(self._batches.batch(epoch, number)))

        with self._batches.own_pass() as current, ThreadPoolExecutor(1, "epireel-loader") as pool:
            numbers = range(current.first, current.stop)
            coming = [pool.submit(made, current.epoch, number) for number in numbers[:1]]
            for number in numbers:
                with self.waiting.for_a_batch():
                    batch = coming.pop().result()
                coming += [pool.submit(made, current.epoch, number + 1)] if number + 1 in numbers else []
                self._batches.has_given(current, number)
                yield copier.received(batch)

    @property
    def waiting(self) -> Waiting:
        return self._batches.waiting

    def set_epoch(self, epoch: int) -> None:
        self._batches.choose_epoch(epoch)

    def state_dict(self) -> State:
        return self._batches.state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self._batches.load_state_dict(state_dict)


class _Copier:
    """Pins a batch and copies it on a stream of its own, beside the model's work. It is made in the loop's thread."""

    def __init__(self, device: Any, pins: bool) -> None:
        # Another thread would otherwise begin on GPU 0.
        self._gpu = torch.cuda.current_device() if pins else None
        self._device, self._stream = device, None
        if device and device.type == "cuda":
            self._gpu = self._gpu if device.index is None else device.index
            self._device, self._stream = torch.device("cuda", self._gpu), torch.cuda.Stream(self._gpu)

    def sent(self, batch: Any) -> Any:
        if self._gpu is not None:
            torch.cuda.set_device(self._gpu)
            batch = _each_tensor(batch, torch.Tensor.pin_memory)
        if self._stream is None:
            return _each_tensor(batch, lambda tensor: tensor.to(self._device)) if self._device else batch
        with torch.cuda.stream(self._stream):
            batch = _each_tensor(batch, lambda tensor: tensor.to(self._device, non_blocking=True))
        self._stream.synchronize()
        return batch

    def received(self, batch: Any) -> Any:
        """Its memory must not be used again while the loop's stream still reads it."""
        if self._stream is not None:
            _each_tensor(batch, lambda tensor: tensor.record_stream(torch.cuda.current_stream(self._device)))
        return batch


def _each_tensor(value: Any, change: Any) -> Any:
    if isinstance(value, Mapping):
        return {name: _each_tensor(each, change) for name, each in value.items()}
    if isinstance(value, list):
        return [_each_tensor(each, change) for each in value]
    return change(value) if isinstance(value, torch.Tensor) else value
