"""A stored stream as pictures to write again: with the same rows for a copy, or with others for a shift or a mapping.

For other rows, the packets of all chunks are joined in decoding order and cut into new chunks. Nothing is encoded, and
packets that no row shows are kept too.
"""

import math
from collections.abc import Iterator
from functools import cached_property, lru_cache, partial
from itertools import groupby
from operator import itemgetter

import numpy as np

from epireel.converters.formats.pictures import Anomaly, Chunks, Pictures, split_rows
from epireel.converters.formats.video_file import LOST_PACKETS, lost_packet_anomalies
from epireel.converters.writing.draft import UNUSUAL_VIDEO
from epireel.converters.writing.writer import raw_shard
from epireel.schema.errors import StoreError, UndecodableError
from epireel.schema.files import read_file, read_index
from epireel.schema.migrations.edits import may_hide_lost_packets
from epireel.schema.record import Record
from epireel.schema.spans import Array, nearest
from epireel.schema.storage import Storage
from epireel.schema.video import remux
from epireel.schema.video.bitstream import NAL_CODECS
from epireel.schema.video.chunk import BLOSC, HIDDEN, JPEG, PNG, ChunkIndex, PacketFeed
from epireel.schema.video.decoder import Decoder, Picture
from epireel.schema.video.faults import LostPackets
from epireel.schema.video.remux import Chunk

_PIECE_BYTES = 8 << 20


class StoredPictures(Pictures):
    def __init__(self, storage: Storage, record: Record, name: str, crcs: Array | None = None) -> None:
        """Give `crcs` for other rows than the stored ones. They name each row's packet, as a frame may have two."""
        self._storage, self._record, self._name, self._crcs = storage, record, name, crcs
        self._stored = stored = record.streams[name]
        self._indexes = [read_index(storage, record, name, number) for number in range(len(stored.chunks))]
        self.name, self.count, self.lossy = stored.source_file, stored.source_frames, stored.lossy
        self.coding = self._indexes[0].coding
        is_quick = record.profile == "seek" or self.coding.is_depth or stored.codec in (JPEG, PNG)
        self.seeks_fast = is_quick and stored.codec != BLOSC

    @cached_property
    def anomalies(self) -> list[Anomaly]:  # type: ignore[override]
        """Damage that the record does not report. The source files may be gone, but their packets are here."""
        is_reported = LOST_PACKETS in self._record.decisions.get(UNUSUAL_VIDEO, {}).get(self._name, ())
        return [] if is_reported or not may_hide_lost_packets(self._record) else lost_packet_anomalies(self._damaged)

    @cached_property
    def _damaged(self) -> Array:
        """The frames that may be predicted from a lost packet."""
        frames = [np.zeros(0, np.int64)]
        for number, index in enumerate(self._indexes if self.coding.codec in NAL_CODECS and not self.lossy else []):
            losses, data = LostPackets(index.coding.codec, index.coding.extradata), memoryview(self._read(number))
            for begin, end in zip(index.offsets.tolist(), index.ends.tolist(), strict=True):
                losses.follow(data[begin:end])
            frames.append(index.frames[losses.damaged(index.starts)])
        return np.concatenate(frames)

    def crcs_of_rows(self) -> Array:
        return np.concatenate([index.crcs[index.rows] for index in self._indexes])

    def decode(self, frames: Array) -> Iterator[Picture]:
        decoder = Decoder(self.coding)  # one for all chunks, since a chunk may need an earlier one's parameter sets
        picture = None
        for number, places in groupby(map(self._places.__getitem__, frames.tolist()), itemgetter(0)):
            index, fetch = self._indexes[number], partial(self._storage.get, self._path(number))
            decoder = decoder if decoder.coding == index.coding else Decoder(index.coding)
            feed = PacketFeed(index, [(0, len(index.sizes))], fetch, _PIECE_BYTES)
            for _, packet in places:
                try:
                    picture = decoder.picture(index, packet, feed)
                except UndecodableError:
                    # A damaged frame's rows are bad already, so the frame before it can be used instead.
                    if picture is None or index.frames[packet] not in self._damaged:
                        raise
                yield picture

    def usual_rows(self) -> Array:
        """A lossy or raw stream, or a cut, does not have every frame of its source."""
        return np.asarray(self._frames[nearest(self._frames, np.arange(self.count))])

    def copy(self, rows: Array, kept: range | None = None) -> Chunks:
        shown = np.concatenate([index.frames[index.rows] for index in self._indexes])
        if self._crcs is not None or (kept is None and np.array_equal(rows, shown)):
            return self.chunks(rows)
        crcs = [self._indexes[number].crcs[packet] for number, packet in map(self._places.__getitem__, rows.tolist())]
        share = np.diff(self._frames.searchsorted([kept.start, kept.stop]))[0] / len(self._frames) if kept else 1
        length = min(-(-len(rows) // math.ceil(share * len(self._indexes))), self._stored.chunk_rows)
        return self._cut_again(rows, np.array(crcs), kept, length)

    def chunks(self, rows: Array) -> Chunks:
        """Together they keep every packet, whether a row shows it or not."""
        if self._crcs is None:
            each = (Chunk(self._read(n), self._indexes[n], place) for n, place in enumerate(self._stored.chunks))
            return Chunks(self._stored.chunk_rows, each)
        return self._cut_again(rows, self._crcs, None, self._stored.chunk_rows)

    def _cut_again(self, rows: Array, crcs: Array, kept: range | None, length: int) -> Chunks:
        if any(index.coding != self.coding for index in self._indexes):
            raise StoreError(
                f"The chunks of {self._name} of {self._record.id} are coded differently, so its rows cannot change."
            )
        is_raw = self._stored.codec == BLOSC
        return Chunks(length, self._shards(rows, kept, length) if is_raw else self._video(rows, crcs, kept, length))

    @cached_property
    def _frames(self) -> Array:
        return np.array(sorted(self._places))

    @cached_property
    def _places(self) -> dict[int, tuple[int, int]]:
        """For each frame, the first chunk that can decode it, and its packet there."""
        places: dict[int, tuple[int, int]] = {}
        for number, index in enumerate(self._indexes):
            for packet, frame in enumerate(index.frames.tolist()):
                places.setdefault(frame, (number, packet))
        places.pop(HIDDEN, None)
        return places

    def _path(self, number: int) -> str:
        return self._record.chunk_path(self._name, number)

    def _read(self, number: int) -> bytes:
        return read_file(self._storage, self._record, self._path(number))

    def _packets(self, places: list[tuple[int, int]]) -> Iterator[bytes]:
        read = lru_cache(2)(self._read)
        for number, packet in places:
            yield read(number)[self._indexes[number].offsets[packet] : self._indexes[number].ends[packet]]

    def _shards(self, rows: Array, kept: range | None, length: int) -> Iterator[Chunk]:
        parts, unshown = split_rows(rows, length), np.setdiff1d(self._frames, rows)
        unshown = unshown[(unshown >= kept.start) & (unshown < kept.stop)] if kept else unshown
        # A frame that no row shows goes into the chunk of the row with the nearest frame.
        nearest_rows = np.argsort(rows, kind="stable")[nearest(np.sort(rows), unshown)]
        chunk_of = nearest_rows // length
        for number, part in enumerate(parts):
            frames = np.concatenate([part, unshown[chunk_of == number]])
            packets = list(self._packets([self._places[frame] for frame in frames.tolist()]))
            yield raw_shard(packets, frames, len(part), self.coding, length)

    def _video(self, rows: Array, row_crcs: Array, kept: range | None, length: int) -> Iterator[Chunk]:
        places, frames, crcs, starts, times = self._joined
        numbers = {pair: n for n, pair in enumerate(zip(frames.tolist(), crcs.tolist(), strict=True))}
        shown = np.array([numbers[pair] for pair in zip(rows.tolist(), row_crcs.tolist(), strict=True)])
        with remux.stream_of(self._read(0)) as stream:
            like = self.coding if self.coding.codec in (JPEG, PNG) else stream
            video, needed = remux.Video(like, remux.rate_of(stream), self.coding, frames, times, starts).only(kept)
            for chunk in remux.cut(video, self._packets(places[needed]), split_rows(shown - needed.start, length)):
                if not np.isin(chunk.index.crcs, crcs).all():
                    raise StoreError(f"The packets of {self._name} of {self._record.id} change when they are remuxed.")
                yield chunk

    @cached_property
    def _joined(self) -> tuple[list[tuple[int, int]], Array, Array, Array, Array]:
        """Each packet once, in decoding order: its chunk and number there, frame, CRC, decoding start and time.

        Neighbouring chunks share the packets of the GOP in which they meet.
        """
        total = sum(len(index.sizes) for index in self._indexes)
        frames, times = np.full(total, HIDDEN), np.zeros(total)
        crcs, starts = np.zeros(total, int), np.zeros(total, int)
        places: list[tuple[int, int]] = []
        for number, index in enumerate(self._indexes):
            first = _chunk_start(frames[: len(places)], crcs[: len(places)], index)
            own = np.arange(len(index.sizes))
            new = own[(own >= len(places) - first) | ((frames[first + own] == HIDDEN) & (index.frames != HIDDEN))]
            frames[first + new], crcs[first + new] = index.frames[new], index.crcs[new]
            starts[first + new] = first + index.starts[new]
            times[first + new] = (self._times(number) if self.coding.reorder_depth else first + own)[new]
            places += [(number, packet) for packet in range(len(places) - first, len(own))]
        count = len(places)
        return places, frames[:count], crcs[:count], starts[:count], times[:count]

    def _times(self, number: int) -> Array:
        """For each packet, its frame's number. A hidden frame gets a time very close to the nearest shown frame."""
        frames = self._indexes[number].frames
        if (is_shown := frames != HIDDEN).all():
            return frames
        ranks = remux.presentation_order(remux.packet_times(self._read(number)), is_shown)
        shown = np.flatnonzero(is_shown)[np.argsort(ranks[is_shown])]
        beside = shown[nearest(ranks[shown], ranks)]
        return np.asarray(frames[beside] + (ranks - ranks[beside]) / (2 * len(frames)))


def _chunk_start(frames: Array, crcs: Array, index: ChunkIndex) -> int:
    """The position at which a chunk begins, among the packets that are joined so far."""
    anchor = int(np.argmax(index.frames != HIDDEN))
    for first in (np.flatnonzero(frames == index.frames[anchor])[::-1] - anchor).tolist():
        shared = min(len(crcs) - first, len(index.crcs))
        if first >= 0 and np.array_equal(crcs[first : first + shared], index.crcs[:shared]):
            return int(first)
    return len(crcs)
