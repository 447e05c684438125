"""A dataset's features: where each one's values lie in the store, and how meta/info.json declares it."""

from dataclasses import dataclass, field
from enum import StrEnum, auto
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from epireel.export.origin import Derived
from epireel.export.tasks import Subtasks
from epireel.readers.episode import Episode
from epireel.schema.record import Key

Declared = dict[str, Any]
TIMESTAMP = "timestamp"
COUNTERS = ("frame_index", "episode_index", "index", "task_index")
DETAILS = ("video_info", "info")
"""The members of a camera's declaration that hold its facts."""
HAS_AUDIO = ("has_audio", "video.has_audio")
UNSHARED = "keys that the episodes do not share in one shape"


@dataclass(frozen=True)
class Column:
    name: str
    declared: Declared
    shape: tuple[int, ...] | None
    """Of a row as it is written, or None if it is not numbers of one shape."""
    kind: pa.DataType | None = None
    """The type that an imported column keeps. Others are written as the reader gives them."""

    def values(self, data: Episode, start: int, stop: int) -> pa.Array | pa.ChunkedArray:
        """LeRobot reads a shape of (1,) as a plain number."""
        if self.kind is not None:
            stored = data.table[self.name][start:stop]
            is_wrapped = self.shape == () and data.key_info[self.name].shape
            stored = pc.list_element(stored, 0) if is_wrapped else stored
            # Even a cast to its own type spoils a list of structs that have a field of nulls, as annotations do.
            return stored if stored.type == self.kind else stored.cast(self.kind)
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
    def details(self) -> Declared:
        members = [self.declared.get(name) for name in DETAILS]
        return {name: value for each in members if isinstance(each, dict) for name, value in each.items()}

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
    derived: dict[str, Derived] = field(default_factory=dict)
    subtasks: Subtasks = field(default_factory=Subtasks)
    skipped: dict[str, list[str]] = field(default_factory=dict)
    """By reason."""

    def skip(self, reason: str, name: str) -> None:
        if name not in self.skipped.setdefault(reason, []):
            self.skipped[reason].append(name)

    def unskip(self, name: str) -> None:
        left = {reason: [each for each in names if each != name] for reason, names in self.skipped.items()}
        self.skipped = {reason: names for reason, names in left.items() if names}

    def replace(self, key: str) -> None:
        """Makes way for a feature that holds what this column does, and more."""
        self.columns.pop(key, None)
        self.unskip(key)

    def declared_columns(self) -> dict[str, Declared]:
        """All but the cameras and the counters."""
        derived = {
            key: {"dtype": each.dtype, "shape": list(each.shape) or [1], "names": None}
            for key, each in self.derived.items()
        }
        return {key: column.declared for key, column in self.columns.items()} | derived | self.subtasks.declared()

    def shape_of(self, key: str) -> tuple[int, ...] | None:
        """Of a row of anything but a camera, or None if it is not numbers of one shape."""
        found = self.columns.get(key) or self.derived.get(key)
        return found.shape if found else () if key in self.counters or key in self.subtasks.numeric else None

    @property
    def has_video(self) -> bool:
        return any(camera.form is Form.VIDEO for camera in self.cameras.values())


def written_shape(key: Key) -> tuple[int, ...]:
    return () if key.shape == (1,) else key.shape


def sixteen_bit_kind(key: Key) -> str:
    """As the list of what is left out calls it."""
    return "depth" if key.kind == "depth" else "16-bit grey"
