"""Writes a dataset's rows, statistics and meta/, one episode at a time.

`Dataset` does what all forms share. `Version3` and `Version2` put it into the files of their version of the format.

The statistics are for each episode and for the whole dataset, over the finite values of the exported rows. They are
exact, except for pictures that sampling.py samples. Those of an imported dataset are computed again. Elements that a
robot lacks do not count.
"""

import json
import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from epireel.common.text import counted
from epireel.export.cameras import Camera, Declared, Images, Video, VideoFormat, video_rate
from epireel.export.features import VECTOR_KEYS
from epireel.export.packing import TablePacker, VideoPacker
from epireel.export.plan import Plan
from epireel.export.rows import Segment, times_of
from epireel.export.tasks import Tasks, table_of_texts
from epireel.readers.episode import Episode
from epireel.readers.training.statistics import blow_up_warning, of_histograms, of_values
from epireel.schema import columns, spans
from epireel.schema.record import LOSSY_SOURCE
from epireel.schema.spans import Array

Stats = dict[str, list[Any]]
"""The statistics of one feature, in LeRobot's shapes."""

_FILES_PER_FOLDER = 1000
_DATA_FILE_BYTES, _VIDEO_FILE_BYTES = 100 << 20, 200 << 20
_EPISODES_PER_ROW_GROUP = 100
_FAR_DEVIATIONS = 10
_V3_FILE = "chunk-{chunk_index:03d}/file-{file_index:03d}"
_V3_DATA_PATH, _V3_VIDEO_PATH = f"data/{_V3_FILE}.parquet", f"videos/{{video_key}}/{_V3_FILE}.mp4"
_V3_EPISODES_PATH = f"meta/episodes/{_V3_FILE}.parquet"
_V2_DATA_PATH = "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet"
_V2_VIDEO_PATH = "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4"
_ONLY_IN_VERSION_3 = ("data_files_size_in_mb", "video_files_size_in_mb", "storage_format")
_ELEMENT_SUFFIX = re.compile(r"[_.](\d+|q?[xyzw]|r\d\d)$")
"""The end of a value's name that numbers a joint, or picks an axis or an entry of a rotation."""


@dataclass(frozen=True)
class ExportedEpisode:
    segment: Segment
    tasks: list[str]
    values: dict[str, pa.Array]
    pictures: dict[str, Video | Images]
    stats: dict[str, Stats]

    def table(self) -> pa.Table:
        return pa.table(self.values | {key: p.column for key, p in self.pictures.items() if isinstance(p, Images)})

    def entry(self) -> dict[str, Any]:
        """Its entry in the list of episodes. The `epireel/` fields lead back to the store."""
        episode = self.segment.episode
        return {
            "episode_index": self.segment.number,
            "tasks": self.tasks,
            "length": len(self.segment),
            "epireel/episode": episode.id,
            "epireel/recording": episode.row["recording"],
            "epireel/start_row": self.segment.start,
            "epireel/outcome": episode.row["outcome"] or "",
            "epireel/lossy": episode.record.lossy or bool(episode.record.decisions.get(LOSSY_SOURCE)),
        }


class Dataset(ABC):
    def __init__(self, root: Path, plan: Plan, cleanup: ExitStack) -> None:
        self.root, self.plan, self.cleanup = root, plan, cleanup
        (root / "meta").mkdir()
        self.episodes = self.frames = 0
        self.tasks = Tasks(plan.origin.tasks if plan.origin else {})
        self.formats = {key: Counter[VideoFormat]() for key in plan.features.cameras}
        self._histograms = {key: camera.new_histograms() for key, camera in plan.features.cameras.items()}
        self._scratch = Path(cleanup.enter_context(TemporaryDirectory(dir=root)))
        self._value_files: dict[str, Path] = {}
        """All values of each numeric feature. Quantiles need every value, and they may not fit in memory."""
        self._shared_stats = dict(_of_shared_vectors(plan))

    def clip_path(self, key: str, number: int) -> Path:
        """Where to write a camera's video for the episode of this number, before that is added."""
        return self._scratch / f"{list(self.formats).index(key)}-{number}.mp4"

    @abstractmethod
    def write_episode(self, exported: ExportedEpisode) -> None: ...

    @abstractmethod
    def write_meta(self, info: dict[str, Any], stats: dict[str, Stats]) -> None:
        """`info` has the members of meta/info.json that all versions share."""

    def add(self, episode: Episode, start: int, stop: int, pictures: dict[str, Video | Images]) -> None:
        seconds = times_of(episode, start, stop, self.plan.clock).seconds
        task_indexes = self.tasks.of_rows(episode, start, stop)
        segment = Segment(episode, start, stop, self.episodes, self.frames, seconds, task_indexes)
        values = self.plan.features.arrow(segment)
        stats = self._record_values(values, episode)
        for key, written in pictures.items():
            stats[key] = _picture_stats(written.histograms, self.plan.features.cameras[key], len(segment))
            self._histograms[key] += written.histograms
            if isinstance(written, Video):
                self.formats[key][written.format] += 1
        self.tasks.keep_annotations(values)
        self.write_episode(ExportedEpisode(segment, self.tasks.of_segment(segment), values, pictures, stats))
        self.episodes, self.frames = self.episodes + 1, self.frames + len(segment)

    def _record_values(self, values: dict[str, pa.Array], episode: Episode) -> dict[str, Stats]:
        """Keeps an episode's numbers for the dataset's statistics, and returns the episode's own."""
        stats = {}
        for key, column in values.items():
            if (shape := self.plan.features.shape_of(key)) is not None and 0 not in shape:
                numbers = columns.to_numpy(column, shape, "float64")
                with self._value_files.setdefault(key, self._scratch / str(len(self._value_files))).open("ab") as file:
                    file.write(numbers.tobytes())
                stats[key] = _value_stats(numbers)
        # LeRobot pools the episodes' statistics. It gets the right ones if an absent element has the dataset's own.
        for key, overall in self._shared_stats.items():
            for place in episode.key_info[self.plan.features.columns[key].name].absent or ():
                for name in overall.keys() - {"count"}:
                    stats[key][name][place] = overall[name][place]
        return stats

    def finish(self) -> list[str]:
        """Writes meta/, and returns notices."""
        features = self.plan.features
        stats = {
            key: _value_stats(np.memmap(path, np.float64, "r").reshape(-1, *features.shape_of(key) or ()))
            for key, path in self._value_files.items()
        }
        stats |= self._shared_stats
        floats = [key for key, column in features.columns.items() if column.declared["dtype"].startswith("float")]
        warnings = [blow_up_warning(key, stats[key]) for key in floats if key in stats]
        warnings += [_absent_notice(self.plan, key, each) for key, each in self._shared_stats.items()]
        for key, histograms in self._histograms.items():
            stats[key] = _picture_stats(histograms, features.cameras[key], self.frames)
        if features.subtasks.table:
            pq.write_table(table_of_texts("subtask", features.subtasks.table), self.root / "meta/subtasks.parquet")
        self.write_meta(self._info(), stats)
        return [warning for warning in warnings if warning] + self.tasks.notices()

    def _info(self) -> dict[str, Any]:
        plan, robots = self.plan, set(self.plan.store.catalog["embodiment"].to_pylist())
        cameras = {
            key: camera.declaration(self.formats[key], plan.fps) for key, camera in plan.features.cameras.items()
        }
        declared = plan.features.declared(cameras)
        return {
            "robot_type": robots.pop() if len(robots) == 1 else None,
            **(plan.origin.info if plan.origin else {}),
            "total_episodes": self.episodes,
            "total_frames": self.frames,
            "total_tasks": len(self.tasks.texts),
            "chunks_size": _FILES_PER_FOLDER,
            "fps": plan.fps,
            "splits": {"test" if plan.split == "test" else "train": f"0:{self.episodes}"},
            "features": {key: each | {"fps": plan.fps} if "fps" in each else each for key, each in declared.items()},
        }

    def write_json(self, path: str, content: Any) -> None:
        (self.root / path).write_text(json.dumps(content, indent=2) + "\n")


def _value_stats(values: Array) -> Stats:
    """One value for each position on the last axis, since LeRobot pools the other axes."""
    stats = of_values(values.reshape(-1, values.shape[-1] if values.ndim > 1 else 1))
    return {name: each.tolist() for name, each in stats.items()} | {"count": [len(values)]}


def _of_shared_vectors(plan: Plan) -> Iterator[tuple[str, Stats]]:
    """The statistics of each vector of which an episode lacks some elements, without those. One that all lack has 0."""
    for key, column in plan.features.columns.items():
        episodes = (plan.store.episode(number) for number in plan.runs)
        if (
            column.name not in VECTOR_KEYS
            or column.is_mask
            or not any(e.key_info[column.name].absent for e in episodes)
        ):
            continue
        parts = []
        for number, pairs in plan.runs.items():
            episode = plan.store.episode(number)
            parts.append(episode.column(column.name)[spans.to_mask(pairs, episode.frames)])
            parts[-1][:, list(episode.key_info[column.name].absent or ())] = np.nan
        stats = _value_stats(np.concatenate(parts))
        yield key, {name: np.nan_to_num(values).tolist() for name, values in stats.items()}


def _absent_notice(plan: Plan, key: str, stats: Stats) -> str:
    name = plan.features.columns[key].name
    lacking = [plan.store.episode(number).key_info[name].absent or () for number in plan.runs]
    notice = (
        f"In {counted(sum(map(bool, lacking)), 'episode')}, some elements of `{key}` are 0 because the robot lacks "
        f"them. `mask.{name}` says which, and the statistics leave them out. LeRobot's policies ignore that mask."
    )
    names = getattr(plan.store.episode(0).record, name).names
    far = [names[n] for n in sorted(set().union(*lacking)) if abs(stats["mean"][n]) > _FAR_DEVIATIONS * stats["std"][n]]
    if far:
        notice += (
            f" They would normalise the 0 of {', '.join(far)} to over {_FAR_DEVIATIONS} deviations: centre those with "
            "`offset` in the mapping, or leave them out."
        )
    return notice


def _picture_stats(histograms: Array, camera: Camera, frames: int) -> Stats:
    """Shaped to broadcast over a channel-first picture."""
    stats = {name: values / camera.full_scale for name, values in of_histograms(histograms).items()}
    return {name: values.reshape(-1, 1, 1).tolist() for name, values in stats.items()} | {"count": [frames]}


class Version3(Dataset):
    """Version 3.0: episodes share their files, and the lists are Parquet."""

    def __init__(self, root: Path, plan: Plan, cleanup: ExitStack) -> None:
        super().__init__(root, plan, cleanup)
        self._entries: list[dict[str, Any]] = []
        self._rows = TablePacker(partial(self._path, _V3_DATA_PATH, ""), _DATA_FILE_BYTES)
        self._list = TablePacker(partial(self._path, _V3_EPISODES_PATH, ""), _DATA_FILE_BYTES)
        self._videos = {
            key: VideoPacker(partial(self._path, _V3_VIDEO_PATH, key), video_rate(plan.fps), _VIDEO_FILE_BYTES)
            for key in plan.features.videos
        }
        for close in [self._rows.close, self._list.close, *(packer.close for packer in self._videos.values())]:
            cleanup.callback(close)

    def _path(self, template: str, key: str, number: int) -> Path:
        return self.root / template.format(video_key=key, **_v3_place(number))

    def write_episode(self, exported: ExportedEpisode) -> None:
        first = exported.segment.first_index
        entry = exported.entry() | self.write_rows(exported)
        entry |= {"dataset_from_index": first, "dataset_to_index": first + len(exported.segment)}
        entry |= {f"stats/{key}/{name}": value for key, each in exported.stats.items() for name, value in each.items()}
        self._entries.append(entry)
        if len(self._entries) == _EPISODES_PER_ROW_GROUP:
            self._flush_entries()

    def write_rows(self, exported: ExportedEpisode) -> dict[str, Any]:
        """Returns where its rows and videos are, for the list of episodes."""
        table = exported.table()
        place = _v3_place(self._rows.file_for(table))
        self._rows.add(table)
        places: dict[str, Any] = {f"data/{name}": number for name, number in place.items()}
        for key, written in exported.pictures.items():
            if isinstance(written, Video) and written.clip:
                number, start, stop = self._videos[key].add(written.clip)
                own = {**_v3_place(number), "from_timestamp": start, "to_timestamp": stop}
                places |= {f"videos/{key}/{name}": value for name, value in own.items()}
        return places

    def _flush_entries(self) -> None:
        if self._entries:
            table, self._entries = pa.Table.from_pylist(self._entries), []
            for name, number in _v3_place(self._list.file_for(table)).items():
                table = table.append_column(f"meta/episodes/{name}", pa.array([number] * len(table)))
            self._list.add(table)

    def write_meta(self, info: dict[str, Any], stats: dict[str, Stats]) -> None:
        self._flush_entries()
        for packer in self._videos.values():
            packer.finish()
        pq.write_table(table_of_texts("task", self.tasks.texts), self.root / "meta/tasks.parquet")
        info = info | {
            "codebase_version": "v3.0",
            "data_files_size_in_mb": _DATA_FILE_BYTES >> 20,
            "video_files_size_in_mb": _VIDEO_FILE_BYTES >> 20,
            "data_path": _V3_DATA_PATH,
            "video_path": _V3_VIDEO_PATH if self.plan.features.videos else None,
        }
        self.write_json("meta/stats.json", stats)
        self.write_json("meta/info.json", info)
        if self.plan.origin and self.plan.origin.modality:
            self.write_json("meta/modality.json", self.plan.origin.modality)


def _v3_place(number: int) -> dict[str, int]:
    return {"chunk_index": number // _FILES_PER_FOLDER, "file_index": number % _FILES_PER_FOLDER}


class Version2(Dataset):
    """Version 2.1, which openpi and GR00T read: each episode has its own files, and the lists are JSON lines."""

    def clip_path(self, key: str, number: int) -> Path:
        return self.root / _V2_VIDEO_PATH.format(video_key=key, **_v2_place(number))

    def write_episode(self, exported: ExportedEpisode) -> None:
        number, features = exported.segment.number, self.plan.features
        path = self.root / _V2_DATA_PATH.format(**_v2_place(number))
        path.parent.mkdir(parents=True, exist_ok=True)
        # This version's loader takes the columns' types from the file, and not from meta/info.json.
        images = {key: {"_type": "Image"} for key in features.cameras if key not in features.videos}
        types = {"huggingface": json.dumps({"info": {"features": images}})} if images else None
        pq.write_table(exported.table().replace_schema_metadata(types), path)
        self._append("episodes", [exported.entry()])
        self._append("episodes_stats", [{"episode_index": number, "stats": self._loadable(exported.stats)}])

    def _append(self, name: str, lines: list[dict[str, Any]]) -> None:
        with (self.root / "meta" / f"{name}.jsonl").open("a") as file:
            file.writelines(json.dumps(line) + "\n" for line in lines)

    def _loadable(self, stats: dict[str, Stats]) -> dict[str, Stats]:
        """The loader needs three channels under every key with `image` in it, and cannot pool NaN."""
        kept = {}
        for key, each in stats.items():
            if key in self.plan.features.cameras:
                kept[key] = {name: v if name == "count" else v * (3 // len(v)) for name, v in each.items()}
            elif "image" not in key and np.isfinite(each["mean"]).all():
                kept[key] = each
        return kept

    def write_meta(self, info: dict[str, Any], stats: dict[str, Stats]) -> None:
        self._append("tasks", [{"task_index": index, "task": text} for index, text in enumerate(self.tasks.texts)])
        videos = {key: self._for_groot(key, info["features"][key]) for key in self.plan.features.videos}
        info = {name: value for name, value in info.items() if name not in _ONLY_IN_VERSION_3} | {
            "codebase_version": "v2.1",
            "total_videos": self.episodes * len(videos),
            "total_chunks": -(-self.episodes // _FILES_PER_FOLDER),
            "data_path": _V2_DATA_PATH,
            "video_path": _V2_VIDEO_PATH if videos else None,
            "features": info["features"] | videos,
        }
        # Only GR00T reads meta/stats.json. It slices every statistic like the vector, and fails on a count.
        stats = {key: {name: v for name, v in each.items() if name != "count"} for key, each in stats.items()}
        self.write_json("meta/stats.json", stats)
        self.write_json("meta/info.json", info)
        self.write_json("meta/modality.json", _modality(self.plan))

    def _for_groot(self, key: str, declared: Declared) -> Declared:
        """GR00T needs the names of a video's axes, its channels and its rate, which an imported one may lack."""
        sides = ["height", "width"]
        is_channel_last = tuple(declared["shape"][:2]) == self.plan.features.cameras[key].key.shape[:2]
        names = declared.get("names") or ([*sides, "channels"] if is_channel_last else ["channels", *sides])
        details = declared.get("info") or declared.get("video_info")
        details = {"video.fps": self.plan.fps, "video.channels": 3} | (details if isinstance(details, dict) else {})
        # If the axis is called `channel`, GR00T looks for the rate in `video_info`.
        return declared | {"names": names, "info": details} | ({"video_info": details} if "channel" in names else {})


def _v2_place(episode: int) -> dict[str, int]:
    return {"episode_chunk": episode // _FILES_PER_FOLDER, "episode_index": episode}


def _modality(plan: Plan) -> dict[str, Any]:
    """GR00T's meta/modality.json: the named parts of the state and the action, the cameras, and where the task is.

    It only names slices. What a part means goes into GR00T's own config. An imported dataset keeps its file.
    """
    if plan.origin and plan.origin.modality:
        return plan.origin.modality
    first = plan.store.episode(next(iter(plan.runs))).record
    names = {"state": first.state.names, "action": first.action.names}
    return {
        **{name: _parts(names[name]) if key in plan.features.columns else {} for name, key in VECTOR_KEYS.items()},
        "video": {camera.name: {"original_key": key} for key, camera in plan.features.videos.items()},
        "annotation": {"human.task_description": {"original_key": "task_index"}},
    }


def _parts(names: list[str]) -> dict[str, dict[str, int]]:
    """Neighbours whose names differ only in their suffix are one part. GR00T splits its keys at dots."""
    parts, start = dict[str, dict[str, int]](), 0
    for stem, run in groupby(re.sub(r"\W", "_", _ELEMENT_SUFFIX.sub("", name)) for name in names):
        while not stem or stem in parts:
            stem += f"_{start}"
        end = start + len(list(run))
        parts[stem], start = {"start": start, "end": end}, end
    return parts
