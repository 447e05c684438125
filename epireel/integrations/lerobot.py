"""Lets LeRobot 0.7 read a store, through a link. You only need to import this module.

    epireel export store --lerobot view --link
    lerobot-train --dataset.root=view --dataset.discover_packages_path=epireel.integrations.lerobot ...

`lerobot-train` needs that flag on every run, also when it resumes. Your own program needs the import. Otherwise
LeRobot says `Unknown storage_format 'epireel'`.

LeRobot's streaming mode, `hf_dataset`, scores, editing tools and `push_to_hub` work only with its own files. Use a full
export for those.

The names in this module are for LeRobot, and not for users.
"""

import operator
import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from epireel.common.text import printable
from epireel.export.cameras import Form
from epireel.export.link import STORAGE_FORMAT, LinkedRows, long_gop_warning
from epireel.readers import cursor
from epireel.schema.errors import OutOfRangeError, UnknownKeyError, suggest
from epireel.schema.spans import Array

try:
    import datasets
    import torch
    from lerobot.datasets import feature_utils, io_utils, storage, utils, video_utils
    from lerobot.datasets.dataset_reader import BaseDatasetReader
except ImportError as error:
    raise ImportError(
        f"A link needs LeRobot 0.7 in this environment ({error}): pip install 'lerobot[dataset]>=0.7.1'. For an older "
        "LeRobot, export without --link."
    ) from error

__all__: list[str] = []
__path__: list[str] = []  # lerobot-train lists the submodules of what it discovers

Item = dict[str, Any]

_warned = set[str]()
"""lerobot-train opens a dataset up to three times, and Python's own filter lets each warning through."""


def _warn_once(warning: str, subject: str | None = None) -> None:
    if (subject := subject or warning) not in _warned:
        _warned.add(subject)
        warnings.warn(warning, stacklevel=1)


class LinkReader(BaseDatasetReader):  # type: ignore[misc]
    """Gives the items that LeRobot's own reader gives for a full export."""

    def __init__(
        self,
        meta: Any,
        episodes: list[int] | None,
        delta_timestamps: dict[str, list[float]] | None,
        image_transforms: Callable[..., Any] | None,
        tolerance_s: float,
        return_uint8: bool,
        depth_output_unit: str,
        **_: Any,
    ) -> None:
        self._rows = rows = LinkedRows(Path(meta.root), meta.features, list(meta.episodes["length"]))
        self.episodes = utils.resolve_episode_indices(episodes, meta.total_episodes)
        kept, warning = rows.included(range(meta.total_episodes) if self.episodes is None else self.episodes)
        if warning:
            self.episodes = kept
            _warn_once(printable(warning))
        self._chosen = np.arange(meta.total_episodes) if self.episodes is None else np.unique(self.episodes).astype(int)
        self._bounds = np.cumsum([0, *np.diff(rows.bounds)[self._chosen]])
        feature_utils.check_delta_timestamps(delta_timestamps or {}, meta.fps, tolerance_s)
        self.delta_indices = feature_utils.get_delta_indices(delta_timestamps or {}, meta.fps)
        for key in self.delta_indices.keys() - meta.features.keys():
            raise UnknownKeyError(
                f"delta_timestamps has {key!r}, which is not a feature. {suggest(key, meta.features)}"
            )
        self._tasks = [str(task) for task in meta.tasks.index]
        self._return_uint8, self._depth_unit = return_uint8, depth_output_unit
        self._depth_codings = video_utils.depth_encoder_configs(meta)
        self._image_units = video_utils.image_depth_units(meta)
        self.set_image_transforms(image_transforms)
        self._warn_of_long_gops(Path(meta.root))

    def _warn_of_long_gops(self, root: Path) -> None:
        rows = self._rows
        if (store := rows.store.storage.name) not in _warned and (
            warning := long_gop_warning(rows.link, root, rows.store, {rows.numbers[each] for each in self._chosen})
        ):
            _warn_once(warning, store)

    def set_image_transforms(self, image_transforms: Callable[..., Any] | None) -> None:
        super().set_image_transforms(image_transforms)
        self._image_transforms = image_transforms

    @property
    def num_frames(self) -> int:
        return int(self._bounds[-1])

    @property
    def num_episodes(self) -> int:
        return len(self._chosen if self.episodes is None else self.episodes)

    @property
    def absolute_to_relative_idx(self) -> dict[int, int] | None:
        return None if self.episodes is None else self._relative_indexes

    @cached_property
    def _relative_indexes(self) -> dict[int, int]:
        indexes = (index for each in self._chosen for index in range(*self._rows.bounds[each : each + 2]))
        return {index: place for place, index in enumerate(indexes)}

    def get_item(self, idx: int) -> Item:
        return self.get_items([idx])[0]

    def get_items(self, indices: Sequence[int]) -> list[Item]:
        places, items = [self._locate(index) for index in indices], list[Item]()
        wanted_pictures = defaultdict[tuple[int, str], list[tuple[list[int], Item]]](list)
        for episode, row in places:
            item, windows = self._values_at(episode, row)
            items.append(item)
            for key in self._rows.link.cameras:
                wanted_pictures[episode, key].append((windows[key].tolist() if key in windows else [row], item))
        cursor.run_all([partial(self._add_pictures, *stream, requests) for stream, requests in wanted_pictures.items()])
        cameras, depth = list(self._rows.link.cameras), list(self._depth_codings)
        for item in items:
            video_utils.apply_rgb_transforms(item, self._image_transforms, cameras, depth)
            video_utils.convert_image_depth_units(item, self._image_units, self._depth_unit)
        return items

    def _locate(self, index: int) -> tuple[int, int]:
        if not -len(self) <= (index := operator.index(index)) < len(self):
            raise OutOfRangeError(f"There is no frame {index}: the dataset has {len(self):,}.")
        place = self._bounds.searchsorted(index := index % len(self), side="right") - 1
        return int(self._chosen[place]), int(index - self._bounds[place])

    def _values_at(self, episode: int, row: int) -> tuple[Item, dict[str, Array]]:
        """The item without its pictures, and the rows of each key that has a window."""
        values, item, windows = self._rows.values(episode), Item(), {}
        for key, deltas in self.delta_indices.items():
            windows[key] = (wanted := row + np.array(deltas, np.int64)).clip(0, len(values["index"]) - 1)
            item[f"{key}_is_pad"] = torch.from_numpy(windows[key] != wanted)
        for key, column in values.items():
            if column.dtype != object:
                item[key] = torch.from_numpy(np.array(column[windows.get(key, row)]))
            elif key in windows:
                item[key] = torch.stack(io_utils.hf_transform_to_torch({key: list(column[windows[key]])})[key])
            else:
                (item[key],) = io_utils.hf_transform_to_torch({key: [column[row]]})[key]
        return item | {"task": self._tasks[values["task_index"][row]]}, windows

    def _add_pictures(self, episode: int, key: str, requests: list[tuple[list[int], Item]]) -> None:
        requests.sort(key=lambda request: min(request[0]))
        is_video = self._rows.link.cameras[key][1] is Form.VIDEO
        pictures = (self._video if is_video else self._images)(episode, key, [rows for rows, _ in requests])
        for (_, item), frames in zip(requests, pictures, strict=True):
            # LeRobot drops the axis of a window of one row from video, and keeps it for images.
            item[key] = frames if key in self.delta_indices and not is_video else frames.squeeze(0)

    def _video(self, episode: int, key: str, requests: list[list[int]]) -> list[Any]:
        if coding := self._depth_codings.get(key):
            codes = (torch.from_numpy(self._rows.depth_codes(episode, key, rows)[:, None]) for rows in requests)
            return [video_utils.dequantize_depth_frames(each, coding, self._depth_unit) for each in codes]
        return [_tensor(pixels, self._return_uint8) for pixels in self._rows.pixels(episode, key, requests)]

    def _images(self, episode: int, key: str, requests: list[list[int]]) -> list[Any]:
        """Files go through LeRobot's own decoding, since decoders of JPEG differ."""
        files = [self._rows.image_files(episode, key, rows) for rows in requests]
        if not files[0]:
            return [_tensor(pixels, as_uint8=False) for pixels in self._rows.pixels(episode, key, requests)]
        decode = datasets.Image().decode_example
        return [
            torch.stack([io_utils.pil_to_chw_tensor(decode({"bytes": file, "path": None})) for file in window])
            for window in files
        ]


def _tensor(pixels: Array, as_uint8: bool) -> Any:
    """Channels first."""
    if pixels.ndim == 3:
        return torch.from_numpy(pixels.astype(np.float32)[:, None])
    return torch.from_numpy(pixels if as_uint8 else pixels / np.float32(255)).permute(0, 3, 1, 2)


def localize_root(repo_id: str | None, root: str | Path, *_: Any, **__: Any) -> NoReturn:
    raise FileNotFoundError("a link must be a folder on this machine, and only its store can be remote")


DATASET_READER = LinkReader
storage.register_dataset_reader(STORAGE_FORMAT, __name__)
