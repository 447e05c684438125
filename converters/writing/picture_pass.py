"""One pass over a source's pictures, dealt out to the chunks that show them."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from epireel.converters.formats.pictures import Pictures
from epireel.schema.spans import Array
from epireel.schema.video.decoder import Picture


def pictures_by_part(pictures: Pictures, parts: list[Array]) -> Iterator[tuple[Array, Array, Iterator[Picture]]]:
    """For each part: its rows, its distinct frames and their pictures, which must be used up before the next part."""
    distinct = [np.unique(part) for part in parts]
    all_frames, uses = np.unique(np.concatenate(distinct), return_counts=True)
    shared = Counter(dict(zip(all_frames[uses > 1].tolist(), uses[uses > 1].tolist(), strict=True)))
    decoded = zip(map(int, all_frames), pictures.decode(all_frames), strict=True)
    held: dict[int, Picture] = {}

    def picture(frame: int) -> Picture:
        while frame not in held:
            held.update([next(decoded)])
        if shared[frame] > 1:
            shared[frame] -= 1
            return held[frame]
        return held.pop(frame)

    for part, frames in zip(parts, distinct, strict=True):
        yield part, frames, map(picture, frames.tolist())
