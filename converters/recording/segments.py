"""Encoding a segment of an episode's frames, and joining the segments into the pictures of a stream.

The writer's own profiles encode each segment, which starts with a keyframe. So a commit only copies packets.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np

from epireel.converters.formats.pictures import Chunks, ImageFrames, Pictures, PixelFrames, rows_per_chunk, split_rows
from epireel.converters.recording.folder import CHUNKS, FRAMES, Folder, Frame, Header, block, blocks
from epireel.converters.writing.draft import StreamDraft
from epireel.converters.writing.spec import Options
from epireel.converters.writing.writer import raw_shard, shard_rows, stream_chunks
from epireel.schema.errors import DamageError, SourceError
from epireel.schema.spans import Array, nearest
from epireel.schema.video import remux
from epireel.schema.video.chunk import BLOSC, JPEG, PNG, ChunkIndex, PacketFeed, decode_index
from epireel.schema.video.decoder import Decoder, Picture
from epireel.schema.video.remux import Chunk


class _Listed(msgspec.Struct, array_like=True):
    """The first block of a `.chunks` file has a list of these. The chunks follow it, in that order."""

    stream: str
    is_lossy: bool = False
    index: bytes = b""
    """Empty if none of the stream's images decodes."""
    size: int = 0


class _Piece(NamedTuple):
    path: Path
    start: int
    """Of the chunk, in that file."""
    size: int
    first_row: int
    contents: ChunkIndex


def encode_segment(folder: Folder, header: Header, first_row: int) -> None:
    """Replace a `.frames` file with its `.chunks`."""
    raw, encoded = folder.segment(first_row, FRAMES), folder.segment(first_row, CHUNKS)
    if raw.exists() and not encoded.exists():
        listed, data = [], []
        for name, frames in _frames_by_stream(raw).items():
            if (chunks := _chunks_of(name, frames, header)) is None:
                listed.append(_Listed(name))
                continue
            for chunk in chunks.each:
                listed.append(_Listed(name, chunks.lossy, chunk.index.encode(), len(chunk.data)))
                data.append(chunk.data)
        folder.write(encoded.name, b"".join([*block(msgspec.msgpack.encode(listed)), *data]))
    raw.unlink(missing_ok=True)


def _frames_by_stream(path: Path) -> dict[str, list[tuple[Frame, memoryview]]]:
    found = defaultdict(list)
    for data in blocks(path):
        start = 4 + int.from_bytes(data[:4], "little")
        for frame in msgspec.msgpack.decode(data[4:start], type=list[Frame]):
            found[frame.stream].append((frame, data[start : (start := start + frame.size)]))
    return found


def _chunks_of(name: str, frames: list[tuple[Frame, memoryview]], header: Header) -> Chunks | None:
    def pixels(number: int) -> Array:
        frame, data = frames[number]
        if len(frame.shape) == 2:
            return np.frombuffer(bytes(data), np.uint16).reshape(frame.shape)  # a copy, which is aligned
        rgb = np.frombuffer(data, np.uint8).reshape(frame.shape)
        return np.stack([rgb[..., 2], rgb[..., 1], rgb[..., 0]], axis=-1) if frame.is_reversed else rgb

    shape = frames[0][0].shape
    pictures: Pictures | None = None
    kind = "tactile" if name in header.tactile else "depth" if len(shape) == 2 else "rgb"
    if shape:
        pictures = PixelFrames(name, (len(frames), *shape), pixels)
        if (kind, header.profile) == ("rgb", "seek"):
            # Cameras halve their chroma anyway. Against 4:4:4, this saves a quarter of the bytes and of the time.
            pictures.coding = msgspec.structs.replace(pictures.coding, pixel_format="yuv420p")
    else:
        with suppress(SourceError):
            pictures = ImageFrames(name, len(frames), lambda number: bytes(frames[number][1]), header.fps)
            pictures = pictures.without_torn()
    if pictures is None:
        return None
    return stream_chunks(StreamDraft(pictures, pictures.usual_rows(), kind, None), Options(header.profile), header.fps)


def joined_streams(folder: Folder, rows: int) -> dict[str, "JoinedSegments | None"]:
    """None for a stream that has no frame which decodes."""
    pieces, lossy = defaultdict[str, list[_Piece]](list), set()
    for first_row in folder.segments(CHUNKS):
        path = folder.segment(first_row, CHUNKS)
        if (head := next(blocks(path), None)) is None:
            raise DamageError(f"{path} is damaged")
        start = sum(map(len, block(head)))
        for each in msgspec.msgpack.decode(head, type=list[_Listed]):
            own = pieces[each.stream]
            lossy |= {each.stream} if each.is_lossy else set()
            if each.index:
                own.append(_Piece(path, start, each.size, first_row, decode_index(each.index)))
                start += each.size
    has_frames = {
        name: any(each.first_row + each.contents.frames[0] < rows for each in own) for name, own in pieces.items()
    }
    return {
        name: JoinedSegments(name, own, rows, name in lossy) if has_frames[name] else None
        for name, own in pieces.items()
    }


class JoinedSegments(Pictures):
    """Frame i is that of row i. If it is broken or lost, the row shows the nearest."""

    seeks_fast = True

    def __init__(self, name: str, pieces: list[_Piece], rows: int, is_lossy: bool) -> None:
        self.name, self.count, self.lossy, self._pieces = name, rows, is_lossy, pieces
        self.coding = pieces[0].contents.coding
        indexes = [piece.contents for piece in pieces]
        frames = np.concatenate([piece.first_row + piece.contents.frames for piece in pieces])
        # A kill may leave frames without a row. Around a broken image, two chunks may have the same frame.
        self._frames, kept = np.unique(frames[frames < rows], return_index=True)
        kept = np.flatnonzero(frames < rows)[kept]
        self._piece = np.repeat(np.arange(len(pieces)), [len(index.frames) for index in indexes])[kept]
        self._packet = np.concatenate([np.arange(len(index.frames)) for index in indexes])[kept]
        self._starts = np.arange(len(kept)) - self._packet + np.concatenate([each.starts for each in indexes])[kept]
        self._bytes = sum(int(index.sizes.sum()) for index in indexes)

    def usual_rows(self) -> Array:
        return np.asarray(self._frames[nearest(self._frames, np.arange(self.count))])

    def decode(self, frames: Array) -> Iterator[Picture]:
        for piece, feed, packets in self._by_piece(self._frames.searchsorted(frames)):
            decoder = Decoder(piece.contents.coding)
            yield from (decoder.picture(piece.contents, packet, feed) for packet in packets)

    def copy(self, rows: Array, kept: range | None = None) -> Chunks | None:
        # Another version of PyAV may have encoded the end, after a kill.
        if any(piece.contents.coding != self.coding for piece in self._pieces):
            return None
        is_raw = self.coding.codec == BLOSC
        length = shard_rows(self.coding, len(rows)) if is_raw else rows_per_chunk(len(rows), self._bytes)
        parts = split_rows(self._frames.searchsorted(rows), length)
        return Chunks(length, self._shards(parts, length) if is_raw else self._video(parts))

    def _shards(self, parts: list[Array], length: int) -> Iterator[Chunk]:
        for part in parts:
            yield raw_shard(list(self._packets(part)), self._frames[part], len(part), self.coding, length)

    def _video(self, parts: list[Array]) -> Iterator[Chunk]:
        first = self._pieces[0]
        with remux.stream_of(_read(first, 0, first.size)) as stream:
            like = self.coding if self.coding.codec in (JPEG, PNG) else stream
            video = remux.Video(like, remux.rate_of(stream), self.coding, self._frames, self._frames, self._starts)
            yield from remux.cut(video, self._packets(np.arange(len(self._frames))), parts)

    def _packets(self, numbers: Array) -> Iterator[bytes]:
        return (bytes(feed[packet]) for _, feed, packets in self._by_piece(numbers) for packet in packets)

    def _by_piece(self, numbers: Array) -> Iterator[tuple[_Piece, PacketFeed, list[int]]]:
        """The feed checks each packet against its CRC."""
        for which, own in groupby(numbers.tolist(), self._piece.item):
            piece = self._pieces[which]
            feed = PacketFeed(piece.contents, [(0, len(piece.contents.sizes))], partial(_read, piece))
            yield piece, feed, self._packet[list(own)].tolist()


def _read(piece: _Piece, start: int, stop: int) -> bytes:
    with piece.path.open("rb") as file:
        file.seek(piece.start + start)
        return file.read(stop - start)
