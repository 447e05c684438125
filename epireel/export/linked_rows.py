"""What a link stands for: the values and pictures that a full export would hold, read from the store."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from epireel.common.text import as_lines, counted
from epireel.export.counters import counters_of, task_annotations
from epireel.export.features import Camera, Declared, Form
from epireel.export.images import StreamImages
from epireel.export.link import LINK_FILE, command_for, linked_store, read_link
from epireel.export.times import times_of
from epireel.readers import recycling
from epireel.readers.cache import Cache
from epireel.readers.cursor import Cursor
from epireel.readers.episode import Episode
from epireel.schema.errors import StoreError
from epireel.schema.spans import Array
from epireel.schema.video.pixels import millimetres

_CACHE_BYTES = 256 << 20
_NUMBERS = {"float": np.float32, "int": np.int64, "uint": np.int64, "bool": np.bool_}
"""LeRobot makes its tensors from Python's numbers, so each kind has one width."""


class LinkedRows:
    """Episodes are the dataset's, and rows count from their start."""

    def __init__(self, root: Path, features: Mapping[str, Declared], lengths: list[int]) -> None:
        """`features` and `lengths` are as the rest of meta/ gives them."""
        self.link, self._features, self._root = read_link(root), features, root
        self.store = linked_store(self.link, root)
        numbers = {name: number for number, name in enumerate(self.store.catalog["id"].to_pylist())}
        self.numbers = [numbers[episode.id] for episode in self.link.episodes for _ in episode.segments]
        """Each episode's number in the store."""
        self._segments = [segment for episode in self.link.episodes for segment in episode.segments]
        if [segment.stop - segment.start for segment in self._segments] != lengths:
            raise StoreError(f"{root / LINK_FILE} does not fit the list of episodes beside it. Make the link anew.")
        self.bounds = np.cumsum([0, *lengths])
        self._cache = Cache(_CACHE_BYTES)

    def included(self, episodes: Sequence[int]) -> tuple[list[int], str | None]:
        """These less the ones that were excluded after the link was made, and a warning if there are such."""
        is_excluded = self.store.catalog["excluded"].to_numpy()
        kept = [episode for episode in episodes if not is_excluded[self.numbers[episode]]]
        if len(kept) == len(episodes):
            return kept, None
        anew = command_for(self.link, self._root, self.store.storage.name)
        if not kept:
            cause = (
                f"Every episode that was asked of the link {self._root} has been excluded since it was made. Take some "
                "back with `epireel label --include`, or make the link anew:"
            )
            raise StoreError(as_lines([cause, f"  {anew}"]))
        count = len({self.numbers[episode] for episode in episodes} - {self.numbers[episode] for episode in kept})
        return kept, (
            f"The link {self._root} leaves out {counted(count, 'episode')} of the store, excluded since it was made. "
            f"Its statistics still count them, until you make it anew: {anew}"
        )

    def values(self, episode: int) -> dict[str, Array]:
        """All but the pictures. What is not numbers is in an array of objects. Not to be changed."""
        return self._cache.get(
            episode, lambda: self._values(episode), lambda values: sum(each.nbytes + 200 for each in values.values())
        )

    def _values(self, episode: int) -> dict[str, Array]:
        data, segment = self._data(episode), self._segments[episode]
        rows, values = slice(segment.start, segment.stop), {}
        for key, (name, shape) in self.link.columns.items():
            if shape is None:
                values[key] = np.fromiter(data.table[name][rows].to_pylist(), object)
            else:
                values[key] = data.column(name)[rows].reshape(segment.stop - segment.start, *shape)
        tasks = np.repeat(*np.array(segment.tasks).T)
        times = times_of(data, segment.start, segment.stop, self.link.clock)
        values |= dict.fromkeys(task_annotations(data, values), tasks)
        values |= {key: each.numbers(data, segment.start, segment.stop) for key, each in self.link.derived.items()}
        values |= self.link.subtasks.objects(data, segment.start, times.seconds)
        values |= counters_of(data, segment.start, times, tasks, episode, int(self.bounds[episode]))
        return {key: _as_declared(column, self._features[key]) for key, column in values.items()}

    def pixels(self, episode: int, key: str, requests: list[list[int]]) -> list[Array]:
        """An array of pictures for each request. Requests in the order of their rows share their decoding."""
        data, name, start = self._data(episode), self.link.cameras[key][0], self._segments[episode].start
        shape, dtype = data.key_info[name].shape, data.key_info[name].dtype
        pictures = [recycling.for_samples.empty((len(rows), *shape), dtype) for rows in requests]
        with closing(Cursor(data, name, [[start + row for row in rows] for rows in requests])) as cursor:
            for out in pictures:
                cursor.fill(out)
        return pictures

    def depth_codes(self, episode: int, key: str, rows: list[int]) -> Array:
        """Of depth video, which LeRobot turns into metres without rounding to millimetres."""
        data, name, start = self._data(episode), self.link.cameras[key][0], self._segments[episode].start
        coding, wanted = msgspec.structs.replace(data.index(name, 0).coding, depth_table=b""), sorted(set(rows))
        with closing(Cursor(data, name, [[start + row for row in wanted]])) as cursor:
            codes = {row: millimetres(cursor.picture(start + row), coding).copy() for row in wanted}
        return np.stack([codes[row] for row in rows])

    def image_files(self, episode: int, key: str, rows: list[int]) -> list[bytes]:
        """Of an image feature. Empty where the store has only its pixels."""
        data, (name, form), start = self._data(episode), self.link.cameras[key], self._segments[episode].start

        def opened() -> StreamImages:
            return StreamImages(data, Camera(name, data.key_info[name], {}, form))

        if form is Form.ORIGINAL_IMAGES:  # they lie in one file, which is read whole
            images = self._cache.get((data.id, key), opened, lambda each: int(each.originals.nbytes))
        else:
            images = opened()
        return [file for row in rows for file in images.copied(start + row, start + row + 1)]

    def _data(self, episode: int) -> Episode:
        return self.store.episode(self.numbers[episode])


def _as_declared(column: Array, declared: Declared) -> Array:
    kind: Any = _NUMBERS.get(str(declared.get("dtype")).rstrip("0123456789"))
    if kind is None or column.dtype == object:
        return column
    has_gaps = column.dtype.kind == "f" and np.isnan(column).any()
    return column.astype(np.float32 if has_gaps else kind)
