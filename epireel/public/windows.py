"""Windows over a selection: a map-style dataset."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import closing
from typing import TYPE_CHECKING, Any

import numpy as np

from ..common.text import counted, printable
from ..readers.windows.window_set import WindowSet
from ..schema.spans import Array

if TYPE_CHECKING:
    from ..readers.training.shuffled import Shuffled

_LONG_DETOUR = 32


class Windows:
    """Each item maps its keys to arrays with a leading time axis, and has `episode` and `frame_start`."""

    def __init__(self, windows: WindowSet) -> None:
        self._set = windows
        self._previous: int | None = None
        self._has_warned = False

    def __len__(self) -> int:
        return len(self._set)

    def keys(self) -> list[str]:
        """The names in every item."""
        return self._set.names()

    def __getitem__(self, number: int) -> dict[str, Any]:
        number = self._set.checked(number)
        with closing(self._set.reader(np.array([number]))) as reader:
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
        return iter(self._set)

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
        from ..readers.training.shuffled import Shuffled

        return Shuffled(self._set, seed, memory, rank, world_size, batch_size, weights)

    def sample_weights(self, weights: Mapping[str, float]) -> Array:
        """A weight for each window that gives each source its share, for torch's WeightedRandomSampler."""
        from ..readers.training.weights import sample_weights

        return sample_weights(self._set, weights)

    def show(self, number: int) -> Any:
        """A strip of the window's frames for a notebook, with depth in colour."""
        from ..display.strip import show_window

        return show_window(self._set, number)

    def __repr__(self) -> str:
        spec, counts = self._set.spec, np.diff(self._set.episode_bounds())
        lines = [
            f"<Windows: {len(self):,} of {counted(spec.length, 'row')} (stride {spec.stride}, step {spec.step}, "
            f"{spec.mode} mode) from {counted(int((counts > 0).sum()), 'episode')}>",
            f"  keys: {', '.join(self.keys())}",
        ]
        if spec.left_out:
            lines.append(f"  left out, since the episodes do not share them: {', '.join(spec.left_out)}")
        if len(barren := np.flatnonzero(counts == 0)):
            example = self._set.store.catalog["id"][int(barren[0])].as_py()
            lines.append(f"  no window fits in {counted(len(barren), 'episode')}, such as {example}")
        return "\n".join(map(printable, lines))

    def _repr_html_(self) -> str:
        from ..display import summaries

        return summaries.windows_html(self._set)


def window_set_of(windows: Windows) -> WindowSet:
    return windows._set
