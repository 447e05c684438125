"""The `raw` profile: Zarr shards of one frame a chunk, under core codecs alone."""

import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from epireel.converters.formats.pictures import Chunks, Pictures, split_rows
from epireel.converters.writing.picture_pass import pictures_by_part
from epireel.schema.spans import Array
from epireel.schema.video.index import BLOSC, ChunkIndex, Coding
from epireel.schema.video.pixels import PixelConverter
from epireel.schema.video.remux import Chunk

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
