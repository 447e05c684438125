"""The interfaces of the React and PH2D loaders over a store, for code that was written for them.

They give the loaders' results, and also the episodes that the source's index files do not list.
"""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from epireel.readers.episode import Episode
from epireel.readers.store import Store, as_store
from epireel.schema.errors import OutOfRangeError, UsageError
from epireel.schema.spans import Array
from epireel.schema.storage import Location

__all__ = ["ReactVideoDataset", "load_ph2d_dataset"]

_STREAMS = ("view_left", "view_middle", "view_right", "tactile_left", "tactile_right")
_DEPTH = ("depth_left", "depth_middle", "depth_right")
_COLUMNS = (
    *("sensor_left_pose", "sensor_right_pose"),
    *("tactile_left_intensity", "tactile_right_intensity", "tactile_left_mixed", "tactile_right_mixed"),
)


def _of_source(store: Store | Location, source: str) -> Store:
    chosen = as_store(store).select(source=source)
    if not len(chosen):
        raise UsageError(f"The store has no {source} episodes.")
    return chosen.without_excluded("The dataset", stacklevel=3)


class ReactVideoDataset:
    """The React loader's dataset, over a store. An item is a dict with the loader's keys.

        dataset = ReactVideoDataset(epireel.open("store").select(task="motherboard"), window_length=16)

    Args:
        task_root: a store or a selection, of one task folder.
        window_length: rows in a window.
        stride: the distance between those rows.
        window_step: rows from one window's start to the next's. By default, `window_length`.
        mode: "segment" keeps windows within segments. With any other, they use the whole episode.
        streams: the videos to decode.
        skip_bad: leave out windows with a bad row, or only those with one of a list of reasons.
        which_sensors: has no effect, as in the loader.
        load_depth: add the depth streams, where an episode has them.
        tactile_latency: must be the shift that the episodes were stored with, since a store is shifted once. That is
            0 for the published data, and 15 for a copy from before its correction.

    Raises:
        UsageError: there is no React episode, the shift differs, or task folders are mixed.
    """

    def __init__(
        self,
        task_root: Store | Location,
        window_length: int = 16,
        stride: int = 1,
        window_step: int | None = None,
        mode: str = "segment",
        streams: Sequence[str] = _STREAMS,
        skip_bad: bool | Sequence[str] = True,
        which_sensors: str = "any",
        load_depth: bool = False,
        tactile_latency: int = 0,
    ) -> None:
        store = _of_source(task_root, "react")
        self.tactile_latency = int(tactile_latency)
        for episode in store:
            if (shift := episode.metadata["decisions"]["tactile_shift"])["ours"] != self.tactile_latency:
                raise UsageError(
                    f"tactile_latency is {tactile_latency}, but {episode.id} was stored with a shift of "
                    f"{shift['ours']} ({shift['reason']}). A store is shifted once, at conversion. Pass "
                    f"tactile_latency={shift['ours']}, with store.select(date=...) if episodes differ, or convert "
                    "again with --tactile-latency."
                )
        self._names = [_loader_name(episode_id) for episode_id in store.catalog["id"].to_pylist()]
        if len(set(self._names)) < len(self._names):
            raise UsageError("Episodes of several task folders share a name. Choose one: store.select(task=...).")
        optional = ("object_pose", *_DEPTH) if load_depth else ("object_pose",)
        self._optional = [name for name in optional if len(store.select(has=name))]
        self._windows = store.windows(
            window_length,
            stride,
            window_step or None,
            "segment" if mode == "segment" else "window",
            skip_bad,
            [*streams, *_COLUMNS, *self._optional],
            optional=self._optional,
        )
        episodes, starts, _ = self._windows.index.locate(np.arange(len(self._windows)))
        # The loader has no window over the last rows, which a shift leaves without tactile frames, even with bad rows.
        ends = starts + (window_length - 1) * stride + self.tactile_latency
        self._numbers = np.flatnonzero(ends < store.catalog["frames"].to_numpy()[episodes])
        self.index = [(self._names[episodes[number]], int(starts[number])) for number in self._numbers]

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, number: int) -> dict[str, Any]:
        if not -len(self) <= number < len(self):
            raise OutOfRangeError(f"There is no window {number}: there are {len(self)}.")
        sample = self._windows[self._numbers[number]]
        for name in self._optional:
            if not sample.pop(f"{name}_present"):
                del sample[name]
        return sample | {"episode": self.index[number][0], "tactile_latency": self.tactile_latency}


def _loader_name(episode_id: str) -> str:
    return "/".join(episode_id.split("/")[-2:])


@dataclass(frozen=True)
class _Frames:
    episode: Episode
    stream: str

    def __call__(self) -> Array:
        if self.episode["bad"].any():
            rows = np.flatnonzero(self.episode["bad"]).tolist()
            warnings.warn(f"{self.episode.id!r} has bad rows, which may repeat a neighbour: {rows[:20]}", stacklevel=2)
        return np.asarray(self.episode[self.stream])


def load_ph2d_dataset(dataset_path: Store | Location) -> dict[str, list[dict[str, Any]]]:
    """The PH2D loader's result, over a store.

        frames = load_ph2d_dataset("store")["001-grasp"][0]["frames"]()

    Args:
        dataset_path: a store or a selection.

    Returns:
        By folder, one trajectory for each camera of each episode, right then left. Its `frames()` decodes it.
        A broken JPEG gives a warning, and its row repeats the nearest good frame.

    Raises:
        UsageError: there is no PH2D episode.
    """
    store = _of_source(dataset_path, "ph2d")
    folders: dict[str, list[dict[str, Any]]] = {}
    for episode, row in zip(store, store.catalog.to_pylist(), strict=True):
        succeeded = row["outcome"] == "success"
        folders.setdefault(episode.id.split("/")[-2], []).extend(
            {
                "id": f"{episode.id}/{stream}",
                "task": row["task"],
                "frames": _Frames(episode, stream),
                "is_robot": row["is_robot"],
                "quality_label": "successful" if succeeded else row["outcome"],
                "partial_success": int(succeeded),
                "data_source": "ph2d",
            }
            for stream in ("image_right", "image_left")
            if stream in episode
        )
    return folders
