"""A link: the meta/ of a version 3.0 dataset, with the places of its rows in the store."""

import os
from collections.abc import Sequence
from contextlib import ExitStack
from itertools import groupby
from pathlib import Path
from typing import Any

import msgspec

from epireel.export.features import Camera, Form
from epireel.export.layout import Exported
from epireel.export.layout_v3 import Version3
from epireel.export.link import LINK_FILE, STORAGE_FORMAT, Link, LinkedEpisode, Segment, seen_of
from epireel.export.pictures import Images, Video, VideoFormat
from epireel.export.plan import Plan
from epireel.export.statistics import Figures, add_picture, new_histograms
from epireel.export.tasks import Tasks
from epireel.readers.episode import Episode
from epireel.readers.store import Store
from epireel.readers.stream import each_frame

_ROWS_A_SAMPLE = 30


class LinkLayout(Version3):
    def __init__(
        self,
        root: Path,
        plan: Plan,
        cleanup: ExitStack,
        store: Store,
        out: Path,
        selection: Sequence[str],
        excluded: list[str],
    ) -> None:
        """`out` is where the link will lie once it is whole."""
        super().__init__(root, plan, cleanup)
        self._store, self._out, self._selection, self._excluded = store, out, selection, excluded
        # Those with no usable row are listed too, since a label can give them some.
        self._episodes = {data.id: LinkedEpisode(data.id, seen_of(data.row), []) for data in store}

    def keep(self, episode: Exported) -> dict[str, Any]:
        tasks = [(index, len(list(run))) for index, run in groupby(episode.values["task_index"].to_pylist())]
        self._episodes[episode.data.id].segments.append(Segment(episode.start, episode.stop, tasks))
        return {}

    def finish(self, info: dict[str, Any], figures: dict[str, Figures], tasks: Tasks) -> None:
        super().finish(info | {"storage_format": STORAGE_FORMAT}, figures, tasks)
        storage, features = self._store.storage, self.plan.features
        link = Link(
            storage.name,
            None if storage.remote else os.path.relpath(os.path.realpath(storage.name), self._out.resolve()),
            list(self._selection),
            self.plan.clock,
            {key: (column.name, column.shape) for key, column in features.columns.items()},
            {key: (camera.name, camera.form) for key, camera in features.cameras.items()},
            list(self._episodes.values()),
            self._excluded,
            features.derived,
            features.subtasks,
            self.plan.split,
        )
        self.write_json(**{Path(LINK_FILE).stem: msgspec.to_builtins(link)})


def sampled(data: Episode, camera: Camera, start: int, stop: int) -> Video | Images:
    """Nothing is written, and the statistics come from evenly spaced rows."""
    count, histograms = -(-(stop - start) // _ROWS_A_SAMPLE), new_histograms(camera)
    rows = [start + (2 * number + 1) * (stop - start) // (2 * count) for number in range(count)]
    for pixels in each_frame(data, camera.name, rows):
        add_picture(histograms, pixels)
    if camera.form is not Form.VIDEO:
        return Images(histograms, None, are_copied=True)
    coding, is_original = data.index(camera.name, 0).coding, not data.record.streams[camera.name].lossy
    return Video(histograms, VideoFormat(coding.codec, coding.pixel_format, is_original))
