"""The tables and the metadata of a LeRobot v3 dataset, written an episode at a time."""

import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ..readers.episode import EpisodeReader
from ..schema.spans import Array
from .plan import NO_TASK, Plan, feature_name
from .statistics import PooledValues, picture_figures, value_figures
from .videos import Video

_FILES_A_FOLDER = 1000
_DATA_FILE_MB, _VIDEO_FILE_MB = 100, 200
_EPISODES_A_GROUP = 100
_NUMBERED = "chunk-{chunk_index:03d}/file-{file_index:03d}"
_DATA_PATH, _VIDEO_PATH = f"data/{_NUMBERED}.parquet", f"videos/{{video_key}}/{_NUMBERED}.mp4"
_COUNTERS = ("frame_index", "episode_index", "index", "task_index")


def _place(number: int) -> dict[str, int]:
    return {"chunk_index": number // _FILES_A_FOLDER, "file_index": number % _FILES_A_FOLDER}


class _ParquetFile:
    """Opened by its first table, which gives the schema."""

    def __init__(self, path: Path) -> None:
        self._path, self.size = path, 0
        self._writer: Any = None

    def write(self, table: Any) -> None:
        if self._writer is None:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._writer = pq.ParquetWriter(self._path, table.schema)
        self._writer.write_table(table)
        self.size += table.nbytes

    def close(self) -> None:
        if self._writer is not None:
            self._writer.close()


class Dataset:
    def __init__(self, root: Path, plan: Plan, scratch: Path, cleanup: ExitStack) -> None:
        self._root, self._plan, self._scratch, self._cleanup = root, plan, scratch, cleanup
        self.episodes = self.frames = self._data_number = 0
        self._pictures = {name: feature_name(name, key) for name, key in plan.streams.items()}
        self._tasks: dict[str, int] = {}
        self._pooled: dict[str, PooledValues] = {}
        self._histograms = {name: np.zeros((3, 256), np.int64) for name in plan.streams}
        self._pixel_formats: dict[str, str] = {}
        self._waiting: list[dict[str, Any]] = []
        self._data_file = self._open(_DATA_PATH.format(**_place(0)))
        self._episodes_file = self._open(f"meta/episodes/{_NUMBERED.format(**_place(0))}.parquet")

    def _open(self, path: str) -> _ParquetFile:
        self._cleanup.callback((file := _ParquetFile(self._root / path)).close)
        return file

    def video_path(self, stream: str) -> Path:
        """For the episode that is added next."""
        return self._root / _VIDEO_PATH.format(video_key=self._pictures[stream], **_place(self.episodes))

    def add(self, data: EpisodeReader, start: int, stop: int, videos: dict[str, Video]) -> None:
        task, count, fps = data.row["task"] or NO_TASK, stop - start, self._plan.fps
        values = self._values(data, start, stop, self._tasks.setdefault(task, len(self._tasks)))
        if self._data_file.size > _DATA_FILE_MB << 20:
            self._data_file.close()
            self._data_number += 1
            self._data_file = self._open(_DATA_PATH.format(**_place(self._data_number)))
        self._data_file.write(pa.table({name: _arrow(column) for name, column in values.items()}))
        figures = {name: value_figures(column) for name, column in values.items()}
        for name, column in values.items():
            self._pooled.setdefault(name, PooledValues(self._scratch / str(len(self._pooled)))).add(column)
        row: dict[str, Any] = {"episode_index": self.episodes, "tasks": [task], "length": count}
        row |= {f"data/{name}": number for name, number in _place(self._data_number).items()}
        row |= {"dataset_from_index": self.frames, "dataset_to_index": self.frames + count}
        for stream, video in videos.items():
            times = {"from_timestamp": video.lead / fps, "to_timestamp": (video.lead + count) / fps}
            row |= {f"videos/{self._pictures[stream]}/{k}": v for k, v in {**_place(self.episodes), **times}.items()}
            figures[self._pictures[stream]] = picture_figures(video.histograms, count)
            self._histograms[stream] += video.histograms
            self._pixel_formats.setdefault(stream, video.pixel_format)
        row |= {f"stats/{name}/{figure}": value for name, each in figures.items() for figure, value in each.items()}
        row |= {f"meta/episodes/{name}": number for name, number in _place(0).items()}
        row |= {"epireel/episode": data.id, "epireel/start_row": start, "epireel/outcome": data.row["outcome"] or ""}
        self._waiting.append(row)
        if len(self._waiting) == _EPISODES_A_GROUP:
            self._flush_episodes()
        self.episodes, self.frames = self.episodes + 1, self.frames + count

    def _values(self, data: EpisodeReader, start: int, stop: int, task: int) -> dict[str, Array]:
        rows = np.arange(stop - start)
        counters = (rows, np.full_like(rows, self.episodes), self.frames + rows, np.full_like(rows, task))
        return {
            **{feature_name(name, key): data.column(name)[start:stop] for name, key in self._plan.columns.items()},
            "timestamp": (rows / self._plan.fps).astype(np.float32),
            **dict(zip(_COUNTERS, counters, strict=True)),
        }

    def _flush_episodes(self) -> None:
        if self._waiting:
            self._episodes_file.write(pa.Table.from_pylist(self._waiting))
            self._waiting = []

    def finish(self) -> None:
        self._flush_episodes()
        pq.write_table(_tasks_table(list(self._tasks)), self._root / "meta/tasks.parquet")
        figures = {name: pooled.figures() for name, pooled in self._pooled.items()}
        figures |= {self._pictures[name]: picture_figures(h, self.frames) for name, h in self._histograms.items()}
        info = {
            "codebase_version": "v3.0",
            "robot_type": self._plan.robot,
            "total_episodes": self.episodes,
            "total_frames": self.frames,
            "total_tasks": len(self._tasks),
            "chunks_size": _FILES_A_FOLDER,
            "data_files_size_in_mb": _DATA_FILE_MB,
            "video_files_size_in_mb": _VIDEO_FILE_MB,
            "fps": self._plan.fps,
            "splits": {"train": f"0:{self.episodes}"},
            "data_path": _DATA_PATH,
            "video_path": _VIDEO_PATH if self._pictures else None,
            "features": self._features(),
        }
        for name, content in (("stats", figures), ("info", info)):
            (self._root / "meta" / f"{name}.json").write_text(json.dumps(content, indent=2, allow_nan=False) + "\n")

    def _features(self) -> dict[str, Any]:
        plan, features = self._plan, dict[str, Any]()
        for name, key in plan.columns.items():
            shape, names = list(key.shape) or [1], plan.value_names.get(name)
            features[feature_name(name, key)] = {"dtype": key.dtype, "shape": shape, "names": names}
        for name, key in plan.streams.items():
            video = {"height": key.shape[0], "width": key.shape[1], "channels": 3, "fps": plan.fps, "codec": "h264"}
            info = {f"video.{fact}": value for fact, value in (video | {"pix_fmt": self._pixel_formats[name]}).items()}
            features[self._pictures[name]] = {
                "dtype": "video",
                "shape": list(key.shape),
                "names": ["height", "width", "channels"],
                "info": info | {"has_audio": False, "is_depth_map": False},
            }
        for name, dtype in {"timestamp": "float32", **dict.fromkeys(_COUNTERS, "int64")}.items():
            features[name] = {"dtype": dtype, "shape": [1], "names": None}
        return features


@contextmanager
def new_dataset(root: Path, plan: Plan) -> Iterator[Dataset]:
    with ExitStack() as cleanup:
        dataset = Dataset(root, plan, Path(cleanup.enter_context(TemporaryDirectory(dir=root))), cleanup)
        yield dataset
        dataset.finish()


def _arrow(values: Array) -> Any:
    """LeRobot reads a shape of (1,) as a plain number."""
    flat = pa.array(values.ravel())
    return flat if values.size == len(values) else pa.FixedSizeListArray.from_arrays(flat, values.shape[1])


def _tasks_table(tasks: list[str]) -> Any:
    """LeRobot finds a task's text in the index of a pandas frame, which this metadata makes of the column."""

    def described(name: str | None, pandas_type: str, numpy_type: str) -> dict[str, Any]:
        types = {"pandas_type": pandas_type, "numpy_type": numpy_type}
        return {"name": name, "field_name": name, **types, "metadata": None}

    frame = {
        "index_columns": ["task"],
        "column_indexes": [described(None, "unicode", "object")],
        "columns": [described("task_index", "int64", "int64"), described("task", "unicode", "object")],
        "pandas_version": "2.0.0",
    }
    return pa.table({"task_index": np.arange(len(tasks)), "task": tasks}, metadata={"pandas": json.dumps(frame)})
