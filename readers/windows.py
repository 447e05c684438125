"""Windows over a selection: a map-style dataset."""

import operator
import warnings
from collections.abc import Iterator, Mapping
from contextlib import closing
from typing import TYPE_CHECKING, Any

import numpy as np

from ..schema.errors import OutOfRangeError
from ..schema.spans import Array
from ..schema.text import counted, printable
from .outputs import ALWAYS
from .window_index import build_index
from .window_spec import WindowSpec

if TYPE_CHECKING:
    from .samples import SampleReader
    from .store import Store
    from .training.shuffled import Shuffled

_LONG_DETOUR = 32
_WINDOWS_A_PASS = 1024


class Windows:
    """Each item maps its keys to arrays with a leading time axis, and has `episode` and `frame_start`."""

    def __init__(self, store: "Store", spec: WindowSpec, valid_actions: bool) -> None:
        self._store, self._spec = store, spec
        self._index = build_index(store.catalog, spec, store._part, valid_actions)
        self._previous: int | None = None
        self._has_warned = False

    def __len__(self) -> int:
        return len(self._index)

    def keys(self) -> list[str]:
        """The names in every item."""
        return [name for output in self._spec.outputs for name in (output.name, *output.masks.values())] + list(ALWAYS)

    def __getitem__(self, number: int) -> dict[str, Any]:
        if not hasattr(number, "__index__") or not -len(self) <= operator.index(number) < len(self):
            raise OutOfRangeError(f"There is no window {number!r}: give a whole number below {len(self)}.")
        number = operator.index(number) % len(self)
        with closing(self._reader(np.array([number]))) as reader:
            (sample,) = reader.take(1)
        if reader.detour > _LONG_DETOUR and self._previous not in (None, number - 1) and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"Random access to long GOPs is slow: this window took {reader.detour} extra decodes. For training, "
                "use windows.shuffled(), or convert with --profile seek.",
                stacklevel=2,
            )
        self._previous = number
        return sample

    def __iter__(self) -> Iterator[dict[str, Any]]:
        """In order, decoding a frame once however many windows share it."""
        for number in range(len(self._store)):
            yield from self._in_order(self._numbers_of(number))

    def shuffled(
        self,
        seed: int = 0,
        *,
        memory: int = 2 << 30,
        rank: int = 0,
        world_size: int = 1,
        batch_size: int | None = None,
        weights: Mapping[str, float] | None = None,
    ) -> "Shuffled":
        """Every window once an epoch, mixed at near the speed of reading in order: an iterable dataset.

        memory: bytes for this rank, its DataLoader workers together.
        batch_size: the DataLoader's. Workers then get whole batches, which resuming with several workers needs.
        weights: each source's share of an epoch. Windows are then repeated or left out to meet it.
        """
        from .training.shuffled import Shuffled

        return Shuffled(self, seed, memory, rank, world_size, batch_size, weights)

    def sample_weights(self, weights: Mapping[str, float]) -> Array:
        """A weight for each window that gives each source its share, for torch's WeightedRandomSampler."""
        from .training.weights import sample_weights

        return sample_weights(self, weights)

    def show(self, number: int) -> Any:
        """A strip of the window's frames for a notebook, with depth in colour."""
        from .display.strip import show_window

        return show_window(self, number)

    def _episode_bounds(self) -> Array:
        return self._index.episode_bounds(len(self._store))

    def _numbers_of(self, episode: int) -> Array:
        first, stop = self._index.before[self._index.episodes.searchsorted([episode, episode + 1])]
        return np.arange(first, stop)

    def _reader(self, numbers: Array, is_long: bool = False) -> "SampleReader":
        """For windows of one episode."""
        from .samples import SampleReader  # selecting and counting never load the decoders

        episodes, starts, edges = self._index.locate(numbers)
        return SampleReader(self._store._episode(int(episodes[0])), self._spec, starts, edges, is_long)

    def _in_order(self, numbers: Array) -> Iterator[dict[str, Any]]:
        for first in range(0, len(numbers), _WINDOWS_A_PASS):
            part = numbers[first : first + _WINDOWS_A_PASS]
            with closing(self._reader(part, is_long=True)) as reader:
                for _ in part:
                    yield reader.take(1)[0]

    def __repr__(self) -> str:
        spec, counts = self._spec, np.diff(self._episode_bounds())
        lines = [
            f"<Windows: {len(self):,} of {counted(spec.length, 'row')} (stride {spec.stride}, step {spec.step}, "
            f"{spec.mode} mode) from {counted(int((counts > 0).sum()), 'episode')}>",
            f"  keys: {', '.join(self.keys())}",
        ]
        if spec.left_out:
            lines.append(f"  left out, since the episodes do not share them: {', '.join(spec.left_out)}")
        if len(barren := np.flatnonzero(counts == 0)):
            example = self._store.catalog["id"][int(barren[0])].as_py()
            lines.append(f"  no window fits in {counted(len(barren), 'episode')}, such as {example}")
        return "\n".join(map(printable, lines))

    def _repr_html_(self) -> str:
        from .display import summaries

        return summaries.windows_html(self)
