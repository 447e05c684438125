"""What the rules look at in one episode, and the array helpers that they share."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from epireel.checks.traces import Traces
from epireel.readers.episode import Episode
from epireel.schema import spans
from epireel.schema.findings import Finding
from epireel.schema.migrations.records import usable_rate
from epireel.schema.record import DOUBTFUL_PAIRING, bounds
from epireel.schema.spans import Array
from epireel.schema.times import without_strays
from epireel.schema.video.chunk import BLOSC, PNG

LABELS = ("mask", "grey16")
"""The kinds of label image, of 8 and of 16 bits. They may be dark, never change, or have straight edges."""

_LABEL_NAME = re.compile(r"(?<![a-z])(masks?|labels?|seg|segm|segmentations?|semantic|panoptic|instances?)(?![a-z])")
_LABEL_LEVELS = 32
_MOSTLY_FLAT, _FLAT = 0.7, 0.9


@dataclass(frozen=True, eq=False)
class Series:
    """A state or an action, without the elements that the robot lacks."""

    raw: Array
    is_valid: Array
    names: list[str]
    whole: tuple[list[str], list[int]] | None = None
    """For a vector that robots share, all of its names, and the places of these elements among them."""

    @classmethod
    def of(cls, episode: Episode, key: str, order: list[str]) -> "Series":
        """If a shared vector has just the elements in `order`, they come in that order."""
        raw, names, absent = episode.column(key), getattr(episode.record, key).names, episode.key_info[key].absent
        is_valid = episode.column(f"{key}_valid")
        is_valid = is_valid if key == "state" else np.broadcast_to(is_valid[:, None], raw.shape)
        if absent is None:
            return cls(raw, is_valid, names)
        places = [place for place in range(len(names)) if place not in absent]
        if sorted(order) == sorted(names[place] for place in places):
            places.sort(key=lambda place: order.index(names[place]))
        return cls(raw[:, places], is_valid[:, places], [names[place] for place in places], (names, places))

    @cached_property
    def is_usable(self) -> Array:
        return np.asarray(self.is_valid & np.isfinite(self.raw))

    @cached_property
    def values(self) -> Array:
        """Where one is not usable, the last usable one takes its place."""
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
        """The range of the elements that move most. All steps are measured against this, and not against noise."""
        moving = self.ranges[self.ranges > 1e-3 * self.ranges.max(initial=0)]
        return float(np.percentile(moving, 75)) if len(moving) else 0.0

    @cached_property
    def changes_often(self) -> Array:
        """For each element, whether it changes in most rows. Others are read less often, are coarse, or rest."""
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
    """The rate that turns seconds into rows. It is the stored one, unless that is impossible."""
    stored_fps: float
    declared_fps: float
    times_ns: Array
    """Stray timestamps are replaced by estimates."""
    stray_by_s: Array
    """How far each timestamp is from that estimate."""
    state: Series
    action: Series
    kinds: dict[str, str]
    traces: Traces
    is_known_bad: Array
    """The rows that the converter or a shift has marked, but for a doubtful pairing, which a user may dismiss."""
    forces: dict[str, Array]
    """The columns of one number that may measure touch by other means than a gel's pictures."""

    @classmethod
    def of(cls, episode: Episode, traces: Traces) -> "Evidence":
        record, state = episode.record, Series.of(episode, "state", [])
        forces = [
            name for name, key in episode.key_info.items() if "force" in name.lower() and key.dtype.startswith("float")
        ]
        given = episode.column("timestamp_ns")
        times = without_strays(given)
        fps = usable_rate(record.fps, times, bool((times != given).any()))
        known_bad = [each for each in record.findings if each.reason.partition(":")[0] != DOUBTFUL_PAIRING]
        return cls(
            fps=fps,
            stored_fps=record.fps,
            declared_fps=record.declared_fps or fps,
            times_ns=times,
            stray_by_s=np.abs(given / 1e9 - times / 1e9),
            state=state,
            action=Series.of(episode, "action", state.names),
            kinds={name: _kind_of(episode, name, traces[name]) for name in record.streams},
            traces=traces,
            is_known_bad=spans.to_mask(bounds(known_bad), episode.frames),
            forces={name: episode.column(name).reshape(episode.frames, -1) for name in forces},
        )

    def __len__(self) -> int:
        return len(self.times_ns)

    def rows(self, seconds: float, least: int = 1) -> int:
        """At most one more than the episode has."""
        return max(least, round(min(seconds * self.fps, len(self) + 1)))

    def streams(self, *kinds: str) -> list[str]:
        return [name for name, kind in self.kinds.items() if kind in kinds]


def _kind_of(episode: Episode, name: str, trace: dict[str, Array]) -> str:
    """A mask of 8 bits is stored like a camera's picture. We know it by its flat areas, with its name or its levels.

    So a mask in lossy video or in colours needs a name such as "mask" or "seg". Without one it counts as a camera.
    """
    if (kind := episode.key_info[name].kind) != "rgb":
        return kind
    flat, is_dark, codec = trace["flat"], trace["bright"].max() < _LABEL_LEVELS, episode.record.streams[name].codec
    if _LABEL_NAME.search(re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()):
        return "mask" if is_dark or flat.mean() > _MOSTLY_FLAT else kind
    # A camera that is dead shows nothing, one that is covered has noise, and a lossy encoder flattens both.
    has_shapes = flat.mean() > _FLAT and flat.min() < 1
    has_labels = (is_dark and codec in (PNG, BLOSC, "ffv1")) or (codec == PNG and not trace["dark"].any())
    return "mask" if has_shapes and has_labels else kind


def mask_of(findings: Iterable[Finding], count: int) -> Array:
    return spans.to_mask([(each.start, each.stop) for each in findings], count)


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
