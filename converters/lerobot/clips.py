"""Each episode's clip in a shared video, from holding all the list's times for that file against the file."""

import hashlib
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..api import Part, SourcePath, VideoExtent, remembered, video_extent, video_part

SPARE_FRAMES = 2
_SLIGHT_OVERLAP_S = 0.2


@dataclass(frozen=True)
class Clip:
    number: int
    start: float
    stop: float
    rows: int
    doubt: str | None = None
    """Why its frames may be another episode's, or shifted."""


@dataclass(frozen=True)
class SharedVideo:
    """What the list says of one file."""

    file: SourcePath
    name: str
    key: str
    fps: float
    listed: NDArray[np.float64]
    """A row for each episode, in the order of time: its number, start, stop and length. Every job carries this."""
    unplaced: dict[int, float]
    """The lengths of episodes that may follow its own, and that the list does not place. NaN where unknown."""

    def as_listed(self, number: int) -> Part:
        """By the list alone, without opening the file."""
        numbers, starts, stops, _ = self.listed.T
        (row,) = np.flatnonzero(numbers == number)
        following = starts[starts > starts[row]].min(initial=math.inf)
        stop = _stop_before(float(stops[row]), float(following))
        return video_part(self.file, float(starts[row]), stop, self.key, float(stops.max()))

    def part(self, number: int) -> Part:
        """Its neighbours' times decide too, so it is looked at again when they change."""
        listed = hashlib.sha256(self.listed.tobytes()).hexdigest()
        return Part((self.file,), partial(self._cut, number), [number, listed, self.unplaced])

    def _cut(self, number: int, out: Path, hash_of: Callable[[Any], None]) -> None:
        clips, last = self._placed()
        video_part(self.file, clips[number].start, clips[number].stop, self.key, last, self.fps).cut(out, hash_of)

    def clip(self, number: int) -> Clip:
        return self._placed()[0][number]

    def extent(self) -> VideoExtent:
        return video_extent(self.file, self.key, self.fps)

    def _placed(self) -> tuple[dict[int, Clip], float]:
        key = (self.file.version, self.listed.tobytes(), repr(self.unplaced))
        return remembered(f"clips of {self.key}", key, lambda: _Placing(self).result())


def _stop_before(stop: float, following: float) -> float:
    """A video that is a few frames short must not end in the next episode's."""
    return following if stop - _SLIGHT_OVERLAP_S < following < stop else stop


class _Placing:
    def __init__(self, video: SharedVideo) -> None:
        self._video, self._extent = video, video.extent()
        self._frame = self._extent.frame_s
        self._half, self._spare = self._frame / 2, (SPARE_FRAMES + 0.5) * self._frame
        self._unplaced = dict(video.unplaced)

    def result(self) -> tuple[dict[int, Clip], float]:
        """The clips by episode, and where the last one stops."""
        listed = [
            Clip(int(number), start, stop, int(rows)) for number, start, stop, rows in self._video.listed.tolist()
        ]
        clips = self._from_own_start(self._with_last_frames(listed))
        inside = self._inside(clips)
        last = max(clip.stop for clip in inside)
        length = self._extent.length_s(last)
        inside = self._with_some_last_frames(inside, length)
        doubts = self._overlaps(inside)
        surplus = self._unexplained(inside, length)
        doubts = self._shifts(inside, surplus) | doubts
        of_all = self._doubt_of_total(inside, surplus)
        starts = np.array([clip.start for clip in inside] + [math.inf])
        placed = {clip.number: clip for clip in clips}
        for clip in inside:
            stop = _stop_before(clip.stop, float(starts[starts.searchsorted(clip.start, "right")]))
            placed[clip.number] = replace(clip, stop=stop, doubt=doubts.get(clip.number, of_all))
        return placed, max(clip.stop for clip in inside)

    def _lacking(self, clip: Clip) -> int:
        """How many rows it has beyond its span."""
        return round(clip.rows - (clip.stop - clip.start) * self._video.fps)

    def _extended(self, clip: Clip) -> Clip:
        return replace(clip, stop=clip.stop + 1 / self._video.fps)

    def _with_last_frames(self, clips: list[Clip]) -> list[Clip]:
        """Some writers give the last frame's own time as to_timestamp. Then each span has room for one more."""
        has_room = all(after.start - before.stop > self._half for before, after in pairwise(clips))
        if len(clips) > 1 and has_room and all(self._lacking(clip) == 1 for clip in clips):
            return list(map(self._extended, clips))
        return clips

    def _with_some_last_frames(self, clips: list[Clip], length: float) -> list[Clip]:
        """The same where only some spans are so, or there is one: the frame after it must be all that nobody claims."""
        following = [*(clip.start for clip in clips[1:]), length]
        return [
            self._extended(clip) if self._lacking(clip) == 1 and round((after - clip.stop) / self._frame) == 1 else clip
            for clip, after in zip(clips, following, strict=True)
        ]

    def _from_own_start(self, clips: list[Clip]) -> list[Clip]:
        """Where the times run on from the file before, this one is as long as its clips, and not as their last time."""
        start, last = clips[0].start, max(clip.stop for clip in clips)
        as_listed = self._extent.length_s(last) - last
        as_run_on = self._extent.end_s - self._extent.start_s - (last - start)
        if as_listed < -self._half < as_run_on < self._spare and as_run_on < -as_listed - self._half:
            return [replace(clip, start=clip.start - start, stop=clip.stop - start) for clip in clips]
        return clips

    def _inside(self, clips: list[Clip]) -> list[Clip]:
        """A clip that lies far past the file's end is one wrong entry, and says nothing of the others."""
        for count, (before, after) in enumerate(pairwise(clips), 1):
            if after.start > max(before.stop + self._spare, self._extent.end_s - self._half):
                self._unplaced |= {clip.number: clip.rows for clip in clips[count:]}
                return clips[:count]
        return clips

    def _overlaps(self, clips: list[Clip]) -> dict[int, str]:
        doubts, reaching = {}, clips[0]
        for clip in clips[1:]:
            shared = min(reaching.stop, clip.stop) - clip.start
            is_slight = shared < max(_SLIGHT_OVERLAP_S, self._half) and reaching.stop < clip.stop
            if shared > self._half and (not is_slight or clip.start - reaching.start < self._half):
                for one, other in ((reaching, clip), (clip, reaching)):
                    doubts[one.number] = f"episode {other.number} claims the same frames of {self._video.name}"
                    self._unplaced[one.number] = one.rows
            reaching = max(reaching, clip, key=lambda each: each.stop)
        return doubts

    def _unexplained(self, clips: list[Clip], length: float) -> float:
        """The seconds by which the file is longer than its clips, or shorter, and which nothing accounts for."""
        last = max(clips, key=lambda clip: clip.stop)
        surplus = length - last.stop
        if surplus < -self._half:
            ends_with_rows = abs(last.start + last.rows / self._video.fps - length) < self._half
            return 0 if ends_with_rows or self._lacks_last_clips(clips, length, -surplus) else surplus
        # The episodes that follow may have been deleted from the list, or have broken entries.
        shortest = min(clip.stop - clip.start for clip in clips)
        least = max(shortest / 2, self._spare)
        rest, number = surplus, last.number + 1
        while rest > self._spare and number in self._unplaced:
            if math.isnan(rows := self._unplaced[number]):
                return 0 if rest > least else surplus
            rest, number = rest - rows / self._video.fps, number + 1
            if -self._half < rest < self._spare:
                return 0
        # Holes show that the file has footage of no episode, and that the times are no sums of lengths.
        return 0 if rest == surplus > least and max(self._gaps(clips)) > least else surplus

    def _lacks_last_clips(self, clips: list[Clip], length: float, lacking: float) -> bool:
        """The file ends just where a clip does, and no earlier run of clips is as long as what it lacks."""
        stops = np.array([clip.stop for clip in clips])
        earlier = np.array([clip.start for clip in clips if clip.start < length - self._half])
        if not (np.abs(stops - length) < self._half).any():
            return False
        return not any((np.abs(stops - start - lacking) < self._half).any() for start in earlier)

    def _gaps(self, clips: list[Clip]) -> list[float]:
        """Before each clip. An overlap is negative."""
        reached = np.maximum.accumulate([0, *(clip.stop for clip in clips[:-1])])
        return [clip.start - before for clip, before in zip(clips, reached.tolist(), strict=True)]

    def _shifts(self, clips: list[Clip], surplus: float) -> dict[int, str]:
        """A hole and an overlap of one size, on the two sides of some clips, mean that their times are off by that."""
        gaps = [round(gap / self._frame) for gap in (*self._gaps(clips), surplus)]
        edges = [number for number, gap in enumerate(gaps) if gap]
        shifted = [clip for one, two in pairwise(edges) if gaps[one] == -gaps[two] for clip in clips[one:two]]
        shifted += [clip for clip, gap in zip(clips, gaps, strict=False) if gap and gap == self._lacking(clip)]
        return {clip.number: f"its times in {self._video.name} do not fit those of its neighbours" for clip in shifted}

    def _doubt_of_total(self, clips: list[Clip], surplus: float) -> str | None:
        """Frames that were lost or added anywhere in the file shift all that follows them."""
        if surplus < -self._half and len(clips) == 1 and clips[0].start < self._half:
            return None  # it gets the whole file, which is held against its rows
        # Spare frames do not lie at the end if an earlier episode lacks some.
        allowed = self._half if any(self._lacking(clip) > 0 for clip in clips[:-1]) else self._spare
        if -self._half <= surplus <= allowed:
            return None
        frames = round(abs(surplus) / self._frame)
        return (
            f"{self._video.name} has {frames:,} {'frame' if frames == 1 else 'frames'} "
            f"{'more' if surplus > 0 else 'fewer'} than the episode list says, and nothing tells where"
        )
