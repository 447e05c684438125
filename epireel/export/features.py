"""A dataset's features: where each one's values lie in the store, and how meta/info.json declares it."""

from dataclasses import dataclass, field
from enum import StrEnum, auto
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from ..readers.episode import EpisodeReader
from ..schema.record import Key

Declared = dict[str, Any]
TIMESTAMP = "timestamp"
COUNTERS = ("frame_index", "episode_index", "index", "task_index")
UNSHARED = "keys that the episodes do not share in one shape"


@dataclass(frozen=True)
class Column:
    name: str
    declared: Declared
    shape: tuple[int, ...] | None
    """Of a row as it is written, or None if it is not numbers of one shape."""
    kind: pa.DataType | None = None
    """The type that an imported column keeps. Others are written as the reader gives them."""

    def values(self, data: EpisodeReader, start: int, stop: int) -> pa.Array | pa.ChunkedArray:
        """LeRobot reads a shape of (1,) as a plain number."""
        if self.kind is not None:
            stored = data.table()[self.name][start:stop]
            is_wrapped = self.shape == () and data.keys[self.name].shape
            return (pc.list_element(stored, 0) if is_wrapped else stored).cast(self.kind)
        flat = pa.array(data.column(self.name)[start:stop].ravel())
        return pa.FixedSizeListArray.from_arrays(flat, self.shape[0]) if self.shape else flat


class Form(StrEnum):
    VIDEO = auto()
    IMAGES = auto()
    ORIGINAL_IMAGES = auto()
    """From the signal that holds them as they came."""


@dataclass(frozen=True)
class Camera:
    name: str
    key: Key
    declared: Declared
    form: Form = Form.VIDEO
    channels: int = 3
    full_scale: int = 255
    """What LeRobot's statistics count as 1: a metre or a millimetre, for depth."""

    @property
    def is_depth(self) -> bool:
        return self.key.kind == "depth"

    @property
    def originals(self) -> str:
        return f"{self.name}_originals"


@dataclass
class Features:
    """By the dataset's keys."""

    columns: dict[str, Column] = field(default_factory=dict)
    cameras: dict[str, Camera] = field(default_factory=dict)
    counters: dict[str, Declared] = field(
        default_factory=lambda: {
            key: {"dtype": "float32" if key == TIMESTAMP else "int64", "shape": [1], "names": None}
            for key in (TIMESTAMP, *COUNTERS)
        }
    )
    skipped: dict[str, list[str]] = field(default_factory=dict)
    """By reason."""

    def skip(self, reason: str, name: str) -> None:
        if name not in self.skipped.setdefault(reason, []):
            self.skipped[reason].append(name)

    @property
    def has_video(self) -> bool:
        return any(camera.form is Form.VIDEO for camera in self.cameras.values())


def written_shape(key: Key) -> tuple[int, ...]:
    return () if key.shape == (1,) else key.shape
