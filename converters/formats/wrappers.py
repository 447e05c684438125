"""A container is its payload, which the store holds as packets or values, and its wrapper, which is every other byte.

The wrapper is kept as it is, so a tag, a box or a record needs nobody to know it. Each format says where its payload
lies, and what of that the store lacks."""

import io
import struct
import zlib
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, BinaryIO, NamedTuple

import msgpack
import numpy as np
import pyarrow.parquet as pq

from epireel.common.text import counted
from epireel.schema import limits
from epireel.schema.files import MOST_BYTES
from epireel.schema.spans import Array
from epireel.schema.video.versions import open_input

# MERGED from payload.py: What the accounts of all containers share: ranges of bytes, and what the store holds of a
# payload.


Range = tuple[int, int]


@dataclass(frozen=True)
class Held:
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
    return sizes << 32 | crcs


def packet_key(data: Any) -> int:
    return int(packet_keys(memoryview(data).nbytes, zlib.crc32(data)))


def read_at(file: BinaryIO, start: int, length: int) -> bytes:
    file.seek(start)
    return file.read(length)


def gaps(ranges: Iterable[Range], size: int) -> list[Range]:
    """What the ranges, in any order, leave of a file."""
    joined: list[Range] = []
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


# MERGED from wrapper_mp4.py: An MP4's payload is the content of its `mdat` boxes.


_FIRST_BOXES = (b"ftyp", b"moov", b"mdat", b"free", b"skip", b"wide")


def mp4_fits(file: BinaryIO, size: int) -> bool:
    return read_at(file, 4, 4) in _FIRST_BOXES


def mp4_payload(file: BinaryIO, size: int) -> Iterator[Range]:
    start = 0
    while start + 8 <= size:
        head = read_at(file, start, 16)
        length, header = int.from_bytes(head[:4]) or size - start, 8  # 0 means up to the end
        if length == 1:
            length, header = int.from_bytes(head[8:]), 16
        if length < header:
            return
        if head[4:8] == b"mdat" and start + header < size:
            yield start + header, min(start + length, size)
        start += length


def mp4_unheld(file: BinaryIO, size: int, held: Held) -> Iterator[str]:
    explained, keys, others = gaps(mp4_payload(file, size), size), [], set()
    file.seek(0)
    # The edit list would hide the packets that it leaves out.
    with open_input(file, {"ignore_editlist": "1"}, "mp4") as container:
        for packet in container.demux():
            if packet.size and packet.pos is not None:
                explained.append((packet.pos, packet.pos + packet.size))
                if packet.stream.type == "video":
                    keys.append(packet_key(packet))
                else:
                    others.add(f"its {packet.stream.type} track")
    yield from sorted(others)
    yield from held.lacking_packets(keys)
    if stray := sum(stop - start for start, stop in gaps(explained, size)):
        yield f"{counted(stray, 'byte')} among its packets"


# MERGED from wrapper_matroska.py: A Matroska file's payload is its clusters.


_SEGMENT, _CLUSTER, _GROUP, _SIMPLE_BLOCK, _BLOCK, _TIMESTAMP = 0x18538067, 0x1F43B675, 0xA0, 0xA3, 0xA1, 0xE7
# CRC-32, Position, PrevSize, BlockDuration and ReferenceBlock.
_STRUCTURE = (0xBF, 0xA7, 0xAB, 0x9B, 0xFB)


class _Element(NamedTuple):
    id: int
    start: int
    body: int
    stop: int
    """Of one that is entered, where its first child starts."""


def matroska_fits(file: BinaryIO, size: int) -> bool:
    return read_at(file, 0, 4) == b"\x1a\x45\xdf\xa3"


def matroska_payload(file: BinaryIO, size: int) -> Iterator[Range]:
    """A live recorder gives its clusters no length, and their children then come one by one."""
    for element in _elements(file, 0, size, [_SEGMENT]):
        if element.id in (_CLUSTER, _GROUP, _SIMPLE_BLOCK, _TIMESTAMP):
            yield element.start, element.stop


def matroska_unheld(file: BinaryIO, size: int, held: Held) -> Iterator[str]:
    keys, times, stray, cluster_time = [], list[float](), 0, 0
    for start, stop in matroska_payload(file, size):
        stray += stop - start
        for kind, first, body, end in _elements(file, start, stop, [_CLUSTER, _GROUP]):
            if kind in (_SIMPLE_BLOCK, _BLOCK) and end - body > 4:
                block = read_at(file, body, end - body)
                track = _width(block[0])
                times.append(cluster_time + int.from_bytes(block[track : track + 2], signed=True))
                keys.append(packet_key(memoryview(block)[track + 3 :]))
            elif kind not in (_CLUSTER, _GROUP, _TIMESTAMP, *_STRUCTURE) or end - body > 8:
                continue
            elif kind == _TIMESTAMP:
                cluster_time = int.from_bytes(read_at(file, body, end - body))
            stray -= end - first
    yield from held.lacking_packets(keys)
    if stray:
        yield f"{counted(stray, 'byte')} among its packets"
    shown = np.sort(np.array(times, np.float64)[held.has(keys)])
    if len(shown) and np.abs(shown - np.linspace(0, shown[-1], len(shown))).max() > 1:
        yield "the times of its frames, which are not evenly spaced from 0"


def _elements(file: BinaryIO, start: int, stop: int, entered: Collection[int]) -> Iterator[_Element]:
    """In file order, up to the first that is none. One without a length is entered too."""
    while start < stop:
        head = read_at(file, start, min(12, stop - start))
        id_width = _width(head[0]) if head else 9
        width = _width(head[id_width]) if id_width <= 4 and id_width < len(head) else 9
        if width > 8 or id_width + width > len(head):
            return
        kind, unknown, body = int.from_bytes(head[:id_width]), (1 << 7 * width) - 1, start + id_width + width
        length = int.from_bytes(head[id_width : id_width + width]) & unknown
        end = body if kind in entered or length == unknown else min(body + length, stop)
        yield _Element(kind, start, body, end)
        start = end


def _width(first_byte: int) -> int:
    """Of a number whose leading zeros give its length."""
    return 9 - first_byte.bit_length()


# MERGED from wrapper_parquet.py: A Parquet file's payload is its column chunks.


def parquet_fits(file: BinaryIO, size: int) -> bool:
    return size > 8 and read_at(file, 0, 4) == read_at(file, size - 4, 4) == b"PAR1"


def parquet_payload(file: BinaryIO, size: int) -> Iterator[Range]:
    footer = pq.ParquetFile(file).metadata
    for group in map(footer.row_group, range(footer.num_row_groups)):
        for chunk in map(group.column, range(group.num_columns)):
            # Writers give 0 for a kind of page that a chunk does not have.
            if start := min(filter(None, [chunk.dictionary_page_offset, chunk.data_page_offset]), default=0):
                yield start, start + chunk.total_compressed_size


def parquet_unheld(file: BinaryIO, size: int, held: Held) -> Iterator[str]:
    yield from (f"the column {name}" for name in pq.ParquetFile(file).schema_arrow.names if name not in held.names)


# MERGED from wrapper_hdf5.py: An HDF5 file's payload is the values of its datasets.


_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_HEAP_ID = struct.Struct("<IQI")
_HEAP_HEADER = struct.Struct("<4s4xQ")
_HEAP_OBJECT = struct.Struct("<H6xQ")


def hdf5_fits(file: BinaryIO, size: int) -> bool:
    """A user block of 512 bytes, or of that doubled any number of times, may come first."""
    starts = [0, *(1 << power for power in range(9, min(size.bit_length(), 27)))]
    return any(read_at(file, start, len(_SIGNATURE)) == _SIGNATURE for start in starts)


def hdf5_payload(file: BinaryIO, size: int) -> Iterator[Range]:
    import h5py

    with h5py.File(file, "r") as content:
        for _, dataset in _datasets(content):
            ranges = _ranges(file, dataset, content.userblock_size)
            yield from ranges
            is_ragged = h5py.check_vlen_dtype(dataset.dtype) not in (None, str, bytes)
            is_plain = not dataset.id.get_create_plist().get_nfilters()
            if is_ragged and is_plain and content.id.get_create_plist().get_sizes() == (8, 8):
                yield from _in_heaps(file, size, ranges, content.userblock_size)


def hdf5_unheld(file: BinaryIO, size: int, held: Held) -> Iterator[str]:
    import h5py

    with h5py.File(file, "r") as content:
        compared = [content[name] for name in held.names]  # a dataset may have several names
        for name, dataset in _datasets(content):
            if dataset not in compared and _ranges(file, dataset, content.userblock_size):
                yield name


def _datasets(content: Any) -> list[tuple[str, Any]]:
    """At any depth, and by hard links alone."""
    import h5py

    found: list[tuple[str, Any]] = []
    content.visititems(lambda name, item: found.append((name, item)))
    return [(name, item) for name, item in found if isinstance(item, h5py.Dataset)]


def _ranges(file: BinaryIO, dataset: Any, user_block: int) -> list[Range]:
    """Nothing for one whose values lie in its header, or in other files."""
    if dataset.is_virtual or dataset.external or not (length := dataset.id.get_storage_size()):
        return []
    if not dataset.chunks:
        return [] if (start := dataset.id.get_offset()) is None else [(start, start + length)]
    chunks: list[Any] = []
    dataset.id.chunk_iter(chunks.append)
    shift, first = 0, chunks[0]
    # Some releases of HDF5 count a chunk's place from the end of the user block.
    if (
        user_block
        and read_at(file, first.byte_offset, first.size) != dataset.id.read_direct_chunk(first.chunk_offset)[1]
    ):
        shift = user_block
    return [(shift + chunk.byte_offset, shift + chunk.byte_offset + chunk.size) for chunk in chunks]


def _in_heaps(file: BinaryIO, size: int, ranges: list[Range], user_block: int) -> Iterator[Range]:
    """Rows of different lengths lie in global heaps, beside the texts of attributes."""
    wanted = defaultdict(set)
    for start, stop in ranges:
        for length, heap, number in _HEAP_ID.iter_unpack(read_at(file, start, min(stop, size) - start)):
            if length:
                wanted[user_block + heap].add(number)
    for heap, numbers in wanted.items():
        signature, length = _HEAP_HEADER.unpack(read_at(file, heap, _HEAP_HEADER.size))
        start = heap + _HEAP_HEADER.size
        while signature == b"GCOL" and start + _HEAP_OBJECT.size <= min(heap + length, size):
            number, used = _HEAP_OBJECT.unpack(read_at(file, start, _HEAP_OBJECT.size))
            if not number:  # the free space
                break
            start += _HEAP_OBJECT.size
            if number in numbers:
                yield start, start + used
            start += -(-used // 8) * 8


# MERGED from wrapper_mcap.py: An MCAP file's payload is its chunks, its loose messages, and their indexes.


_MAGIC = b"\x89MCAP0\r\n"
_FOOTER, _SCHEMA, _CHANNEL, _MESSAGE, _CHUNK, _MESSAGE_INDEX = range(2, 8)
_PAYLOAD = (_MESSAGE, _CHUNK, _MESSAGE_INDEX)
_RECORD = struct.Struct("<BQ")
_MESSAGE_HEADER = struct.Struct("<HIQQ")
_INDEX_HEADER = struct.Struct("<HI")
_PAIR = struct.Struct("<QQ")
_COMPRESSION_AT = 28


def mcap_fits(file: BinaryIO, size: int) -> bool:
    return read_at(file, 0, len(_MAGIC)) == _MAGIC


def mcap_payload(file: BinaryIO, size: int) -> Iterator[Range]:
    for opcode, body, stop in _records(file, len(_MAGIC), size):
        if opcode in _PAYLOAD:
            yield body - _RECORD.size, stop


def mcap_unheld(file: BinaryIO, size: int, held: Held) -> Iterator[str]:
    account, outside = _Account(held), set()
    for opcode, body, stop in _records(file, len(_MAGIC), size):
        if opcode not in (_SCHEMA, _CHANNEL, *_PAYLOAD):
            continue
        if stop - body > limits.MCAP_CHUNK_BYTES:
            raise ValueError("a record is over the limit")
        content = read_at(file, body, stop - body)
        if opcode == _CHUNK:
            account.take_chunk(content)
        elif opcode == _MESSAGE_INDEX:
            account.take_index(content)
        else:
            account.take(opcode, content)
            outside |= {(opcode, content)} if opcode != _MESSAGE else set()
    # Writers repeat schemas and channels in the summary, which is in the wrapper.
    for opcode, content in account.definitions - outside:
        name = _text(content, 2 if opcode == _SCHEMA else 4)[0]
        account.found.add(f"the {'schema' if opcode == _SCHEMA else 'channel record of'} {name}")
    yield from sorted(account.found)


class _Account:
    def __init__(self, held: Held) -> None:
        self._names = held.names
        self._topics: dict[int, str] = {}
        self._counts: dict[int, int] = {}
        self._total = 0
        self._numberings: dict[int, set[str]] = {}
        self._places: dict[int, set[tuple[int, int]]] = defaultdict(set)
        self.found: set[str] = set()
        self.definitions: set[tuple[int, bytes]] = set()

    def take_chunk(self, chunk: bytes) -> None:
        compression, position = _text(chunk, _COMPRESSION_AT)
        end = position + 8 + int.from_bytes(chunk[position : position + 8], "little")
        records, spare = _unpacked(chunk[position + 8 : end], compression, int.from_bytes(chunk[16:24], "little"))
        reached, self._places = 0, defaultdict(set)
        for opcode, body, reached in _records(io.BytesIO(records), 0, len(records)):
            self.take(opcode, records[body:reached])
            if opcode == _MESSAGE:
                channel, _, logged, _ = _MESSAGE_HEADER.unpack_from(records, body)
                self._places[channel].add((logged, body - _RECORD.size))
        times = [time for places in self._places.values() for time, _ in places] or [0]
        if _PAIR.unpack_from(chunk) != (min(times), max(times)):
            self.found.add("times of a chunk that are not its messages'")
        if spare or end != len(chunk) or reached != len(records):
            self.found.add("bytes after the records of a chunk")

    def take_index(self, index: bytes) -> None:
        """It follows its chunk, and must say nothing that the chunk does not."""
        channel, length = _INDEX_HEADER.unpack_from(index)
        entries = index[_INDEX_HEADER.size :]
        if (
            len(entries) != length
            or length % _PAIR.size
            or not set(_PAIR.iter_unpack(entries)) <= self._places[channel]
        ):
            self.found.add("a message index that does not follow from its chunk")

    def take(self, opcode: int, content: bytes) -> None:
        if opcode == _MESSAGE:
            self._take_message(*_MESSAGE_HEADER.unpack_from(content))
        elif opcode in (_SCHEMA, _CHANNEL):
            self.definitions.add((opcode, content))
            if opcode == _CHANNEL:
                self._topics[int.from_bytes(content[:2], "little")] = _text(content, 4)[0]
        else:
            self.found.add(f"records of kind {opcode:#04x} in its chunks")

    def _take_message(self, channel: int, sequence: int, logged: int, published: int) -> None:
        topic, count, total = self._topics[channel], self._counts.get(channel, 0), self._total
        self._counts[channel], self._total = count + 1, total + 1
        if topic not in self._names:
            self.found.add(f"the topic {topic}")
            return
        if published != logged:
            self.found.add(f"the publish times of {topic}")
        # Numbers that only count say nothing, and a gap in them tells of a lost message.
        usual = {"none": 0, "from 0": count, "from 1": count + 1, "all from 0": total, "all from 1": total + 1}
        fitting = {name for name in self._numberings.get(channel, usual) if usual[name] == sequence}
        self._numberings[channel] = fitting
        if not fitting:
            self.found.add(f"the sequence numbers of {topic}")


def _records(file: BinaryIO, start: int, stop: int) -> Iterator[tuple[int, int, int]]:
    """The opcode of each whole record, and where its content starts and stops."""
    while start + _RECORD.size <= stop:
        opcode, length = _RECORD.unpack(read_at(file, start, _RECORD.size))
        body = start + _RECORD.size
        if not opcode or (start := body + length) > stop:
            return
        yield opcode, body, start
        if opcode == _FOOTER:
            return


def _unpacked(data: bytes, compression: str, size: int) -> tuple[bytes, bool]:
    """Also whether anything follows the compressed frame."""
    if size > limits.MCAP_CHUNK_BYTES:
        raise ValueError("a chunk is over the limit")
    if not compression:
        return data, False
    decompressor: Any
    if compression == "lz4":
        import lz4.frame

        decompressor = lz4.frame.LZ4FrameDecompressor()
        records = decompressor.decompress(data, max_length=size + 1)
    else:
        import zstandard

        # Only the reader can be given a limit, and only the object tells where the frame ends.
        if len(zstandard.ZstdDecompressor().stream_reader(data).read(size + 1)) > size:
            raise ValueError("a chunk is longer than it says")
        decompressor = zstandard.ZstdDecompressor().decompressobj()
        records = decompressor.decompress(data)
    return records, bool(decompressor.unused_data) or not decompressor.eof


def _text(data: bytes, position: int) -> tuple[str, int]:
    end = position + 4 + int.from_bytes(data[position : position + 4], "little")
    return data[position + 4 : end].decode(errors="replace"), end


# MERGED from wrapper.py: A container is its payload, which the store holds as packets or values, and its wrapper,
# which is every other byte. The wrapper is kept as it is, so a tag, a box or a record needs nobody to know it. Each
# format says where its payload lies, and what of that the store lacks.


class Format(NamedTuple):
    fits: Callable[[BinaryIO, int], bool]
    payload: Callable[[BinaryIO, int], Iterator[Range]]
    unheld: Callable[[BinaryIO, int, Held], Iterator[str]]


# HDF5 comes last, since its user block may begin like any other file.
_FORMATS = (
    Format(mp4_fits, mp4_payload, mp4_unheld),
    Format(matroska_fits, matroska_payload, matroska_unheld),
    Format(mcap_fits, mcap_payload, mcap_unheld),
    Format(parquet_fits, parquet_payload, parquet_unheld),
    Format(hdf5_fits, hdf5_payload, hdf5_unheld),
)


def format_of(file: BinaryIO, size: int) -> Format | None:
    return next((each for each in _FORMATS if each.fits(file, size)), None)


def wrapper_of(file: BinaryIO, size: int) -> bytes | None:
    """A MessagePack list of [offset, bytes]. None for another kind of file, or where it is over the limit."""
    if (kind := format_of(file, size)) is None:
        return None
    ranges = gaps(kind.payload(file, size), size)
    if sum(stop - start for start, stop in ranges) > MOST_BYTES:
        return None
    # The empty piece gives the file's length.
    packed: bytes = msgpack.packb(
        [*([start, read_at(file, start, stop - start)] for start, stop in ranges), [size, b""]]
    )
    return packed if len(packed) <= MOST_BYTES else None
