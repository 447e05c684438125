"""Where a dataset's rows, pictures and lists go. Each version of the format has its own way, and so has a link."""

import json
from abc import ABC, abstractmethod
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa

from epireel.export.pictures import Images, Video
from epireel.export.plan import Plan
from epireel.export.statistics import Figures
from epireel.export.tasks import Tasks
from epireel.readers.episode import Episode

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
