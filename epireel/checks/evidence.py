"""What the checks look at in one episode."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ..readers.episode import EpisodeReader
from ..schema import spans
from ..schema.record import bounds
from ..schema.spans import Array
from .traces import Traces


@dataclass(frozen=True, eq=False)
class Series:
    """A state or an action."""

    raw: Array
    is_valid: Array
    names: list[str]

    @cached_property
    def is_usable(self) -> Array:
        return np.asarray(self.is_valid & np.isfinite(self.raw))

    @cached_property
    def values(self) -> Array:
        """Where one is not usable, the last that was stands in."""
        rows = np.maximum.accumulate(np.where(self.is_usable, np.arange(len(self.raw))[:, None], 0))
        rows = np.maximum(rows, self.is_usable.argmax(axis=0))
        return np.nan_to_num(np.take_along_axis(self.raw, rows, axis=0).astype(np.float64), posinf=0, neginf=0)

    @cached_property
    def steps(self) -> Array:
        """From the row before. 0 beside a value that is not usable."""
        both = self.is_usable & np.roll(self.is_usable, 1, axis=0)
        return np.asarray(np.diff(self.values, axis=0, prepend=self.values[:1]) * both)

    @cached_property
    def ranges(self) -> Array:
        return (
            np.asarray(np.diff(np.percentile(self.values, [2, 98], axis=0), axis=0)[0]) if self.names else np.zeros(0)
        )

    @cached_property
    def scale(self) -> float:
        """How far its livelier elements range. The others are judged against this, and not against their noise."""
        moving = self.ranges[self.ranges > 1e-3 * self.ranges.max(initial=0)]
        return float(np.percentile(moving, 75)) if len(moving) else 0.0

    @cached_property
    def is_lively(self) -> Array:
        """For each element, whether it is new in most rows. Others are read less often, or are coarse, or rest."""
        return np.asarray(np.count_nonzero(self.steps, axis=0) > self.is_usable.sum(axis=0) / 2)

    def part(self, elements: Array) -> "Series":
        return Series(self.raw[:, elements], self.is_valid[:, elements], [self.names[each] for each in elements])

    @cached_property
    def speed(self) -> Array:
        """In scales a row. An element that ranges much further, as in another unit, does not drown the rest."""
        if not self.scale:
            return np.zeros(len(self.raw))
        return np.asarray(np.linalg.norm(self.steps / np.maximum(self.ranges / 2, self.scale), axis=1))

    def moved(self, start: int, stop: int) -> Array:
        """How far each element ranges in these rows, in scales."""
        return np.asarray(np.ptp(self.values[max(start, 0) : stop], axis=0) / (self.scale or math.inf))


@dataclass(frozen=True, eq=False)
class Evidence:
    fps: float
    declared_fps: float
    times_ns: Array
    state: Series
    action: Series
    kinds: dict[str, str]
    traces: Traces
    is_known_bad: Array
    """The rows that the converter or a shift has marked."""
    forces: dict[str, Array]
    """The columns of one number that may measure touch by other means than a gel's pictures."""

    @classmethod
    def of(cls, data: EpisodeReader, traces: Traces) -> "Evidence":
        record, action = data.record, data.column("action")
        is_valid = np.broadcast_to(data.column("action_valid")[:, None], action.shape)
        forces = [name for name, key in data.keys.items() if "force" in name.lower() and key.dtype.startswith("float")]
        return cls(
            fps=record.fps,
            declared_fps=record.declared_fps or record.fps,
            times_ns=data.column("timestamp_ns"),
            state=Series(data.column("state"), data.column("state_valid"), record.state.names),
            action=Series(action, is_valid, record.action.names),
            kinds={name: data.keys[name].kind for name in record.streams},
            traces=traces,
            is_known_bad=spans.to_mask(bounds(record.findings), data.frames),
            forces={name: data.column(name).reshape(data.frames, -1) for name in forces},
        )

    def __len__(self) -> int:
        return len(self.times_ns)

    def rows(self, seconds: float, least: int = 1) -> int:
        return max(least, round(seconds * self.fps))

    def streams(self, *kinds: str) -> list[str]:
        return [name for name, kind in self.kinds.items() if kind in kinds]


def runs(mask: Array, least: int = 1) -> list[tuple[int, int]]:
    return [(start, stop) for start, stop in spans.runs(mask).tolist() if stop - start >= least]


def bridged(mask: Array, most: int) -> Array:
    """With the holes of at most so many rows filled."""
    holes = [(start, stop) for start, stop in runs(~mask) if start > 0 and stop < len(mask) and stop - start <= most]
    return np.asarray(mask | spans.to_mask(holes, len(mask)))


def around(values: Array, reach: int) -> Array:
    """For each row, the values of the rows up to `reach` away. The ends repeat."""
    return sliding_window_view(np.pad(values, reach, "edge"), 2 * reach + 1)


def most(values: Array, start: int, stop: int) -> float:
    return float(values[max(start, 0) : max(stop, 0)].max(initial=0))


def is_switch(values: Array) -> bool:
    """Such as a gripper that is open or closed."""
    return bool(np.sort(np.unique(values, return_counts=True)[1])[-3:].sum() > 0.97 * len(values))
