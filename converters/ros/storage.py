"""The messages in one file of a bag: ROS 1, sqlite3 or MCAP. A file's first bytes tell which it is.

`rosbags` needs the index that a killed recorder never writes, and cannot fetch one message again. So the records of
ROS 1 are walked here. Verify uses that library as its independent reader.
"""

import bz2
import io
import shutil
import sqlite3
import struct
import tempfile
import weakref
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, Protocol

from epireel.converters.api import McapFile, SourceError, limits, require_file
from epireel.converters.ros.listing import SQLITE_START

_ROS1_START, _MCAP_START, _ZSTD_START = b"#ROSBAG V2.0\n", b"\x89MCAP", b"\x28\xb5\x2f\xfd"
_MESSAGE, _BAG_HEADER, _INDEX, _CHUNK, _CHUNK_INFO, _CONNECTION = (bytes([op]) for op in range(2, 8))
_TIME = struct.Struct("<II")
_CHECKED_BYTES = 64  # the start of a message, with its stamp, tells it from others
_MOST_BYTES = limits.MCAP_CHUNK_BYTES

Place = tuple[int, int, int]
"""Where a message is, in terms that only its file knows."""


class Connection(NamedTuple):
    """One publisher of a topic, or all of them."""

    topic: str
    type: str
    encoding: str
    """Of the messages: ros1, cdr, protobuf, json or any other."""
    definition_encoding: str = ""
    definition: bytes = b""
    details: tuple[tuple[str, Any], ...] = ()
    """What else the file says of it, unless the store keeps that with the file's wrapper."""


Message = tuple[Connection, int, int, int, bytes, Place]
"""With the log time, the publish time and the sequence number."""


class BagFile(Protocol):
    fault: str | None
    """The sign that its recorder did not close it, as the rest of a sentence."""
    has_wrapper: bool

    def messages(self) -> Iterator[Message]:
        """In file order. Damage raises SourceError once it is reached."""

    def payload_at(self, place: Place) -> bytes: ...


def open_file(path: Path, write_ahead_log: Path | None = None) -> BagFile:
    require_file(path)
    folder, fault, shown = "", None, str(path)
    try:
        if (start := _start_of(path)).startswith(_ZSTD_START):
            folder = tempfile.mkdtemp(prefix="epireel-")
            fault = _unpack(path, path := Path(folder, "file"))
            start = _start_of(path)
        elif write_ahead_log:  # SQLite writes beside a file to recover it, and nothing under SRC is written to
            folder = tempfile.mkdtemp(prefix="epireel-")
            shutil.copyfile(write_ahead_log, Path(folder, "file-wal"))
            path = Path(shutil.copyfile(path, Path(folder, "file")))
        file: BagFile
        if start.startswith(_ROS1_START):
            file = _Ros1(path, shown)
        elif start.startswith(SQLITE_START):
            file = _Sqlite(path, shown, is_own_copy=bool(folder))
        elif start.startswith(_MCAP_START):
            file = _Mcap(path, shown)
        elif start.startswith(b"#ROS"):
            raise SourceError(f"{shown} is a bag of a format before 2.0. Update it with `rosbag fix`.")
        else:
            raise SourceError(f"{shown} is not a ROS 1 bag, an SQLite database or an MCAP file.")
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise
    file.fault = fault or file.fault
    if folder:
        weakref.finalize(file, shutil.rmtree, folder, ignore_errors=True)
    return file


def _start_of(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(len(SQLITE_START))


def _unpack(path: Path, out: Path) -> str | None:
    """For `ros2 bag record --compression-mode file`. Gives a fault."""
    import zstandard

    most = limits.BAG_PACKING * path.stat().st_size + limits.MCAP_CHUNK_BYTES
    unpacker = zstandard.ZstdDecompressor().decompressobj()
    with path.open("rb") as packed, out.open("wb") as plain:
        try:
            while not unpacker.eof and (piece := packed.read(1 << 12)):  # which may unpack to 128 MiB
                plain.write(unpacker.decompress(piece))
                if plain.tell() > most:
                    raise SourceError(f"{path} unpacks to over {limits.BAG_PACKING} times its size, the limit.")
        except zstandard.ZstdError as error:
            return f"does not decompress to its end ({error})"
        return None if unpacker.eof and not unpacker.unused_data + packed.read(1) else "does not end where it should"


def _unpacked(payload: bytes) -> bytes:
    """For `--compression-mode message`. No message in CDR starts as Zstandard does."""
    if not payload.startswith(_ZSTD_START):
        return payload
    import zstandard

    try:
        with zstandard.ZstdDecompressor().stream_reader(payload) as reader:
            size = zstandard.frame_content_size(payload)
            return reader.read(min(size, _MOST_BYTES) if size >= 0 else _MOST_BYTES)
    except zstandard.ZstdError:
        return payload  # it then fails to decode, as any damaged message does


class _Mcap:
    def __init__(self, path: Path, shown: str) -> None:
        self._file, self._path, self._shown = McapFile(path), str(path), shown
        self.fault = None if self._file.is_finished else "has no footer"
        self.has_wrapper = self._path == shown

    def messages(self) -> Iterator[Message]:
        connections: dict[Any, Connection] = {}
        try:
            for channel, logged, published, sequence, payload, place in self._file.messages():
                if (connection := connections.get(channel)) is None:
                    name, encoding, definition = channel.schema
                    connection = Connection(channel.topic, name, channel.encoding, encoding, definition)
                    connections[channel] = connection
                yield connection, logged, published, sequence, _unpacked(payload), place
        except SourceError as error:
            raise SourceError(str(error).replace(self._path, self._shown)) from None

    def payload_at(self, place: Place) -> bytes:
        return _unpacked(self._file.payload_at(place))


class _Sqlite:
    fault: str | None = None
    has_wrapper = False

    def __init__(self, path: Path, shown: str, is_own_copy: bool) -> None:
        self._shown = shown
        with self._explaining_errors():
            uri = path.absolute().as_uri() + ("" if is_own_copy else "?immutable=1")
            self._database = sqlite3.connect(uri, uri=True, check_same_thread=False)
            weakref.finalize(self, self._database.close)
            self._database.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, _MOST_BYTES)
            self._database.text_factory = partial(str, encoding="utf-8", errors="replace")
            try:
                self._tables()
            except sqlite3.DatabaseError:
                self.fault = "is cut off or damaged"
                self._database.execute("PRAGMA writable_schema = ON")  # so it reads a file that is shorter than stated

    def messages(self) -> Iterator[Message]:
        with self._explaining_errors():
            connections = self._connections()
            # The cursor reads a row ahead, so damage costs one whole message too.
            for row, topic, logged, data in self._database.execute(
                "SELECT rowid, topic_id, timestamp, data FROM messages ORDER BY rowid"
            ):
                if topic not in connections or type(logged) is not int or type(data) is not bytes:
                    raise sqlite3.DataError(f"message {row} lacks a topic, a time or data")
                yield (
                    connections[topic],
                    logged,
                    logged,
                    0,
                    _unpacked(data),
                    (row, zlib.crc32(data[:_CHECKED_BYTES]), 0),
                )

    def payload_at(self, place: Place) -> bytes:
        with self._explaining_errors():
            row = self._database.execute("SELECT data FROM messages WHERE rowid = ?", place[:1]).fetchone()
            if row is None or type(row[0]) is not bytes or zlib.crc32(row[0][:_CHECKED_BYTES]) != place[1]:
                raise sqlite3.DataError(f"its index does not lead to message {place[0]}")
            return _unpacked(row[0])

    def _tables(self) -> set[str]:
        """Without views, which could compute rows without end."""
        return {name for (name,) in self._database.execute("SELECT name FROM sqlite_master WHERE type = 'table'")}

    def _connections(self) -> dict[int, Connection]:
        if not {"topics", "messages"} <= (tables := self._tables()):
            raise sqlite3.DataError("it lacks the tables of a ROS 2 bag")
        definitions = {}
        if "message_definitions" in tables:
            query = "SELECT topic_type, encoding, encoded_message_definition FROM message_definitions"
            definitions = {name: (str(how), str(text).encode()) for name, how, text in self._database.execute(query)}
        cursor, connections = self._database.execute("SELECT * FROM topics"), {}
        for row in cursor:
            about = dict(zip((column[0] for column in cursor.description), row, strict=True))
            number, *main = (about.pop(key, None) for key in ("id", "name", "type", "serialization_format"))
            topic, name, encoding = map(str, main)
            how, text = definitions.get(name, ("", b""))
            connections[number] = Connection(topic, name, encoding, how, text, tuple(about.items()))
        return connections

    @contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, UnicodeDecodeError, MemoryError) as error:
            raise SourceError(f"{self._shown} is damaged: {error}.") from None


class _Ros1:
    has_wrapper = False

    def __init__(self, path: Path, shown: str) -> None:
        self._path, self._shown, self._size = path, shown, path.stat().st_size
        self._chunk_at = lru_cache(2)(partial(_chunk_at, path))
        with _explaining_errors(shown), path.open("rb") as file:
            file.seek(len(_ROS1_START))
            header, _ = _read_record(file)
            if header[b"op"] != _BAG_HEADER:
                raise ValueError("it has no header")
            if header.get(b"encryptor"):
                raise SourceError(f"{shown} is encrypted. Decrypt it with `rosbag decrypt`.")
            self._index = int.from_bytes(header[b"index_pos"], "little")
            self._chunks = int.from_bytes(header[b"chunk_count"], "little")
        self.fault = "has no index" if not self._index else "is cut off" if self._index > self._size else None

    def messages(self) -> Iterator[Message]:
        connections: dict[bytes, Connection] = {}
        indexed = 0
        with _explaining_errors(self._shown), self._path.open("rb", buffering=1 << 16) as file:
            file.seek(len(_ROS1_START))
            for count, (header, data, place) in enumerate(self._records(file, self._size, 0)):
                if count > limits.BAG_RECORDS:
                    raise SourceError(f"{self._shown} is over the limit of {limits.BAG_RECORDS:,} messages.")
                if (op := header[b"op"]) == _MESSAGE:
                    if (connection := connections.get(header[b"conn"])) is None:
                        raise ValueError("a message belongs to no connection")
                    seconds, nanoseconds = _TIME.unpack(header[b"time"])
                    yield connection, (logged := seconds * 10**9 + nanoseconds), logged, 0, data, place
                elif op == _CONNECTION:
                    connections.setdefault(header[b"conn"], _connection(header, _fields(data)))
                elif op == _CHUNK_INFO:
                    if (indexed := indexed + 1) == self._chunks:
                        return  # a bag that was indexed again may have the rest of its old index after this
                elif op not in (_BAG_HEADER, _INDEX):
                    raise ValueError("a record is of no known kind")
            if not self.fault and indexed != self._chunks:
                raise ValueError("its index is cut off")

    def payload_at(self, place: Place) -> bytes:
        chunk, start, stop = place
        with _explaining_errors(self._shown):
            if chunk:
                return self._chunk_at(chunk)[start:stop]
            with self._path.open("rb", buffering=0) as file:
                file.seek(start)
                return file.read(stop - start)

    def _records(self, file: BinaryIO, size: int, chunk: int) -> Iterator[tuple[dict[bytes, bytes], bytes, Place]]:
        """Those in chunks too. A plain chunk is simply entered, so one that was never closed is read as well."""
        while (offset := file.tell()) < size:
            header, length = _read_record(file)
            if header[b"op"] != _CHUNK or chunk:
                yield header, _read(file, length), (chunk, file.tell() - length, file.tell())
            elif header[b"compression"] != b"none":
                records = _decompressed(header, _read(file, length))
                yield from self._records(io.BytesIO(records), len(records), offset)


@contextmanager
def _explaining_errors(path: str) -> Iterator[None]:
    try:
        yield
    except KeyError as error:
        raise SourceError(f"{path} is damaged: a record lacks its field {error.args[0].decode()}.") from None
    except (ValueError, struct.error) as error:
        raise SourceError(f"{path} is damaged: {error}.") from None


def _read(file: BinaryIO, length: int) -> bytes:
    if length > _MOST_BYTES:
        raise ValueError(f"a record is over the limit of {_MOST_BYTES >> 20} MiB")
    if len(data := file.read(length)) < length:
        raise ValueError("it ends within a record")
    return data


def _read_record(file: BinaryIO) -> tuple[dict[bytes, bytes], int]:
    """Its header, and the length of the data that follow."""
    head = _read(file, int.from_bytes(_read(file, 4), "little") + 4)
    return _fields(head[:-4]), int.from_bytes(head[-4:], "little")


def _fields(header: bytes) -> dict[bytes, bytes]:
    fields, stop = {}, 0
    while (start := stop + 4) <= len(header):
        stop = start + int.from_bytes(header[stop:start], "little")
        name, sign, value = header[start:stop].partition(b"=")
        if not sign or stop > len(header):
            raise ValueError("a record's header is malformed")
        fields[name] = value
    return fields


def _connection(header: dict[bytes, bytes], fields: dict[bytes, bytes]) -> Connection:
    name, definition = fields.pop(b"type").decode(), fields.pop(b"message_definition")
    details = tuple((key.decode(errors="replace"), value.decode(errors="replace")) for key, value in fields.items())
    return Connection(header[b"topic"].decode(), name, "ros1", "ros1msg", definition, details)


def _chunk_at(path: Path, offset: int) -> bytes:
    with path.open("rb") as file:
        file.seek(offset)
        header, length = _read_record(file)
        return _decompressed(header, _read(file, length))


def _decompressed(header: dict[bytes, bytes], data: bytes) -> bytes:
    import lz4.frame

    kinds = {b"bz2": bz2.BZ2Decompressor, b"lz4": lz4.frame.LZ4FrameDecompressor}
    if (compression := header[b"compression"]) not in kinds:
        raise ValueError(f"a chunk has the unknown compression {compression!r}")
    if (size := int.from_bytes(header[b"size"], "little")) > _MOST_BYTES:
        raise ValueError(f"a chunk is over the limit of {_MOST_BYTES >> 20} MiB")
    try:
        records = bytes((unpacker := kinds[compression]()).decompress(data, max_length=size + 1))
    except (OSError, RuntimeError) as error:
        raise ValueError(f"a chunk does not decompress ({error})") from None
    if len(records) != size or not unpacker.eof:
        raise ValueError("a chunk does not have its stated size")
    return records
