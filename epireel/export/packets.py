"""The run of stored packets that shows some rows, where there is one."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from ..readers.episode import EpisodeReader
from ..schema.spans import Array
from ..schema.video.index import HIDDEN, ChunkIndex
from ..schema.video.packets import PacketFeed
from ..schema.video.remux import showing_order

_PIECE_BYTES = 8 << 20
_LONGEST_OFFSET_VIDEO_S = 1024
"""LeRobot adds an offset to float32 times, and wants a frame within 0.1 ms. From here on they are coarser than that."""


@dataclass(frozen=True)
class PacketRun:
    ranges: list[tuple[int, int, int]]
    """Each chunk's number, with its first packet and the one past its last."""
    order: Array
    keys: Array
    lead: int
    """How many frames come before the first row's, back to its keyframe."""

    def packets(self, data: EpisodeReader, stream: str) -> Iterator[memoryview]:
        for chunk, first, stop in self.ranges:
            path = data.record.chunk_path(stream, chunk)
            fetch = partial(data.store.storage.get, path)
            feed = PacketFeed(data.index(stream, chunk), [(first, stop)], fetch, _PIECE_BYTES)
            with data.explaining_errors(path):
                yield from (feed[packet] for packet in range(first, stop))


def find_run(data: EpisodeReader, stream: str, start: int, stop: int, fps: int) -> PacketRun | str:
    """The packets to copy, or why these rows must be encoded again."""
    coding, length = data.index(stream, 0).coding, data.record.streams[stream].chunk_rows
    if coding.codec != "h264":
        return f"it is stored as {'raw pixels' if coding.codec == 'blosc' else coding.codec}, not as H.264"
    if coding.rotation:
        return "it is rotated"
    chunks = range(start // length, (stop - 1) // length + 1)
    indexes = [data.index(stream, chunk) for chunk in chunks]
    if any(index.coding != coding for index in indexes):
        return "its chunks were encoded in different ways"
    shown = [
        index.rows[max(start - c * length, 0) : stop - c * length] for c, index in zip(chunks, indexes, strict=True)
    ]
    wanted = np.concatenate([index.frames[packets] for index, packets in zip(indexes, shown, strict=True)])
    firsts = [int(indexes[0].starts[shown[0]].min()), *[0] * (len(chunks) - 1)]
    stops = [*map(_where_next_begins, indexes, indexes[1:]), len(indexes[-1].frames)]
    if firsts[0] > stops[0]:
        return "its GOPs depend on each other"
    parts = [np.arange(first, last) for first, last in zip(firsts, stops, strict=True)]
    frames = np.concatenate([index.frames[part] for index, part in zip(indexes, parts, strict=True)])
    reach = np.concatenate([part - index.starts[part] for index, part in zip(indexes, parts, strict=True)])
    # With B-frames, the last row's packet need not be the last one needed.
    count = int(np.flatnonzero(np.isin(frames, wanted)).max(initial=-1)) + 1
    frames, reach, places = frames[:count], reach[:count], np.arange(count)
    keys = reach == 0
    if (frames == HIDDEN).any() or (places - reach != np.maximum.accumulate(np.where(keys, places, 0))).any():
        return "its GOPs depend on each other, or on frames that are not shown"
    lead = int((frames < wanted[0]).sum())
    if not np.array_equal(np.sort(frames)[lead : lead + len(wanted)], wanted):
        return "its rows repeat or skip frames"
    if lead and lead + len(wanted) > _LONGEST_OFFSET_VIDEO_S * fps:
        return f"it starts between keyframes and lasts over {_LONGEST_OFFSET_VIDEO_S} s, too long for LeRobot's times"
    ranges, left = [], count
    for chunk, first, part in zip(chunks, firsts, parts, strict=True):
        if taken := min(left, len(part)):
            ranges.append((chunk, first, first + taken))
        left -= taken
    return PacketRun(ranges, showing_order(frames, frames != HIDDEN), keys, lead)


def _where_next_begins(index: ChunkIndex, following: ChunkIndex) -> int:
    """A chunk starts at a keyframe, so it may repeat the last packets of the one before."""
    repeated = np.flatnonzero(index.frames == following.frames[0])
    return int(repeated[0]) if len(repeated) else len(index.frames)
