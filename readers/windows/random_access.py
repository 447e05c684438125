"""Windows at any places. Those of one episode share their reads and decodes."""

from itertools import groupby
from typing import Any

import numpy as np

from epireel.common import threads
from epireel.readers import decoders
from epireel.readers.windows.samples import SampleReader, empty_pictures
from epireel.readers.windows.window_set import Windows


def read_windows(windows: Windows, numbers: list[int]) -> tuple[list[Any], int]:
    """The samples, and the longest detour among them."""
    episodes, starts, edges = windows.index.locate(np.array(sorted(numbers), np.int64))
    parts, first = [], 0
    for _, group in groupby(episodes.tolist()):
        parts.append(slice(first, first := first + len(list(group))))
    is_remote, pictures = windows.store.is_remote, empty_pictures(windows.spec, len(numbers))
    fetches_at_once = is_remote and len(parts) > 1

    def opened(part: slice) -> SampleReader:
        reader = SampleReader(windows.store.episode(episodes.item(part.start)), windows.spec, starts[part], edges[part])
        for cursor in reader.cursors.values():
            if fetches_at_once:
                cursor.fetch_start()
            elif not is_remote:
                cursor.find_start()
        return reader

    # All is planned before anything is decoded, since Python is slow just after a decoder has had the CPU's cache.
    readers = list(threads.fetching.map(opened, parts) if fetches_at_once else map(opened, parts))
    prepared = [
        reader.prepare(part.stop - part.start, {name: whole[part] for name, whole in pictures.items()})
        for reader, part in zip(readers, parts, strict=True)
    ]
    decoders.run_all([task for _, tasks in prepared for task in tasks])
    places = sorted(range(len(numbers)), key=numbers.__getitem__)
    by_place = dict(zip(places, (sample for samples, _ in prepared for sample in samples), strict=True))
    detour = max((reader.detour for reader in readers), default=0)
    return [windows.transformed(by_place[place]) for place in range(len(numbers))], detour
