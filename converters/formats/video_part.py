"""One episode's packets out of a video that holds several."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property, partial
from itertools import chain
from pathlib import Path
from typing import Any

import av

from ...schema.errors import SourceError
from ...schema.video import remux
from ...schema.video.versions import last_place, offset_after, open_input
from .checks import require_file
from .parts import Hash, Part, remembered
from .paths import RemoteFile, SourcePath
from .video_file import OPEN_OPTIONS, explaining_errors, video_of

_MOST_TICKS = 1 << 62


def video_part(
    file: SourcePath, start_s: float, stop_s: float, slot: str = "video", last_s: float | None = None
) -> Part:
    """The frames from the one nearest to `start_s` up to `stop_s`, with the rest of their GOPs, timed from `start_s`.

        part = video_part(file, 12.5, 30.0, slot="top")  # and in describe:
        video = VideoFile(paths["top.mp4"], "top.mp4", length_s=30.0 - 12.5)

    A worker keeps one file open for each `slot`, so give each camera its own. Times count from the file's first frame,
    unless `last_s`, where its last part is said to stop, shows that frames are missing before that one.
    """
    return Part((file,), partial(_cut, file, start_s, stop_s, slot, last_s), [start_s, stop_s, last_s])


@dataclass(frozen=True)
class VideoExtent:
    """What a shared video holds, to be compared with what its index says.

        is_short = video_extent(file, "top").length_s(30.0) < 29.9

    Args:
        start_s, end_s: in the file's own times, where its first frame begins and its last one ends.
        frame_s: the usual length of a frame.
        other_tracks: the kinds of those that a `video_part` leaves out, such as "audio".
    """

    start_s: float
    end_s: float
    frame_s: float
    other_tracks: tuple[str, ...]

    def length_s(self, last_s: float) -> float:
        """In the times of a `video_part` with that `last_s`."""
        lacks_start = self.start_s > 0 and abs(self.end_s - last_s) < abs(self.end_s - self.start_s - last_s)
        return self.end_s if lacks_start else self.end_s - self.start_s


def video_extent(file: SourcePath, slot: str = "video") -> VideoExtent:
    """From the file's header and its last GOP. It shares the open file with the `video_part` of the same slot.

    extent = video_extent(file, "top")
    """
    with explaining_errors(file):
        return _opened(file, slot).extent


def _opened(file: SourcePath, slot: str) -> "_SharedVideo":
    return remembered(f"video of {slot}", file.version, lambda: _SharedVideo(file))


def _cut(
    file: SourcePath, start_s: float, stop_s: float, slot: str, last_s: float | None, out: Path, hash_of: Hash
) -> None:
    with explaining_errors(file):
        shared = _opened(file, slot)
        hash_of(shared.stream.codec_context.extradata or b"")

        def hashed() -> Iterator[Any]:
            for packet in shared.packets(start_s, stop_s, last_s):
                hash_of(f"{packet.size} at {float(packet.pts * shared.stream.time_base):.4f}".encode())
                hash_of(packet)
                yield packet

        remux.mux_as_timed(str(out), shared.stream, hashed())


class _SharedVideo:
    def __init__(self, file: SourcePath) -> None:
        require_file(file)
        self._file, self._remote = file, file.open() if file.bucket else None
        self._container: Any = open_input(self._remote or file.key, OPEN_OPTIONS)
        self.stream = video_of(self._container, file)
        self._half_frame = (
            Fraction(1, 2) / (self.stream.average_rate or self.stream.guessed_rate or 30) / self.stream.time_base
        )

    @cached_property
    def extent(self) -> VideoExtent:
        stream, tick = self.stream, self.stream.time_base
        first = stream.start_time or 0
        # Holes lower the average rate. Uneven times raise the guessed one without bounds.
        rates = [rate for rate in (stream.guessed_rate, stream.average_rate) if rate] or [30]
        frame = 1 / Fraction(rates[0] if rates[0] < 2 * rates[-1] else rates[-1]) / tick
        end = first + (stream.duration or 0)
        with suppress(SourceError, av.FFmpegError):  # a file that is cut off fails the episodes that lie there
            # A header may leave out the last frame's length, and some have no length at all.
            packets = self._from_keyframe(end if stream.duration else _MOST_TICKS >> 20, 0)
            end = max([end, *(packet.pts + frame for packet in packets if not packet.is_discard)])
        others = tuple(other.type for other in self._container.streams if other != stream)
        return VideoExtent(float(first * tick), float(end * tick), float(frame * tick), others)

    def packets(self, start_s: float, stop_s: float, last_s: float | None) -> Iterator[Any]:
        """With `start_s` at time 0. Only one GOP is held at a time."""
        tick = self.stream.time_base
        start, length = self._zero(last_s) + Fraction(start_s) / tick, Fraction(stop_s - start_s) / tick
        if not abs(start) + abs(length) < _MOST_TICKS:
            raise SourceError(f"{self._file} has no frames from {start_s:g} to {stop_s:g} s.")
        low, high = float(start - self._half_frame), float(start + self._half_frame)
        demuxed, opening = self._from_keyframe(high, float(start + length)), list[Any]()
        # No later packet is shown before it is decoded, so the first frame is known once the decoding times pass it.
        for packet in demuxed:
            opening = [packet] if packet.is_keyframe and packet.pts < high else [*opening, packet]
            if _decoded_at(packet) >= high:
                break
        first = min((packet.pts for packet in opening if low <= packet.pts < low + length), default=None)
        if first is None:
            raise SourceError(f"{self._file} has no frame from {start_s:.3f} to {stop_s:.3f} s. It may be cut off.")
        frame = 2 * self._half_frame
        zero = first - round(round((first - start) / frame) * frame)  # earlier, if its first frames are missing
        opening = opening[
            max((n for n, each in enumerate(opening) if each.is_keyframe and each.pts <= first), default=0) :
        ]
        if zero < first and opening[0].pts < first:
            raise SourceError(f"{self._file} lacks the frames at {start_s:.3f} s, on which those after them depend.")
        stop, waiting = float(zero + length - self._half_frame), []
        for packet in chain(opening, demuxed):
            if _decoded_at(packet) >= stop:
                return
            waiting.append(packet)
            if first <= packet.pts < stop:  # what comes after the last such packet is the next episode's alone
                for each in waiting:
                    each.pts, each.dts = each.pts - zero, None if each.dts is None else each.dts - zero
                yield from waiting
                waiting = []

    def _zero(self, last_s: float | None) -> int:
        first = int(self.stream.start_time or 0)
        return 0 if first > 0 and last_s is not None and self.extent.length_s(last_s) == self.extent.end_s else first

    def _from_keyframe(self, before: float, until: float) -> Iterator[Any]:
        """From a keyframe that is shown before that time. In an open GOP, a seek may end on a later one."""
        if isinstance(self._remote, RemoteFile):
            self._remote.wanted_until = 0
            self._remote.wanted_until = offset_after(self.stream, int(until))
        target, step = int(before), int(2 * self._half_frame) + 1
        while True:
            self._container.seek(target, stream=self.stream)
            packets = self._whole_packets()
            first = next(packets, None)
            if first is None or first.pts < before or target < (self.stream.start_time or 0):
                return chain([first] if first else [], packets)
            target, step = target - step, 2 * step

    def _whole_packets(self) -> Iterator[Any]:
        for packet in self._container.demux(self.stream):
            is_end = not packet.size and packet.pts is None
            is_cut = is_end and last_place(self.stream)[1] > self._file.status().size
            if packet.is_corrupt or is_cut:
                raise SourceError(f"{self._file} is cut off. Copy it again.")
            if packet.size and packet.pts is None:
                raise SourceError(f"{self._file} has frames without a time.")
            if packet.size:
                yield packet


def _decoded_at(packet: Any) -> float:
    return float("-inf") if packet.dts is None else float(packet.dts)
