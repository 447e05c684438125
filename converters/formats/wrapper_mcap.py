"""An MCAP file's payload is its chunks, its loose messages, and their indexes."""

import io
import struct
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, BinaryIO

from epireel.converters.formats.payload import Held, Range, read_at
from epireel.schema import limits

_MAGIC = b"\x89MCAP0\r\n"
_FOOTER, _SCHEMA, _CHANNEL, _MESSAGE, _CHUNK, _MESSAGE_INDEX = range(2, 8)
_PAYLOAD = (_MESSAGE, _CHUNK, _MESSAGE_INDEX)
_RECORD = struct.Struct("<BQ")
_MESSAGE_HEADER = struct.Struct("<HIQQ")
_INDEX_HEADER = struct.Struct("<HI")
_PAIR = struct.Struct("<QQ")
_COMPRESSION_AT = 28


def fits(file: BinaryIO, size: int) -> bool:
    return read_at(file, 0, len(_MAGIC)) == _MAGIC


def payload(file: BinaryIO, size: int) -> Iterator[Range]:
    for opcode, body, stop in _records(file, len(_MAGIC), size):
        if opcode in _PAYLOAD:
            yield body - _RECORD.size, stop


def unheld(file: BinaryIO, size: int, held: Held) -> Iterator[str]:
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
