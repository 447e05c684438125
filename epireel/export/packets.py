"""The run of stored packets that shows some of a segment's rows, and holds no other frame."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import StrEnum
from functools import partial

import numpy as np

from epireel.readers.episode import Episode
from epireel.schema.files import read_file
from epireel.schema.spans import Array
from epireel.schema.video import remux
from epireel.schema.video.bitstream import NAL_CODECS, nal_type, nal_units
from epireel.schema.video.chunk import BLOSC, HIDDEN, JPEG, PNG, ChunkIndex, Coding, PacketFeed

_PIECE_BYTES = 8 << 20
_COPIED_CODECS = ("av1", "h264", "hevc", "mpeg4", "vp9")
_IDR = {"h264": (5,), "hevc": (19, 20)}
"""The NAL types of a keyframe that makes a decoder forget all before it."""
_AV1_FRAME_HEADERS = (3, 6)


class Obstacle(StrEnum):
    """Why packets cannot be copied."""

    RAW_PIXELS = "it is stored as raw pixels"
    IMAGES = "it is stored as JPEG or PNG images"
    CODEC = "its codec is not AV1, H.264, HEVC, MPEG-4 or VP9"
    ROTATED = "it is rotated or mirrored"
    MIXED_CHUNKS = "its chunks were encoded in different ways"
    OPEN_GOPS = "its GOPs depend on each other"
    UNEVEN_ROWS = "its rows repeat or skip frames"
    CUT_GOP = "it is cut inside a GOP"


@dataclass(frozen=True)
class PacketRun:
    """The arrays have an entry for each packet, in decoding order."""

    places: Array
    """Its chunk's number, and its own in that chunk."""
    order: Array
    keys: Array
    rows: range
    """Those that the packets show."""
    hides_keyframes: bool


def places_of_rows(data: Episode, stream: str, start: int, stop: int) -> Array:
    chunks, within = np.divmod(np.arange(start, stop), data.record.streams[stream].chunk_rows)
    packets = [data.index(stream, chunk).rows[within[chunks == chunk]] for chunk in np.unique(chunks).tolist()]
    return np.column_stack([chunks, np.concatenate(packets)])


def read_packets(data: Episode, stream: str, places: Array) -> Iterator[memoryview]:
    for chunk in np.unique(places[:, 0]).tolist():
        path, packets = data.record.chunk_path(stream, chunk), places[places[:, 0] == chunk, 1].tolist()
        fetch = partial(data.store.storage.get, path)
        feed = PacketFeed(data.index(stream, chunk), [(min(packets), max(packets) + 1)], fetch, _PIECE_BYTES)
        with data.explaining_errors(path):
            yield from (feed[packet] for packet in packets)


def read_chunk(data: Episode, stream: str, chunk: int) -> bytes:
    with data.explaining_errors():
        return read_file(data.store.storage, data.record, data.record.chunk_path(stream, chunk))


def find_run(data: Episode, stream: str, start: int, stop: int) -> PacketRun | Obstacle:
    """From the first keyframe among the rows, for as long as no packet holds or needs a frame after them."""
    coding, shown = data.index(stream, 0).coding, places_of_rows(data, stream, start, stop)
    if obstacle := _obstacle_in(coding):
        return obstacle
    indexes = {chunk: data.index(stream, chunk) for chunk in np.unique(shown[:, 0]).tolist()}
    if any(index.coding != coding for index in indexes.values()):
        return Obstacle.MIXED_CHUNKS
    packets = {chunk: shown[shown[:, 0] == chunk, 1] for chunk in indexes}
    wanted = np.concatenate([index.frames[packets[chunk]] for chunk, index in indexes.items()])
    if (np.diff(wanted) != 1).any():
        return Obstacle.UNEVEN_ROWS
    places, frames, keys = _joined(data, stream, indexes, packets[min(packets)])
    rows = start + frames - wanted[0]
    inside = np.flatnonzero(keys & (rows >= start) & (rows < stop)).tolist()
    first = next((n for n in inside if rows[n] == start or _is_fresh_start(data, stream, places[n])), None)
    if first is None:
        return Obstacle.OPEN_GOPS if inside else Obstacle.CUT_GOP
    # What is shown before the first keyframe leans on a GOP that is not there. Only H.264 would miss those packets.
    kept = first + np.flatnonzero(rows[first:] >= rows[first])
    if len(kept) < len(rows) - first and coding.codec == "h264":
        return Obstacle.OPEN_GOPS
    places, rows, keys = places[kept], rows[kept], keys[kept]
    count = _clean_count(data, stream, places, rows, keys, stop)
    places, rows, keys = places[:count], rows[:count], keys[:count]
    if len(np.unique(rows)) < len(rows):
        return Obstacle.UNEVEN_ROWS
    # Copying an open GOP can make random reads slow. Only an imported episode is promised its own packets.
    shown_early = _shown_before_keyframes(rows, keys)
    if shown_early.any() and not data.record.features:
        return Obstacle.OPEN_GOPS
    # LeRobot's seek for such a frame lands on the keyframe after it, unless that is not marked as one. Depth goes
    # through its PyAV decoder alone, which seeks a tick early and so reaches one such frame.
    misleads = shown_early > int(coding.is_depth)
    return PacketRun(places, rows - rows[0], keys & ~misleads, range(rows[0], rows[0] + count), bool(misleads.any()))


def _is_fresh_start(data: Episode, stream: str, place: Array) -> bool:
    """Whether this keyframe can follow another encoder's packets."""
    if (codec := data.index(stream, 0).coding.codec) not in NAL_CODECS:
        return True
    (packet,) = read_packets(data, stream, place[None])
    return any(nal_type(codec, unit) in _IDR[codec] for unit in nal_units(packet))


def _clean_count(data: Episode, stream: str, places: Array, rows: Array, keys: Array, stop: int) -> int:
    """How many of the first packets show rows without a hole, and hold no frame that is shown after those."""
    latest = np.maximum.accumulate(rows)
    ends = np.flatnonzero((latest < stop) & (latest - rows[0] == np.arange(len(rows))))
    count, codec = int(ends[-1]) + 1, data.index(stream, 0).coding.codec
    is_gop_end = keys[count] if count < len(keys) else _ends_its_file(data, stream, places[-1])
    if is_gop_end or codec not in ("av1", "vp9"):
        return count
    # These codecs put a later frame, hidden, into the packet of an earlier one.
    keyframe = int(np.flatnonzero(keys[:count])[-1])
    pictures_in = _av1_pictures if codec == "av1" else _vp9_pictures
    hidden = np.cumsum([pictures_in(packet) - 1 for packet in read_packets(data, stream, places[keyframe:count])])
    return keyframe + 1 + int(np.flatnonzero(hidden == 0).max(initial=0))


def _ends_its_file(data: Episode, stream: str, place: Array) -> bool:
    """Whether the source had nothing after this packet. In version 3.0, the next episode may follow."""
    version = data.record.source_metadata.get("info", {}).get("codebase_version") if data.record.features else None
    is_last = data.index(stream, int(place[0])).frames[place[1]] == data.record.streams[stream].source_frames - 1
    return bool(is_last) and not str(version).lstrip("v").startswith("3")


def _av1_pictures(packet: memoryview) -> int:
    """How many are coded in it. A header that starts with a 1 only shows an earlier one."""
    at = count = 0
    while at < len(packet):
        header, size = packet[at], 0
        at += 2 if header & 4 else 1
        for place, byte in enumerate(packet[at : at + 8] if header & 2 else b""):
            size, at = size | (byte & 127) << 7 * place, at + 1
            if byte < 128:
                break
        count += header >> 3 & 15 in _AV1_FRAME_HEADERS and int.from_bytes(packet[at : at + 1]) < 128
        at = at + size if header & 2 else len(packet)  # without a size, it is the last
    return count


def _vp9_pictures(packet: memoryview) -> int:
    """Likewise. A packet of several ends with their number."""
    if packet[-1] >> 5 == 6:
        return (packet[-1] & 7) + 1
    shows_earlier = packet[0] & (4 if packet[0] & 0x30 == 0x30 else 8)  # profile 3 has one more bit before it
    return 0 if shows_earlier else 1


def _obstacle_in(coding: Coding) -> Obstacle | None:
    if coding.codec not in _COPIED_CODECS:
        return {BLOSC: Obstacle.RAW_PIXELS, JPEG: Obstacle.IMAGES, PNG: Obstacle.IMAGES}.get(
            coding.codec, Obstacle.CODEC
        )
    return None if coding.is_upright else Obstacle.ROTATED


def _joined(
    data: Episode, stream: str, indexes: dict[int, ChunkIndex], first_packets: Array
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


def _frame_numbers(data: Episode, stream: str, chunk: int) -> Array:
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
