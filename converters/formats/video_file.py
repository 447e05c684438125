"""A video file as a stream's pictures."""

import math
import re
from array import array
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

import av
import msgspec
import numpy as np
from numpy.typing import ArrayLike

from epireel.common.text import counted
from epireel.converters.formats.paths import require_file, require_picture_size, require_rows
from epireel.converters.formats.pictures import Chunks, Oddity, Pictures, rows_per_chunk, split_rows
from epireel.schema import limits
from epireel.schema.errors import SourceError, UndecodableError
from epireel.schema.spans import Array
from epireel.schema.video import remux
from epireel.schema.video.bitstream import ParameterSets
from epireel.schema.video.chunk import HIDDEN, MOST_REORDERED, Coding
from epireel.schema.video.decoder import Orientation, Picture, coding_of, decode_in_order, orientation_of
from epireel.schema.video.faults import Changes, Losses, has_disposable_frames, order_of_output
from epireel.schema.video.h264 import Refreshes
from epireel.schema.video.remux import Chunk
from epireel.schema.video.versions import last_place, new_extradata, open_input

# MERGED from video_oddities.py: What is unusual about a video, in the words and frames of its record.


LOST_PACKETS = "lost_packets"
REFRESHED = Oddity("intra_refresh")
MISTIMED = Oddity("mistimed", "has times that are not in its frames' order. Its frames are in a player's.")


def of_orientation(orientation: Orientation) -> list[Oddity]:
    note = (
        "has a display matrix that is no multiple of 90 degrees. "
        f"Its pictures are turned by {orientation.rotation} degrees instead."
    )
    return [Oddity("mirrored")] * orientation.mirrored + [Oddity("oblique", note)] * (not orientation.is_exact)


def of_damage(frames: Array) -> list[Oddity]:
    """`frames` are those that may be predicted from a lost one."""
    if not len(frames := np.unique(frames[frames != HIDDEN])):
        return []
    note = (
        f"lacks a packet near frame {frames[0]}, which was lost before the file was written. That leaves "
        f"{counted(len(frames), 'frame')} damaged, whose rows are bad."
    )
    return [Oddity(LOST_PACKETS, note, damaged=frames.tolist())]


def of_changes(changes: Changes, coding: Coding, frames: Array) -> list[Oddity]:
    """`frames` has the number of each packet's frame."""
    oddities, is_unreadable = [Oddity("parameter_sets")] * bool(coding.parameters_vary), np.zeros(len(frames), bool)
    own, other, colours = (coding.height, coding.width, coding.pixel_format), "", ""
    for packet, old, new in changes.found:
        if not len(shown := frames[packet:][frames[packet:] != HIDDEN]):
            break
        # Colour converts from any pixel format, and depth from none.
        is_unreadable[packet:] = new[:2] != own[:2] or (coding.is_depth and new.pixel_format != own[2])
        if is_unreadable[packet]:
            other = other or f"{new.height}x{new.width} {new.pixel_format} at frame {shown.min()}"
        elif old[2:] != new[2:] and not colours:
            is_format = old.pixel_format != new.pixel_format
            what = f"from {old.pixel_format} to {new.pixel_format}" if is_format else "its colour matrix or range"
            colours = f"changes {what} at frame {shown.min()}. Each frame is converted to RGB by its own."
    if unreadable := frames[is_unreadable & (frames != HIDDEN)].tolist():
        note = (
            f"changes from {own[0]}x{own[1]} {own[2]} to {other}. That leaves {counted(len(unreadable), 'frame')} "
            "kept but unreadable, whose rows are bad."
        )
        oddities.append(Oddity("size_varies", note, unreadable))
    return oddities + [Oddity("colours_vary", colours)] * bool(colours)


# MERGED from video_file.py: A video file as a stream's pictures.


_DEEP_FORMAT = re.compile(r"(gray|yuv4\d\dp)(9|1[024])le")
# Playlists are containers too, and would send FFmpeg to other files and hosts.
OPEN_OPTIONS = {"format_whitelist": "mov,matroska", "max_pixels": str(limits.PICTURE_SIDE**2)}


class VideoFile(Pictures):
    """An MP4 or Matroska file, whose packets are copied. Every fault of the file is a SourceError that names it.

        video = VideoFile(paths["top.mp4"], "top.mp4")

    It has `name`; `count`, from the packets since headers lie; `rate`, the nominal one; `seconds`, each frame's time in
    the file from the first one's, which is `start_s`; `pixel_format` and `is_depth`; `is_cut`, if it was salvaged;
    and `notes` and `not_kept`, for the EpisodeSpec.

    The rows of frames that are predicted from a lost H.264 or HEVC packet become bad by themselves. `skips` has the
    losses that left no hole in `seconds`, so that later frames are early: (the next frame, the least number lost).

    Args:
        path: one of those that `describe` is given.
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
        require_file(path)
        self.path, self.name = path, name
        self.notes: list[str] = []
        with self._opened() as (container, stream):
            require_picture_size(stream.codec_context.height, stream.codec_context.width, path)
            self.rate = remux.rate_of(stream)
            self.not_kept = [f"{name}: its {other.type} track" for other in container.streams if other != stream]
            first, changes, losses = self._scan(container, stream, salvage, length_s)
        self.pixel_format = self.coding.pixel_format
        if depth_table is not None and _DEEP_FORMAT.fullmatch(self.pixel_format):
            self.coding = msgspec.structs.replace(self.coding, depth_table=np.asarray(depth_table, "<u2").tobytes())
        self.seeks_fast = self.is_depth = self.coding.is_depth
        self.oddities = of_orientation(orientation_of(first)) + of_changes(changes, self.coding, self._frames)
        self.oddities += [MISTIMED] * (self._order is not self._times)
        self.oddities += [REFRESHED] * bool((self._whole_at != np.flatnonzero(self._keys)).any())
        self._starts = remux.decoding_starts(self._order, self._keys, self._whole_at)
        self._is_damaged = losses.damaged(self._starts)
        self.oddities += of_damage(self._frames[self._is_damaged])
        self.skips = self._skips(losses)

    @contextmanager
    def _opened(self) -> Iterator[tuple[Any, Any]]:
        with explaining_errors(self.path), open_input(str(self.path), OPEN_OPTIONS) as container:
            yield container, video_of(container, self.path)

    def _scan(
        self, container: Any, stream: Any, salvage: bool, length_s: float
    ) -> tuple[av.VideoFrame, Changes, Losses]:
        context, is_cut, reached = stream.codec_context, False, 0
        has_lengths = context.name in ("h264", "hevc")
        times, sizes, flags, first = array("q"), array("q"), array("b"), None
        changes = Changes(
            Coding(context.codec.canonical_name, context.height, context.width, "", context.extradata or b"")
        )
        refreshes, losses = Refreshes(context.name), Losses(context.name, context.extradata or b"")
        for packet in container.demux(stream):
            is_cut |= packet.is_corrupt
            if packet.is_corrupt or not packet.size:
                break
            if packet.pts is None or (not times and not packet.is_keyframe):
                raise SourceError(f"{self.path} does not start with a keyframe, or has frames without a time.")
            if has_lengths and not 0 < int.from_bytes(memoryview(packet)[:4]) < packet.size:
                raise SourceError(f"{self.path} is damaged at packet {len(times)}. Copy it again.")
            data, extradata = memoryview(packet), new_extradata(packet)
            changes.follow(data, packet.is_keyframe, extradata)
            refreshes.follow(data, packet.is_keyframe)
            losses.follow(data, extradata)
            times.append(packet.pts)
            sizes.append(packet.size)
            reached = packet.pos
            flags.append(packet.is_keyframe + 2 * packet.is_discard)
            if len(times) > limits.ROWS:
                break
            first = first or next(iter(context.decode(packet)), None)
        first = first or next(iter(context.decode(None)), None)
        last, end = last_place(stream)
        is_cut |= end > self.path.stat().st_size
        is_cut |= "mp4" in container.format.name and reached != last and len(times) < limits.ROWS
        self._times, self._keys = np.array(times), np.array(flags) & 1 > 0
        if is_cut and not salvage:
            raise SourceError(f"{self.path} is cut off after {len(times)} frames. Copy it again.")
        if not times:
            raise _unreadable(self.path, "it holds no frames")
        self.is_cut = is_cut
        if is_cut:
            self._keep_whole_start()
        shown = (np.array(flags) < 2)[: len(self._times)]
        seconds = (self._times - self._times[shown].min(initial=np.iinfo(np.int64).max)) * float(stream.time_base)
        self.start_s = float((stream.start_time or 0) * stream.time_base)
        shown &= self.start_s + seconds < length_s - 0.5 / self.rate
        self.seconds = np.sort(seconds[shown])
        self.count, self._bytes = int(shown.sum()), sum(sizes)
        require_rows(self.count, self.path)
        if first is None:
            raise SourceError(f"{self.path} has no frame that decodes.")
        reorders = bool((np.diff(self._times) < 0).any())
        if reorders and len(np.unique(self._times)) < len(self._times):
            raise SourceError(f"{self.path} has frames that share a time, so their order is unknown.")
        # No frame is shown after a keyframe that is decoded later. Where cuts were joined, their times may say so.
        latest = np.maximum.accumulate(self._times[shown])
        overlaps = bool((self._times[shown] < latest)[self._keys[shown]].any())
        is_in_doubt = overlaps or (context.has_b_frames and not reorders)
        self._order = self._order_by_decoding(overlaps) if is_in_doubt else self._times
        if (self._order[shown] < self._order[0]).any():
            raise SourceError(f"{self.path} starts with frames that refer to a part that was cut away.")
        self._whole_at = refreshes.whole_at(self._keys)
        self._frames = np.full(len(shown), HIDDEN)
        self._frames[shown] = remux.showing_order(self._order[shown], shown[shown])
        self.coding = changes.flagged(coding_of(context, first, self._order))
        return first, changes, losses

    def _skips(self, losses: Losses) -> list[tuple[int, int]]:
        if not losses.found or self.count < 2:
            return []
        steps, skips = np.diff(self.seconds, prepend=self.seconds[0]), []
        is_hole = steps > 1.5 * np.median(steps[1:])
        next_frames = np.minimum.accumulate(np.where(self._frames == HIDDEN, self.count, self._frames)[::-1])[::-1]
        # Frames that are decoded after a lost one may be shown before it.
        reach = 1 + (MOST_REORDERED if self.coding.reorder_depth else 0)
        for packet, lost in losses.found.items():
            frame = int(next_frames[packet]) if packet < len(next_frames) else self.count
            if 0 < frame < self.count and not is_hole[frame : frame + reach].any():
                skips.append((frame, lost))
        return skips

    def _order_by_decoding(self, overlaps: bool) -> Array:
        """Numbers that sort the packets as their frames are shown. The times themselves, where those do."""
        with self._opened() as (_, stream):
            if not overlaps and not has_disposable_frames(stream):
                return self._times
        with self._opened() as (container, stream):
            numbers = order_of_output(stream.codec_context, islice(container.demux(stream), len(self._times)))
        if (np.diff(self._times[numbers]) >= 0).all():
            return self._times
        if sorted(numbers) != list(range(len(self._times))):
            raise SourceError(
                f"{self.path} has times that do not tell its frames' order, and frames that do not decode."
            )
        return np.argsort(numbers)

    def _packets_of_frames(self) -> Array:
        return np.argsort(self._frames, kind="stable")[-self.count :]

    def _keep_whole_start(self) -> None:
        """With reordering, the last GOP may lack frames from its middle, which would renumber the rest."""
        if (np.diff(self._times) < 0).any():
            whole = int(np.flatnonzero(self._keys)[-1])
            self._times, self._keys = self._times[:whole], self._keys[:whole]
        self.notes.append(f"{self.name} is cut off. Its first {len(self._times)} frames were salvaged.")

    def decode(self, frames: Array) -> Iterator[Picture]:
        times, wanted = self._times[self._packets_of_frames()[: frames[-1] + 1]], set(frames.tolist())
        with self._opened() as (_, stream):
            decoded = decode_in_order(stream, self.coding, times, set(self._times[self._is_damaged].tolist()))
            try:
                yield from (frame for number, frame in enumerate(decoded) if number in wanted)
            except UndecodableError as error:
                raise SourceError(f"{self.path} {error}.") from None

    def copy(self, rows: Array) -> Chunks:
        length = rows_per_chunk(len(rows), self._bytes)
        return Chunks(length, self._chunks(split_rows(rows, length)))

    def _chunks(self, parts: list[Array]) -> Iterator[Chunk]:
        packet_of = self._packets_of_frames()
        with self._opened() as (container, stream):
            video = remux.Video(stream, self.rate, self.coding, self._frames, self._order, self._starts)
            packets = _with_parameter_sets(stream) if self.coding.parameters_vary else container.demux(stream)
            yield from remux.cut(video, packets, [packet_of[part] for part in parts])


def _with_parameter_sets(stream: Any) -> Iterator[Any]:
    """Its packets, with those in force put into each keyframe, so that any reader can start there."""
    sets = ParameterSets(stream.codec_context.codec.canonical_name, stream.codec_context.extradata or b"")
    for packet in stream.container.demux(stream):
        if packet.size:
            sets.follow(data := memoryview(packet), packet.is_keyframe, new_extradata(packet))
            yield sets.completed(data) if packet.is_keyframe else data


def video_of(container: Any, where: object) -> Any:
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
    """A file that ends within its index fails in several ways, by the byte at which it ends."""
    return SourceError(
        f"{where} is not a readable video ({cause}). It may be cut off, or copied while it was being recorded."
    )
