"""The one writer: a draft into the files of a new revision, with a Zarr array for each stream. It commits nothing.

The profile decides how pictures are stored:

- `exact` copies the source's own packets, all of them. Without packets, all its frames are stored as in `raw`.
- `seek` encodes H.264 with a keyframe every 3 frames, in the source's chroma format. It is lossy, except for tactile
  streams and depth. Depth, JPEG and PNG are copied, since each of their frames can be decoded alone.
- `raw` stores Zarr shards with one frame a chunk, using only Zarr's core codecs, so that any Zarr reader can read it.

A resize scales every picture, and the intrinsics in the calibration. Depth is resized by nearest neighbour, so that no
distance is invented. A resized tactile stream holds exactly what a read at that size gives.
"""

import json
import math
import zlib
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgspec
import numpy as np

from epireel.converters.formats.pictures import Chunks, Pictures, rows_per_chunk, split_rows
from epireel.converters.writing.draft import Draft, StreamDraft
from epireel.converters.writing.spec import Options
from epireel.schema import FORMAT_VERSION, VERSION, columns, layout, spans
from epireel.schema.errors import SourceError, StoreError
from epireel.schema.record import (
    Description,
    FileSum,
    Fingerprint,
    IndexPlace,
    Key,
    Labels,
    Record,
    Requirement,
    StoredStream,
)
from epireel.schema.spans import Array
from epireel.schema.storage import Storage
from epireel.schema.video import CODEC_NAME
from epireel.schema.video.chunk import BLOSC, PNG, ChunkIndex, Coding
from epireel.schema.video.decoder import Picture
from epireel.schema.video.encoder import encoded_coding, lossless_coding, seek_chunk
from epireel.schema.video.pixels import PixelConverter, millimetres
from epireel.schema.video.remux import Chunk

ZARR_GROUP = b'{"zarr_format": 3, "node_type": "group", "attributes": {}}\n'

_SHORT_GOP = 32
"""A record lists a stream's keyframes only if some GOP is longer than this."""

_SHARD_ROWS = 64
_MOST_SHARD_BYTES = 128 << 20
_COMPRESSOR, _LEVEL = "zstd", 1
_LITTLE_ENDIAN = {"name": "bytes", "configuration": {"endian": "little"}}
_ABSENT = 2**64 - 1


@dataclass(frozen=True)
class EpisodeFiles:
    """Writes an episode's files, and keeps their sizes and checksums for its record."""

    storage: Storage
    sums: dict[str, FileSum] = field(default_factory=dict)
    shared: Mapping[str, str] = field(default_factory=dict)
    """By checksum, files on this machine that were just read intact, and may be linked in place of a copy."""

    def put(self, path: str, data: bytes, replace: bool = False) -> str:
        checksum = layout.checksum(data)
        if checksum not in self.shared or not self.storage.link(path, self.shared[checksum]):
            self.storage.create(path, data, replace=replace)
        self.sums[path] = FileSum(len(data), checksum)
        return path


class _WrittenStream(NamedTuple):
    key: Key
    stored: StoredStream
    coding: Coding


def write_episode(
    storage: Storage, run: str, episode_id: str, draft: Draft, options: Options, fingerprint: Fingerprint
) -> Record:
    """Gives the record, which has no labels yet."""
    revision = layout.new_revision(episode_id, run)
    arrays, table_path = f"{layout.ARRAYS}/{revision}", f"{layout.TABLES}/{revision}.parquet"
    signals = {name: f"{layout.SIGNALS}/{revision}/{name}.parquet" for name in draft.signals}
    files, description = EpisodeFiles(storage, shared=draft.shared_files), _resized(draft.description, options.resize)
    try:
        files.put(f"{arrays}/zarr.json", ZARR_GROUP)
        streams = {
            name: _write_stream(files, f"{arrays}/{name}", stream, options, description.fps)
            for name, stream in draft.streams.items()
        }
        files.put(table_path, columns.encode_table(columns.with_mask(draft.table, description.findings)))
        for name, path in signals.items():
            files.put(path, columns.encode_table(draft.signals[name]))
    except Exception:
        # The transaction would delete them at its end, but on a full disk the next episode needs the space now.
        for path in (arrays, table_path, f"{layout.SIGNALS}/{revision}"):
            with suppress(StoreError):
                storage.delete(path)
        raise
    return Record(
        **msgspec.structs.asdict(description),
        format_version=FORMAT_VERSION,
        writer=f"epireel {VERSION}",
        requires=_requirements(description, list(streams.values())),
        id=episode_id,
        frames=len(draft.table),
        profile=_profile(options, [stream.stored for stream in streams.values()]),
        options=options.recorded(),
        fingerprint=fingerprint,
        labels=Labels(),
        keys={name: stream.key for name, stream in streams.items()} | draft.keys,
        streams={name: stream.stored for name, stream in streams.items()},
        no_action=spans.as_pairs(spans.runs(~draft.table["action_valid"].to_numpy())),
        arrays=arrays,
        table=table_path,
        signals=signals,
        files=files.sums,
    )


def _requirements(description: Description, streams: list[_WrittenStream]) -> list[str]:
    """The features that the episode uses. A reader that lacks one refuses the episode, instead of misreading it."""
    uses = {
        Requirement.ABSENT_VALUES: any(description.absent.values()),
        Requirement.DEPTH_TABLE: any(stream.coding.depth_table for stream in streams),
        Requirement.GREY16: any(stream.key.kind == "grey16" for stream in streams),
        Requirement.MIRRORED: any(stream.coding.mirrored for stream in streams),
        # Such a reader would decode the next video with the parameter sets that this one left in its decoder.
        Requirement.PARAMETER_SETS: any(stream.coding.parameters_vary for stream in streams),
        Requirement.PNG: any(stream.coding.codec == PNG for stream in streams),
        Requirement.PNG16: any(stream.coding.codec == PNG and stream.coding.is_depth for stream in streams),
        Requirement.TASK_SPANS: bool(description.task_spans),
    }
    return [name.value for name, is_used in uses.items() if is_used]


def _profile(options: Options, streams: list[StoredStream]) -> str:
    """Copying a lossy store's chunks does not make them exact."""
    if options.profile != "exact" or not any(stream.lossy for stream in streams):
        return options.profile
    return "raw" if all(stream.codec == BLOSC for stream in streams) else "seek"


def _resized(description: Description, size: tuple[int, int] | None) -> Description:
    if size is None:
        return description
    decisions = description.decisions | {"resize": {"height": size[0], "width": size[1], "depth": "nearest"}}
    return msgspec.structs.replace(
        description, calibration=_scaled(description.calibration, description.intrinsics, *size), decisions=decisions
    )


def _scaled(value: Any, names: list[str], height: int, width: int) -> Any:
    """The calibration, with every set of intrinsics in it scaled. Pixel centres are at whole coordinates."""
    if isinstance(value, list):
        return [_scaled(item, names, height, width) for item in value]
    if not isinstance(value, dict) or not names:
        return value
    if not value.keys() >= set(names):
        return {key: _scaled(item, names, height, width) for key, item in value.items()}
    try:
        focal_x, focal_y, centre_x, centre_y, old_width, old_height = (value[name] for name in names)
        across, down = width / old_width, height / old_height
        centre = (centre_x + 0.5) * across - 0.5, (centre_y + 0.5) * down - 0.5
        return value | dict(zip(names, (focal_x * across, focal_y * down, *centre, width, height), strict=True))
    except (TypeError, ValueError, ZeroDivisionError):
        raise SourceError(f"The calibration's intrinsics cannot be scaled: {value}.") from None


def _write_stream(files: EpisodeFiles, path: str, stream: StreamDraft, options: Options, fps: float) -> _WrittenStream:
    pictures, chunks = stream.pictures, stream_chunks(stream, options, fps)
    about = StoredStream("", chunks.lossy or pictures.lossy, 1, [], [], pictures.name, pictures.count, stream.clock)
    stored, coding = write_chunks(files, path, chunks, stream.kind, len(stream.rows), about)
    key = Key(stream.kind, coding.shape, coding.dtype, pixel_format=coding.pixel_format)
    return _WrittenStream(key, stored, coding)


def write_chunks(
    files: EpisodeFiles, path: str, chunks: Chunks, kind: str, rows: int, about: StoredStream
) -> tuple[StoredStream, Coding]:
    """Write one Zarr array. Gives `about`, with the fields that describe its chunks filled in."""
    places, gop_of_row, longest_gop = list[IndexPlace](), [], 0
    for chunk in chunks.each:
        index = chunk.index
        files.put(layout.chunk_path(path, len(places), 1 + len(index.coding.shape)), chunk.data)
        places.append(chunk.place)
        gop_of_row.append(index.frames[index.starts[index.rows]])
        longest_gop = max(longest_gop, index.longest_gop)
        del chunk  # or two would be in memory while the next is made
    coding = index.coding
    files.put(f"{path}/zarr.json", json.dumps(_array_metadata(coding, rows, chunks.rows, kind)).encode())
    keyframes = []
    if longest_gop > _SHORT_GOP:
        keyframes = np.flatnonzero(np.diff(np.concatenate(gop_of_row), prepend=-2)).tolist()
    stored = msgspec.structs.replace(
        about, codec=coding.codec, chunk_rows=chunks.rows, chunks=places, keyframes=keyframes
    )
    return stored, coding


def _array_metadata(coding: Coding, rows: int, chunk_rows: int, kind: str) -> dict[str, Any]:
    return {
        "zarr_format": 3,
        "node_type": "array",
        "shape": [rows, *coding.shape],
        "data_type": coding.dtype,
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": [chunk_rows, *coding.shape]}},
        "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
        "fill_value": 0,
        "codecs": _raw_codecs(coding) if coding.codec == BLOSC else [{"name": CODEC_NAME, "configuration": {}}],
        "attributes": {"kind": kind, **({"unit": "mm"} if kind == "depth" else {})},
        # xarray needs one length for each dimension name, and an episode's cameras may differ in size.
        "dimension_names": ["row", f"y{coding.shape[0]}", f"x{coding.shape[1]}", "channel"][: 1 + len(coding.shape)],
    }


def stream_chunks(stream: StreamDraft, options: Options, fps: float) -> Chunks:
    """The stream as its profile stores it."""
    pictures = stream.pictures
    size = None if options.resize == pictures.coding.shape[:2] else options.resize
    fits = {"exact": True, "seek": pictures.seeks_fast, "raw": pictures.coding.codec == BLOSC}[options.profile]
    if size is None and fits and (copied := pictures.copy(stream.rows, stream.kept)):
        return copied
    if options.profile == "seek":
        return _seek_chunks(pictures, stream.rows, size, fps, stream.kind == "tactile")
    kept = np.unique(pictures.usual_rows()) if options.profile == "exact" else stream.rows
    kept = kept[(kept >= stream.kept.start) & (kept < stream.kept.stop)] if stream.kept else kept
    return _raw_chunks(pictures, stream.rows, size, np.setdiff1d(kept, stream.rows))


def _seek_chunks(pictures: Pictures, rows: Array, size: tuple[int, int] | None, fps: float, is_tactile: bool) -> Chunks:
    coding = (lossless_coding if is_tactile else encoded_coding)(pictures.coding, size)
    is_lossless = is_tactile or coding.is_depth
    bytes_per_pixel = 0.8 if is_lossless else 0.04
    length = rows_per_chunk(len(rows), len(rows) * coding.height * coding.width * bytes_per_pixel)

    def chunks() -> Iterator[Chunk]:
        for part, frames, decoded in _pictures_by_chunk(pictures, split_rows(rows, length)):
            if coding.is_depth:
                decoded = (millimetres(picture, pictures.coding) for picture in decoded)
            yield seek_chunk(decoded, frames, part, coding, fps, is_tactile)

    return Chunks(length, chunks(), lossy=not is_lossless or coding.shape != pictures.coding.shape)


def _raw_chunks(pictures: Pictures, rows: Array, size: tuple[int, int] | None, unshown: Array) -> Chunks:
    """`unshown` are frames to keep although no row shows them."""
    source = pictures.coding
    height, width = size or source.shape[:2]
    coding = Coding(BLOSC, height, width, "gray16le" if source.is_depth else "rgb24")
    pixels = np.empty(coding.shape, coding.dtype)
    length = shard_rows(coding, len(rows))

    def chunks() -> Iterator[Chunk]:
        from numcodecs import blosc

        converter, parts = PixelConverter(), split_rows(rows, length)
        others = np.split(unshown, unshown.searchsorted(np.maximum.accumulate([part.min() for part in parts])[1:]))
        held = [np.concatenate(pair) for pair in zip(parts, others, strict=True)]
        for shown, (part, frames, decoded) in zip(parts, _pictures_by_chunk(pictures, held), strict=True):
            packed = {}
            for frame, picture in zip(frames.tolist(), decoded, strict=True):
                converter.convert(picture, source, pixels)
                packed[frame] = _with_crc32c(blosc.compress(pixels, _COMPRESSOR.encode(), _LEVEL, blosc.SHUFFLE))
            yield raw_shard([packed[frame] for frame in part.tolist()], part, len(shown), coding, length)

    return Chunks(length, chunks(), lossy=coding.shape != source.shape)


def shard_rows(coding: Coding, rows: int) -> int:
    frame_bytes = math.prod(coding.shape) * np.dtype(coding.dtype).itemsize
    return max(1, min(_SHARD_ROWS, rows, _MOST_SHARD_BYTES // frame_bytes))


def _raw_codecs(coding: Coding) -> list[dict[str, Any]]:
    typesize = np.dtype(coding.dtype).itemsize
    blosc = {"cname": _COMPRESSOR, "clevel": _LEVEL, "shuffle": "shuffle", "typesize": typesize, "blocksize": 0}
    sharding = {
        "chunk_shape": [1, *coding.shape],
        "codecs": [_LITTLE_ENDIAN, {"name": "blosc", "configuration": blosc}, {"name": "crc32c"}],
        "index_codecs": [_LITTLE_ENDIAN, {"name": "crc32c"}],
        "index_location": "end",
    }
    return [{"name": "sharding_indexed", "configuration": sharding}]


def raw_shard(packets: list[bytes], frames: Array, rows: int, coding: Coding, length: int) -> Chunk:
    """`packets` has one for each row, then any that no row shows. Zarr's index skips those, and our own index too."""
    sizes = np.array([len(packet) for packet in packets])
    offsets, order = np.cumsum(sizes) - sizes, np.arange(len(packets))
    # Not the CRC-32C that ends each packet: zlib's is the one that all our indexes use.
    crcs = np.array([zlib.crc32(packet) for packet in packets])
    zarr_index = np.full((length, 2), _ABSENT, "<u8")
    zarr_index[:rows] = np.stack([offsets, sizes], axis=1)[:rows]
    index = ChunkIndex(coding, offsets, sizes, crcs, frames, order, order[:rows])
    return Chunk.of(b"".join(packets), index, _with_crc32c(zarr_index.tobytes()))


def _with_crc32c(data: bytes) -> bytes:
    import google_crc32c

    return data + int(google_crc32c.value(data)).to_bytes(4, "little")


def _pictures_by_chunk(pictures: Pictures, parts: list[Array]) -> Iterator[tuple[Array, Array, Iterator[Picture]]]:
    """For each chunk: its rows, its distinct frames, and their pictures. The source is decoded once for all chunks.

    A chunk's pictures must be used up before the next chunk is taken.
    """
    distinct = [np.unique(part) for part in parts]
    all_frames, uses = np.unique(np.concatenate(distinct), return_counts=True)
    shared = Counter(dict(zip(all_frames[uses > 1].tolist(), uses[uses > 1].tolist(), strict=True)))
    decoded = zip(map(int, all_frames), pictures.decode(all_frames), strict=True)
    held: dict[int, Picture] = {}

    def picture(frame: int) -> Picture:
        while frame not in held:
            held.update([next(decoded)])
        if shared[frame] > 1:
            shared[frame] -= 1
            return held[frame]
        return held.pop(frame)

    for part, frames in zip(parts, distinct, strict=True):
        yield part, frames, map(picture, frames.tolist())
