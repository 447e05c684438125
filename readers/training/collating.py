"""Making a batch. Pictures go from the buffer straight into the batch's arrays, and the other values are stacked."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor
from functools import partial
from typing import Any

import numpy as np

from epireel.readers.training.buffer import PendingWindow
from epireel.readers.windows.samples import Sample
from epireel.readers.windows.spec import WindowSpec
from epireel.schema.spans import Array

_Places = dict[str, Array]
"""One window's part of each array of pictures."""


class Batch:
    """It is filled on the pool's threads. Ask for `samples` or for `stacked`, once."""

    def __init__(
        self,
        spec: WindowSpec,
        pending: Sequence[PendingWindow | None],
        pictures: dict[str, Array],
        transform: Callable[[Sample], Any],
        pool: Executor,
        threads: int,
    ) -> None:
        """Another process fills the places of the windows that are None."""
        self.size, self._pictures = len(pending), pictures
        self._places = [{name: whole[n] for name, whole in pictures.items()} for n in range(self.size)]
        own = [(window, places) for window, places in zip(pending, self._places, strict=True) if window]
        share, finish = -(-len(own) // max(threads, 1)) or 1, partial(_finished, spec, transform)
        self._shares = [pool.submit(finish, own[n : n + share]) for n in range(0, len(own), share)]

    def samples(self) -> list[Any]:
        shares, self._shares = self._shares, []
        return [sample for share in shares for sample in share.result()]

    def stacked(self) -> Any:
        stacked = self._stack(self.samples())
        self._pictures, self._places = {}, []  # only the loop may keep the batch's memory
        return stacked

    def _stack(self, values: Sequence[Any]) -> Any:
        """As torch's default collation, but in NumPy. Pictures that a transform has left in place are not copied."""
        if isinstance(values[0], Mapping):
            return {name: self._stack([value[name] for value in values]) for name in values[0]}
        if isinstance(values[0], tuple | list):
            return [self._stack(part) for part in zip(*values, strict=True)]
        if isinstance(values[0], str | bytes):
            return list(values)
        for name in self._pictures:
            if all(value is places[name] for value, places in zip(values, self._places, strict=True)):
                return self._pictures.pop(name)
        return np.stack(values)


def _finished(
    spec: WindowSpec, transform: Callable[[Sample], Any], pending: list[tuple[PendingWindow, _Places]]
) -> list[Any]:
    return [transform(window.sample(spec, places)) for window, places in pending]
