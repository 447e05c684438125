"""Pictures that wait in the mixing buffer, as small as they can be, and the samples that they become."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ...schema.record import Key
from ...schema.spans import Array
from ...schema.video.decoder import Picture
from ...schema.video.index import Coding
from ...schema.video.planes import Planes, fits_planes
from .. import decoders, recycling
from ..cursor import Cursor
from ..windows.outputs import Output
from ..windows.spec import WindowSpec
from ..windows.values import Sample

_SLAB_BYTES = 16 << 20
_MOST_CONVERSIONS = 2

Kept = Array | tuple[Planes, Coding]
"""Finished pixels, or planes that become them on the way out. Windows that share a row share this."""


def waits_as_planes(spec: WindowSpec, output: Output, stream: Key) -> bool:
    """Planes are converted for each window that shows them, so rows that many windows share wait as RGB."""
    return (
        stream.shape == output.key.shape
        and stream.kind != "depth"
        and fits_planes(stream.pixel_format, *stream.shape[:2])
        and len(spec.rows_of(output)) <= _MOST_CONVERSIONS * spec.step
    )


class Keeper:
    """The memory of one pass."""

    def __init__(self, spec: WindowSpec) -> None:
        self._spec, self._memory = spec, recycling.Recycler(slab_bytes=_SLAB_BYTES)

    def decode(self, cursor: Cursor, output: Output, stream: Key, windows: int) -> list[list[Kept]]:
        """The rows of the cursor's next windows."""
        as_planes = waits_as_planes(self._spec, output, stream)

        def keep(picture: Picture, coding: Coding) -> Kept:
            if as_planes and (planes := Planes.of(picture, self._memory.empty)):
                return planes, coding
            pixels = self._memory.empty(output.key.shape, output.key.dtype)
            decoders.convert(picture, coding, pixels, self._spec.fast_color)
            return pixels

        return [cursor.keep(keep) for _ in range(windows)]


def fill_pictures(sample: Sample, pictures: Mapping[str, Array]) -> Sample:
    """`sample` has what was kept in the place of each picture, or None where its episode lacks the stream."""
    for name, out in pictures.items():
        if sample[name] is None:
            out[...] = 0
            continue
        for kept, pixels in zip(sample[name], out, strict=True):
            if isinstance(kept, tuple):
                decoders.convert(kept[0].frame(), kept[1], pixels)
            else:
                pixels[...] = kept
    return {**sample, **pictures}


def stacked(values: Sequence[Any]) -> Any:
    """As torch's default collation, but in NumPy."""
    if isinstance(values[0], Mapping):
        return {name: stacked([value[name] for value in values]) for name in values[0]}
    if isinstance(values[0], tuple | list):
        return [stacked(part) for part in zip(*values, strict=True)]
    return list(values) if isinstance(values[0], str | bytes) else np.stack(values)
