"""Where a dataset's rows, pictures and lists go. Each version of the format has its own way, and so has a link."""

import json
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from epireel.export.features import Camera, Declared, Form
from epireel.export.link import LINK_FILE, STORAGE_FORMAT, Link, LinkedEpisode, Segment, seen_of
from epireel.export.pictures import Images, Video, VideoFormat
from epireel.export.plan import Plan
from epireel.export.statistics import Figures, add_picture, new_histograms
from epireel.export.tasks import Tasks, table_of_texts
from epireel.readers.episode import Episode
from epireel.readers.store import Store
from epireel.readers.stream import each_frame

# MERGED from layout.py: Where a dataset's rows, pictures and lists go. Each version of the format has its own way,
# and so has a link.


FILES_A_FOLDER = 1000


@dataclass(frozen=True)
class Exported:
    """An episode of the dataset: rows [start, stop) of `data`."""

    number: int
    first_index: int
    data: Episode
    start: int
    stop: int
    tasks: list[str]
    values: dict[str, pa.Array]
    pictures: dict[str, Video | Images]
    figures: dict[str, Figures]

    @property
    def length(self) -> int:
        return self.stop - self.start

    def table(self) -> pa.Table:
        return pa.table(self.values | {key: p.column for key, p in self.pictures.items() if isinstance(p, Images)})

    def entry(self) -> dict[str, Any]:
        """What every version lists of it, and the way back to the store."""
        return {
            "episode_index": self.number,
            "tasks": self.tasks,
            "length": self.length,
            "epireel/episode": self.data.id,
            "epireel/recording": self.data.row["recording"],
            "epireel/start_row": self.start,
            "epireel/outcome": self.data.row["outcome"] or "",
            "epireel/lossy": self.data.record.lossy or bool(self.data.record.decisions.get("lossy_source")),
        }


class Layout(ABC):
    def __init__(self, root: Path, plan: Plan, cleanup: ExitStack) -> None:
        self.root, self.plan, self.cleanup = root, plan, cleanup
        (root / "meta").mkdir()

    @abstractmethod
    def video_path(self, key: str, episode: int) -> Path: ...

    @abstractmethod
    def add(self, episode: Exported) -> None: ...

    @abstractmethod
    def finish(self, info: dict[str, Any], figures: dict[str, Figures], tasks: Tasks) -> None:
        """`info` has the members of meta/info.json that all versions share."""

    def write_json(self, **files: Any) -> None:
        for name, content in files.items():
            if content:
                (self.root / "meta" / f"{name}.json").write_text(json.dumps(content, indent=2) + "\n")


# MERGED from layout_v3.py: Version 3.0: episodes share their files of rows, and the lists are Parquet.


_DATA_FILE_MB, _VIDEO_FILE_MB = 100, 200
_EPISODES_A_GROUP = 100
_NUMBERED = "chunk-{chunk_index:03d}/file-{file_index:03d}"
_DATA_PATH, _VIDEO_PATH = f"data/{_NUMBERED}.parquet", f"videos/{{video_key}}/{_NUMBERED}.mp4"


def _place(number: int) -> dict[str, int]:
    return {"chunk_index": number // FILES_A_FOLDER, "file_index": number % FILES_A_FOLDER}


class _ParquetFile:
    """Opened by its first table, which gives the schema."""

    def __init__(self, path: Path) -> None:
        self._path, self.size = path, 0
        self._writer: pq.ParquetWriter | None = None

    def write(self, table: pa.Table) -> None:
        if self._writer is None:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._writer = pq.ParquetWriter(self._path, table.schema)
        self._writer.write_table(table)
        self.size += table.nbytes

    def close(self) -> None:
        if self._writer is not None:
            self._writer.close()


class Version3(Layout):
    def __init__(self, root: Path, plan: Plan, cleanup: ExitStack) -> None:
        super().__init__(root, plan, cleanup)
        self._data_number = 0
        self._waiting: list[dict[str, Any]] = []
        self._data_file = self._open(_DATA_PATH.format(**_place(0)))
        self._episodes_file = self._open(f"meta/episodes/{_NUMBERED.format(**_place(0))}.parquet")

    def _open(self, path: str) -> _ParquetFile:
        self.cleanup.callback((file := _ParquetFile(self.root / path)).close)
        return file

    def video_path(self, key: str, episode: int) -> Path:
        return self.root / _VIDEO_PATH.format(video_key=key, **_place(episode))

    def add(self, episode: Exported) -> None:
        row = episode.entry() | self.keep(episode)
        row |= {"dataset_from_index": episode.first_index, "dataset_to_index": episode.first_index + episode.length}
        row |= {f"stats/{key}/{name}": value for key, each in episode.figures.items() for name, value in each.items()}
        row |= {f"meta/episodes/{name}": number for name, number in _place(0).items()}
        self._waiting.append(row)
        if len(self._waiting) == _EPISODES_A_GROUP:
            self._flush_episodes()

    def keep(self, episode: Exported) -> dict[str, Any]:
        """Writes its rows. Gives where they and its videos are, for the list of episodes."""
        if self._data_file.size > _DATA_FILE_MB << 20:
            self._data_file.close()
            self._data_number += 1
            self._data_file = self._open(_DATA_PATH.format(**_place(self._data_number)))
        self._data_file.write(episode.table())
        places: dict[str, Any] = {f"data/{name}": number for name, number in _place(self._data_number).items()}
        for key, each in episode.pictures.items():
            if isinstance(each, Video):
                place = _place(episode.number) | {"from_timestamp": 0.0, "to_timestamp": episode.length / self.plan.fps}
                places |= {f"videos/{key}/{name}": value for name, value in place.items()}
        return places

    def _flush_episodes(self) -> None:
        if self._waiting:
            self._episodes_file.write(pa.Table.from_pylist(self._waiting))
            self._waiting = []

    def finish(self, info: dict[str, Any], figures: dict[str, Figures], tasks: Tasks) -> None:
        self._flush_episodes()
        pq.write_table(table_of_texts("task", tasks.texts), self.root / "meta/tasks.parquet")
        own = {
            "codebase_version": "v3.0",
            "data_files_size_in_mb": _DATA_FILE_MB,
            "video_files_size_in_mb": _VIDEO_FILE_MB,
            "data_path": _DATA_PATH,
            "video_path": _VIDEO_PATH if self.plan.features.has_video else None,
        }
        self.write_json(stats=figures, info=info | own, modality=self.plan.origin and self.plan.origin.modality)


# MERGED from modality.py: GR00T's meta/modality.json: the named parts of the state and the action, the cameras, and
# where the task is.


_VECTORS = {"state": "observation.state", "action": "action"}
_ELEMENT = re.compile(r"[_.](\d+|q?[xyzw]|r\d\d)$")
"""The end of a name that counts a joint, or picks an axis or an entry of a rotation."""


def modality_of(plan: Plan) -> dict[str, Any]:
    """An imported dataset's own, else made from the names."""
    if plan.origin and plan.origin.modality:
        return plan.origin.modality
    columns, cameras = plan.features.columns, plan.features.cameras
    return {
        **{part: _parts(plan.value_names[part]) if key in columns else {} for part, key in _VECTORS.items()},
        "video": {camera.name: {"original_key": key} for key, camera in cameras.items() if camera.form is Form.VIDEO},
        "annotation": {"human.task_description": {"original_key": "task_index"}},
    }


def _parts(names: list[str]) -> dict[str, dict[str, int]]:
    """Neighbours whose names differ only in their end are one part. GR00T splits its keys at dots."""
    parts, start = dict[str, dict[str, int]](), 0
    for stem, run in groupby(re.sub(r"\W", "_", _ELEMENT.sub("", name)) for name in names):
        while not stem or stem in parts:
            stem += f"_{start}"
        parts[stem] = {"start": start, "end": (start := start + len(list(run)))}
    return parts


# MERGED from layout_v2.py: Version 2.1, as openpi and GR00T read it: each episode has its own files, and the lists
# are JSON lines.


_V2_DATA_PATH = "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet"
_V2_VIDEO_PATH = "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4"
_ONLY_IN_VERSION_3 = ("data_files_size_in_mb", "video_files_size_in_mb", "storage_format")


def _v2_place(episode: int) -> dict[str, int]:
    return {"episode_chunk": episode // FILES_A_FOLDER, "episode_index": episode}


class Version2(Layout):
    def video_path(self, key: str, episode: int) -> Path:
        return self.root / _V2_VIDEO_PATH.format(video_key=key, **_v2_place(episode))

    def add(self, episode: Exported) -> None:
        (path := self.root / _V2_DATA_PATH.format(**_v2_place(episode.number))).parent.mkdir(
            parents=True, exist_ok=True
        )
        # This loader takes the columns' types from the file, and not from meta/info.json.
        images = {key: {"_type": "Image"} for key, c in self.plan.features.cameras.items() if c.form is not Form.VIDEO}
        types = {"huggingface": json.dumps({"info": {"features": images}})} if images else None
        pq.write_table(episode.table().replace_schema_metadata(types), path)
        self._append("episodes", [episode.entry()])
        self._append("episodes_stats", [{"episode_index": episode.number, "stats": self._loadable(episode.figures)}])

    def _append(self, name: str, lines: list[dict[str, Any]]) -> None:
        with (self.root / "meta" / f"{name}.jsonl").open("a") as file:
            file.writelines(json.dumps(line) + "\n" for line in lines)

    def _loadable(self, figures: dict[str, Figures]) -> dict[str, Figures]:
        """The loader wants three channels under every key with `image` in it, and NaN would spoil its pooling."""
        cameras, kept = self.plan.features.cameras, {}
        for key, each in figures.items():
            if key in cameras:
                kept[key] = {name: v if name == "count" else v * (3 // len(v)) for name, v in each.items()}
            elif "image" not in key and np.isfinite(each["mean"]).all():
                kept[key] = each
        return kept

    def finish(self, info: dict[str, Any], figures: dict[str, Figures], tasks: Tasks) -> None:
        self._append("tasks", [{"task_index": index, "task": text} for index, text in enumerate(tasks.texts)])
        videos = [key for key, camera in self.plan.features.cameras.items() if camera.form is Form.VIDEO]
        info = {name: value for name, value in info.items() if name not in _ONLY_IN_VERSION_3} | {
            "codebase_version": "v2.1",
            "total_videos": info["total_episodes"] * len(videos),
            "total_chunks": -(-info["total_episodes"] // FILES_A_FOLDER),
            "data_path": _V2_DATA_PATH,
            "video_path": _V2_VIDEO_PATH if videos else None,
            "features": info["features"] | {key: self._for_groot(key, info["features"][key]) for key in videos},
        }
        # Only GR00T reads meta/stats.json. It slices every figure like the vector, and fails on a count.
        stats = {key: {name: v for name, v in each.items() if name != "count"} for key, each in figures.items()}
        self.write_json(stats=stats, info=info, modality=modality_of(self.plan))

    def _for_groot(self, key: str, declared: Declared) -> Declared:
        """GR00T needs a video's sides by name, its channels and its rate, which an import may have lacked."""
        sides = ["height", "width"]
        is_channel_last = tuple(declared["shape"][:2]) == self.plan.features.cameras[key].key.shape[:2]
        names = declared.get("names") or ([*sides, "channels"] if is_channel_last else ["channels", *sides])
        details = declared.get("info") or declared.get("video_info") or {}
        facts = {"video.fps": self.plan.fps, "video.channels": 3}
        facts |= details if isinstance(details, dict) else {}
        # Where the last name is in the singular, it looks for the rate under the older member.
        return declared | {"names": names, "info": facts} | ({"video_info": facts} if "channel" in names else {})


# MERGED from layout_link.py: A link: the meta/ of a version 3.0 dataset, with the places of its rows in the store.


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
