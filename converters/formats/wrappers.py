"""Container files, split into payload and wrapper, so that verify can account for every byte of an original.

The payload is what the store holds as packets or values. The wrapper is every other byte. It is kept as it is, so
unknown tags, boxes, attachments and records survive. Each kind of container says where its payload is, and which parts
of the payload the store lacks.
"""

import struct
import zlib
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, BinaryIO, ClassVar, NamedTuple

import msgpack
import numpy as np
import pyarrow.parquet as pq

from epireel.common.text import counted
from epireel.converters.formats import mcap
from epireel.converters.formats.pictures import PNG_START
from epireel.schema.files import MAX_BYTES
from epireel.schema.spans import Array
from epireel.schema.video.versions import open_input

_Range = tuple[int, int]

_FIRST_MP4_BOXES = (b"ftyp", b"moov", b"mdat", b"free", b"skip", b"wide")

_MATROSKA_START = b"\x1a\x45\xdf\xa3"
_SEGMENT, _CLUSTER, _GROUP, _SIMPLE_BLOCK, _BLOCK, _TIMESTAMP = 0x18538067, 0x1F43B675, 0xA0, 0xA3, 0xA1, 0xE7
_CLUSTER_FRAMING = (0xBF, 0xA7, 0xAB, 0x9B, 0xFB)
"""CRC-32, Position, PrevSize, BlockDuration and ReferenceBlock."""

_MCAP_PAYLOAD = (mcap.MESSAGE, mcap.CHUNK, mcap.MESSAGE_INDEX)
_INDEX_HEADER = struct.Struct("<HI")
_INDEX_ENTRY = struct.Struct("<QQ")

_HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_HEAP_ID = struct.Struct("<IQI")
_HEAP_HEADER = struct.Struct("<4s4xQ")
_HEAP_OBJECT = struct.Struct("<H6xQ")

_PLAIN_PNG_FORMATS = (b"\x08\x00", b"\x10\x00", b"\x08\x02")
"""The bit depth and the colour type of 8-bit grey, 16-bit grey and 8-bit RGB."""
_TIFF_START = b"II*\0\x08\0\0\0"
_TIFF_TAG = struct.Struct("<H2xII")
_TIFF_TAGS = 9
_TIFF_WIDTH, _TIFF_HEIGHT = 256, 257


def wrapper_of(file: BinaryIO, size: int) -> bytes | None:
    """A MessagePack list of [offset, bytes]. None if the file is no known container, or the wrapper is too large."""
    if (container := container_of(file, size)) is None:
        return None
    ranges = _gaps(container.payload(), size)
    if sum(stop - start for start, stop in ranges) > MAX_BYTES:
        return None
    pieces = [[start, container.read(start, stop - start)] for start, stop in ranges]
    packed: bytes = msgpack.packb([*pieces, [size, b""]])  # the empty piece gives the file's length
    return packed if len(packed) <= MAX_BYTES else None


def container_of(file: BinaryIO, size: int) -> "Container | None":
    # HDF5 comes last, since its user block may begin like any other file.
    candidates = (kind(file, size) for kind in (_Mp4, _Matroska, _Mcap, _Parquet, _Hdf5))
    return next((container for container in candidates if container.is_recognised()), None)


@dataclass(frozen=True)
class Stored:
    """What the store holds of a file's payload."""

    names: Collection[str]
    """The topics, datasets or columns whose values were compared."""
    packets: Sequence[Array]
    """The keys of the packets in the store's chunks."""

    def has(self, keys: Sequence[int]) -> Array:
        return np.isin(np.array(keys, np.int64), np.concatenate([np.empty(0, np.int64), *self.packets]))

    def lacking_packets(self, keys: Sequence[int]) -> Iterator[str]:
        if lacking := int((~self.has(keys)).sum()):
            yield f"{lacking:,} of its {counted(len(keys), 'packet')}"


def packet_keys(sizes: Any, crcs: Any) -> Any:
    """A packet is known by its size and its CRC-32, as one number."""
    return sizes << 32 | crcs


def packet_key(data: Any) -> int:
    return int(packet_keys(memoryview(data).nbytes, zlib.crc32(data)))


@dataclass
class Container(ABC):
    file: BinaryIO
    size: int
    is_shared_by_name: ClassVar[bool] = False
    """Episodes that share such a file have whole datasets of their own, and not some rows of each column."""

    @abstractmethod
    def is_recognised(self) -> bool:
        """Whether the file is of this kind, by its first or last bytes."""

    @abstractmethod
    def payload(self) -> Iterator[_Range]:
        """The start and stop of each piece, in any order. Stored wrappers rely on it, so it must not change."""

    @abstractmethod
    def not_stored(self, stored: Stored) -> Iterator[str]:
        """A phrase for each part of the payload that the store lacks."""

    def read(self, start: int, length: int) -> bytes:
        self.file.seek(start)
        return self.file.read(length)


class _Mp4(Container):
    """The payload is the content of the `mdat` boxes. Each of its bytes must be in a stored packet."""

    def is_recognised(self) -> bool:
        return self.read(4, 4) in _FIRST_MP4_BOXES

    def payload(self) -> Iterator[_Range]:
        start = 0
        while start + 8 <= self.size:
            head = self.read(start, 16)
            length, header = int.from_bytes(head[:4]) or self.size - start, 8  # 0 means up to the end
            if length == 1:
                length, header = int.from_bytes(head[8:]), 16
            if length < header:
                return
            if head[4:8] == b"mdat" and start + header < self.size:
                yield start + header, min(start + length, self.size)
            start += length

    def not_stored(self, stored: Stored) -> Iterator[str]:
        explained, keys, other_tracks = _gaps(self.payload(), self.size), [], set()
        self.file.seek(0)
        # The edit list would hide the packets that it leaves out.
        with open_input(self.file, {"ignore_editlist": "1"}, "mp4") as container:
            for packet in container.demux():
                if packet.size and packet.pos is not None:
                    explained.append((packet.pos, packet.pos + packet.size))
                    if packet.stream.type == "video":
                        keys.append(packet_key(packet))
                    else:
                        other_tracks.add(f"its {packet.stream.type} track")
        yield from sorted(other_tracks)
        yield from stored.lacking_packets(keys)
        if stray := sum(stop - start for start, stop in _gaps(explained, self.size)):
            yield f"{counted(stray, 'byte')} among its packets"


class _Element(NamedTuple):
    id: int
    start: int
    body: int
    stop: int
    """For an element that is entered, where its first child starts."""


class _Matroska(Container):
    """The payload is the clusters. Their frames must be stored, and be evenly spaced from 0, to within one tick.

    The framing and flags of blocks are not kept, nor the elements in _CLUSTER_FRAMING.
    """

    def is_recognised(self) -> bool:
        return self.read(0, 4) == _MATROSKA_START

    def payload(self) -> Iterator[_Range]:
        # A live recorder gives its clusters no length, and their children then come one by one.
        for element in self._elements(0, self.size, [_SEGMENT]):
            if element.id in (_CLUSTER, _GROUP, _SIMPLE_BLOCK, _TIMESTAMP):
                yield element.start, element.stop

    def not_stored(self, stored: Stored) -> Iterator[str]:
        keys, times, stray, cluster_time = [], list[float](), 0, 0
        for start, stop in self.payload():
            stray += stop - start
            for kind, first, body, end in self._elements(start, stop, [_CLUSTER, _GROUP]):
                if kind in (_SIMPLE_BLOCK, _BLOCK) and end - body > 4:
                    block = self.read(body, end - body)
                    track = self._width(block[0])
                    times.append(cluster_time + int.from_bytes(block[track : track + 2], signed=True))
                    keys.append(packet_key(memoryview(block)[track + 3 :]))
                elif kind not in (_CLUSTER, _GROUP, _TIMESTAMP, *_CLUSTER_FRAMING) or end - body > 8:
                    continue
                elif kind == _TIMESTAMP:
                    cluster_time = int.from_bytes(self.read(body, end - body))
                stray -= end - first
        yield from stored.lacking_packets(keys)
        if stray:
            yield f"{counted(stray, 'byte')} among its packets"
        shown = np.sort(np.array(times, np.float64)[stored.has(keys)])
        if len(shown) and np.abs(shown - np.linspace(0, shown[-1], len(shown))).max() > 1:
            yield "the times of its frames, which are not evenly spaced from 0"

    def _elements(self, start: int, stop: int, entered: Collection[int]) -> Iterator[_Element]:
        """In file order, up to the first malformed one. An element without a length is entered too."""
        while start < stop:
            head = self.read(start, min(12, stop - start))
            id_width = self._width(head[0]) if head else 9
            width = self._width(head[id_width]) if id_width <= 4 and id_width < len(head) else 9
            if width > 8 or id_width + width > len(head):
                return
            kind, unknown, body = int.from_bytes(head[:id_width]), (1 << 7 * width) - 1, start + id_width + width
            length = int.from_bytes(head[id_width : id_width + width]) & unknown
            end = body if kind in entered or length == unknown else min(body + length, stop)
            yield _Element(kind, start, body, end)
            start = end

    @staticmethod
    def _width(first_byte: int) -> int:
        """The length of a number in bytes, which its leading zeros give."""
        return 9 - first_byte.bit_length()


class _Mcap(Container):
    """The payload is the chunks, the messages outside them, and the message indexes.

    Compression, CRCs, the order of messages and the spelling of their JSON are not kept.
    """

    def is_recognised(self) -> bool:
        return self.read(0, len(mcap.MAGIC)) == mcap.MAGIC

    def payload(self) -> Iterator[_Range]:
        for opcode, start, stop in mcap.file_records(self.file, self.size):
            if opcode in _MCAP_PAYLOAD:
                yield start - mcap.RECORD_HEADER.size, stop

    def not_stored(self, stored: Stored) -> Iterator[str]:
        audit, in_wrapper = _McapAudit(stored.names), set()
        for opcode, start, stop in mcap.file_records(self.file, self.size):
            if opcode not in (mcap.SCHEMA, mcap.CHANNEL, *_MCAP_PAYLOAD):
                continue
            content = mcap.read_content(self.file, start, stop)
            if opcode == mcap.CHUNK:
                audit.add_chunk(mcap.read_chunk(content))
            elif opcode == mcap.MESSAGE_INDEX:
                audit.add_index(content)
            else:
                audit.add_record(opcode, content)
            if opcode not in _MCAP_PAYLOAD:
                in_wrapper.add((opcode, content))
        # Most writers repeat their schemas and channels in the summary, which is in the wrapper.
        for opcode, content in audit.definitions - in_wrapper:
            if opcode == mcap.SCHEMA:
                audit.not_stored.add(f"the schema {mcap.read_text(content, 2)[0]}")
            else:
                audit.not_stored.add(f"the channel record of {mcap.read_channel(content)[1].topic}")
        yield from sorted(audit.not_stored)


class _McapAudit:
    """Collects what an MCAP file's records hold besides the log times and values of the stored topics."""

    def __init__(self, stored_topics: Collection[str]) -> None:
        self._stored_topics = stored_topics
        self._topics: dict[int, str] = {}
        self._counts: dict[int, int] = {}
        self._total = 0
        self._numberings: dict[int, set[str]] = {}
        self._index_entries: dict[int, set[tuple[int, int]]] = defaultdict(set)
        """For each channel, the log time and offset of its messages in the last chunk."""
        self.not_stored: set[str] = set()
        self.definitions: set[tuple[int, bytes]] = set()

    def add_chunk(self, chunk: mcap.Chunk) -> None:
        self._index_entries = defaultdict(set)
        for opcode, start, stop in mcap.records_in(chunk.records):
            self.add_record(opcode, chunk.records[start:stop])
            if opcode == mcap.MESSAGE:
                channel, _, logged, _ = mcap.MESSAGE_HEADER.unpack_from(chunk.records, start)
                self._index_entries[channel].add((logged, start - mcap.RECORD_HEADER.size))
        times = [time for entries in self._index_entries.values() for time, _ in entries] or [0]
        if chunk.times_ns != (min(times), max(times)):
            self.not_stored.add("times of a chunk that differ from those of its messages")
        if mcap.has_extra_bytes(chunk):
            self.not_stored.add("bytes after the records of a chunk")

    def add_index(self, index: bytes) -> None:
        """An index follows its chunk, and must hold nothing that the chunk does not."""
        channel, length = _INDEX_HEADER.unpack_from(index)
        entries = index[_INDEX_HEADER.size :]
        is_well_formed = len(entries) == length and length % _INDEX_ENTRY.size == 0
        if not is_well_formed or not set(_INDEX_ENTRY.iter_unpack(entries)) <= self._index_entries[channel]:
            self.not_stored.add("a message index that does not follow from its chunk")

    def add_record(self, opcode: int, content: bytes) -> None:
        if opcode == mcap.MESSAGE:
            self._add_message(*mcap.MESSAGE_HEADER.unpack_from(content))
        elif opcode in (mcap.SCHEMA, mcap.CHANNEL):
            self.definitions.add((opcode, content))
            if opcode == mcap.CHANNEL:
                number, channel = mcap.read_channel(content)
                self._topics[number] = channel.topic
        else:
            self.not_stored.add(f"records of kind {opcode:#04x} in its chunks")

    def _add_message(self, channel: int, sequence: int, logged: int, published: int) -> None:
        topic, count, total = self._topics[channel], self._counts.get(channel, 0), self._total
        self._counts[channel], self._total = count + 1, total + 1
        if topic not in self._stored_topics:
            self.not_stored.add(f"the topic {topic}")
            return
        if published != logged and "Message.publish_time" not in self._stored_topics:
            self.not_stored.add(f"the publish times of {topic}")
        # Sequence numbers that just count hold no information. A gap in them does: it shows a lost message.
        usual = {"none": 0, "from 0": count, "from 1": count + 1, "all from 0": total, "all from 1": total + 1}
        fitting = {name for name in self._numberings.get(channel, usual) if usual[name] == sequence}
        self._numberings[channel] = fitting
        if not fitting and "Message.sequence" not in self._stored_topics:
            self.not_stored.add(f"the sequence numbers of {topic}")


class _Parquet(Container):
    """The payload is the column chunks. Their compression, encodings and page headers are not kept."""

    def is_recognised(self) -> bool:
        return self.size > 8 and self.read(0, 4) == self.read(self.size - 4, 4) == b"PAR1"

    def payload(self) -> Iterator[_Range]:
        footer = pq.ParquetFile(self.file).metadata
        for group in map(footer.row_group, range(footer.num_row_groups)):
            for chunk in map(group.column, range(group.num_columns)):
                # Writers give 0 for a kind of page that a chunk does not have.
                if start := min(filter(None, [chunk.dictionary_page_offset, chunk.data_page_offset]), default=0):
                    yield start, start + chunk.total_compressed_size

    def not_stored(self, stored: Stored) -> Iterator[str]:
        names = pq.ParquetFile(self.file).schema_arrow.names
        yield from (f"the column {name}" for name in names if name not in stored.names)


class _Hdf5(Container):
    """The payload is the values of the datasets. Their filters, and the padding of edge chunks, are not kept."""

    is_shared_by_name = True

    def is_recognised(self) -> bool:
        # A user block of 512 bytes, or of that doubled any number of times, may come first.
        starts = [0, *(1 << power for power in range(9, min(self.size.bit_length(), 27)))]
        return any(self.read(start, len(_HDF5_SIGNATURE)) == _HDF5_SIGNATURE for start in starts)

    def payload(self) -> Iterator[_Range]:
        import h5py

        with h5py.File(self.file, "r") as content:
            for _, dataset in self._datasets(content):
                ranges = self._ranges(dataset, content.userblock_size)
                yield from ranges
                is_ragged = h5py.check_vlen_dtype(dataset.dtype) not in (None, str, bytes)
                is_unfiltered = not dataset.id.get_create_plist().get_nfilters()
                if is_ragged and is_unfiltered and content.id.get_create_plist().get_sizes() == (8, 8):
                    yield from self._heap_objects(ranges, content.userblock_size)

    def not_stored(self, stored: Stored) -> Iterator[str]:
        import h5py

        with h5py.File(self.file, "r") as content:
            compared = {content[name] for name in stored.names}  # a dataset may have several names
            for name, dataset in self._datasets(content):
                if dataset not in compared and self._ranges(dataset, content.userblock_size):
                    yield name

    @staticmethod
    def _datasets(content: Any) -> list[tuple[str, Any]]:
        """At any depth. Only hard links are followed."""
        import h5py

        found: list[tuple[str, Any]] = []
        content.visititems(lambda name, item: found.append((name, item)))
        return [(name, item) for name, item in found if isinstance(item, h5py.Dataset)]

    def _ranges(self, dataset: Any, user_block: int) -> list[_Range]:
        """Empty for a dataset whose values are in its header, or in other files."""
        if dataset.is_virtual or dataset.external or not (length := dataset.id.get_storage_size()):
            return []
        if not dataset.chunks:
            return [] if (start := dataset.id.get_offset()) is None else [(start, start + length)]
        chunks: list[Any] = []
        dataset.id.chunk_iter(chunks.append)
        shift, first = 0, chunks[0]
        # Some releases of HDF5 count a chunk's offset from the end of the user block.
        if user_block:
            _, expected = dataset.id.read_direct_chunk(first.chunk_offset)
            shift = 0 if self.read(first.byte_offset, first.size) == expected else user_block
        return [(shift + chunk.byte_offset, shift + chunk.byte_offset + chunk.size) for chunk in chunks]

    def _heap_objects(self, ranges: list[_Range], user_block: int) -> Iterator[_Range]:
        """Rows of different lengths are in global heaps, which also hold the texts of attributes."""
        wanted = defaultdict(set)
        for start, stop in ranges:
            for length, heap, number in _HEAP_ID.iter_unpack(self.read(start, min(stop, self.size) - start)):
                if length:
                    wanted[user_block + heap].add(number)
        for heap, numbers in wanted.items():
            signature, length = _HEAP_HEADER.unpack(self.read(heap, _HEAP_HEADER.size))
            start = heap + _HEAP_HEADER.size
            while signature == b"GCOL" and start + _HEAP_OBJECT.size <= min(heap + length, self.size):
                number, used = _HEAP_OBJECT.unpack(self.read(start, _HEAP_OBJECT.size))
                if not number:  # the free space
                    break
                start += _HEAP_OBJECT.size
                if number in numbers:
                    yield start, start + used
                start += -(-used // 8) * 8


def _gaps(ranges: Iterable[_Range], size: int) -> list[_Range]:
    """The parts of a file that the ranges do not cover. The ranges may come in any order."""
    joined: list[_Range] = []
    for start, stop in ranges:  # most follow the one before, and there may be millions
        if joined and joined[-1][1] == start:
            start = joined.pop()[0]
        joined.append((start, stop))
    left, reached = [], 0
    for start, stop in [*sorted(joined), (size, size)]:
        if reached < min(start, size):
            left.append((reached, min(start, size)))
        reached = max(reached, start, stop)
    return left


def is_only_pixels(image: bytes) -> bool:
    """Whether an image file holds nothing besides its pixels, so that they can replace it."""
    if image.startswith(PNG_START):
        return _is_bare_png(image)
    return image.startswith(_TIFF_START) and _is_bare_tiff(image)


def _is_bare_png(image: bytes) -> bool:
    start, kind = len(PNG_START), b""
    while kind != b"IEND" and (kind := image[start + 4 : start + 8]) in (b"IHDR", b"IDAT", b"IEND"):
        start += 12 + int.from_bytes(image[start : start + 4])
    return image[24:26] in _PLAIN_PNG_FORMATS and kind == b"IEND" and start == len(image)


def _is_bare_tiff(image: bytes) -> bool:
    """As Pillow writes depth: one directory, and then one strip of 16-bit grey without compression."""
    start = len(_TIFF_START) + 2
    stop = start + _TIFF_TAGS * _TIFF_TAG.size
    if image[start - 2 : start] != _TIFF_TAGS.to_bytes(2, "little") or image[stop : stop + 4] != bytes(4):
        return False
    tags = {tag: value for tag, count, value in _TIFF_TAG.iter_unpack(image[start:stop]) if count == 1}
    width, height, strip = tags.pop(_TIFF_WIDTH, 0), tags.pop(_TIFF_HEIGHT, 0), stop + 4
    # Bits, compression, what 0 means; the strip's start, rows and bytes; the order of planes.
    usual = {258: 16, 259: 1, 262: 1, 273: strip, 278: height, 279: 2 * width * height, 284: 1}
    return tags == usual and len(image) == strip + 2 * width * height
