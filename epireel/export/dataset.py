"""A dataset's rows, statistics and features, gathered an episode at a time and handed to its layout."""

from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from epireel.export import layouts
from epireel.export.columns import Times, counters_of, task_annotations
from epireel.export.layouts import Exported, Layout
from epireel.export.pictures import Images, Video, VideoFormat, declaration
from epireel.export.statistics import Figures, PooledValues, new_histograms, picture_figures, value_figures
from epireel.export.tasks import Tasks, table_of_texts
from epireel.readers.episode import Episode
from epireel.readers.training.figures import blow_up_warning
from epireel.schema import columns


class Dataset:
    def __init__(self, files: Layout) -> None:
        self._files, self._plan = files, files.plan
        self._scratch = Path(files.cleanup.enter_context(TemporaryDirectory(dir=files.root)))
        self.episodes = self.frames = 0
        self.tasks = Tasks(self._plan.origin.tasks if self._plan.origin else {})
        self._cameras = self._plan.features.cameras
        self.formats = {key: Counter[VideoFormat]() for key in self._cameras}
        self._histograms = {key: new_histograms(camera) for key, camera in self._cameras.items()}
        self._pooled: dict[str, PooledValues] = {}

    def video_path(self, key: str) -> Path:
        """For the episode that is added next."""
        return self._files.video_path(key, self.episodes)

    def add(self, data: Episode, start: int, stop: int, times: Times, pictures: dict[str, Video | Images]) -> None:
        tasks, features = self.tasks.of_rows(data, start, stop), self._plan.features
        values = {key: column.values(data, start, stop) for key, column in features.columns.items()}
        values |= {key: pa.array(tasks).cast(values[key].type) for key in task_annotations(data, values)}
        values |= {key: each.values(data, start, stop) for key, each in features.derived.items()}
        values |= features.subtasks.values(data, start, times.seconds)
        counters = counters_of(data, start, times, tasks, self.episodes, self.frames)
        values |= {key: pa.array(column) for key, column in counters.items()}
        figures = self._pool(values)
        for key, each in pictures.items():
            figures[key] = picture_figures(each.histograms, self._cameras[key], stop - start)
            self._histograms[key] += each.histograms
            if isinstance(each, Video):
                self.formats[key][each.format] += 1
        self.tasks.keep_annotations(values)
        texts = self.tasks.of_episode(data, tasks)
        self._files.add(Exported(self.episodes, self.frames, data, start, stop, texts, values, pictures, figures))
        self.episodes, self.frames = self.episodes + 1, self.frames + stop - start

    def _pool(self, values: dict[str, pa.Array]) -> dict[str, Figures]:
        """Gives the episode's own figures."""
        figures = {}
        for key, column in values.items():
            if (shape := self._plan.features.shape_of(key)) is not None and 0 not in shape:
                numbers = columns.to_numpy(column, shape, "float64")
                self._pooled.setdefault(key, PooledValues(self._scratch / str(len(self._pooled)))).add(numbers)
                figures[key] = value_figures(numbers)
        return figures

    def finish(self) -> list[str]:
        """Gives warnings about the statistics."""
        figures = {key: pooled.figures() for key, pooled in self._pooled.items()}
        scaled = [
            key for key, each in self._plan.features.columns.items() if each.declared["dtype"].startswith("float")
        ]
        told = [blow_up_warning(key, figures[key]) for key in scaled if key in figures]
        figures |= {key: picture_figures(h, self._cameras[key], self.frames) for key, h in self._histograms.items()}
        if subtasks := self._plan.features.subtasks.table:
            pq.write_table(table_of_texts("subtask", subtasks), self._files.root / "meta/subtasks.parquet")
        self._files.finish(self._info(), figures, self.tasks)
        return list(filter(None, told))

    def _info(self) -> dict[str, Any]:
        plan, features = self._plan, self._plan.features
        declared = {
            **features.declared_columns(),
            **{key: declaration(camera, self.formats[key], plan.fps) for key, camera in self._cameras.items()},
            **features.counters,
        }
        return {
            "robot_type": plan.robot,
            **(plan.origin.info if plan.origin else {}),
            "total_episodes": self.episodes,
            "total_frames": self.frames,
            "total_tasks": len(self.tasks.texts),
            "chunks_size": layouts.FILES_A_FOLDER,
            "fps": plan.fps,
            "splits": {"test" if plan.split == "test" else "train": f"0:{self.episodes}"},
            "features": {key: each | {"fps": plan.fps} if "fps" in each else each for key, each in declared.items()},
        }
