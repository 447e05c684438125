"""Windows over a store: a map-style dataset."""

import operator
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from epireel.common.text import as_lines, counted
from epireel.readers.training.ranks import ANY_RANK, ANY_WORLD_SIZE
from epireel.readers.windows.index import build_index, surveyed
from epireel.readers.windows.outputs import ALWAYS
from epireel.readers.windows.spec import WindowSpec
from epireel.schema.errors import OutOfRangeError, UsageError
from epireel.schema.spans import Array

if TYPE_CHECKING:
    from epireel.readers.store import Store
    from epireel.readers.training.shuffled import Shuffled
    from epireel.readers.windows.samples import SampleReader

_WINDOWS_A_PASS = 1024
_LONG_DETOUR = 32


class Windows:
    """A map-style dataset of windows. Get one from `Store.windows`.

        sample = windows[0]

    Each item maps its keys to arrays with a leading time axis, and has `episode` and `frame_start`. Iterating goes in
    order, and decodes each frame once. It pickles, and is safe across threads and fork. A number that is not there
    raises UsageError, which is then an IndexError too, and a damaged file raises StoreError.
    """

    def __init__(self, store: "Store", spec: WindowSpec, valid_actions: bool, where: Any = None) -> None:
        self.store, index = store, build_index(store.catalog, spec, store.part, valid_actions)
        self.spec, self.index = surveyed(store, spec, index, valid_actions, where)
        self._previous: int | None = None
        self._has_warned = False

    def __len__(self) -> int:
        return len(self.index)

    def keys(self) -> list[str]:
        """The names in every item, masks included.

        names = windows.keys()
        """
        return [name for output in self.spec.outputs for name in (output.name, *output.masks.values())] + list(ALWAYS)

    def __getitem__(self, number: int) -> dict[str, Any]:
        sample: dict[str, Any] = self._read([number])[0]
        return sample

    def __getitems__(self, numbers: Sequence[int]) -> list[dict[str, Any]]:
        """A DataLoader asks for a whole batch through this, so that its windows share reads and decodes."""
        return self._read(numbers)

    def _read(self, numbers: Sequence[int]) -> list[Any]:
        from epireel.readers.windows.samples import read_windows

        numbers = [self.checked(number) for number in numbers]
        samples, detour = read_windows(self, numbers)
        for number in numbers:
            if detour > _LONG_DETOUR and self._previous not in (None, number - 1) and not self._has_warned:
                self._has_warned = True
                warnings.warn(
                    f"Random access to long GOPs is slow: a window took {detour} extra decodes. For training, "
                    "use windows.shuffled(), or convert with --profile seek.",
                    stacklevel=3,
                )
            self._previous = number
        return samples

    def __iter__(self) -> Iterator[dict[str, Any]]:
        """In order, decoding a frame once however many windows share it."""
        for number in range(len(self.store)):
            yield from self.in_order(self.numbers_of(number))

    def shuffled(
        self,
        seed: int = 0,
        *,
        memory: int = 2 << 30,
        rank: int = ANY_RANK,
        world_size: int = ANY_WORLD_SIZE,
        batch_size: int | None = None,
        weights: Mapping[Any, float] | Literal["equal"] | None = None,
        by: str = "source",
        batched: bool = False,
        threads: int | None = None,
    ) -> "Shuffled":
        """Every window once an epoch, mixed in blocks at near the speed of reading in order.

            loader = DataLoader(windows.shuffled(seed=0, batch_size=64), batch_size=64, num_workers=4)

        Under DDP, Accelerate and Lightning, each rank gets its own share.

        Args:
            seed: with the epoch, it decides the order. It must be the same on every rank.
            memory: bytes for this rank, its DataLoader workers together. More mixes better.
            rank: this process's number, from 0. If not given, it is that in torch's process group.
            world_size: how many processes share the windows. Each gets as many. If neither this nor `rank` is given,
                it is the size of the process group.
            batch_size: the DataLoader's. Workers then get whole batches, which resuming with several workers needs.
            weights: for each value of `by`, its share of an epoch, with None for null; or "equal". Windows are then
                repeated or left out to meet it.
            by: the catalog column that `weights` goes by.
            batched: give whole batches of `batch_size`, as NumPy arrays, for `DataLoader(shuffled, batch_size=None)`.
                It is the fastest way, and mixes best. Its order is another.
            threads: how many decode ahead of the loop. By default one for each core, up to 8, and none in a DataLoader
                worker. It changes neither order nor pixels.

        Returns:
            A Shuffled, which is an iterable dataset.

        Raises:
            UsageError: an argument is wrong, or `memory` is too little for these windows.
        """
        from epireel.integrations.trainers import KnownTrainers
        from epireel.readers.training.blocks import Shares
        from epireel.readers.training.epochs import Epochs
        from epireel.readers.training.shuffled import Shuffled

        if weights is None and by != "source":
            raise UsageError(f'by={by!r} needs weights. For equal shares, give weights="equal".')
        shares = None if weights is None else Shares.checked(self, weights, by)
        epochs = Epochs(len(self), rank, world_size, batch_size, batched, KnownTrainers())
        return Shuffled(self, seed, memory, threads, shares, epochs)

    def sample_weights(self, weights: Mapping[Any, float] | Literal["equal"], by: str = "source") -> Array:
        """A weight for each window that gives each source, or each value of another column, its share.

            sampler = WeightedRandomSampler(windows.sample_weights({"lab": 3, "lerobot": 1}), len(windows))

        Args:
            weights: for every value of `by` that has windows, its share, with None for null; or "equal".
            by: a catalog column.

        Returns:
            An array of one number a window, which sum to 1.

        Raises:
            UsageError: there is no such column, `weights` does not name those values, or one is negative.
        """
        from epireel.readers.training.blocks import Shares

        return Shares.checked(self, weights, by).per_window()

    def show(self, number: int) -> Any:
        """A strip of a window's frames for a notebook, with depth in colour.

            windows.show(0)

        Args:
            number: which window.

        Returns:
            Something that a notebook displays.

        Raises:
            UsageError: there is no such window, or the windows hold no pictures.
        """
        from epireel.pages.notebook import show_window

        return show_window(self, number)

    def __repr__(self) -> str:
        spec, counts = self.spec, np.diff(self.episode_bounds())
        lines = [
            f"<Windows: {len(self):,} of {counted(spec.length, 'row')} (stride {spec.stride}, step {spec.step}, "
            f"{spec.mode} mode) from {counted(int((counts > 0).sum()), 'episode')}>",
            f"  keys: {', '.join(self.keys())}",
        ]
        if spec.left_out:
            lines.append(f"  left out, since the episodes do not share them: {', '.join(spec.left_out)}")
        if len(barren := np.flatnonzero(counts == 0)):
            example = self.store.catalog["id"][int(barren[0])].as_py()
            lines.append(f"  no window fits in {counted(len(barren), 'episode')}, such as {example}")
        return as_lines(lines)

    def _repr_html_(self) -> str:
        from epireel.pages import notebook

        return notebook.windows_html(self)

    def __dir__(self) -> list[str]:
        """The members that the manual shows. The others serve epireel's own tools, and may change."""
        return ["keys", "sample_weights", "show", "shuffled"]

    def checked(self, number: int) -> int:
        if not hasattr(number, "__index__") or not -len(self) <= operator.index(number) < len(self):
            raise OutOfRangeError(f"There is no window {number!r}: give a whole number below {len(self)}.")
        return operator.index(number) % len(self)

    def episode_bounds(self) -> Array:
        return self.index.episode_bounds(len(self.store))

    def numbers_of(self, episode: int) -> Array:
        first, stop = self.index.before[self.index.episodes.searchsorted([episode, episode + 1])]
        return np.arange(first, stop)

    def reader(self, numbers: Array, is_long: bool = False) -> "SampleReader":
        """For windows of one episode."""
        from epireel.readers.windows.samples import SampleReader

        episodes, starts, edges = self.index.locate(numbers)
        return SampleReader(self.store.episode(int(episodes[0])), self.spec, starts, edges, is_long)

    def transformed(self, sample: dict[str, Any]) -> Any:
        return sample if self.spec.transform is None else self.spec.transform(sample)

    def in_order(self, numbers: Array) -> Iterator[dict[str, Any]]:
        for first in range(0, len(numbers), _WINDOWS_A_PASS):
            part = numbers[first : first + _WINDOWS_A_PASS]
            with closing(self.reader(part, is_long=True)) as reader:
                for _ in part:
                    yield self.transformed(reader.take(1)[0])
