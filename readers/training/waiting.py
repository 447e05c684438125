"""Pictures that wait in the mixing buffer, as small as they can be, and the samples that they become."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from epireel.readers import decoders, recycling
from epireel.readers.cursor import Cursor
from epireel.readers.windows.outputs import Output
from epireel.readers.windows.samples import empty_picture
from epireel.readers.windows.spec import WindowSpec
from epireel.readers.windows.values import Sample
from epireel.schema.record import Key
from epireel.schema.spans import Array
from epireel.schema.video.decoder import Picture
from epireel.schema.video.index import Coding
from epireel.schema.video.planes import Planes, fits_planes

_SLAB_BYTES = 16 << 20
_MOST_CONVERSIONS = 2

Kept = Array | tuple[Planes, Coding]
"""Finished pixels, or planes that become them on the way out. Windows that share a row share this."""
Waiting = list[Kept] | Array
"""A window's rows, or the very array that its sample will have."""


def waits_as_planes(spec: WindowSpec, output: Output, stream: Key) -> bool:
    """Planes are converted for each window that shows them, so rows that many windows share wait as RGB."""
    return (
        stream.shape == output.key.shape
        and not stream.is_16_bit
        and fits_planes(stream.pixel_format, *stream.shape[:2])
        and len(spec.rows_of(output)) <= _MOST_CONVERSIONS * spec.step
    )


class Keeper:
    """The memory of one pass."""

    def __init__(self, spec: WindowSpec, is_batched: bool) -> None:
        self._spec, self._is_batched = spec, is_batched
        # A sample that a user keeps must not keep a whole slab.
        self._memory = recycling.Recycler(slab_bytes=_SLAB_BYTES * is_batched)

    def decode(self, cursor: Cursor, output: Output, stream: Key, windows: int) -> list[Waiting]:
        """The rows of the cursor's next windows."""
        shape, fast_color = output.key.shape, self._spec.fast_color

        def finish(picture: Picture, coding: Coding) -> Array:
            decoders.convert(picture, coding, pixels := self._memory.empty(shape, output.key.dtype), fast_color)
            return pixels

        if cursor.is_plain and len(self._spec.rows_of(output)) == 1 and not self._is_batched:
            return [cursor.keep(finish)[0][None] for _ in range(windows)]
        as_planes = waits_as_planes(self._spec, output, stream)

        def keep(picture: Picture, coding: Coding) -> Kept:
            if as_planes and (planes := Planes.of(picture, self._memory.empty)):
                return planes, coding
            return finish(picture, coding)

        return [cursor.keep(keep) for _ in range(windows)]


def with_pictures(sample: Sample, spec: WindowSpec, places: Mapping[str, Array]) -> Sample:
    """`sample` has what waited in the place of each picture, or None where its episode lacks the stream."""
    for output in spec.pictures:
        waiting = sample[output.name]
        if isinstance(waiting, np.ndarray):
            continue
        out = sample[output.name] = places[output.name] if places else empty_picture(spec, output)
        if waiting is None:
            out[...] = 0
        for kept, pixels in zip(waiting or (), out, strict=False):
            if isinstance(kept, tuple):
                decoders.convert(kept[0].frame(), kept[1], pixels)
            else:
                pixels[...] = kept
    return sample


def stacked(values: Sequence[Any]) -> Any:
    """As torch's default collation, but in NumPy."""
    if isinstance(values[0], Mapping):
        return {name: stacked([value[name] for value in values]) for name in values[0]}
    if isinstance(values[0], tuple | list):
        return [stacked(part) for part in zip(*values, strict=True)]
    return list(values) if isinstance(values[0], str | bytes) else np.stack(values)
