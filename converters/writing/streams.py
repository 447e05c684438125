"""One stream into one Zarr array, under a profile."""

import io
import json
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from fractions import Fraction
from typing import Any

import msgspec
import numpy as np

from epireel.converters.formats.pictures import Chunks, Pictures, rows_per_chunk, split_rows
from epireel.converters.writing.draft import StreamDraft
from epireel.converters.writing.spec import Options
from epireel.schema import layout
from epireel.schema.record import Key, StoredStream
from epireel.schema.spans import Array
from epireel.schema.video import CODEC_NAME, remux
from epireel.schema.video.chunk import BLOSC, ChunkIndex, Coding
from epireel.schema.video.decoder import Picture
from epireel.schema.video.encoder import encoded_coding, lossless_coding, write_video
from epireel.schema.video.pixels import PixelConverter, millimetres
from epireel.schema.video.remux import Chunk

# MERGED from picture_pass.py: One pass over a source's pictures, dealt out to the chunks that show them.


def pictures_by_part(pictures: Pictures, parts: list[Array]) -> Iterator[tuple[Array, Array, Iterator[Picture]]]:
    """For each part: its rows, its distinct frames and their pictures, which must be used up before the next part."""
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


# MERGED from raw_profile.py: The `raw` profile: Zarr shards of one frame a chunk, under core codecs alone.


_SHARD_ROWS = 64
_MOST_SHARD_BYTES = 128 << 20
_COMPRESSOR, _LEVEL = "zstd", 1
_LITTLE_ENDIAN = {"name": "bytes", "configuration": {"endian": "little"}}
_ABSENT = 2**64 - 1


def store_raw(pictures: Pictures, rows: Array, size: tuple[int, int] | None) -> Chunks:
    source = pictures.coding
    height, width = size or source.shape[:2]
    coding = Coding(BLOSC, height, width, "gray16le" if source.is_depth else "rgb24")
    pixels = np.empty(coding.shape, coding.dtype)
    length = max(1, min(_SHARD_ROWS, len(rows), _MOST_SHARD_BYTES // pixels.nbytes))

    def chunks() -> Iterator[Chunk]:
        from numcodecs import blosc

        converter = PixelConverter()
        for part, frames, decoded in pictures_by_part(pictures, split_rows(rows, length)):
            packed = {}
            for frame, picture in zip(frames.tolist(), decoded, strict=True):
                converter.convert(picture, source, pixels)
                packed[frame] = _with_crc32c(blosc.compress(pixels, _COMPRESSOR.encode(), _LEVEL, blosc.SHUFFLE))
            yield shard([packed[frame] for frame in part.tolist()], part, len(part), coding, length)

    return Chunks(length, chunks(), lossy=coding.shape != source.shape)


def zarr_codecs(coding: Coding) -> list[dict[str, Any]]:
    typesize = np.dtype(coding.dtype).itemsize
    blosc = {"cname": _COMPRESSOR, "clevel": _LEVEL, "shuffle": "shuffle", "typesize": typesize, "blocksize": 0}
    sharding = {
        "chunk_shape": [1, *coding.shape],
        "codecs": [_LITTLE_ENDIAN, {"name": "blosc", "configuration": blosc}, {"name": "crc32c"}],
        "index_codecs": [_LITTLE_ENDIAN, {"name": "crc32c"}],
        "index_location": "end",
    }
    return [{"name": "sharding_indexed", "configuration": sharding}]


def shard(packets: list[bytes], frames: Array, rows: int, coding: Coding, length: int) -> Chunk:
    """A packet for each row, then any that no row shows. Those and our index lie where Zarr's does not point."""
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


# MERGED from seek_profile.py: The `seek` profile: short GOPs of H.264, lossless for touch, and lossless FFV1 for
# depth.


# Tuned for the cost of one random frame at a given size and PSNR. A fixed quantiser without psychovisual tricks keeps
# the most of each pixel, finer chroma is a cheap gain in RGB, and fewer partitions decode faster.
H264_OPTIONS = {
    "preset": "veryfast",
    "tune": "fastdecode",
    "x264-params": "keyint=3:bframes=0:scenecut=0:qp=26:ipratio=1.1:chroma-qp-offset=-4:psy=0:partitions=none:8x8dct=0",
}
# Contact is a few levels' difference from the gel at rest. A quantiser fine enough to keep 0.9 of a firm contact's mask
# saves only about a tenth of the bytes, and still blurs a light one's.
_LOSSLESS_OPTIONS = H264_OPTIONS | {"x264-params": "keyint=3:bframes=0:scenecut=0:qp=0:partitions=none:8x8dct=0"}


def encode(pictures: Pictures, rows: Array, size: tuple[int, int] | None, fps: float, is_tactile: bool) -> Chunks:
    coding = (lossless_coding if is_tactile else encoded_coding)(pictures.coding, size)
    is_lossless = is_tactile or coding.is_depth
    bytes_per_pixel = 0.8 if is_lossless else 0.04
    length = rows_per_chunk(len(rows), len(rows) * coding.height * coding.width * bytes_per_pixel)
    rate = Fraction(max(1, round(fps)))

    def chunks() -> Iterator[Chunk]:
        for part, frames, decoded in pictures_by_part(pictures, split_rows(rows, length)):
            file = io.BytesIO()
            if coding.is_depth:
                decoded = (millimetres(picture, pictures.coding) for picture in decoded)
            keys = write_video(file, decoded, coding, rate, _LOSSLESS_OPTIONS if is_tactile else H264_OPTIONS)
            starts = remux.decoding_starts(np.arange(len(keys)), keys)
            yield remux.to_chunk(file.getvalue(), coding, frames, starts, part)

    return Chunks(length, chunks(), lossy=not is_lossless or coding.shape != pictures.coding.shape)


# MERGED from stream_writer.py: One stream into one Zarr array, under a profile.


_SHORT_GOP = 32


def write_stream(
    put: Callable[[str, bytes], None], path: str, spec: StreamDraft, options: Options, fps: float
) -> tuple[Key, StoredStream, Coding]:
    pictures, chunks = spec.pictures, _chunks(spec, options, fps)
    about = StoredStream("", chunks.lossy or pictures.lossy, 1, [], [], pictures.name, pictures.count, spec.clock)
    stored, coding = write_chunks(put, path, chunks, spec.kind, len(spec.rows), about)
    return Key(spec.kind, coding.shape, coding.dtype, pixel_format=coding.pixel_format), stored, coding


def write_chunks(
    put: Callable[[str, bytes], object], path: str, chunks: Chunks, kind: str, rows: int, about: StoredStream
) -> tuple[StoredStream, Coding]:
    """Gives `about` with what it says of the chunks filled in."""
    places, gop_of_row, longest_gop = [], [], 0
    for number, chunk in enumerate(chunks.each):
        index = chunk.index
        put(layout.chunk_path(path, number, 1 + len(index.coding.shape)), chunk.data)
        places.append(chunk.place)
        gop_of_row.append(index.frames[index.starts[index.rows]])
        longest_gop = max(longest_gop, index.longest_gop)
    coding = index.coding
    put(f"{path}/zarr.json", json.dumps(_array_metadata(coding, rows, chunks.rows, kind)).encode())
    keyframes = np.flatnonzero(np.diff(np.concatenate(gop_of_row), prepend=-2)).tolist() * (longest_gop > _SHORT_GOP)
    return msgspec.structs.replace(
        about, codec=coding.codec, chunk_rows=chunks.rows, chunks=places, keyframes=keyframes
    ), coding


def _chunks(spec: StreamDraft, options: Options, fps: float) -> Chunks:
    pictures = spec.pictures
    size = None if options.resize == pictures.coding.shape[:2] else options.resize
    may_copy = size is None and (options.profile == "exact" or (options.profile == "seek" and pictures.seeks_fast))
    if may_copy and (copied := pictures.copy(spec.rows)):
        return copied
    if options.profile == "seek":
        return encode(pictures, spec.rows, size, fps, spec.kind == "tactile")
    return store_raw(pictures, spec.rows, size)


def _array_metadata(coding: Coding, rows: int, chunk_rows: int, kind: str) -> dict[str, Any]:
    return {
        "zarr_format": 3,
        "node_type": "array",
        "shape": [rows, *coding.shape],
        "data_type": coding.dtype,
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": [chunk_rows, *coding.shape]}},
        "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
        "fill_value": 0,
        "codecs": zarr_codecs(coding) if coding.codec == BLOSC else [{"name": CODEC_NAME, "configuration": {}}],
        "attributes": {"kind": kind, **({"unit": "mm"} if kind == "depth" else {})},
        # xarray needs one length for each dimension name, and an episode's cameras may differ in size.
        "dimension_names": ["row", f"y{coding.shape[0]}", f"x{coding.shape[1]}", "channel"][: 1 + len(coding.shape)],
    }
