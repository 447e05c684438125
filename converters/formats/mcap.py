"""MCAP files: their records, their messages, and their JSON topics as Arrow tables.

The records are walked directly, since the `mcap` library's reader takes longer than copying an episode's video. Verify
uses that library as its independent reader.
"""

import json
import struct
import zlib
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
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
    """An MCAP file of JSON messages. Any problem with the file is a SourceError that names it.

        topics, skipped = McapFile(paths["left.mcap"]).topics(lambda topic: topic.endswith("/joint_state"))

    `is_finished` says whether it has its footer. Without one, as after a killed recorder, its complete
    records are read.
    """

    def __init__(self, path: Path) -> None:
        self._path, self.is_finished = path, _is_finished(path)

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


class Channel(NamedTuple):
    topic: str
    encoding: str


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


def profile_of(start: bytes) -> str:
    """The profile in the header at the start of a file, such as `ros2`."""
    return read_text(start, len(MAGIC) + RECORD_HEADER.size)[0] if start.startswith(MAGIC) else ""


def messages(path: Path) -> Iterator[tuple[Channel, int, bytes]]:
    """Channel, log time and payload, in file order."""
    channels: dict[int, Channel] = {}
    count = content = 0
    try:
        for block in _blocks(path):
            content += len(block)
            for opcode, start, stop in records_in(block):
                count += 1
                if count > limits.ROWS:
                    raise OverLimitError
                if opcode == MESSAGE:
                    channel, _, time, _ = MESSAGE_HEADER.unpack_from(block, start)
                    if stop - start > limits.MCAP_MESSAGE_BYTES or content > limits.MCAP_CONTENT_BYTES:
                        raise OverLimitError
                    yield channels[channel], time, block[start + MESSAGE_HEADER.size : stop]
                elif opcode == CHANNEL:
                    number, described = read_channel(block[start:stop])
                    channels[number] = described
    except OverLimitError:
        raise SourceError(
            f"{path} is over a limit: {limits.ROWS:,} messages, {limits.MCAP_MESSAGE_BYTES >> 20} MiB a message, "
            f"{limits.MCAP_CHUNK_BYTES >> 20} MiB a chunk or {limits.MCAP_CONTENT_BYTES >> 30} GiB in all."
        ) from None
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


def _blocks(path: Path) -> Iterator[bytes]:
    """Runs of records: those of each chunk, and each channel or message that is outside a chunk."""
    is_finished, size = _is_finished(path), path.stat().st_size
    with path.open("rb") as file:
        for opcode, start, stop in file_records(file, size):
            if opcode == CHUNK:
                yield read_chunk(read_content(file, start, stop)).records
            elif opcode in (CHANNEL, MESSAGE):
                yield read_content(file, start - RECORD_HEADER.size, stop)
            elif opcode == FOOTER and stop + len(MAGIC) >= size:
                return
    if is_finished:
        raise ValueError("its records do not lead to its footer")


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
                skipped.add(channel)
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
    return pa.table({jsontext.strict(key): _column([message.get(key) for message in parsed]) for key in keys})


def _column(values: list[Any]) -> pa.Array:
    """Single numbers among lists become lists. Values that still have no common type are kept as JSON text."""
    has_lists = any(isinstance(value, list) for value in values)
    widened = [[value] if has_lists and isinstance(value, int | float) else value for value in values]
    with suppress(pa.ArrowException, OverflowError, UnicodeError):
        if _is_simple((column := pa.array(widened)).type):
            return column
    items = [item for value in widened for item in (value if isinstance(value, list) else [value])]
    if all(item is None or (type(item) is int and 0 <= item < 1 << 64) for item in items):
        return pa.array(widened, pa.list_(pa.uint64()) if has_lists else pa.uint64())
    return pa.array([None if value is None else json.dumps(value) for value in values], pa.string())
