"""The messages of an MCAP file, walked directly: the `mcap` reader costs more than copying the video does."""

import json
import struct
import zlib
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.json

from epireel.converters.formats.paths import require_file
from epireel.schema import columns, jsontext, limits
from epireel.schema.errors import SourceError
from epireel.schema.spans import Array

# MERGED from mcap.py: The messages of an MCAP file, walked directly: the `mcap` reader costs more than copying the
# video does.


MAGIC = b"\x89MCAP0\r\n"
_FOOTER, _CHANNEL, _MESSAGE, _CHUNK = 0x02, 0x04, 0x05, 0x06
_RECORD = struct.Struct("<BQ")
_MESSAGE_HEADER = struct.Struct("<H4xQ8x")
_CHUNK_HEADER = struct.Struct("<16xQI")


class Channel(NamedTuple):
    topic: str
    encoding: str


def is_finished(path: Path) -> bool:
    """Whether the file has its footer. A killed recorder leaves none, or an empty file."""
    size = path.stat().st_size
    if size:
        require_file(path)
    with path.open("rb") as file:
        if not MAGIC.startswith(file.read(len(MAGIC))):
            raise SourceError(f"{path} is not an MCAP file.")
        file.seek(max(size - len(MAGIC), len(MAGIC)))
        return file.read() == MAGIC


def profile_of(start: bytes) -> str:
    """What the header at the start of a file says that its messages follow, such as `ros2`."""
    return _text(start, len(MAGIC) + _RECORD.size)[0] if start.startswith(MAGIC) else ""


def messages(path: Path) -> Iterator[tuple[Channel, int, bytes]]:
    """Channel, log time and payload, in file order. An unfinished file gives its whole records."""
    channels: dict[int, Channel] = {}
    count = content = 0
    try:
        for block in _blocks(path):
            position, end = 0, len(block)
            content += end
            while position < end:
                opcode, length = _RECORD.unpack_from(block, position)
                body = position + _RECORD.size
                position = body + length
                count += 1
                if position > end:
                    raise ValueError("a record runs past its chunk")
                if opcode == _MESSAGE:
                    channel, time = _MESSAGE_HEADER.unpack_from(block, body)
                    if length > limits.MCAP_MESSAGE_BYTES or count > limits.ROWS or content > limits.MCAP_CONTENT_BYTES:
                        raise _over_limit(path)
                    yield channels[channel], time, block[body + _MESSAGE_HEADER.size : position]
                elif count > limits.ROWS:
                    raise _over_limit(path)
                elif opcode == _CHANNEL:
                    topic, after = _text(block, body + 4)
                    channels[int.from_bytes(block[body : body + 2], "little")] = Channel(topic, _text(block, after)[0])
    except KeyError:
        raise SourceError(f"{path} is damaged: a message belongs to no channel.") from None
    except (struct.error, ValueError) as error:
        raise SourceError(f"{path} is damaged: {error}.") from None


def _over_limit(path: Path) -> SourceError:
    return SourceError(
        f"{path} is over a limit: {limits.ROWS:,} messages, {limits.MCAP_MESSAGE_BYTES >> 20} MiB a message, "
        f"{limits.MCAP_CHUNK_BYTES >> 20} MiB a chunk or {limits.MCAP_CONTENT_BYTES >> 30} GiB in all."
    )


def _blocks(path: Path) -> Iterator[bytes]:
    """Runs of records: each chunk's, and each record that stands outside a chunk."""
    finished, size = is_finished(path), path.stat().st_size
    with path.open("rb") as file:
        file.seek(len(MAGIC))
        while len(header := file.read(_RECORD.size)) == _RECORD.size:
            opcode, length = _RECORD.unpack(header)
            if opcode == _FOOTER and file.tell() + length + len(MAGIC) >= size:
                return
            if not opcode or file.tell() + length > size:
                break
            if opcode not in (_CHANNEL, _MESSAGE, _CHUNK):
                file.seek(length, 1)
            elif length > limits.MCAP_CHUNK_BYTES:
                raise _over_limit(path)
            else:
                yield _unpack(file.read(length), path) if opcode == _CHUNK else header + file.read(length)
    if finished:
        raise ValueError("its records do not lead to its footer")


def _unpack(chunk: bytes, path: Path) -> bytes:
    size, crc = _CHUNK_HEADER.unpack_from(chunk)
    if size > limits.MCAP_CHUNK_BYTES:
        raise _over_limit(path)
    compression, position = _text(chunk, _CHUNK_HEADER.size)
    (length,) = struct.unpack_from("<Q", chunk, position)
    data = chunk[position + 8 : position + 8 + length]  # later versions of MCAP may append fields
    try:
        if compression == "zstd":
            import zstandard

            data = zstandard.ZstdDecompressor().stream_reader(data, read_across_frames=True).read(size + 1)
        elif compression == "lz4":
            import lz4.frame

            data = lz4.frame.LZ4FrameDecompressor().decompress(data, max_length=size + 1)
        elif compression:
            raise ValueError(f"unknown compression {compression!r}")
    except Exception as error:  # each library has its own
        raise ValueError(f"a chunk does not decompress ({error})") from None
    if len(data) != size or crc not in (0, zlib.crc32(data)):
        raise ValueError("a chunk does not match its checksum")
    return data


def _text(data: bytes, position: int) -> tuple[str, int]:
    end = position + 4 + int.from_bytes(data[position : position + 4], "little")
    return data[position + 4 : end].decode(), end


# MERGED from topics.py: The JSON topics of an MCAP file, each as an Arrow table in time order.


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


@dataclass
class _Pending:
    times: "array[int]" = field(default_factory=lambda: array("Q"))
    payloads: list[bytes] = field(default_factory=list)
    size: int = 0
    tables: list[pa.Table] = field(default_factory=list)


class McapFile:
    """An MCAP file of JSON messages. Every fault of the file is a SourceError that names it.

        topics, skipped = McapFile(paths["left.mcap"]).topics(lambda topic: topic.endswith("/joint_state"))

    `is_finished` says whether it has its footer. Without one, its whole records are read.
    """

    def __init__(self, path: Path) -> None:
        self._path, self.is_finished = path, is_finished(path)

    def topics(self, is_wanted: Callable[[str], bool]) -> tuple[list[Topic], set[tuple[str, str]]]:
        """The wanted topics, and the topic and encoding of each channel whose messages were passed over."""
        try:
            return _read(self._path, is_wanted, _parse_in_bulk, _BATCH_BYTES)
        except (pa.ArrowException, ValueError):
            pass  # Arrow is four times as fast, but needs one type for each key
        try:
            return _read(self._path, is_wanted, _parse_one_by_one, limits.MCAP_CONTENT_BYTES)
        except ValueError as error:
            raise SourceError(f"{self._path} has a message that is not a valid JSON object: {error}.") from None


def _read(
    path: Path, is_wanted: Callable[[str], bool], parse: Callable[[list[bytes]], pa.Table], batch_bytes: int
) -> tuple[list[Topic], set[tuple[str, str]]]:
    by_topic: dict[str, _Pending] = defaultdict(_Pending)
    skipped: set[tuple[str, str]] = set()
    current, pending = None, None
    for channel, time, payload in messages(path):
        if channel is not current:
            current = channel
            pending = by_topic[channel.topic] if channel.encoding == "json" and is_wanted(channel.topic) else None
            skipped |= set() if pending else {channel}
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
    if len(table) != len(payloads) or not all(_is_plain(kind) for kind in table.schema.types):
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


def _is_plain(kind: pa.DataType) -> bool:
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
    """Lone numbers among lists become lists. What still has no one type is kept as JSON text."""
    has_lists = any(isinstance(value, list) for value in values)
    uniform = [[value] if has_lists and isinstance(value, int | float) else value for value in values]
    with suppress(pa.ArrowException, OverflowError, UnicodeError):
        if _is_plain((column := pa.array(uniform)).type):
            return column
    items = [item for value in uniform for item in (value if isinstance(value, list) else [value])]
    if all(item is None or (type(item) is int and 0 <= item < 1 << 64) for item in items):
        return pa.array(uniform, pa.list_(pa.uint64()) if has_lists else pa.uint64())
    return pa.array([None if value is None else json.dumps(value) for value in values], pa.string())
