"""Episodes that share a file, such as a video or a table. Each takes its own part of it.

A worker keeps such a file open between episodes, so its index is read once in each process. A change of parameter sets
in an earlier episode of a shared video is not noticed.
"""

import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property, partial
from itertools import chain
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
from cachetools import LRUCache

from epireel.converters.formats.paths import RemoteFile, SourcePath, require_file
from epireel.converters.formats.video_file import HELD_BYTES, OPEN_OPTIONS, explaining_errors, held_clips, video_of
from epireel.schema.columns import is_list, unnested
from epireel.schema.errors import SourceError
from epireel.schema.video import remux
from epireel.schema.video.versions import last_place, offset_after, open_input

T = TypeVar("T")
Hash = Callable[[Any], None]
_MOST_SLOTS = 32
_MOST_TICKS = 1 << 62
_local = threading.local()


@dataclass(frozen=True)
class Part:
    """One episode's share of files that hold several episodes. It stays the same when others are added to the files.

        Recording(parts={"top.mp4": video_part(file, 12.5, 30.0)}, describe=describe)

    Args:
        files: the files that it is cut from.
        cut: writes the share to the path that it is given, which `describe` then gets. It passes the share's content
            to its second argument as bytes, in a form that no library's version changes, for the fingerprint.
        chosen_by: JSON values that say where the share is. While they and the files are unchanged, nothing is
            read again.
    """

    files: tuple[SourcePath, ...]
    cut: Callable[[Path, Hash], None]
    chosen_by: Any = None


def hash_values(column: pa.Array | pa.ChunkedArray, hash_of: Hash) -> None:
    """Pass a column's values to `hash_of`, in a Part's `cut`. Arrow's own buffers would differ with its version.

    hash_values(table["action"], hash_of)
    """
    values = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
    values = values.storage if isinstance(values, pa.ExtensionArray) else values
    # A dictionary, a union or a run may hold nulls that its own count leaves out.
    is_full = not values.null_count and (is_list(values.type) or pa.types.is_primitive(values.type))
    nulls = b"" if is_full else np.flatnonzero(values.is_null().to_numpy(zero_copy_only=False)).astype("<i8").tobytes()
    hash_of(nulls + b";")
    if pa.types.is_struct(values.type):
        for field, member in zip(values.type, values.flatten(), strict=True):
            hash_of(repr(field.name).encode())
            hash_values(member, hash_of)
    elif is_list(values.type):
        lengths, items = unnested(values)
        hash_of(lengths.astype("<i8").tobytes())
        hash_values(items, hash_of)
    elif pa.types.is_primitive(values.type) and not pa.types.is_null(values.type) and not pa.types.is_time(values.type):
        plain = (values if is_full else values.drop_null()).to_numpy(zero_copy_only=False)
        hash_of(plain.dtype.str.encode() + plain.tobytes())
    else:
        for item in values:
            content = value if isinstance(value := item.as_py(), bytes) else str(value).encode()
            hash_of(len(content).to_bytes(8, "little") + content)


def remembered(slot: str, key: Hashable, make: Callable[[], T]) -> T:
    """The result of `make`, cached in this worker until the run ends or the slot is used with another key.

    file = remembered("rows", path.version, lambda: ParquetFile(path))
    """
    slots = _local.__dict__.setdefault("slots", LRUCache(_MOST_SLOTS))
    if slot not in slots or slots[slot][0] != key:
        slots.pop(slot, None)  # first, so that two large values are never held
        slots[slot] = key, make()
    value: T = slots[slot][1]
    return value


@contextmanager
def clearing_remembered() -> Iterator[None]:
    """Clears what `remembered` holds at its end, so that no shared file stays open in the caller's process."""
    try:
        yield
    finally:
        _local.__dict__.clear()


def video_part(
    file: SourcePath,
    start_s: float,
    stop_s: float,
    slot: str = "video",
    last_s: float | None = None,
    fps: float | None = None,
    *,
    in_memory: bool = False,
) -> Part:
    """The frames from the one nearest to `start_s` up to `stop_s`, with the rest of their GOPs, timed from `start_s`.

        part = video_part(file, 12.5, 30.0, slot="top")  # and in describe:
        video = VideoFile(paths["top.mp4"], "top.mp4", length_s=30.0 - 12.5)

    A worker keeps one file open for each `slot`, so give each camera its own. Times count from the file's first frame,
    unless frames are missing at its start. To detect that, give `last_s`: the time at which the dataset's index says
    that the file's last part stops. Give the index's `fps` too, since a file with large gaps does not show it.

    Set `in_memory` if `describe` gives the path only to VideoFile. A short part then needs no file, which is faster.
    """
    return Part((file,), partial(_cut, file, start_s, stop_s, slot, last_s, fps, in_memory), [start_s, stop_s, last_s])


@dataclass(frozen=True)
class VideoExtent:
    """What a shared video holds, to be compared with what its index says.

        is_short = video_extent(file, "top").length_s(30.0) < 29.9

    Args:
        start_s, end_s: in the file's own times, where its first frame begins and its last one ends.
        frame_s: the usual length of a frame.
        other_tracks: the kinds of the tracks that a `video_part` leaves out, such as "audio".
        frames: reads the whole file, and gives each frame's own time and whether it is a keyframe, in order.
    """

    start_s: float
    end_s: float
    frame_s: float
    other_tracks: tuple[str, ...]
    frames: Callable[[], list[tuple[float, bool]]]

    def length_s(self, last_s: float) -> float:
        """The file's length, in the times of a `video_part` with that `last_s`."""
        lacks_start = self.start_s > 0 and abs(self.end_s - last_s) < abs(self.end_s - self.start_s - last_s)
        return self.end_s if lacks_start else self.end_s - self.start_s


def video_extent(file: SourcePath, slot: str = "video", fps: float | None = None) -> VideoExtent:
    """From the file's header and its last GOP. `slot` and `fps` are as for `video_part`.

    extent = video_extent(file, "top")
    """
    with explaining_errors(file):
        return _opened(file, slot).extent(fps)


def _opened(file: SourcePath, slot: str) -> "_SharedVideo":
    return remembered(f"video of {slot}", file.version, lambda: _SharedVideo(file))


def _cut(
    file: SourcePath,
    start_s: float,
    stop_s: float,
    slot: str,
    last_s: float | None,
    fps: float | None,
    in_memory: bool,
    out: Path,
    hash_of: Hash,
) -> None:
    with explaining_errors(file):
        shared = _opened(file, slot)
        hash_of(shared.stream.codec_context.extradata or b"")

        def hashed() -> Iterator[Any]:
            numerator, denominator = shared.stream.time_base.numerator, shared.stream.time_base.denominator
            for packet in shared.packets(start_s, stop_s, last_s, fps):
                hash_of(b"%d at %.4f" % (packet.size, packet.pts * numerator / denominator))
                hash_of(packet)
                yield packet

        packets, first, room = hashed(), [], HELD_BYTES
        if in_memory and (held := held_clips.get()) is not None:
            for packet in packets:
                first.append(packet)
                if (room := room - packet.size) < 0:
                    break
            if room >= 0 and (clip := remux.steady_clip(shared.stream, first)):
                held[out] = clip
                return
        remux.mux_as_timed(str(out), shared.stream, chain(first, packets))


@contextmanager
def holding_clips() -> Iterator[None]:
    """Within it, a `video_part` that allows it may stay in memory, where VideoFile finds it."""
    token = held_clips.set({})
    try:
        yield
    finally:
        held_clips.reset(token)


class _SharedVideo:
    """An open video that holds several episodes. Times are in its ticks, unless their names end in `_s`."""

    def __init__(self, file: SourcePath) -> None:
        require_file(file)
        self._file, self._remote = file, file.open() if file.bucket else None
        self._container: Any = open_input(self._remote or file.key, OPEN_OPTIONS)
        self.stream = video_of(self._container, file)

    def _frame_ticks(self, fps: float | None) -> Fraction:
        """The length of a frame, in ticks. Gaps lower the average rate, and uneven times raise the guessed one."""
        rates = [rate for rate in (self.stream.average_rate, self.stream.guessed_rate) if rate] or [30]
        rate = min(rates, key=lambda rate: max(rate / fps, fps / rate)) if fps else rates[0]
        return Fraction(1 / Fraction(rate) / self.stream.time_base)

    def extent(self, fps: float | None) -> VideoExtent:
        tick, first, frame = self.stream.time_base, self.stream.start_time or 0, self._frame_ticks(fps)
        # A header may leave out the last frame's length, and some have no length at all.
        end = max(first + (self.stream.duration or 0), self._last_time + frame)
        others = tuple(other.type for other in self._container.streams if other != self.stream)
        return VideoExtent(float(first * tick), float(end * tick), float(frame * tick), others, self._frames)

    def _frames(self) -> list[tuple[float, bool]]:
        first, tick = self.stream.start_time or 0, float(self.stream.time_base)
        with explaining_errors(self._file):
            packets = self._from_keyframe(first + 1, first + (self.stream.duration or 0))
            return sorted((packet.pts * tick, packet.is_keyframe) for packet in packets if not packet.is_discard)

    @cached_property
    def _last_time(self) -> int:
        first, length = self.stream.start_time or 0, self.stream.duration
        # A file that is cut off fails only the episodes in the missing part.
        with suppress(SourceError), explaining_errors(self._file):
            packets = self._from_keyframe(first + length if length else _MOST_TICKS >> 20, 0)
            return int(max((packet.pts for packet in packets if not packet.is_discard), default=first))
        return int(first)

    def packets(self, start_s: float, stop_s: float, last_s: float | None, fps: float | None) -> Iterator[Any]:
        """The packets of a part, retimed so that `start_s` is time 0. Only one GOP is held at a time."""
        tick, frame = self.stream.time_base, self._frame_ticks(fps)
        start, length = self._zero(last_s, fps) + Fraction(start_s) / tick, Fraction(stop_s - start_s) / tick
        if not abs(start) + abs(length) < _MOST_TICKS:
            raise SourceError(f"{self._file} has no frames from {start_s:g} to {stop_s:g} s.")
        low, high = float(start - frame / 2), float(start + frame / 2)
        demuxed, opening = self._from_keyframe(high, float(start + length)), list[Any]()
        # No later packet is shown before it is decoded, so the first frame is known once the decoding times pass it.
        for packet in demuxed:
            opening = [packet] if packet.is_keyframe and packet.pts < high else [*opening, packet]
            if _decoded_at(packet) >= high:
                break
        first = min((packet.pts for packet in opening if low <= packet.pts < low + length), default=None)
        if first is None:
            raise SourceError(f"{self._file} has no frame from {start_s:.3f} to {stop_s:.3f} s. It may be cut off.")
        zero = first - round(round((first - start) / frame) * frame)  # earlier, if its first frames are missing
        keyframe = max((n for n, each in enumerate(opening) if each.is_keyframe and each.pts <= first), default=0)
        opening = opening[keyframe:]
        if zero < first and opening[0].pts < first:
            raise SourceError(f"{self._file} lacks the frames at {start_s:.3f} s. Later frames depend on them.")
        stop, waiting = float(zero + length - frame / 2), []
        for packet in chain(opening, demuxed):
            if _decoded_at(packet) >= stop:
                return
            waiting.append(packet)
            if first <= packet.pts < stop:  # packets after the last such one belong only to the next episode
                for each in waiting:
                    each.pts, each.dts = each.pts - zero, None if each.dts is None else each.dts - zero
                yield from waiting
                waiting = []

    def _zero(self, last_s: float | None, fps: float | None) -> int:
        first = int(self.stream.start_time or 0)
        if last_s is None or first <= 0:
            return first
        extent = self.extent(fps)
        return 0 if extent.length_s(last_s) == extent.end_s else first

    def _from_keyframe(self, before: float, until: float) -> Iterator[Any]:
        """The packets from a keyframe that is shown before that time. In an open GOP, a seek may find a later one."""
        if isinstance(self._remote, RemoteFile):
            self._remote.wanted_until = 0
            self._remote.wanted_until = offset_after(self.stream, int(until))
        target, step = int(before), int(self._frame_ticks(None)) + 1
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
