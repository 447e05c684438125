"""The tables and the metadata of a LeRobot v3 dataset, written an episode at a time."""

import json
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ..readers.episode import EpisodeReader
from ..schema import columns
from ..schema.spans import Array
from .features import TIMESTAMP
from .origin import ANNOTATION, original_numbers
from .pictures import Images, Video, VideoFormat, declaration
from .plan import Plan
from .statistics import Figures, PooledValues, new_histograms, picture_figures, value_figures
from .tasks import Tasks
from .times import Times

_FILES_A_FOLDER = 1000
_DATA_FILE_MB, _VIDEO_FILE_MB = 100, 200
_EPISODES_A_GROUP = 100
_NUMBERED = "chunk-{chunk_index:03d}/file-{file_index:03d}"
_DATA_PATH, _VIDEO_PATH = f"data/{_NUMBERED}.parquet", f"videos/{{video_key}}/{_NUMBERED}.mp4"


def _place(number: int) -> dict[str, int]:
    return {"chunk_index": number // _FILES_A_FOLDER, "file_index": number % _FILES_A_FOLDER}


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


class Dataset:
    def __init__(self, root: Path, plan: Plan, scratch: Path, cleanup: ExitStack) -> None:
        self._root, self._plan, self._scratch, self._cleanup = root, plan, scratch, cleanup
        self.episodes = self.frames = self._data_number = 0
        self.tasks = Tasks(plan.origin.tasks if plan.origin else {})
        self._cameras = plan.features.cameras
        self.formats = {key: Counter[VideoFormat]() for key in self._cameras}
        self._histograms = {key: new_histograms(camera) for key, camera in self._cameras.items()}
        self._pooled: dict[str, PooledValues] = {}
        self._waiting: list[dict[str, Any]] = []
        self._data_file = self._open(_DATA_PATH.format(**_place(0)))
        self._episodes_file = self._open(f"meta/episodes/{_NUMBERED.format(**_place(0))}.parquet")

    def _open(self, path: str) -> _ParquetFile:
        self._cleanup.callback((file := _ParquetFile(self._root / path)).close)
        return file

    def video_path(self, key: str) -> Path:
        """For the episode that is added next."""
        return self._root / _VIDEO_PATH.format(video_key=key, **_place(self.episodes))

    def add(
        self, data: EpisodeReader, start: int, stop: int, times: Times, pictures: dict[str, Video | Images]
    ) -> None:
        count, fps, tasks = stop - start, self._plan.fps, self.tasks.of_rows(data, start, stop)
        values = self._values(data, start, stop, times, tasks)
        if self._data_file.size > _DATA_FILE_MB << 20:
            self._data_file.close()
            self._data_number += 1
            self._data_file = self._open(_DATA_PATH.format(**_place(self._data_number)))
        images = {key: each.column for key, each in pictures.items() if isinstance(each, Images)}
        self._data_file.write(pa.table(values | images))
        figures = self._pool(values)
        row: dict[str, Any] = {"episode_index": self.episodes, "tasks": self.tasks.of_episode(data, tasks)}
        row |= {"length": count, **{f"data/{name}": number for name, number in _place(self._data_number).items()}}
        row |= {"dataset_from_index": self.frames, "dataset_to_index": self.frames + count}
        for key, each in pictures.items():
            figures[key] = picture_figures(each.histograms, self._cameras[key], count)
            self._histograms[key] += each.histograms
            if isinstance(each, Video):
                ends = {"from_timestamp": (each.lead - times.delay) / fps, "to_timestamp": (each.lead + count) / fps}
                row |= {f"videos/{key}/{name}": value for name, value in {**_place(self.episodes), **ends}.items()}
                self.formats[key][each.format] += 1
        row |= {f"stats/{name}/{figure}": value for name, each in figures.items() for figure, value in each.items()}
        row |= {f"meta/episodes/{name}": number for name, number in _place(0).items()}
        row |= {"epireel/episode": data.id, "epireel/start_row": start, "epireel/outcome": data.row["outcome"] or ""}
        self._waiting.append(row)
        if len(self._waiting) == _EPISODES_A_GROUP:
            self._flush_episodes()
        self.episodes, self.frames = self.episodes + 1, self.frames + count

    def _values(self, data: EpisodeReader, start: int, stop: int, times: Times, tasks: Array) -> dict[str, pa.Array]:
        values = {key: column.values(data, start, stop) for key, column in self._plan.features.columns.items()}
        rows, own_rows = np.arange(stop - start), original_numbers(data, "frame_index")
        keeps_own_rows = own_rows is not None and not start and np.isfinite(own_rows).all()
        counters = {
            TIMESTAMP: times.seconds,
            "frame_index": own_rows[:stop].astype(np.int64) if own_rows is not None and keeps_own_rows else rows,
            "episode_index": np.full_like(rows, self.episodes),
            "index": self.frames + rows,
            "task_index": tasks,
        }
        # GR00T reads the task from an annotation, so one that gave the rows' task follows a label.
        if (own_tasks := original_numbers(data, "task_index")) is not None:
            for key in [key for key in values if key.startswith(ANNOTATION)]:
                if (own := original_numbers(data, key)) is not None and np.array_equal(own, own_tasks):
                    values[key] = pa.array(tasks).cast(values[key].type)
        return values | {key: pa.array(column) for key, column in counters.items()}

    def _pool(self, values: dict[str, pa.Array]) -> dict[str, Figures]:
        """Gives the episode's own figures."""
        figures, kept = {}, self._plan.features.columns
        for key, column in values.items():
            if (shape := kept[key].shape if key in kept else ()) is not None and 0 not in shape:
                numbers = columns.to_numpy(column, shape, "float64")
                self._pooled.setdefault(key, PooledValues(self._scratch / str(len(self._pooled)))).add(numbers)
                figures[key] = value_figures(numbers)
        return figures

    def _flush_episodes(self) -> None:
        if self._waiting:
            self._episodes_file.write(pa.Table.from_pylist(self._waiting))
            self._waiting = []

    def finish(self) -> None:
        self._flush_episodes()
        pq.write_table(self.tasks.table(), self._root / "meta/tasks.parquet")
        figures = {key: pooled.figures() for key, pooled in self._pooled.items()}
        figures |= {key: picture_figures(h, self._cameras[key], self.frames) for key, h in self._histograms.items()}
        origin = self._plan.origin
        for name, content in {"stats": figures, "info": self._info(), "modality": origin and origin.modality}.items():
            if content:
                (self._root / "meta" / f"{name}.json").write_text(json.dumps(content, indent=2) + "\n")

    def _info(self) -> dict[str, Any]:
        plan, features = self._plan, self._plan.features
        return {
            "robot_type": plan.robot,
            **(plan.origin.info if plan.origin else {}),
            "codebase_version": "v3.0",
            "total_episodes": self.episodes,
            "total_frames": self.frames,
            "total_tasks": len(self.tasks.texts),
            "chunks_size": _FILES_A_FOLDER,
            "data_files_size_in_mb": _DATA_FILE_MB,
            "video_files_size_in_mb": _VIDEO_FILE_MB,
            "fps": plan.fps,
            "splits": {"train": f"0:{self.episodes}"},
            "data_path": _DATA_PATH,
            "video_path": _VIDEO_PATH if features.has_video else None,
            "features": {
                **{key: column.declared for key, column in features.columns.items()},
                **{key: declaration(camera, self.formats[key], plan.fps) for key, camera in self._cameras.items()},
                **features.counters,
            },
        }


@contextmanager
def new_dataset(root: Path, plan: Plan) -> Iterator[Dataset]:
    with ExitStack() as cleanup:
        dataset = Dataset(root, plan, Path(cleanup.enter_context(TemporaryDirectory(dir=root))), cleanup)
        yield dataset
        dataset.finish()
