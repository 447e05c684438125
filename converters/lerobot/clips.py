"""Each episode's clip in a shared video.

A row is good only if its picture is known to be its own. So all the times that the episode list gives for a file are
checked against that file. Only times, counts and keyframes are compared, never pictures.

These habits of writers are corrected: times that continue from the file before, a `to_timestamp` that is the last
frame's own time or far too late, and times at another rate than the file's, such as 30 for 29.97. Holes between clips,
as deleted episodes leave them, are fine.

A clip is in doubt if it overlaps another, or if it has a hole on one side and an equal overlap on the other. If the
file is longer or shorter than the list says, frames were added or lost at an unknown place. Then all of its clips are
in doubt, except those that keyframes confirm. So a last episode that was deleted from all but the video puts its file
in doubt: its frames look like extra frames anywhere else.
"""

import hashlib
import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from epireel.converters.api import Part, SourceError, SourcePath, VideoExtent, remembered, video_extent, video_part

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
    """The lengths of episodes that may follow in the file, but have no valid times. NaN if unknown."""

    def as_listed(self, number: int) -> Part:
        """The part by the list alone, without any correction."""
        numbers, starts, stops, _ = self.listed.T
        (row,) = np.flatnonzero(numbers == number)
        following = starts[starts > starts[row]].min(initial=math.inf)
        stop = _stop_before(float(stops[row]), float(following))
        return video_part(self.file, float(starts[row]), stop, self.key, float(stops.max()))

    def part(self, number: int) -> Part:
        """Its neighbours' times decide too, so it is cut again when they change."""
        listed = hashlib.sha256(self.listed.tobytes()).hexdigest()
        return Part((self.file,), partial(self._cut, number), [number, listed, self.unplaced])

    def _cut(self, number: int, out: Path, hash_of: Callable[[Any], None]) -> None:
        clips, last = self._placed()
        clip = clips[number]
        video_part(self.file, clip.start, clip.stop, self.key, last, self.fps, in_memory=True).cut(out, hash_of)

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
    """Corrects the listed clips of one file, and finds those that are in doubt."""

    def __init__(self, video: SharedVideo) -> None:
        self._video, self._extent = video, video.extent()
        self._frame = self._extent.frame_s
        self._half, self._spare = self._frame / 2, (SPARE_FRAMES + 0.5) * self._frame
        self._unplaced, self._fps = dict(video.unplaced), video.fps

    def result(self) -> tuple[dict[int, Clip], float]:
        """The clips by episode, and where the last one stops."""
        listed = [
            Clip(int(number), start, stop, int(rows)) for number, start, stop, rows in self._video.listed.tolist()
        ]
        clips = self._from_own_start(self._with_last_frames(self._cut_back(listed, math.inf)))
        clips = self._at_own_rate(self._cut_back(clips, self._extent.end_s))
        inside = self._inside(clips)
        last = max(clip.stop for clip in inside)
        length = self._extent.length_s(last)
        inside = self._with_some_last_frames(inside, length)
        doubts = self._overlaps(inside)
        surplus = self._unexplained(inside, length)
        doubts = self._doubts_of_total(inside, length, surplus) | self._shifts(inside, surplus) | doubts
        starts = np.array([clip.start for clip in inside] + [math.inf])
        placed = {clip.number: clip for clip in clips}
        for clip in inside:
            stop = _stop_before(clip.stop, float(starts[starts.searchsorted(clip.start, "right")]))
            placed[clip.number] = replace(clip, stop=stop, doubt=doubts.get(clip.number, clip.doubt))
        return placed, max(clip.stop for clip in inside)

    def _lacking(self, clip: Clip) -> int:
        """How many rows it has beyond its span."""
        return round(clip.rows - (clip.stop - clip.start) * self._fps)

    def _extended(self, clip: Clip) -> Clip:
        return replace(clip, stop=clip.stop + 1 / self._fps)

    def _stop_by_rows(self, clip: Clip) -> float:
        return clip.start + clip.rows / self._fps

    def _cut_back(self, clips: list[Clip], end: float) -> list[Clip]:
        """A clip that reaches into the next, or past `end`, though its rows do not, has a wrong to_timestamp."""
        starts, cut = np.array([clip.start for clip in clips] + [math.inf]), []
        for clip in clips:
            limit = min(float(starts[starts.searchsorted(clip.start, "right")]), end)
            stop = self._stop_by_rows(clip)
            is_wrong = stop - self._half < limit < clip.stop - max(_SLIGHT_OVERLAP_S, self._half)
            doubt = f"its times in {self._video.name} do not fit its length" if limit - stop > self._half else None
            cut.append(replace(clip, stop=stop, doubt=doubt) if is_wrong else clip)
        return cut

    def _at_own_rate(self, clips: list[Clip]) -> list[Clip]:
        """Times that miss the file's end, but count as many frames as it has, were made at another rate."""
        last, length = max(clip.stop for clip in clips), self._extent.end_s - self._extent.start_s
        scale = self._fps * self._frame
        if not abs(last * scale - length) < self._half <= abs(last - length) or any(map(self._lacking, clips)):
            return clips
        self._fps = 1 / self._frame
        return [replace(clip, start=clip.start * scale, stop=clip.stop * scale) for clip in clips]

    def _with_last_frames(self, clips: list[Clip]) -> list[Clip]:
        """Some writers give the last frame's own time as to_timestamp. Then each span has room for one more."""
        has_room = all(after.start - before.stop > self._half for before, after in pairwise(clips))
        if len(clips) > 1 and has_room and all(self._lacking(clip) == 1 for clip in clips):
            return list(map(self._extended, clips))
        return clips

    def _with_some_last_frames(self, clips: list[Clip], length: float) -> list[Clip]:
        """The same for single clips: exactly one unclaimed frame must follow it."""
        following = [*(clip.start for clip in clips[1:]), length]
        return [
            self._extended(clip) if self._lacking(clip) == 1 and round((after - clip.stop) / self._frame) == 1 else clip
            for clip, after in zip(clips, following, strict=True)
        ]

    def _from_own_start(self, clips: list[Clip]) -> list[Clip]:
        """If the times continue from the file before, they count from the first clip's start."""
        start, last = clips[0].start, max(clip.stop for clip in clips)
        as_listed = self._extent.length_s(last) - last
        as_run_on = self._extent.end_s - self._extent.start_s - (last - start)
        if as_listed < -self._half < as_run_on < self._spare and as_run_on < -as_listed - self._half:
            return [replace(clip, start=clip.start - start, stop=clip.stop - start) for clip in clips]
        return clips

    def _inside(self, clips: list[Clip]) -> list[Clip]:
        """A clip far past the file's end is one wrong entry, and says nothing of the others."""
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
        """The seconds by which the file is longer than its clips, or shorter, without a known reason."""
        last = max(clips, key=lambda clip: clip.stop)
        surplus = length - last.stop
        if len(clips) > 1 and abs(self._stop_by_rows(last) - length) < self._half:
            return 0
        # The episodes that follow may have been deleted from the list, or have broken entries.
        least = max(min(clip.stop - clip.start for clip in clips) / 2, self._spare)
        rest, number = surplus, last.number + 1
        while rest > self._half and number in self._unplaced:
            if math.isnan(rows := self._unplaced[number]):
                return 0 if rest > least else surplus
            rest, number = rest - rows / self._fps, number + 1
        return 0 if abs(rest) <= self._half else surplus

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

    def _doubts_of_total(self, clips: list[Clip], length: float, surplus: float) -> dict[int, str]:
        """Frames that were lost or added anywhere in the file shift all that follows them."""
        spare = round(surplus / self._frame)
        # A file's only clip may have the spare frames that a cut leaves. One that is the whole file may lack some too.
        fewest = -math.inf if clips[0].start < self._half else 0
        if not spare or (len(clips) == 1 and fewest <= spare <= SPARE_FRAMES):
            return {}
        known = 0
        with suppress(SourceError):  # a file that cannot be read to its end shows nothing
            zero = self._extent.end_s - length
            frames = [(round((time - zero) / self._frame), is_key) for time, is_key in self._extent.frames()]
            spans = [(round(clip.start / self._frame), round(clip.stop / self._frame)) for clip in clips]
            known = _known_clips(spans, frames, spare)
        doubt = (
            f"{self._video.name} has {abs(spare):,} {'frame' if abs(spare) == 1 else 'frames'} "
            f"{'more' if spare > 0 else 'fewer'} than the episode list says, at an unknown place"
        )
        return {clip.number: doubt for clip in clips[known:]}


def _known_clips(spans: list[tuple[int, int]], frames: list[tuple[int, bool]], spare: int) -> int:
    """How many of the first clips are where the list says, in a file with `spare` frames too many. Units are frames.

    LeRobot encodes each clip alone, so each starts on a keyframe. That proves little if every second frame is one. A
    keyframe shows a join only if its distance from the one before occurs within no clip. The clips before the last
    such join are confirmed. A file that was encoded in one piece shows no join.
    """
    edges, keys = {edge for span in spans for edge in span}, [frame for frame, is_key in frames if is_key]
    end, last_start = max(edges) + spare, spans[-1][0]
    if spare > 0 and frames and frames[-1][0] == max(edges) - 1:
        return len(spans)  # only its header is too long
    if (spare < 0 and end not in edges) or not {start for start, _ in spans if start < end} <= set(keys):
        return 0
    usual = {key - before for before, key in pairwise(keys) if key not in edges}
    # Another edge may have moved to this place.
    joins = [
        key for before, key in pairwise(keys) if key in edges and key - before not in usual and key - spare not in edges
    ]
    if not joins:
        return 0
    if spare < 0:  # if the file ended with a clip that seems to be missing, that would start here
        is_settled = {end - (stop - start) for start, stop in spans if start >= end}.isdisjoint(keys)
    else:
        is_settled = spare <= SPARE_FRAMES and set(keys).isdisjoint(range(last_start + 1, last_start + spare + 1))
    # A clip whose start is known may have as many spare frames as one with a file of its own.
    known_until = joins[-1] + 1 if 0 < spare <= SPARE_FRAMES else joins[-1]
    return len(spans) if is_settled else sum(start < known_until for start, _ in spans)
