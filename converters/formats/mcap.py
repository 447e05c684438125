"""The messages of an MCAP file, walked directly: the `mcap` reader costs more than copying the video does."""

import struct
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from epireel.converters.formats.checks import require_file
from epireel.schema import limits
from epireel.schema.errors import SourceError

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
