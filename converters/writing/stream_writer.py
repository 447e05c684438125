"""One stream into one Zarr array, under a profile."""

import json
from collections.abc import Callable
from typing import Any

import msgspec
import numpy as np

from epireel.converters.formats.pictures import Chunks
from epireel.converters.writing import raw_profile, seek_profile
from epireel.converters.writing.draft import StreamDraft
from epireel.converters.writing.options import Options
from epireel.schema import layout
from epireel.schema.record import Key, StoredStream
from epireel.schema.video import CODEC_NAME
from epireel.schema.video.index import BLOSC, Coding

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
        return seek_profile.encode(pictures, spec.rows, size, fps, spec.kind == "tactile")
    return raw_profile.store_raw(pictures, spec.rows, size)


def _array_metadata(coding: Coding, rows: int, chunk_rows: int, kind: str) -> dict[str, Any]:
    return {
        "zarr_format": 3,
        "node_type": "array",
        "shape": [rows, *coding.shape],
        "data_type": coding.dtype,
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": [chunk_rows, *coding.shape]}},
        "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
        "fill_value": 0,
        "codecs": raw_profile.zarr_codecs(coding)
        if coding.codec == BLOSC
        else [{"name": CODEC_NAME, "configuration": {}}],
        "attributes": {"kind": kind, **({"unit": "mm"} if kind == "depth" else {})},
        # xarray needs one length for each dimension name, and an episode's cameras may differ in size.
        "dimension_names": ["row", f"y{coding.shape[0]}", f"x{coding.shape[1]}", "channel"][: 1 + len(coding.shape)],
    }
