"""When each frame of a camera was taken, from timestamps that may be out of order or outnumber the frames."""

from bisect import bisect_right
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from epireel.converters.api import Topic, VideoFile, spans_where

GAP_PERIODS = 2
MOST_UNEXPLAINED = 2
"""Frames. A recorder that stops may leave that many without their stamps, or the reverse."""
_SHUFFLED_SHARE = 0.1
_OFF_THE_GRID = 0.25


@dataclass(frozen=True)
class Clock:
    """A tick is an entry of the timestamp file."""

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
        """How far it steps back for good, in all."""
        falls = np.diff(self.stamps_ns, prepend=self.stamps_ns[0])
        lasting = [falls[start : stop + 1] for start, stop in self.untrusted if self._is_lasting(start, stop)]
        return float(sum((self.period_ns - each[each < 0]).sum() for each in lasting))

    def _is_lasting(self, start: int, stop: int) -> bool:
        times, last = self.times_ns, len(self.times_ns) - 1
        if start == 0 or stop > last:
            # Stamps that share no time with the rest cannot be taken for the right ones.
            shares_time = self.stamps_ns[0] < times[-1] if start == 0 else self.stamps_ns[last] > times[0]
            return stop - start > MOST_UNEXPLAINED and bool(shares_time)
        # Wrong stamps that come right again leave their neighbours as far apart as ever.
        before, after = max(start - 3, 0), min(stop + 2, last)
        lack = (after - before) * self.period_ns - (times[after] - times[before])
        return bool(lack > max(1.5, (stop - start) / 2) * self.period_ns)


def step_back_of(arm: Topic) -> float:
    """Messages that are out of order all through the file were only written so."""
    if not arm.was_unordered or (np.diff(arm.unsorted_ns) < 0).mean() > _SHUFFLED_SHARE:
        return 0
    return ordered(arm.unsorted_ns, 0).step_back_ns


def ordered(stamps_ns: NDArray[Any], nominal_period_ns: float) -> Clock:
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
    """A mask of the most values that never fall."""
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


def ticks_of_frames(video: VideoFile, stamps_ns: NDArray[Any]) -> NDArray[Any]:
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
