"""Checked reads of an episode's files."""

import pyarrow as pa

from epireel.schema import columns, layout
from epireel.schema.errors import DamageError, StoreError
from epireel.schema.record import Record
from epireel.schema.storage import Storage
from epireel.schema.video.index import ChunkIndex, decode_index, payload_crc


def read_file(storage: Storage, record: Record, path: str) -> bytes:
    data, expected = storage.get(path), record.files[path]
    if len(data) != expected.size:
        raise DamageError(f"{storage.where(path)} has {len(data):,} bytes, not {expected.size:,}")
    if layout.checksum(data) != expected.sha256:
        raise DamageError(f"{storage.where(path)} does not match its checksum")
    return data


def read_table(storage: Storage, record: Record, path: str) -> pa.Table:
    return columns.decode_table(read_file(storage, record, path))


def read_index(storage: Storage, record: Record, stream: str, number: int) -> ChunkIndex:
    """The record's CRC ties the index, and through it every packet, to this place in this episode."""
    stored, path = record.streams[stream], record.chunk_path(stream, number)
    place = stored.chunks[number]
    # The rest of the file comes along, with a byte more, to show a file that was cut or added to.
    rest = record.files[path].size - place.offset
    tail = storage.get(path, place.offset, place.offset + rest + 1)
    try:
        if len(tail) != rest:
            raise DamageError("it is cut off or altered")
        index = decode_index(tail[: place.size])
        rows = min(stored.chunk_rows, record.frames - number * stored.chunk_rows)
        expected = (place.crc32, rows, record.keys[stream].shape)
        if (payload_crc(tail[: place.size]), len(index.rows), index.coding.shape) != expected:
            raise DamageError("it is not the chunk that was written here")
    except DamageError as error:
        raise DamageError(f"{storage.where(path)}: {error}") from None
    return index


def damage_in(storage: Storage, record: Record) -> list[str]:
    """What is wrong with each file that does not match the record."""
    problems = []
    for path in record.files:
        try:
            read_file(storage, record, path)
        except StoreError as error:
            problems.append(str(error))
    return problems
