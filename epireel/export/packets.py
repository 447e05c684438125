"""The run of stored packets that shows some rows, where there is one."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import StrEnum
from functools import partial

import numpy as np

from ..readers.episode import EpisodeReader
from ..schema.files import read_file
from ..schema.spans import Array
from ..schema.video import remux
from ..schema.video.index import BLOSC, HIDDEN, JPEG, PNG, ChunkIndex, Coding
from ..schema.video.packets import PacketFeed

_PIECE_BYTES = 8 << 20
_COPIED_CODECS = ("av1", "h264", "hevc", "mpeg4", "vp9")
_LONGEST_OFFSET_VIDEO_S = 1024
"""LeRobot 0.6 adds an offset to float32 times, and wants a frame within 0.1 ms. From here on they are coarser."""


class Obstacle(StrEnum):
    """Why packets cannot be copied."""

    RAW_PIXELS = "it is stored as raw pixels"
    IMAGES = "it is stored as JPEG or PNG images"
    CODEC = "its codec is not AV1, H.264, HEVC, MPEG-4 or VP9"
    ROTATED = "it is rotated or mirrored"
    MIXED_CHUNKS = "its chunks were encoded in different ways"
    OPEN_GOPS = "its GOPs depend on each other"
    UNEVEN_ROWS = "its rows repeat or skip frames"
    BETWEEN_KEYFRAMES = "it starts between keyframes, and a video of version 2.1 must start at its first row"
    TOO_LONG = f"it starts between keyframes and lasts over {_LONGEST_OFFSET_VIDEO_S} s, too long for LeRobot's times"


@dataclass(frozen=True)
class PacketRun:
    """The arrays have an entry for each packet, in decoding order."""

    places: Array
    """Its chunk's number, and its own in that chunk."""
    order: Array
    keys: Array
    lead: int
    """How many frames come before the first row's, back to its keyframe."""
    hides_keyframes: bool

    def delayed(self, frames: int) -> "PacketRun":
        """With its first keyframe that many times more."""
        repeated = np.arange(-frames, len(self.order)).clip(0)
        order = np.concatenate([np.arange(frames), self.order + frames])
        return PacketRun(self.places[repeated], order, self.keys[repeated], self.lead + frames, self.hides_keyframes)


def places_of_rows(data: EpisodeReader, stream: str, start: int, stop: int) -> Array:
    chunks, within = np.divmod(np.arange(start, stop), data.record.streams[stream].chunk_rows)
    packets = [data.index(stream, chunk).rows[within[chunks == chunk]] for chunk in np.unique(chunks).tolist()]
    return np.column_stack([chunks, np.concatenate(packets)])


def read_packets(data: EpisodeReader, stream: str, places: Array) -> Iterator[memoryview]:
    for chunk in np.unique(places[:, 0]).tolist():
        path, packets = data.record.chunk_path(stream, chunk), places[places[:, 0] == chunk, 1].tolist()
        fetch = partial(data.store.storage.get, path)
        feed = PacketFeed(data.index(stream, chunk), [(min(packets), max(packets) + 1)], fetch, _PIECE_BYTES)
        with data.explaining_errors(path):
            yield from (feed[packet] for packet in packets)


def read_chunk(data: EpisodeReader, stream: str, chunk: int) -> bytes:
    with data.explaining_errors():
        return read_file(data.store.storage, data.record, data.record.chunk_path(stream, chunk))


def find_run(data: EpisodeReader, stream: str, start: int, stop: int, fps: float) -> PacketRun | Obstacle:
    coding, shown = data.index(stream, 0).coding, places_of_rows(data, stream, start, stop)
    if obstacle := _obstacle_in(coding):
        return obstacle
    indexes = {chunk: data.index(stream, chunk) for chunk in np.unique(shown[:, 0]).tolist()}
    if any(index.coding != coding for index in indexes.values()):
        return Obstacle.MIXED_CHUNKS
    packets = {chunk: shown[shown[:, 0] == chunk, 1] for chunk in indexes}
    wanted = np.concatenate([index.frames[packets[chunk]] for chunk, index in indexes.items()])
    places, frames, keys = _joined(data, stream, indexes, packets[min(packets)])
    # With B-frames, the last row's packet need not be the last one needed.
    needed = np.arange(len(frames)) <= np.flatnonzero(np.isin(frames, wanted)).max(initial=0)
    # What is shown before the first keyframe leans on a GOP that is not there. Only H.264 would miss those packets.
    orphans = needed & (frames < frames[0])
    if not keys[0] or (orphans.any() and coding.codec == "h264"):
        return Obstacle.OPEN_GOPS
    places, frames, keys = (values[needed & ~orphans] for values in (places, frames, keys))
    # Copying an open GOP can make random reads slow. Only an imported episode is promised its own packets.
    shown_early = _shown_before_keyframes(frames, keys)
    if shown_early.any() and not data.record.features:
        return Obstacle.OPEN_GOPS
    lead = int((frames < wanted[0]).sum())
    if len(np.unique(frames)) < len(frames) or not np.array_equal(np.sort(frames)[lead : lead + len(wanted)], wanted):
        return Obstacle.UNEVEN_ROWS
    if lead and lead + len(wanted) > _LONGEST_OFFSET_VIDEO_S * fps:
        return Obstacle.TOO_LONG
    # LeRobot's seek for such a frame lands on the keyframe after it, unless that is not marked as one. Depth goes
    # through its PyAV decoder alone, which seeks a tick early and so reaches one such frame.
    misleads = shown_early > int(coding.is_depth)
    order = remux.showing_order(frames, np.ones(len(frames), bool))
    return PacketRun(places, order, keys & ~misleads, lead, bool(misleads.any()))


def _obstacle_in(coding: Coding) -> Obstacle | None:
    if coding.codec not in _COPIED_CODECS:
        return {BLOSC: Obstacle.RAW_PIXELS, JPEG: Obstacle.IMAGES, PNG: Obstacle.IMAGES}.get(
            coding.codec, Obstacle.CODEC
        )
    return None if coding.is_upright else Obstacle.ROTATED


def _joined(
    data: EpisodeReader, stream: str, indexes: dict[int, ChunkIndex], first_packets: Array
) -> tuple[Array, Array, Array]:
    """The chunks' packets from the keyframe that those need: their places, frame numbers, and which are keyframes."""
    places, frames, keys = np.empty((0, 2), np.int64), np.empty(0, np.int64), np.empty(0, bool)
    for chunk, index in indexes.items():
        numbers = _frame_numbers(data, stream, chunk)
        packets = np.arange(0 if len(frames) else index.starts[first_packets].min(), len(numbers))
        # A chunk starts at a keyframe, so it may repeat the last packets of the one before.
        kept = min(np.flatnonzero(frames == numbers[0]).tolist(), default=len(frames))
        places = np.concatenate([places[:kept], np.column_stack([np.full_like(packets, chunk), packets])])
        frames = np.concatenate([frames[:kept], numbers[packets]])
        keys = np.concatenate([keys[:kept], index.starts[packets] == packets])
    return places, frames, keys


def _frame_numbers(data: EpisodeReader, stream: str, chunk: int) -> Array:
    """Of each packet. The index has none for those that are only decoded, so they come from the chunk's own times."""
    index = data.index(stream, chunk)
    is_shown = index.frames != HIDDEN
    if is_shown.all():
        return index.frames
    time_at = remux.times_by_offset(read_chunk(data, stream, chunk))
    # The edit list drops whole GOPs that no shown frame needs, so their times do not matter.
    times = np.array([time_at.get(offset, np.inf) for offset in index.offsets.tolist()])
    ranks = remux.showing_order(times, is_shown)
    return np.where(is_shown, index.frames, ranks + index.frames[is_shown].min())


def _shown_before_keyframes(frames: Array, keys: Array) -> Array:
    """For each keyframe, how many frames of its GOP are shown before it. 0 for the other packets."""
    keyframe_of = np.flatnonzero(keys)[np.cumsum(keys) - 1]
    return np.bincount(keyframe_of[frames < frames[keyframe_of]], minlength=len(frames))
