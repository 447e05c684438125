"""The cameras, and which frame of each goes with which row.

A camera has a video and a file of timestamps. A *tick* is the number of an entry in that file. Frame i usually has tick
i, but frames may have been dropped, and timestamps may be out of order or missing. Where the files show what happened,
the pairing follows that, with a note. Where they do not, the rows are marked as a doubtful pairing.
"""

import re
from bisect import bisect_right
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from epireel.converters.api import (
    SourceError,
    Span,
    Topic,
    VideoFile,
    nearest,
    read_times,
    slug,
    spans_where,
    without_strays,
)
from epireel.converters.karma.arms import side_of

VIDEO_SUFFIX = "-images-rgb.mp4"
TIMES_SUFFIX = "-rgb-timestamp.npy"
GAP_PERIODS = 2
_MOST_UNEXPLAINED = 2
"""A recorder that stops may leave this many frames without timestamps, or timestamps without frames."""
_VIDEO = re.compile(r"(.*)-images-rgb(?:-(\w+)_rgb)?\.mp4", re.DOTALL)
_SHUFFLED_SHARE = 0.1
_OFF_THE_GRID = 0.25
_UNIX_TIME_FROM_S = 1e9


def camera_of(file: str) -> tuple[str, str] | None:
    """For a video, its node and its camera. The two eyes of a stereo node are two cameras with one timestamp file."""
    match = _VIDEO.fullmatch(file)
    return (match[1], f"{match[1]}_{match[2]}" if match[2] else match[1]) if match else None


def open_videos(paths: dict[str, Path], salvage: bool) -> dict[tuple[str, str], VideoFile]:
    """By node and camera."""
    return {camera: VideoFile(path, name, salvage) for name, path in paths.items() if (camera := camera_of(name))}


def read_cameras(
    videos: dict[tuple[str, str], VideoFile], paths: dict[str, Path], start_ns: int | None, align: str
) -> "list[Camera]":
    """The camera that gives the rows comes first. `start_ns` is where estimated times begin."""
    cameras: dict[str, Camera] = {}
    for (node, camera), video in videos.items():
        name, path = slug(camera), paths.get(node + TIMES_SUFFIX)
        if name in cameras:
            raise SourceError(f"{video.name} and {cameras[name].video.name} would both be the stream {name}.")
        if path is None and start_ns is None:
            raise SourceError(f"{paths[video.name]} has no timestamps, and the episode's start time is unknown.")
        estimate = (start_ns or 0) + np.round(np.arange(video.count) * 1e9 / float(video.rate)).astype(np.int64)
        cameras[name] = Camera(name, node, video, read_times(path) if path else estimate, path is None, align)
    return sorted(cameras.values(), key=lambda c: (c.name != "camera_top", "top" not in c.name, bool(side_of(c.name))))


class Doubt(NamedTuple):
    """From this frame on, a camera's pictures may belong to other rows."""

    frame: int
    cause: str
    """The rest of a sentence that starts with the camera's name."""


@dataclass(frozen=True)
class Camera:
    name: str
    node: str
    video: VideoFile
    stamps_ns: NDArray[Any]
    """As recorded. There may be more or fewer than frames."""
    is_estimated: bool
    align: str

    @cached_property
    def _own_ticks(self) -> NDArray[Any]:
        return _ticks_of_frames(self.video, self.stamps_ns)

    @cached_property
    def skips(self) -> list[tuple[int, int]]:
        """The video's lost packets, if they explain exactly the missing frames. `--align index` ignores them."""
        lacks = len(self.stamps_ns) - 1 - self._own_ticks[-1]
        return self.video.skips if self.align == "time" and lacks == sum(lost for _, lost in self.video.skips) else []

    @cached_property
    def _all_ticks(self) -> NDArray[Any]:
        ticks = self._own_ticks.copy()
        for frame, lost in self.skips:
            ticks[frame:] += lost
        return ticks

    @cached_property
    def ticks(self) -> NDArray[Any]:
        """For each frame that has a stamp, the stamp's number."""
        return self._all_ticks[self._all_ticks < len(self.stamps_ns)]

    @cached_property
    def clock(self) -> "Clock":
        return _clock_of(self.stamps_ns[: self._all_ticks[-1] + 1], 1e9 / self.video.rate)

    @property
    def has_holes(self) -> bool:
        return bool(self._all_ticks[-1] >= self.video.count)

    @property
    def ended_reason(self) -> str:
        return f"{self.name}_ended"

    def by_tick(self, rows: int, gives_times: bool) -> tuple[NDArray[Any], list[Span]]:
        """Pairs row i with tick i. Gives each row's frame, and the bad rows."""
        wanted = np.arange(rows)
        frames, has_ended = nearest(self._all_ticks, wanted), wanted > self._all_ticks[-1]
        gaps = spans_where((self._all_ticks[frames] != wanted) & ~has_ended, f"{self.name}_gap")
        lost = spans_where(self.clock.is_lost | self._is_claimed_twice(self.clock.times_ns), f"{self.name}_order")
        return frames, gaps + spans_where(has_ended, self.ended_reason) + (lost if gives_times else [])

    def by_time(self, row_times_ns: NDArray[Any]) -> tuple[NDArray[Any], list[Span]]:
        """Pairs each row with the frame nearest in time. Gives each row's frame, and the bad rows."""
        times = self.clock.times_ns[self.ticks]
        frames = nearest(times, row_times_ns)
        is_far = np.abs(times[frames] - row_times_ns) > GAP_PERIODS * self.clock.period_ns
        is_lost = self.clock.is_lost[self.ticks[frames]] | self._is_claimed_twice(row_times_ns)
        return frames, spans_where(is_far, f"{self.name}_gap") + spans_where(is_lost, f"{self.name}_order")

    def _is_claimed_twice(self, times_ns: NDArray[Any]) -> NDArray[Any]:
        """Where a clock stepped back, two frames have each time, and either may be the true one."""
        lost = np.sort(self.stamps_ns[np.flatnonzero(self.clock.is_lost)])
        if len(lost) < 2:
            return np.zeros(len(times_ns), bool)
        return np.asarray(np.abs(lost[nearest(lost, times_ns)] - times_ns) <= self.clock.period_ns)

    def notes(self) -> list[str]:
        notes, frames, stamps = list(self.video.notes), self.video.count, len(self.stamps_ns)
        counts = f"{self.name} has {frames} frames and {stamps} timestamps."
        if self.has_holes:
            missing = self._all_ticks[-1] + 1 - frames
            evidence = "frame numbers" if self.skips else "times"
            notes.append(
                f"{counts} The {evidence} in its video show which {missing} are missing, so it is paired by them."
            )
        if self._all_ticks[-1] + 1 < stamps and self.video.is_cut:
            notes.append(f"{counts} The last timestamps have no frame.")
        elif self._all_ticks[-1] + 1 != stamps:
            notes.append(
                f"{counts} The shorter count is used. It is unknown which ones are missing, so the pairing is in doubt."
            )
        if untrusted := self.clock.untrusted:
            count, lost = sum(stop - start for start, stop in untrusted), int(self.clock.is_lost.sum())
            result = f"For {lost} the order is lost, so their rows are bad" if lost else "None is far off"
            notes.append(
                f"The timestamps of {self.name} are out of order at frame {untrusted[0][0]}, {count} in all. Their "
                f"times are estimated from their neighbours. {result}."
            )
        return notes

    def doubt(self, arms_steps_ns: list[float], is_timed: bool) -> Doubt | None:
        """Why its pairing is doubtful, if it is. `is_timed` says that the pairing depends on its timestamps."""
        if is_timed and self.is_estimated:
            return Doubt(0, "has no timestamps")
        steps = [abs(self.clock.step_back_ns - step) for step in arms_steps_ns] if is_timed else []
        if round(max(steps, default=0) / (self.clock.period_ns or 1)) > _MOST_UNEXPLAINED:
            return Doubt(
                0,
                f"and the arms differ by {max(steps) / 1e9:.2f} s after one of their clocks steps back. It is unknown "
                "whether the times before or after the step are right",
            )
        spare = int(self._all_ticks[-1]) + 1 - len(self.stamps_ns)
        if spare > _MOST_UNEXPLAINED:
            holes = np.rint(np.diff(self.clock.times_ns) / (self.clock.period_ns or 1) - 1).clip(0)
            tick = np.flatnonzero(holes)[0] + 1 if holes.sum() == spare else 0
            return Doubt(int(self._all_ticks.searchsorted(tick)), f"lacks the timestamps of {spare} frames")
        if spare < -_MOST_UNEXPLAINED and not self.video.is_cut:
            return Doubt(0, f"lacks the frames of {-spare} timestamps")
        if spare < 0 and self.video.skips:
            return Doubt(self.video.skips[0][0], "has lost frames, so the later ones come early")
        return None

    def other_clock(self, times_ns: NDArray[Any], whose: str) -> str | None:
        """A sentence about its clock, if its times do not overlap with the given ones."""
        own = without_strays(self.clock.times_ns)
        if own[0] <= times_ns[-1] and times_ns[0] <= own[-1]:
            return None
        start = own[0] / 1e9
        kind = (
            f"a monotonic clock, not Unix time: it starts at {start:,.1f} s"
            if start < _UNIX_TIME_FROM_S
            else "another clock"
        )
        return f"{self.name} is stamped on {kind}, {abs(start - times_ns[0] / 1e9):,.1f} s from {whose}"


@dataclass(frozen=True)
class Clock:
    """Timestamps put in order. As few as possible are replaced by times between those of their neighbours."""

    times_ns: NDArray[Any]
    """For each tick, in order."""
    untrusted: list[tuple[int, int]]
    """The ticks whose stamps were out of order, and whose times are taken from their neighbours'."""
    is_lost: NDArray[Any]
    """For each tick, whether its stamp is so far out of order that its time is unknown."""
    period_ns: float
    stamps_ns: NDArray[Any]

    @property
    def step_back_ns(self) -> float:
        """The sum of its backward steps that are never made up again."""
        falls = np.diff(self.stamps_ns, prepend=self.stamps_ns[0])
        lasting = [falls[start : stop + 1] for start, stop in self.untrusted if self._is_lasting(start, stop)]
        return float(sum((self.period_ns - each[each < 0]).sum() for each in lasting))

    def _is_lasting(self, start: int, stop: int) -> bool:
        times, last = self.times_ns, len(self.times_ns) - 1
        if start == 0 or stop > last:
            # Stamps that share no time with the rest cannot be taken for the right ones.
            shares_time = self.stamps_ns[0] < times[-1] if start == 0 else self.stamps_ns[last] > times[0]
            return stop - start > _MOST_UNEXPLAINED and bool(shares_time)
        # If only these stamps are wrong, their neighbours are the usual distance apart.
        before, after = max(start - 3, 0), min(stop + 2, last)
        lack = (after - before) * self.period_ns - (times[after] - times[before])
        return bool(lack > max(1.5, (stop - start) / 2) * self.period_ns)


def step_back_of(arm: Topic) -> float:
    """How far its clock steps back, in ns. Disorder all through the file comes from the writer, not the clock."""
    if not arm.was_unordered or (np.diff(arm.unsorted_ns) < 0).mean() > _SHUFFLED_SHARE:
        return 0
    return _clock_of(arm.unsorted_ns, 0).step_back_ns


def _clock_of(stamps_ns: NDArray[Any], nominal_period_ns: float) -> Clock:
    times, is_kept = stamps_ns, np.ones(len(stamps_ns), bool)
    if (np.diff(stamps_ns) < 0).any():
        # Of two stamps out of order, either may be the wrong one. The more even result decides.
        choices = _longest_rising(stamps_ns), _longest_rising(-stamps_ns[::-1])[::-1]
        filled = [(_filled_in(stamps_ns, kept), kept) for kept in choices]
        times, is_kept = min(filled, key=lambda choice: np.diff(choice[0]).std())
    period = float(np.median(np.diff(times))) if len(times) > 1 else nominal_period_ns
    untrusted, is_lost = [(run.start, run.stop) for run in spans_where(~is_kept, "")], np.zeros(len(times), bool)
    for start, stop in untrusted:
        is_lost[start:stop] = np.abs(times - stamps_ns)[start:stop].max() > GAP_PERIODS * period
    return Clock(times, untrusted, is_lost, period, stamps_ns)


def _longest_rising(values: NDArray[Any]) -> NDArray[Any]:
    """A mask of the longest subsequence that never falls."""
    ends: list[int] = []
    lengths = []
    for value in values.tolist():
        lengths.append(length := bisect_right(ends, value))
        ends[length : length + 1] = [value]
    is_kept, wanted = np.zeros(len(values), bool), len(ends) - 1
    for number in reversed(range(len(values))):
        if lengths[number] == wanted:
            is_kept[number], wanted = True, wanted - 1
    return is_kept


def _filled_in(stamps_ns: NDArray[Any], is_kept: NDArray[Any]) -> NDArray[Any]:
    kept, ticks = np.flatnonzero(is_kept), np.arange(len(stamps_ns))
    before = kept[(np.searchsorted(kept, ticks, side="right") - 1).clip(0)]
    after = kept[np.searchsorted(kept, ticks).clip(max=len(kept) - 1)]
    rise = stamps_ns[after] - stamps_ns[before]
    return np.asarray(stamps_ns[before] + rise * (ticks - before) // np.maximum(after - before, 1))


def _ticks_of_frames(video: VideoFile, stamps_ns: NDArray[Any]) -> NDArray[Any]:
    """The recorder times a frame by its tick's number, so frames that were dropped leave a hole in the file's times."""
    frames, stamps = np.arange(video.count), len(stamps_ns)
    if video.count < 2:
        return frames
    steps = np.diff(video.seconds)
    period = float(np.mean(steps[steps < 1.5 * steps.min()])) if steps.min() > 0 else 0
    if not period or np.abs(steps / period - np.rint(steps / period)).max() > _OFF_THE_GRID:
        return frames
    if (
        video.count == stamps
        and np.abs((stamps_ns - stamps_ns[0]) / 1e9 - video.seconds).max() < 3 * _OFF_THE_GRID * period
    ):
        return frames  # the stamps have the same holes
    ticks = np.concatenate([[0], np.cumsum(np.rint(steps / period))]).astype(np.int64)
    lead = round(video.start_s / period)
    return ticks + lead if lead > 0 and ticks[-1] + lead < stamps else ticks
