"""A video file as a stream's pictures.

One pass over the packets finds their count and order, a cut-off end, lost packets and changes of format. It decodes
only the first frame. The `exact` profile then copies the packets, so other damage is only met when a frame is read, or
by `verify --deep`. `seek` and `raw` decode every frame, and refuse a video that is damaged or changes its size.
"""

import io
import math
import re
from array import array
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from itertools import dropwhile, islice
from pathlib import Path
from typing import Any

import av
import msgspec
import numpy as np
from numpy.typing import ArrayLike

from epireel.common.text import counted
from epireel.converters.formats.paths import require_file, require_picture_size, require_rows
from epireel.converters.formats.pictures import Anomaly, Chunks, Pictures, rows_per_chunk, split_rows
from epireel.schema import limits
from epireel.schema.errors import SourceError, UndecodableError
from epireel.schema.spans import Array
from epireel.schema.video import remux
from epireel.schema.video.bitstream import NAL_CODECS, ParameterSets, is_disposable
from epireel.schema.video.chunk import HIDDEN, MOST_REORDERED, Coding
from epireel.schema.video.decoder import (
    Orientation,
    Picture,
    coding_of,
    decode_in_order,
    first_frame,
    order_of_output,
    orientation_of,
)
from epireel.schema.video.faults import FormatChanges, LostPackets
from epireel.schema.video.h264 import IntraRefreshes
from epireel.schema.video.remux import Chunk
from epireel.schema.video.versions import last_place, new_extradata, open_input

LOST_PACKETS = "lost_packets"
# Playlists are containers too, and would send FFmpeg to other files and hosts.
OPEN_OPTIONS = {"format_whitelist": "mov,matroska", "max_pixels": str(limits.PICTURE_SIDE**2)}

HELD_BYTES, _HELD_PACKETS = 16 << 20, 8192
"""The packets of a video up to this size stay in memory between its scan and its copy."""

held_clips: ContextVar[dict[Path, remux.SteadyClip] | None] = ContextVar("held_clips", default=None)
"""By the path that each would be written to, the parts of shared videos that are in memory instead."""

_DEEP_FORMAT = re.compile(r"(gray|yuv4\d\dp)(9|1[024])le")


class VideoFile(Pictures):
    """An MP4 or Matroska file, whose packets are copied. Any problem with the file is a SourceError that names it.

        video = VideoFile(paths["top.mp4"], "top.mp4")

    It must start with a keyframe, and its other tracks are not kept. A display matrix is obeyed, to the nearest quarter
    turn. If a frame is predicted from a lost H.264 or HEVC packet, its rows are marked bad.

    Attributes:
        name: as it was given.
        count: the number of frames. It comes from the packets, since a header may be wrong.
        rate: the nominal frame rate.
        seconds: each frame's time, counted from that of the first frame, which is `start_s`.
        pixel_format: FFmpeg's name for it. `is_depth` says whether it is read as depth.
        is_cut: whether the file is cut off, and was salvaged.
        skips: the losses that left no gap in `seconds`, so that later frames are early. Each is the next frame, and
            the least number of lost frames.
        notes: for the EpisodeSpec, as is `not_kept`.

    Args:
        path: one of the paths that `describe` gets.
        name: what the record calls the file.
        salvage: keep the start of a cut-off file, instead of refusing it.
        length_s: where the file is a `video_part`, its length. Later frames are there only to be decoded.
        depth_table: for depth that is quantised, the millimetres of each code. It is used on 9 to 14 bits.
    """

    def __init__(
        self,
        path: Path,
        name: str,
        salvage: bool = False,
        *,
        length_s: float = math.inf,
        depth_table: ArrayLike | None = None,
    ) -> None:
        self.path, self.name, self._clip = path, name, (held_clips.get() or {}).get(path)
        if not self._clip:
            require_file(path)
        self.notes: list[str] = []
        with self._opened() as (container, stream):
            require_picture_size(stream.codec_context.height, stream.codec_context.width, path)
            self.rate, self._extradata = remux.rate_of(stream), stream.codec_context.extradata or b""
            self.not_kept = [f"{name}: its {other.type} track" for other in container.streams if other != stream]
            scan = _scan(stream, self._clip.packets, path) if self._clip else _scan_file(stream, path)
            self._times, self._keys, self._bytes, self.is_cut = scan.times, scan.keys, scan.total_bytes, scan.is_cut
            self._packets = scan.packets
            if self.is_cut and not salvage:
                raise SourceError(f"{path} is cut off after {len(scan.times)} frames. Copy it again.")
            if not len(scan.times):
                raise _unreadable(path, "it holds no frames")
            if self.is_cut:
                self._keep_complete_start()
            shown = self._find_times(stream, scan.shown[: len(self._times)], length_s)
            if scan.first_frame is None:
                raise SourceError(f"{path} has no frame that decodes.")
            self._order = self._find_order(shown, stream.codec_context.has_b_frames)
            self.coding = scan.changes.with_flags(coding_of(stream.codec_context, scan.first_frame, self._order))
        self._frames = np.full(len(shown), HIDDEN)
        self._frames[shown] = remux.presentation_order(self._order[shown], shown[shown])
        self.pixel_format = self.coding.pixel_format
        if depth_table is not None and _DEEP_FORMAT.fullmatch(self.pixel_format):
            self.coding = msgspec.structs.replace(self.coding, depth_table=np.asarray(depth_table, "<u2").tobytes())
        self.seeks_fast = self.is_depth = self.coding.is_depth
        whole_at = scan.refreshes.whole_at(self._keys)
        self._starts = remux.decoding_starts(self._order, self._keys, whole_at)
        self._is_damaged = scan.losses.damaged(self._starts)
        self.skips = self._skips(scan.losses)
        anomalies = _orientation_anomalies(orientation_of(scan.first_frame))
        anomalies += _change_anomalies(scan.changes, self.coding, self._frames)
        if self._order is not self._times:
            note = "has times that do not match the order of its frames. It is read as a player shows it."
            anomalies.append(Anomaly("mistimed", note))
        if (whole_at != np.flatnonzero(self._keys)).any():
            anomalies.append(Anomaly("intra_refresh"))
        self.anomalies = anomalies + lost_packet_anomalies(self._frames[self._is_damaged])

    def decode(self, frames: Array) -> Iterator[Picture]:
        packet_of, wanted = self._packets_of_frames(), set(frames.tolist())
        with self._opened() as (_, stream):
            first = int(frames[0]) if self._seek(stream, int(packet_of[frames[0]])) else 0
            times, damaged = self._times[packet_of[first : frames[-1] + 1]], self._times[self._is_damaged]
            decoded = decode_in_order(stream, self.coding, times, set(damaged.tolist()), first)
            try:
                yield from (frame for number, frame in enumerate(decoded, first) if number in wanted)
            except UndecodableError as error:
                raise SourceError(f"{self.path} {error}.") from None

    def copy(self, rows: Array, kept: range | None = None) -> Chunks:
        length = rows_per_chunk(len(rows), self._bytes * (len(kept) / self.count if kept else 1))
        return Chunks(length, self._chunks(split_rows(rows, length), kept))

    @contextmanager
    def _opened(self) -> Iterator[tuple[Any, Any]]:
        file = io.BytesIO(self._clip.mp4) if self._clip else str(self.path)
        with explaining_errors(self.path), open_input(file, OPEN_OPTIONS) as container:
            yield container, video_of(container, self.path)

    def _find_times(self, stream: Any, shown: Array, length_s: float) -> Array:
        """Set the times and the count. Gives which packets are shown, within that length."""
        seconds = (self._times - self._times[shown].min(initial=np.iinfo(np.int64).max)) * float(stream.time_base)
        self.start_s = float((stream.start_time or 0) * stream.time_base)
        shown = np.asarray(shown & (self.start_s + seconds < length_s - 0.5 / self.rate))
        self.seconds, self.count = np.sort(seconds[shown]), int(shown.sum())
        require_rows(self.count, self.path)
        return shown

    def _find_order(self, shown: Array, has_b_frames: bool) -> Array:
        """Numbers that sort the packets as their frames are shown. Usually these are their times.

        But a bare stream that was copied into a container, and Xvid, have times in decoding order despite B-frames.
        And where cuts were joined, the times may overlap. Such a video is decoded once to learn its order.
        """
        reorders = bool((np.diff(self._times) < 0).any())
        if reorders and len(np.unique(self._times)) < len(self._times):
            raise SourceError(f"{self.path} has frames that share a time, so their order is unknown.")
        # No frame is shown after a keyframe that is decoded later, so times that say so are wrong.
        latest = np.maximum.accumulate(self._times[shown])
        overlaps = bool((self._times[shown] < latest)[self._keys[shown]].any())
        is_in_doubt = overlaps or (has_b_frames and not reorders and self._has_disposable_frames())
        order = self._order_by_decoding() if is_in_doubt else self._times
        if (order[shown] < order[0]).any():
            raise SourceError(f"{self.path} starts with frames that refer to a part that was cut away.")
        return order

    def _has_disposable_frames(self) -> bool:
        """B-frames are disposable, and finding one is cheaper than decoding."""
        with self._opened() as (container, stream):
            codec = stream.codec_context.codec.canonical_name
            return any(is_disposable(codec, memoryview(packet)) for packet in container.demux(stream) if packet.size)

    def _order_by_decoding(self) -> Array:
        with self._opened() as (container, stream):
            numbers = order_of_output(stream.codec_context, islice(container.demux(stream), len(self._times)))
        if (np.diff(self._times[numbers]) >= 0).all():
            return self._times
        if sorted(numbers) != list(range(len(self._times))):
            raise SourceError(f"{self.path} has wrong times and frames that do not decode, so their order is unknown.")
        return np.argsort(numbers)

    def _skips(self, losses: LostPackets) -> list[tuple[int, int]]:
        if not losses.found or self.count < 2:
            return []
        steps, skips = np.diff(self.seconds, prepend=self.seconds[0]), []
        is_gap = steps > 1.5 * np.median(steps[1:])
        next_frames = np.minimum.accumulate(np.where(self._frames == HIDDEN, self.count, self._frames)[::-1])[::-1]
        # Frames that are decoded after a lost one may be shown before it.
        reach = 1 + (MOST_REORDERED if self.coding.reorder_depth else 0)
        for packet, lost in losses.found.items():
            frame = int(next_frames[packet]) if packet < len(next_frames) else self.count
            if 0 < frame < self.count and not is_gap[frame : frame + reach].any():
                skips.append((frame, lost))
        return skips

    def _packets_of_frames(self) -> Array:
        return np.argsort(self._frames, kind="stable")[-self.count :]

    def _keep_complete_start(self) -> None:
        """With reordering, the last GOP may lack frames from its middle, which would renumber the rest."""
        if (np.diff(self._times) < 0).any():
            whole = int(np.flatnonzero(self._keys)[-1])
            self._times, self._keys = self._times[:whole], self._keys[:whole]
        self.notes.append(f"{self.name} is cut off. Its first {len(self._times)} frames were salvaged.")

    def _chunks(self, parts: list[Array], kept: range | None) -> Iterator[Chunk]:
        packet_of = self._packets_of_frames()
        is_in_order = np.array_equal(self._frames, np.arange(len(self._frames))) and not self.anomalies
        if self._clip and len(parts) == 1 and kept is None and is_in_order and self._clip.rate == self.rate:
            coding = msgspec.structs.replace(self.coding, extradata=self._extradata)
            yield self._clip.chunk(coding, self._starts, parts[0])
            return
        with self._opened() as (container, stream):
            whole = remux.Video(stream, self.rate, self.coding, self._frames, self._order, self._starts)
            video, needed = whole.only(kept)
            is_held = self._packets and not self.coding.parameters_vary
            has_skipped = not is_held and self._seek(stream, needed.start)
            packets = _with_parameter_sets(stream) if self.coding.parameters_vary else container.demux(stream)
            packets = iter(self._packets) if is_held else packets
            if has_skipped:
                packets = dropwhile(lambda packet: packet.pts != self._times[needed.start], packets)
            else:
                packets = islice(packets, needed.start, None)
            yield from remux.cut(video, packets, [packet_of[part] - needed.start for part in parts])

    def _seek(self, stream: Any, packet: int) -> bool:
        """Skip most of what is before a packet, if that is safe. Each cut of a long video would else read it all."""
        earlier = np.flatnonzero(self._keys[: self._starts[packet]])[1:]  # a seek may land one keyframe late
        if not len(earlier) or self.anomalies or len(np.unique(self._times)) < len(self._times):
            return False
        if (self._starts < np.maximum.accumulate(self._starts)).any() or self._times[earlier[-1]] <= 0:  # open GOPs
            return False
        stream.container.seek(int(self._times[earlier[-1]]), stream=stream)
        return True


@dataclass
class _Scan:
    """What one pass over a file's packets finds. The arrays have an entry for each packet, in decoding order."""

    times: Array
    keys: Array
    shown: Array
    """False where an edit list hides the packet."""
    total_bytes: int
    reached: int
    """The offset of the last whole packet."""
    is_cut: bool
    first_frame: av.VideoFrame | None
    changes: FormatChanges
    refreshes: IntraRefreshes
    losses: LostPackets
    packets: list[Any]
    """All of them if they are few, so that they need not be read again. Else none."""


def _scan_file(stream: Any, path: Path) -> _Scan:
    scan = _scan(stream, stream.container.demux(stream), path)
    last, end = last_place(stream)
    scan.is_cut |= end > path.stat().st_size
    scan.is_cut |= "mp4" in stream.container.format.name and scan.reached != last and len(scan.times) < limits.ROWS
    return scan


def _scan(stream: Any, packets: Iterable[Any], path: Path) -> _Scan:
    context, extradata = stream.codec_context, stream.codec_context.extradata or b""
    changes = FormatChanges(Coding(context.codec.canonical_name, context.height, context.width, "", extradata))
    refreshes, losses = IntraRefreshes(context.name), LostPackets(context.name, extradata)
    has_lengths = context.name in NAL_CODECS
    times, keys, hidden = array("q"), array("b"), array("b")
    first, is_cut, reached, total_bytes, held = None, False, 0, 0, []
    for packet in packets:
        is_cut |= packet.is_corrupt
        if packet.is_corrupt or not packet.size:
            break
        if packet.pts is None or (not times and not packet.is_keyframe):
            raise SourceError(f"{path} does not start with a keyframe, or has frames without a time.")
        data, extradata = memoryview(packet), new_extradata(packet)
        if has_lengths and not 0 < int.from_bytes(data[:4]) < packet.size:
            raise SourceError(f"{path} is damaged at packet {len(times)}. Copy it again.")
        changes.follow(data, packet.is_keyframe, extradata)
        refreshes.follow(data, packet.is_keyframe)
        losses.follow(data, extradata)
        times.append(packet.pts)
        keys.append(packet.is_keyframe)
        hidden.append(packet.is_discard)
        reached, total_bytes = packet.pos, total_bytes + packet.size
        held.append(packet)
        if total_bytes > HELD_BYTES or len(times) > _HELD_PACKETS:
            held.clear()
        if len(times) > limits.ROWS:
            break
        first = first or first_frame(context, packet)
    first = first or first_frame(context, None)
    is_key, is_shown = np.array(keys, bool), ~np.array(hidden, bool)
    return _Scan(
        np.array(times), is_key, is_shown, total_bytes, reached, is_cut, first, changes, refreshes, losses, held
    )


def _orientation_anomalies(orientation: Orientation) -> list[Anomaly]:
    anomalies = [Anomaly("mirrored")] if orientation.mirrored else []
    if not orientation.is_exact:
        note = (
            "has a display matrix that is not a multiple of 90 degrees. "
            f"Its pictures are turned by {orientation.rotation} degrees instead."
        )
        anomalies.append(Anomaly("oblique", note))
    return anomalies


def _change_anomalies(changes: FormatChanges, coding: Coding, frames: Array) -> list[Anomaly]:
    """`frames` has the number of each packet's frame."""
    is_unreadable, size_change, colour_change = np.zeros(len(frames), bool), "", ""
    for packet, old, new in changes.found:
        if not len(shown := frames[packet:][frames[packet:] != HIDDEN]):
            break
        has_other_size = (new.height, new.width) != (coding.height, coding.width)
        # Colour can be converted from any pixel format, and depth cannot.
        is_unreadable[packet:] = has_other_size or (coding.is_depth and new.pixel_format != coding.pixel_format)
        if is_unreadable[packet]:
            size_change = size_change or f"{new.height}x{new.width} {new.pixel_format} at frame {shown.min()}"
        elif old.colours != new.colours and not colour_change:
            is_format = old.pixel_format != new.pixel_format
            what = f"from {old.pixel_format} to {new.pixel_format}" if is_format else "its colour matrix or range"
            colour_change = f"changes {what} at frame {shown.min()}. Each frame is converted to RGB by its own format."
    anomalies = [Anomaly("parameter_sets")] if coding.parameters_vary else []
    if unreadable := frames[is_unreadable & (frames != HIDDEN)].tolist():
        note = (
            f"changes from {coding.height}x{coding.width} {coding.pixel_format} to {size_change}. That leaves "
            f"{counted(len(unreadable), 'frame')} kept but unreadable. Their rows are marked bad."
        )
        anomalies.append(Anomaly("size_varies", note, unreadable))
    if colour_change:
        anomalies.append(Anomaly("colours_vary", colour_change))
    return anomalies


def lost_packet_anomalies(frames: Array) -> list[Anomaly]:
    """`frames` are those that may be predicted from a lost one."""
    if not len(frames := np.unique(frames[frames != HIDDEN])):
        return []
    note = (
        f"lacks a packet near frame {frames[0]}, which was lost before the file was written. That leaves "
        f"{counted(len(frames), 'frame')} damaged. Their rows are marked bad."
    )
    return [Anomaly(LOST_PACKETS, note, damaged=frames.tolist())]


def _with_parameter_sets(stream: Any) -> Iterator[Any]:
    """Its packets, with the current parameter sets put into each keyframe, so that a reader can start at any."""
    sets = ParameterSets(stream.codec_context.codec.canonical_name, stream.codec_context.extradata or b"")
    for packet in stream.container.demux(stream):
        if packet.size:
            sets.follow(data := memoryview(packet), packet.is_keyframe, new_extradata(packet))
            yield sets.completed(data) if packet.is_keyframe else data


def video_of(container: Any, where: object) -> Any:
    """Its first video stream, set to decode on one thread."""
    if not container.streams.video or container.streams.video[0].codec_context is None:
        raise _unreadable(where, "it holds no video stream that can be decoded")
    stream = container.streams.video[0]
    stream.codec_context.thread_count = 1
    return stream


@contextmanager
def explaining_errors(where: object) -> Iterator[None]:
    try:
        yield
    except av.FFmpegError as error:
        raise _unreadable(where, error.strerror) from None


def _unreadable(where: object, cause: str | None) -> SourceError:
    """A file that ends within its index fails in several ways, so each message names that cause."""
    return SourceError(
        f"{where} is not a readable video ({cause}). It may be cut off, or copied while it was being recorded."
    )
