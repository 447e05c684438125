"""Version 3.0: episodes share their files of rows, and the lists are Parquet."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from epireel.export import layout
from epireel.export.layout import Exported, Layout
from epireel.export.pictures import Video
from epireel.export.plan import Plan
from epireel.export.statistics import Figures
from epireel.export.tasks import Tasks, table_of_texts

_DATA_FILE_MB, _VIDEO_FILE_MB = 100, 200
_EPISODES_A_GROUP = 100
_NUMBERED = "chunk-{chunk_index:03d}/file-{file_index:03d}"
_DATA_PATH, _VIDEO_PATH = f"data/{_NUMBERED}.parquet", f"videos/{{video_key}}/{_NUMBERED}.mp4"


def _place(number: int) -> dict[str, int]:
    return {"chunk_index": number // layout.FILES_A_FOLDER, "file_index": number % layout.FILES_A_FOLDER}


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
