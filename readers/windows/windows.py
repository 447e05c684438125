"""Windows over a store: a map-style dataset.

A method that needs a tool imports it inside the method, since the tools import this module. Reading is imported late
too, so that counting windows does not load PyAV.
"""

import copy
import importlib.util
import operator
import warnings
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from epireel.common.text import as_repr, counted
from epireel.readers.windows.index import build_index, scan_tables
from epireel.readers.windows.spec import ALWAYS, WindowSpec
from epireel.schema.errors import OutOfRangeError, UsageError, whole_number
from epireel.schema.spans import Array

if TYPE_CHECKING:
    from epireel.readers.episode import Episode
    from epireel.readers.store import Store
    from epireel.readers.training.shuffled import Shuffled
    from epireel.readers.windows.samples import SampleReader

_WINDOWS_A_PASS = 1024
_MANY_EXTRA_DECODES = 32


class Windows:
    """A map-style dataset of windows. Get one from `Store.windows`.

        sample = windows[0]

    Each item maps its keys to arrays with a leading time axis, and has `episode` and `frame_start`. Iterating goes in
    order, and decodes each frame once. Indexing at random is slow with long GOPs, and warns once: use `loader`, or
    `seek_copy`. It can be pickled, and is safe across threads and fork. A number out of range raises
    UsageError, which is then an IndexError too, and a damaged file raises StoreError.
    """

    def __init__(self, store: "Store", spec: WindowSpec, valid_actions: bool, where: Any = None) -> None:
        self.store, index = store, build_index(store.catalog, spec, store.part, valid_actions)
        self.spec, self.index = scan_tables(store, spec, index, valid_actions, where)
        self._previous: int | None = None
        self._has_warned = False
        self._seeds = None if spec.seed is None else [spec.seed]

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

        numbers = [self.checked_number(number) for number in numbers]
        samples, extra_decodes = read_windows(self, numbers)
        is_slow = extra_decodes > _MANY_EXTRA_DECODES
        for number in numbers:
            if is_slow and self._previous not in (None, number - 1) and not self._has_warned:
                self._has_warned = True
                warnings.warn(
                    f"Random access to long GOPs is slow: a window took {extra_decodes} extra decodes. For training, "
                    "use windows.loader() or windows.shuffled(), which are exact. For a uniform shuffle, give "
                    'windows() seek_copy="FOLDER", where it keeps the video encoded again, with some loss.',
                    stacklevel=3,
                )
            self._previous = number
        return samples

    def __iter__(self) -> Iterator[dict[str, Any]]:
        """In order, decoding a frame once however many windows share it."""
        for numbers in map(self.numbers_of, range(len(self.store))):
            for first in range(0, len(numbers), _WINDOWS_A_PASS):
                part = numbers[first : first + _WINDOWS_A_PASS]
                with closing(self.reader(part, is_streaming=True)) as reader:
                    for _ in part:
                        yield self.transformed(reader.take(1)[0])

    def loader(
        self,
        batch_size: int,
        seed: int = 0,
        *,
        device: Any = None,
        memory: int = 2 << 30,
        rank: int | None = None,
        world_size: int | None = None,
        weights: Mapping[Any, float] | Literal["equal"] | None = None,
        by: str = "source",
        threads: int | None = None,
    ) -> Any:
        """A torch DataLoader of whole batches as tensors, in the block shuffle of `shuffled(batched=True)`.

            loader = windows.loader(batch_size=64, seed=0)
            for batch in loader: ...
            print(loader.waiting)

        Give it to `accelerator.prepare` or `trainer.fit` as it is, or iterate over it under DDP. Each pass is the next
        epoch, but a look at the first batch is no pass. It has these members:

        - `set_epoch(epoch)` chooses the order of every pass until the next call. It keeps a loaded state of that epoch.
        - `state_dict()` and `load_state_dict(state)` resume at the next batch. The state is the same on every rank. Its
          `"epoch"` is the one to continue.
        - `waiting.seconds` is how long the loop has waited for batches in this pass, and `waiting.share` that part of
          its time.

        Args:
            batch_size: windows in each of a rank's batches. The last of an epoch may have fewer.
            seed: with the epoch, it decides the order. It must be the same on every rank.
            device: where the next batch is copied while the model works. Leave it out under a trainer, which does
                that. If there is a GPU, batches are in pinned memory.
            memory: bytes for this rank's buffer. More mixes better.
            rank: as in `shuffled`. With tensor parallelism, give the rank of data parallelism.
            world_size: likewise.
            weights: as in `shuffled`.
            by: the catalog column for `weights`.
            threads: how many cores to decode on. By default, this rank's share. On Linux, more than 4 are spread over
                processes, unless the pass is short. A `transform` runs on threads of this process.

        Returns:
            A DataLoader. Its `dataset` has whole batches as items, so its own `batch_size` is 1.

        Raises:
            UsageError: an argument is wrong, torch is not installed, or the ranks have opened different versions.
        """
        if not importlib.util.find_spec("torch"):
            raise UsageError("loader() needs torch: pip install torch. shuffled(batched=True) gives NumPy batches.")
        from epireel.readers.training.batches import Batches
        from epireel.readers.training.block_shuffle import BlockShuffle
        from epireel.readers.training.loader import Loader
        from epireel.readers.training.ranks import Ranks

        shuffle = BlockShuffle(self, seed, memory, weights, by, threads, whole_number("batch_size", batch_size))
        return Loader(Batches(shuffle, Ranks(self.store, len(self), rank, world_size)), device)

    def shuffled(
        self,
        seed: int = 0,
        *,
        memory: int = 2 << 30,
        rank: int | None = None,
        world_size: int | None = None,
        batch_size: int | None = None,
        weights: Mapping[Any, float] | Literal["equal"] | None = None,
        by: str = "source",
        batched: bool = False,
        threads: int | None = None,
    ) -> "Shuffled":
        """Every window once an epoch, mixed in blocks at near the speed of reading in order.

            loader = DataLoader(windows.shuffled(seed=0, batch_size=64), batch_size=64, num_workers=4)

        It cuts episodes into blocks at keyframes, reads many blocks at once, and mixes them through a buffer. The
        pixels are those of indexing. Prefer a uniform shuffle from a `seek` store for runs of under two epochs, for a
        loss that needs independent samples, or when few windows fit in `memory`.

        It is for plain loops and plain DDP, and needs no torch. For a DataLoader, import torch first. Under a trainer,
        use `loader`. To keep the ranks' shares equal, fewer than `world_size` windows are left out, other ones in each
        epoch.

        Args:
            seed: with the epoch, it decides the order. It must be the same on every rank.
            memory: bytes for this rank, its DataLoader workers together. More mixes better. The DataLoader's own
                batches are not counted.
            rank: this process's number, from 0. By default, its rank in torch's default process group, which may
                start after this call. In a device mesh, give the rank and size of data parallelism.
            world_size: how many processes share the windows. By default the size of the process group, or 1 if
                `rank` is given. 1 gives this process every window.
            batch_size: the DataLoader's. Workers then get whole batches, which resuming with several workers needs.
            weights: for each value of `by`, its share of an epoch, with None for null; or "equal". Windows are then
                repeated or left out to meet it, and the epoch keeps its length.
            by: the catalog column for `weights`.
            batched: give whole batches of `batch_size`, as NumPy arrays, for `DataLoader(shuffled, batch_size=None)`.
                It is the fastest way, and mixes best. Its order is different, and a `transform` runs on the threads.
            threads: how many threads decode ahead of the loop. By default this rank's share of the cores, and none in
                a DataLoader worker. With `batched` they are spread over processes, as in `loader`. It changes neither
                order nor pixels.

        Returns:
            A Shuffled, which is an iterable dataset.

        Raises:
            UsageError: an argument is wrong, or `memory` is too small for these windows.
        """
        from epireel.readers.training.block_shuffle import BlockShuffle
        from epireel.readers.training.epochs import Epochs
        from epireel.readers.training.ranks import Ranks
        from epireel.readers.training.shuffled import Shuffled

        epochs = Epochs(Ranks(self.store, len(self), rank, world_size), batch_size)
        if batched and batch_size is None:
            raise UsageError("batched=True needs batch_size.")
        shuffle = BlockShuffle(self, seed, memory, weights, by, threads, epochs.batch_size if batched else None)
        return Shuffled(shuffle, epochs)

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
        from epireel.readers.training.order import Shares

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
        if len(empty := np.flatnonzero(counts == 0)):
            example = self.store.catalog["id"][int(empty[0])].as_py()
            lines.append(f"  no window fits in {counted(len(empty), 'episode')}, such as {example}")
        return as_repr(lines)

    def _repr_html_(self) -> str:
        from epireel.pages import notebook

        return notebook.windows_html(self)

    def __dir__(self) -> list[str]:
        """The members that the manual shows. The others serve epireel's own tools, and may change."""
        return ["keys", "loader", "sample_weights", "show", "shuffled"]

    def checked_number(self, number: int) -> int:
        """A window's number, counted from 0."""
        if not hasattr(number, "__index__") or not -len(self) <= operator.index(number) < len(self):
            raise OutOfRangeError(f"There is no window {number!r}: give a whole number below {len(self)}.")
        return operator.index(number) % len(self)

    def episode_bounds(self) -> Array:
        """Episode e has the windows from [e] up to [e + 1]."""
        return self.index.episode_bounds(len(self.store))

    def numbers_of(self, episode: int) -> Array:
        """The numbers of one episode's windows."""
        first, stop = self.index.before[self.index.episodes.searchsorted([episode, episode + 1])]
        return np.arange(first, stop)

    def streams_read(self) -> Iterator[tuple["Episode", set[str]]]:
        """Each episode that has windows, with the streams that they take pictures from."""
        for episode in map(self.store.episode, np.unique(self.index.episodes).tolist()):
            yield episode, {name for output in self.spec.pictures if (name := output.chosen(episode.key_info))}

    def reader(self, numbers: Array, is_streaming: bool = False) -> "SampleReader":
        """A reader of these windows, which must be of one episode."""
        from epireel.readers.windows.samples import SampleReader

        episodes, starts, edges = self.index.locate(numbers)
        return SampleReader(self.store.episode(int(episodes[0])), self.spec, starts, edges, is_streaming)

    def transformed(self, sample: dict[str, Any]) -> Any:
        """The sample after the user's transform."""
        if self.spec.transform is None:
            return sample
        if not self.spec.takes_rng:
            return self.spec.transform(sample)
        seeds = self._seeds and [*self._seeds, zlib.crc32(sample["episode"].encode()), sample["frame_start"]]
        return self.spec.transform(sample, rng=np.random.default_rng(seeds))

    def in_epoch(self, seed: int, epoch: int) -> "Windows":
        """The same windows, whose transform gets the random numbers of this epoch of a shuffle."""
        seeded = copy.copy(self)
        seeded._seeds = [self.spec.seed or 0, seed, epoch]
        return seeded
