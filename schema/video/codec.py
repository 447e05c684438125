"""The Zarr v3 codec `epireel.video`, through which plain Zarr reads picture chunks."""

import asyncio
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from zarr.abc.codec import ArrayBytesCodec, ArrayBytesCodecPartialDecodeMixin
from zarr.abc.store import ByteGetter, RangeByteRequest, SuffixByteRequest
from zarr.core.array_spec import ArraySpec
from zarr.core.buffer import Buffer, NDBuffer

from epireel.schema.errors import DamageError, MissingFileError, StoreError, UsageError
from epireel.schema.spans import Array
from epireel.schema.video import CODEC_NAME
from epireel.schema.video.chunk import ChunkIndex, Fetch, PacketFeed, box_size, decode_index, packet_ranges
from epireel.schema.video.decoder import Decoder
from epireel.schema.video.pixels import PixelConverter

_TAIL_BYTES = 1 << 16


@dataclass(frozen=True)
class VideoCodec(ArrayBytesCodec, ArrayBytesCodecPartialDecodeMixin):
    """Read-only, since chunks hold a recording's own packets, and those cannot be made from pixels."""

    is_fixed_size = False

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> Self:
        if data.get("configuration"):
            raise StoreError(f"{CODEC_NAME} has settings that this epireel does not know. Upgrade epireel.")
        return cls()

    def to_dict(self) -> dict[str, Any]:
        return {"name": CODEC_NAME, "configuration": {}}

    def compute_encoded_size(self, input_byte_length: int, chunk_spec: ArraySpec) -> int:
        raise NotImplementedError("video chunks have no fixed size")

    async def _encode_single(self, chunk_data: NDBuffer, chunk_spec: ArraySpec) -> Buffer | None:
        raise UsageError(f"{CODEC_NAME} arrays are read-only. `epireel convert` writes them.")

    async def _decode_single(self, chunk_data: Buffer, chunk_spec: ArraySpec) -> NDBuffer:
        data = chunk_data.to_bytes()
        index = decode_index(data[-box_size(data) :])
        pixels = await asyncio.to_thread(_select, index, lambda a, b: data[a:b], (slice(None),), chunk_spec.shape)
        return chunk_spec.prototype.nd_buffer.from_numpy_array(pixels)

    async def _decode_partial_single(self, byte_getter: ByteGetter, selection: Any, chunk_spec: ArraySpec) -> NDBuffer:
        async def get(request: RangeByteRequest | SuffixByteRequest) -> bytes:
            data = await byte_getter.get(chunk_spec.prototype, request)
            if data is None:
                # Zarr would serve zeros.
                raise MissingFileError(f"{byte_getter} is missing.")
            return data.to_bytes()

        try:
            tail = await get(SuffixByteRequest(_TAIL_BYTES))
            size = box_size(tail)
            index = decode_index(tail[-size:] if size <= len(tail) else await get(SuffixByteRequest(size)))
            selection = selection if isinstance(selection, tuple) else (selection,)
            rows = np.unique(np.arange(chunk_spec.shape[0])[selection[0]])
            ranges = packet_ranges(index, index.rows[rows.clip(max=len(index.rows) - 1)].tolist())
            places = [(int(index.offsets[first]), int(index.ends[stop - 1])) for first, stop in ranges]
            pieces = await asyncio.gather(*(get(RangeByteRequest(*place)) for place in places))

            def fetch(start: int, stop: int) -> bytes:
                begin, piece = next((a, p) for (a, b), p in zip(places, pieces, strict=True) if a <= start < b)
                return piece[start - begin : stop - begin]

            pixels = await asyncio.to_thread(_select, index, fetch, selection, chunk_spec.shape)
        except DamageError as error:
            raise DamageError(f"{byte_getter}: {error}.") from None
        return chunk_spec.prototype.nd_buffer.from_numpy_array(pixels)


def _select(index: ChunkIndex, fetch: Fetch, selection: tuple[Any, ...], shape: tuple[int, ...]) -> Array:
    """chunk[selection], without ever holding more than one whole frame beside the result."""
    if index.coding.shape != shape[1:]:
        raise DamageError(f"it holds pictures of shape {index.coding.shape}, not {shape[1:]}")
    selection += (slice(None),) * (len(shape) - len(selection))
    # Rows past the array's end, which Zarr crops, repeat the last one.
    packet_of_row = index.rows[np.arange(shape[0]).clip(max=len(index.rows) - 1)]
    packets, crop = np.asarray(packet_of_row[selection[0]]), selection[1:]
    if packets.ndim > 1:  # np.ix_ arrays
        packets, crop = packets.ravel(), tuple(axis[0] for axis in crop)
        by_points = False
    else:
        by_points = all(isinstance(part, np.ndarray) for part in selection)
    cropped = () if by_points else np.broadcast_to(np.uint8(0), shape[1:])[crop].shape
    out = np.empty(packets.shape + cropped, index.coding.dtype)
    wanted = np.unique(packets)
    wanted = wanted[np.argsort(index.frames[wanted])]
    feed = PacketFeed(index, packet_ranges(index, wanted.tolist()), fetch)
    decoder, converter, frame = Decoder(index.coding), PixelConverter(), np.empty(shape[1:], index.coding.dtype)
    for packet in wanted.tolist():
        converter.convert(decoder.picture(index, packet, feed), index.coding, frame)
        shown = packets == packet
        out[shown] = frame[tuple(axis[shown] for axis in crop) if by_points else crop]
    return out
