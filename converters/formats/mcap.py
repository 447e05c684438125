"""MCAP files: their records, their messages, and their JSON topics as Arrow tables.

The records are walked directly, since the `mcap` library's reader takes longer than copying an episode's video. Verify
uses that library as its independent reader.
"""

import json
import struct
import zlib
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.json

from epireel.converters.formats.paths import require_file
from epireel.schema import columns, jsontext, limits
from epireel.schema.errors import SourceError
from epireel.schema.spans import Array

MAGIC = b"\x89MCAP0\r\n"
FOOTER, SCHEMA, CHANNEL, MESSAGE, CHUNK, MESSAGE_INDEX = range(2, 8)
RECORD_HEADER = struct.Struct("<BQ")
"""The opcode, and the length of the content."""
MESSAGE_HEADER = struct.Struct("<HIQQ")
"""The channel, the sequence number, the log time and the publish time."""

_CHUNK_HEADER = struct.Struct("<QQQI")
_PLAIN_CHUNK_HEADER_BYTES = _CHUNK_HEADER.size + 4 + 8  # with the empty name of a compression, and a length
_BATCH_BYTES = 4 << 20
_EXACT_FLOATS = 2.0**53
_SHALLOW_BYTES = 512  # too short to nest deep enough to harm a parser


@dataclass(frozen=True)
class Topic:
    """The messages of one topic in time order: `times_ns`, and `values` with a column for each key.

        signals[slug(topic.name)] = topic.signal()

    `was_unordered` says that they had to be sorted, and `unsorted_ns` has their times in the file's order.
    """

    name: str
    path: Path
    times_ns: Array
    values: pa.Table
    was_unordered: bool
    unsorted_ns: Array

    def signal(self) -> pa.Table:
        """As `EpisodeSpec.signals` takes it."""
        free = "raw_timestamp_ns"
        while free in self.values.column_names:
            free = f"raw_{free}"
        names = [free if name == "timestamp_ns" else name for name in self.values.column_names]
        return pa.table([pa.array(self.times_ns), *self.values.columns], ["timestamp_ns", *names])


class McapFile:
    """An MCAP file. Any problem with the file is a SourceError that names it.

        topics, skipped = McapFile(paths["left.mcap"]).topics(lambda topic: topic.endswith("/joint_state"))

    `topics` parses JSON messages. For any encoding there are `messages` and `payload_at`. `is_finished` says whether it
    has its footer. Without one, as after a killed recorder, its complete records are read.
    """

    def __init__(self, path: Path) -> None:
        self._path, self.is_finished = path, _is_finished(path)
        self._records_at = lru_cache(2)(partial(_records_at, path))

    def messages(self) -> Iterator[tuple["Channel", int, int, int, bytes, tuple[int, int, int]]]:
        """In file order: the channel, log time, publish time, sequence number and payload, and the payload's place.

        A channel has `topic`, `encoding` and `schema`, which has `name`, `encoding` and `data`. Only one chunk is held
        at a time, so the file may be of any size.
        """
        with _explaining_errors(self._path):
            yield from _messages(_blocks(self._path), limits.BAG_RECORDS)

    def payload_at(self, place: tuple[int, int, int]) -> bytes:
        """A message's payload again. It is quick for messages that follow each other."""
        chunk, start, stop = place
        with _explaining_errors(self._path):
            if chunk:
                return self._records_at(chunk)[start:stop]
            with self._path.open("rb", buffering=0) as file:
                return read_content(file, start, stop)

    def topics(self, is_wanted: Callable[[str], bool]) -> tuple[list[Topic], set[tuple[str, str]]]:
        """The wanted topics, and the topic and encoding of each channel whose messages were skipped."""
        # Both parsers are needed. On 120,000 messages, Arrow's is four times as fast as the standard one, in half the
        # memory. But it needs one type for each key, and rounds some integers.
        with suppress(pa.ArrowException, ValueError):
            return _read_topics(self._path, is_wanted, _parse_in_bulk, _BATCH_BYTES)
        try:
            return _read_topics(self._path, is_wanted, _parse_one_by_one, limits.MCAP_CONTENT_BYTES)
        except ValueError as error:
            raise SourceError(f"{self._path} has a message that is not a valid JSON object: {error}.") from None


class Schema(NamedTuple):
    name: str = ""
    encoding: str = ""
    data: bytes = b""


class Channel(NamedTuple):
    topic: str
    encoding: str
    schema: Schema = Schema()


class _Block(NamedTuple):
    """A run of records, and where it is."""

    records: bytes
    chunk: int
    """The offset of its chunk's record if that is compressed, and else 0."""
    offset: int
    """That of the records in the file if they are not compressed, and else 0."""


class Chunk(NamedTuple):
    times_ns: tuple[int, int]
    """The first and last log time, as its header states them."""
    compression: str
    compressed: bytes
    records: bytes
    has_further_fields: bool
    """Later versions of MCAP may append fields."""


class OverLimitError(ValueError):
    pass


def messages(path: Path) -> Iterator[tuple[Channel, int, bytes]]:
    """Channel, log time and payload, in file order, within the limits for a file that is parsed whole."""
    content = 0

    def counted_blocks() -> Iterator[_Block]:
        nonlocal content
        for block in _blocks(path):
            if (content := content + len(block.records)) > limits.MCAP_CONTENT_BYTES:
                raise OverLimitError
            yield block

    most = (
        f"{limits.ROWS:,} messages, {limits.MCAP_MESSAGE_BYTES >> 20} MiB a message, "
        f"{limits.MCAP_CHUNK_BYTES >> 20} MiB a chunk or {limits.MCAP_CONTENT_BYTES >> 30} GiB in all"
    )
    with _explaining_errors(path, most):
        for channel, time, _, _, payload, _ in _messages(counted_blocks(), limits.ROWS):
            if len(payload) + MESSAGE_HEADER.size > limits.MCAP_MESSAGE_BYTES:
                raise OverLimitError
            yield channel, time, payload


def _messages(
    blocks: Iterable[_Block], most_records: int
) -> Iterator[tuple[Channel, int, int, int, bytes, tuple[int, int, int]]]:
    schemas: dict[int, Schema] = {}
    channels: dict[int, Channel] = {}
    count = 0
    for block, chunk, offset in blocks:
        for opcode, start, stop in records_in(block):
            if (count := count + 1) > most_records:
                raise OverLimitError
            if opcode == MESSAGE:
                number, sequence, logged, published = MESSAGE_HEADER.unpack_from(block, start)
                if (start := start + MESSAGE_HEADER.size) > stop:
                    raise ValueError("a message is shorter than its header")
                place = (chunk, offset + start, offset + stop)
                yield channels[number], logged, published, sequence, block[start:stop], place
            elif opcode == CHANNEL:
                number, channel = read_channel(content := block[start:stop])
                schema = schemas.get(int.from_bytes(content[2:4], "little"), Schema())
                channels[number] = Channel(channel.topic, channel.encoding, schema)
            elif opcode == SCHEMA:
                name, after = read_text(content := block[start:stop], 2)
                encoding, after = read_text(content, after)
                data = content[after + 4 :][: int.from_bytes(content[after : after + 4], "little")]
                schemas[int.from_bytes(content[:2], "little")] = Schema(name, encoding, data)
            elif not opcode:
                raise ValueError("a chunk holds a record of no kind")


@contextmanager
def _explaining_errors(path: Path, most: str = "") -> Iterator[None]:
    try:
        yield
    except OverLimitError:
        most = most or f"{limits.BAG_RECORDS:,} messages, or {limits.MCAP_CHUNK_BYTES >> 20} MiB a chunk"
        raise SourceError(f"{path} is over a limit: {most}.") from None
    except KeyError:
        raise SourceError(f"{path} is damaged: a message belongs to no channel.") from None
    except (struct.error, ValueError) as error:
        raise SourceError(f"{path} is damaged: {error}.") from None


def file_records(file: BinaryIO, size: int) -> Iterator[tuple[int, int, int]]:
    """The opcode of each record, and where its content starts and stops. It ends at the footer or a cut-off record."""
    stop = len(MAGIC)
    while (start := stop + RECORD_HEADER.size) <= size:
        file.seek(stop)
        opcode, length = RECORD_HEADER.unpack(file.read(RECORD_HEADER.size))
        if not opcode or (stop := start + length) > size:
            return
        yield opcode, start, stop
        if opcode == FOOTER:
            return


def records_in(block: bytes) -> Iterator[tuple[int, int, int]]:
    """Like `file_records`, for the records of a chunk. They must fill it exactly."""
    stop, end = 0, len(block)
    while stop < end:
        opcode, length = RECORD_HEADER.unpack_from(block, stop)
        start = stop + RECORD_HEADER.size
        if (stop := start + length) > end:
            raise ValueError("a record runs past its chunk")
        yield opcode, start, stop


def read_content(file: BinaryIO, start: int, stop: int) -> bytes:
    if stop - start > limits.MCAP_CHUNK_BYTES:
        raise OverLimitError("a record is over the limit")
    file.seek(start)
    return file.read(stop - start)


def read_channel(content: bytes) -> tuple[int, Channel]:
    """Its id too."""
    topic, after = read_text(content, 4)
    return int.from_bytes(content[:2], "little"), Channel(topic, read_text(content, after)[0])


def read_chunk(content: bytes) -> Chunk:
    first_ns, last_ns, size, crc = _CHUNK_HEADER.unpack_from(content)
    if size > limits.MCAP_CHUNK_BYTES:
        raise OverLimitError("a chunk is over the limit")
    compression, position = read_text(content, _CHUNK_HEADER.size)
    (length,) = struct.unpack_from("<Q", content, position)
    end = position + 8 + length
    compressed = content[position + 8 : end]
    try:
        records = _decompress(compressed, compression, size + 1)
    except Exception as error:  # each library has its own
        raise ValueError(f"a chunk does not decompress ({error})") from None
    if len(records) != size or crc not in (0, zlib.crc32(records)):
        raise ValueError("a chunk does not match its checksum")
    return Chunk((first_ns, last_ns), compression, compressed, records, end != len(content))


def has_extra_bytes(chunk: Chunk) -> bool:
    """Whether it holds anything besides one compressed frame of records. This decompresses it again."""
    if chunk.has_further_fields or not chunk.compression:
        return chunk.has_further_fields
    import lz4.frame
    import zstandard

    # Zstandard's object takes no limit, but `read_chunk` has checked the size.
    is_lz4 = chunk.compression == "lz4"
    decompressor: Any = lz4.frame.LZ4FrameDecompressor() if is_lz4 else zstandard.ZstdDecompressor().decompressobj()
    decompressor.decompress(chunk.compressed)
    return bool(decompressor.unused_data) or not decompressor.eof


def read_text(data: bytes, position: int) -> tuple[str, int]:
    """The string that starts there, and the position after it."""
    end = position + 4 + int.from_bytes(data[position : position + 4], "little")
    return data[position + 4 : end].decode(), end


def _is_finished(path: Path) -> bool:
    """Whether the file has its footer. A killed recorder leaves none, or an empty file."""
    size = path.stat().st_size
    if size:
        require_file(path)
    with path.open("rb") as file:
        if not MAGIC.startswith(file.read(len(MAGIC))):
            raise SourceError(f"{path} is not an MCAP file.")
        file.seek(max(size - len(MAGIC), len(MAGIC)))
        return file.read() == MAGIC


def _blocks(path: Path) -> Iterator[_Block]:
    """Those of each chunk, and each schema, channel or message that is outside a chunk."""
    is_finished, size = _is_finished(path), path.stat().st_size
    with path.open("rb") as file:
        for opcode, start, stop in file_records(file, size):
            if opcode == CHUNK:
                chunk = read_chunk(read_content(file, start, stop))
                if chunk.compression:
                    yield _Block(chunk.records, start - RECORD_HEADER.size, 0)
                else:
                    yield _Block(chunk.records, 0, start + _PLAIN_CHUNK_HEADER_BYTES)
            elif opcode in (SCHEMA, CHANNEL, MESSAGE):
                yield _Block(read_content(file, start - RECORD_HEADER.size, stop), 0, start - RECORD_HEADER.size)
            elif opcode == FOOTER and stop + len(MAGIC) >= size:
                return
    if is_finished:
        raise ValueError("its records do not lead to its footer")


def _records_at(path: Path, offset: int) -> bytes:
    with path.open("rb") as file:
        _, length = RECORD_HEADER.unpack(read_content(file, offset, start := offset + RECORD_HEADER.size))
        return read_chunk(read_content(file, start, start + length)).records


def _decompress(data: bytes, compression: str, most_bytes: int) -> bytes:
    if compression == "zstd":
        import zstandard

        return zstandard.ZstdDecompressor().stream_reader(data, read_across_frames=True).read(most_bytes)
    if compression == "lz4":
        import lz4.frame

        return bytes(lz4.frame.LZ4FrameDecompressor().decompress(data, max_length=most_bytes))
    if compression:
        raise ValueError(f"unknown compression {compression!r}")
    return data


@dataclass
class _Pending:
    """One topic while it is read: the tables so far, and the messages that are not parsed yet."""

    times: "array[int]" = field(default_factory=lambda: array("Q"))
    payloads: list[bytes] = field(default_factory=list)
    size: int = 0
    tables: list[pa.Table] = field(default_factory=list)


def _read_topics(
    path: Path, is_wanted: Callable[[str], bool], parse: Callable[[list[bytes]], pa.Table], batch_bytes: int
) -> tuple[list[Topic], set[tuple[str, str]]]:
    by_topic: dict[str, _Pending] = defaultdict(_Pending)
    skipped: set[tuple[str, str]] = set()
    current, pending = None, None
    for channel, time, payload in messages(path):
        if channel is not current:
            current = channel
            pending = by_topic[channel.topic] if channel.encoding == "json" and is_wanted(channel.topic) else None
            if pending is None:
                skipped.add(channel[:2])
        if pending:
            pending.times.append(time)
            pending.payloads.append(payload)
            pending.size += len(payload)
            if pending.size > batch_bytes:
                pending.tables.append(parse(pending.payloads))
                pending.payloads, pending.size = [], 0
    return [_topic(name, path, rest, parse) for name, rest in by_topic.items()], skipped


def _topic(name: str, path: Path, pending: _Pending, parse: Callable[[list[bytes]], pa.Table]) -> Topic:
    tables = pending.tables + ([parse(pending.payloads)] if pending.payloads else [])
    values = pa.concat_tables(tables, promote_options="permissive")
    times = unsorted = np.array(pending.times).astype(np.int64)
    if (times < 0).any():
        raise SourceError(f"{path} is damaged: a message of {name} was logged after the year 2262.")
    is_unordered = bool((np.diff(times) < 0).any())
    if is_unordered:
        order = np.argsort(times, kind="stable")
        times, values = times[order], values.take(order) if values.num_columns else values
    return Topic(name, path, times, values, is_unordered, unsorted)


def _parse_in_bulk(payloads: list[bytes]) -> pa.Table:
    for payload in payloads:
        if len(payload) > _SHALLOW_BYTES and payload.count(b"[") + payload.count(b"{") > limits.JSON_DEPTH:
            jsontext.check_depth(payload.decode())
    lines = b"\n".join(payloads)
    options = pyarrow.json.ReadOptions(use_threads=False, block_size=len(lines) + 1)
    table = pyarrow.json.read_json(pa.BufferReader(lines), read_options=options)
    if len(table) != len(payloads) or not all(_is_simple(kind) for kind in table.schema.types):
        raise ValueError("not one flat object a message")
    if any(map(_may_be_rounded, table.columns)):
        raise ValueError("Arrow reads an integer over 2^63, or one among floats, as the nearest float")
    return table


def _may_be_rounded(values: pa.ChunkedArray) -> bool:
    for chunk in values.chunks:
        while columns.is_list(chunk.type):
            chunk = chunk.flatten()
        if pa.types.is_floating(chunk.type):
            sizes = np.abs(chunk.to_numpy(zero_copy_only=False))
            if ((sizes >= _EXACT_FLOATS) & (sizes < np.inf)).any():
                return True
    return False


def _is_simple(kind: pa.DataType) -> bool:
    """Whether it is a scalar or lists of them. Arrow reads text that looks like a date as a timestamp."""
    for _ in range(4):
        if not columns.is_list(kind):
            return not pa.types.is_struct(kind) and not pa.types.is_timestamp(kind)
        kind = kind.value_type
    return False


def _parse_one_by_one(payloads: list[bytes]) -> pa.Table:
    parsed = [jsontext.loads(payload) for payload in payloads]
    if not all(isinstance(message, dict) for message in parsed):
        raise ValueError("it is another kind of value")
    keys = dict.fromkeys(key for message in parsed for key in message)
    return pa.table({jsontext.strict(key): json_column([message.get(key) for message in parsed]) for key in keys})


def json_column(values: list[Any]) -> pa.Array:
    """JSON values as a column. Numbers among lists become lists, and values with no common type become JSON text.

    speeds = json_column([message.get("speed") for message in messages])
    """
    has_lists = any(isinstance(value, list) for value in values)
    widened = [[value] if has_lists and isinstance(value, int | float) else value for value in values]
    with suppress(pa.ArrowException, OverflowError, UnicodeError):
        if _is_simple((column := pa.array(widened)).type):
            return column
    items = [item for value in widened for item in (value if isinstance(value, list) else [value])]
    if all(item is None or (type(item) is int and 0 <= item < 1 << 64) for item in items):
        return pa.array(widened, pa.list_(pa.uint64()) if has_lists else pa.uint64())
    return pa.array([None if value is None else json.dumps(value) for value in values], pa.string())
