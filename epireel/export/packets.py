"""Which stored packets of a video can be copied for a segment, and which encoder makes the other frames.

Copied packets give exactly the store's pixels. But a file must hold no frame outside its segment, such as a bad row or
a frame of the next episode in the source's file. So where a cut is inside a GOP, the frames beside it are encoded:

- at the start, the rows before the first keyframe;
- at the end, the rows whose packets need a later frame (B-frames) or hide one (AV1 and VP9).

`Obstacle` lists the cases in which a whole segment is encoded.

Copied video keeps the source's codec and GOPs. Long GOPs make random reads slow, GR00T may not decode AV1, and
LeRobot cannot delete or split episodes in MPEG-4 or VP9. An export from a `seek` store has H.264 with short GOPs.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import StrEnum
from functools import partial
from typing import NamedTuple

import numpy as np

from epireel.export.rows import Runs, is_imported
from epireel.readers.episode import Episode
from epireel.readers.store import Store
from epireel.schema.files import read_file
from epireel.schema.record import Key
from epireel.schema.spans import Array
from epireel.schema.video import remux
from epireel.schema.video.bitstream import NAL_CODECS, nal_type, nal_units
from epireel.schema.video.chunk import BLOSC, HIDDEN, JPEG, PNG, ChunkIndex, Coding, PacketFeed
from epireel.schema.video.encoder import lossless_x264

_PIECE_BYTES = 8 << 20
_IDR = {"h264": (5,), "hevc": (19, 20)}
"""The NAL types of a keyframe after which a decoder needs no earlier frame."""
_AV1_FRAME_HEADERS = (3, 6)
_ALMOST_SQUARE = "4096/4095"
"""FFmpeg silently misreads lossless H.264 that follows lossy H.264, unless it sets its decoder up again between them.
It does that when the shape of the pixels changes. With numbers over 4096, FFmpeg would round the shape and reconfigure
x264 at each frame, which is then no longer quite lossless."""


_Options = dict[str, str]


class _Encoder(NamedTuple):
    """Each sets a keyframe every 4 frames, and uses no B-frames."""

    name: str
    pixel_formats: tuple[str, ...]
    smallest_side: int
    lossy: _Options
    lossless: _Options | None


_YUV = tuple(f"yuv{chroma}p{bits}" for chroma in (420, 422, 444) for bits in ("", "10le"))
_FULL_RANGE = ("yuvj420p", "yuvj422p", "yuvj444p")
_X264 = {"preset": "veryfast", "tune": "fastdecode", "bf": "0", "g": "4", "sc_threshold": "0"}
_X265 = "log-level=none:pools=none:frame-threads=1:keyint=4:bframes=0:open-gop=0:scenecut=0:info=0"
_SVT = {"g": "4", "preset": "10", "svtav1-params": "lp=1"}
_VPX = {"g": "4", "cpu-used": "4", "lag-in-frames": "0"}
ENCODERS = {
    "h264": _Encoder("h264", (*_YUV, *_FULL_RANGE, "gbrp"), 1, _X264 | {"crf": "18"}, lossless_x264(4)),
    "hevc": _Encoder(
        "libx265",
        (*_YUV, *_FULL_RANGE, "gray10le", "gray12le"),
        16,
        {"preset": "veryfast", "x265-params": f"{_X265}:crf=18"},
        {"preset": "veryfast", "x265-params": f"{_X265}:lossless=1"},
    ),
    "av1": _Encoder(
        "libsvtav1", ("yuv420p", "yuv420p10le"), 32, _SVT | {"crf": "18"}, _SVT | {"svtav1-params": "lp=1:lossless=1"}
    ),
    "vp9": _Encoder("libvpx-vp9", _YUV, 1, _VPX | {"crf": "15", "b": "0"}, _VPX | {"lossless": "1"}),
    "mpeg4": _Encoder("mpeg4", ("yuv420p",), 1, {"g": "4", "qmin": "2", "qmax": "2"}, None),
}
"""By the codecs whose packets are copied."""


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
    SCALED = "it was scaled to the size that most episodes have"


@dataclass(frozen=True)
class PacketRun:
    """Stored packets that show consecutive rows, and no other frame. The arrays are in decoding order."""

    places: Array
    """For each packet, the number of its chunk and its number in that chunk."""
    order: Array
    """The position at which it is shown."""
    keys: Array
    """Whether it is marked as a keyframe."""
    rows: range
    """The rows that the packets show."""
    hides_keyframes: bool


@dataclass(frozen=True)
class Joining:
    """What all segments of a feature must share, because packing and LeRobot's merge join their packets."""

    copies: bool
    """Whether any segment has copied packets. The rest is then encoded in their codec."""
    encodes: bool
    has_seams: bool
    """Whether copied and encoded packets meet within a segment."""
    delay: int
    """How many frames a packet is decoded before it is shown. The decoding times of joined files must not overlap."""


def joining_of(store: Store, runs: Runs, stream: str, like: Key) -> Joining:
    copies, encodes, has_seams, delay = False, False, False, 0
    for number, pairs in runs.items():
        for start, stop in pairs:
            run = run_to_copy(store.episode(number), stream, start, stop, like)
            encodes |= isinstance(run, Obstacle) or len(run.rows) < stop - start
            if isinstance(run, PacketRun):
                has_seams |= len(run.rows) < stop - start
                copies, delay = True, max(delay, int((np.arange(len(run.order)) - run.order).max()))
    return Joining(copies, encodes, has_seams, delay)


def keeps_its_codec(episode: Episode, stream: str, runs: list[tuple[int, int]]) -> bool:
    """Whether each of these runs of rows can be written in the stream's own codec."""
    return matching_encoder(episode, stream) is not None or all(
        isinstance(run_to_copy(episode, stream, *run), PacketRun) for run in runs
    )


def run_to_copy(episode: Episode, stream: str, start: int, stop: int, like: Key | None = None) -> PacketRun | Obstacle:
    """`like` has the size that the pictures must have."""
    if like and like.shape != episode.key_info[stream].shape:
        return Obstacle.SCALED
    run = _find_run(episode, stream, start, stop)
    if isinstance(run, Obstacle) or len(run.rows) == stop - start:
        return run
    # MPEG-4 times its B-frames by the frames before, so they do not decode beside another encoder's.
    coding = episode.chunk_index(stream, 0).coding
    can_join = matching_encoder(episode, stream) and not (coding.codec == "mpeg4" and coding.reorder_depth)
    return run if can_join else Obstacle.CUT_GOP


def must_be_lossless(episode: Episode, stream: str) -> bool:
    """True for touch and depth."""
    return episode.key_info[stream].kind != "rgb"


def matching_encoder(episode: Episode, stream: str) -> tuple[str, _Options] | None:
    """The name and options of an encoder whose packets can share a file with the stream's, if there is one."""
    coding = episode.chunk_index(stream, 0).coding
    if (found := ENCODERS.get(coding.codec)) is None or not coding.is_upright or coding.colours_vary:
        return None
    options = found.lossless if must_be_lossless(episode, stream) else found.lossy
    fits = coding.pixel_format in found.pixel_formats and min(coding.height, coding.width) >= found.smallest_side
    if options and coding.codec == "h264" and options is found.lossless:
        options = options | {"aspect": _ALMOST_SQUARE}
    return (found.name, options) if options and fits else None


def places_of_rows(episode: Episode, stream: str, start: int, stop: int) -> Array:
    chunks, within = np.divmod(np.arange(start, stop), episode.record.streams[stream].chunk_rows)
    packets = [episode.chunk_index(stream, chunk).rows[within[chunks == chunk]] for chunk in np.unique(chunks).tolist()]
    return np.column_stack([chunks, np.concatenate(packets)])


def read_packets(episode: Episode, stream: str, places: Array) -> Iterator[memoryview]:
    for chunk in np.unique(places[:, 0]).tolist():
        path, packets = episode.record.chunk_path(stream, chunk), places[places[:, 0] == chunk, 1].tolist()
        fetch = partial(episode.storage.get, path)
        feed = PacketFeed(episode.chunk_index(stream, chunk), [(min(packets), max(packets) + 1)], fetch, _PIECE_BYTES)
        with episode.explaining_errors(path):
            yield from (feed[packet] for packet in packets)


def read_chunk(episode: Episode, stream: str, chunk: int) -> bytes:
    with episode.explaining_errors():
        return read_file(episode.storage, episode.record, episode.record.chunk_path(stream, chunk))


def _find_run(episode: Episode, stream: str, start: int, stop: int) -> PacketRun | Obstacle:
    """From the first keyframe among the rows, for as long as no packet holds or needs a frame after them."""
    coding, shown = episode.chunk_index(stream, 0).coding, places_of_rows(episode, stream, start, stop)
    if obstacle := _obstacle_in(coding):
        return obstacle
    indexes = {chunk: episode.chunk_index(stream, chunk) for chunk in np.unique(shown[:, 0]).tolist()}
    if any(index.coding != coding for index in indexes.values()):
        return Obstacle.MIXED_CHUNKS
    packets = {chunk: shown[shown[:, 0] == chunk, 1] for chunk in indexes}
    wanted = np.concatenate([index.frames[packets[chunk]] for chunk, index in indexes.items()])
    if (np.diff(wanted) != 1).any():
        return Obstacle.UNEVEN_ROWS
    places, frames, keys = _packets_of_chunks(episode, stream, indexes, packets[min(packets)])
    rows = start + frames - wanted[0]
    inside = np.flatnonzero(keys & (rows >= start) & (rows < stop)).tolist()
    first = next((n for n in inside if rows[n] == start or can_follow_other_packets(episode, stream, places[n])), None)
    if first is None:
        return Obstacle.OPEN_GOPS if inside else Obstacle.CUT_GOP
    # Frames shown before the first keyframe need an earlier GOP. Their packets can be dropped, except in H.264.
    kept = first + np.flatnonzero(rows[first:] >= rows[first])
    if len(kept) < len(rows) - first and coding.codec == "h264":
        return Obstacle.OPEN_GOPS
    places, rows, keys = places[kept], rows[kept], keys[kept]
    count = _copyable_count(episode, stream, places, rows, keys, stop)
    places, rows, keys = places[:count], rows[:count], keys[:count]
    if len(np.unique(rows)) < len(rows):
        return Obstacle.UNEVEN_ROWS
    # Copying an open GOP can make random reads slow. It is done only to keep an imported episode unchanged.
    shown_early = _shown_before_keyframes(rows, keys)
    if shown_early.any() and not is_imported(episode):
        return Obstacle.OPEN_GOPS
    # When LeRobot seeks to a frame that is shown before its keyframe, it lands after that frame, unless the keyframe is
    # not marked. It reads depth only with PyAV, which seeks one tick early and so finds one such frame.
    unmarked = shown_early > int(coding.is_depth)
    return PacketRun(places, rows - rows[0], keys & ~unmarked, range(rows[0], rows[0] + count), bool(unmarked.any()))


def can_follow_other_packets(episode: Episode, stream: str, place: Array) -> bool:
    """Whether this keyframe can follow another encoder's packets."""
    if (codec := episode.chunk_index(stream, 0).coding.codec) not in NAL_CODECS:
        return True
    (packet,) = read_packets(episode, stream, place[None])
    return any(nal_type(codec, unit) in _IDR[codec] for unit in nal_units(packet))


def _copyable_count(episode: Episode, stream: str, places: Array, rows: Array, keys: Array, stop: int) -> int:
    """How many of the first packets show consecutive rows before `stop`, and hold no later frame."""
    latest = np.maximum.accumulate(rows)
    ends = np.flatnonzero((latest < stop) & (latest - rows[0] == np.arange(len(rows))))
    count, codec = int(ends[-1]) + 1, episode.chunk_index(stream, 0).coding.codec
    is_gop_end = keys[count] if count < len(keys) else _ends_its_file(episode, stream, places[-1])
    if is_gop_end or codec not in ("av1", "vp9"):
        return count
    # These codecs put a later frame, hidden, into the packet of an earlier one.
    keyframe = int(np.flatnonzero(keys[:count])[-1])
    pictures_in = _av1_pictures if codec == "av1" else _vp9_pictures
    hidden = np.cumsum([pictures_in(packet) - 1 for packet in read_packets(episode, stream, places[keyframe:count])])
    return keyframe + 1 + int(np.flatnonzero(hidden == 0).max(initial=0))


def _ends_its_file(episode: Episode, stream: str, place: Array) -> bool:
    """Whether the source had nothing after this packet. In version 3.0, the next episode may follow."""
    version = (
        episode.record.source_metadata.get("info", {}).get("codebase_version") if episode.record.features else None
    )
    is_last = (
        episode.chunk_index(stream, int(place[0])).frames[place[1]] == episode.record.streams[stream].source_frames - 1
    )
    return bool(is_last) and not str(version).lstrip("v").startswith("3")


def _av1_pictures(packet: memoryview) -> int:
    """How many pictures are coded in the packet. A header that starts with a 1 only shows an earlier picture."""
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
    """How many pictures are coded in the packet. A packet with several ends with their number."""
    if packet[-1] >> 5 == 6:
        return (packet[-1] & 7) + 1
    shows_earlier = packet[0] & (4 if packet[0] & 0x30 == 0x30 else 8)  # profile 3 has one more bit before it
    return 0 if shows_earlier else 1


def _obstacle_in(coding: Coding) -> Obstacle | None:
    if coding.codec not in ENCODERS:
        not_video = {BLOSC: Obstacle.RAW_PIXELS, JPEG: Obstacle.IMAGES, PNG: Obstacle.IMAGES}
        return not_video.get(coding.codec, Obstacle.CODEC)
    return None if coding.is_upright else Obstacle.ROTATED


def _packets_of_chunks(
    episode: Episode, stream: str, indexes: dict[int, ChunkIndex], first_packets: Array
) -> tuple[Array, Array, Array]:
    """From the keyframe that `first_packets` need: each packet's place, its frame number, and if it is a keyframe."""
    places, frames, keys = np.empty((0, 2), np.int64), np.empty(0, np.int64), np.empty(0, bool)
    for chunk, index in indexes.items():
        numbers = _frame_numbers(episode, stream, chunk)
        packets = np.arange(0 if len(frames) else index.starts[first_packets].min(), len(numbers))
        # A chunk starts at a keyframe, so it may repeat the last packets of the one before.
        kept = min(np.flatnonzero(frames == numbers[0]).tolist(), default=len(frames))
        places = np.concatenate([places[:kept], np.column_stack([np.full_like(packets, chunk), packets])])
        frames = np.concatenate([frames[:kept], numbers[packets]])
        keys = np.concatenate([keys[:kept], index.starts[packets] == packets])
    return places, frames, keys


def _frame_numbers(episode: Episode, stream: str, chunk: int) -> Array:
    """One for each packet. The index has none for hidden packets, so theirs come from the times in the chunk."""
    index = episode.chunk_index(stream, chunk)
    is_shown = index.frames != HIDDEN
    if is_shown.all():
        return index.frames
    time_at = remux.times_by_offset(read_chunk(episode, stream, chunk))
    # The edit list drops whole GOPs that no shown frame needs, so their times do not matter.
    times = np.array([time_at.get(offset, np.inf) for offset in index.offsets.tolist()])
    ranks = remux.presentation_order(times, is_shown)
    return np.where(is_shown, index.frames, ranks + index.frames[is_shown].min())


def _shown_before_keyframes(frames: Array, keys: Array) -> Array:
    """For each keyframe, how many frames of its GOP are shown before it. 0 for the other packets."""
    keyframe_of = np.flatnonzero(keys)[np.cumsum(keys) - 1]
    return np.bincount(keyframe_of[frames < frames[keyframe_of]], minlength=len(frames))
