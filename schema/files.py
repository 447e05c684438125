"""Reading an episode's files, with their checksums checked: tables, chunk indexes, and archives of side files.

An archive is a ZIP file. It keeps a recording's small files, and its containers' wrappers, byte for byte. Its checksum
is in its name.
"""

import io
import re
import zipfile
import zlib
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

import pyarrow as pa

from epireel.schema import columns, layout
from epireel.schema.errors import DamageError, MissingFileError, StoreError
from epireel.schema.record import Record
from epireel.schema.storage import Storage
from epireel.schema.video.chunk import ChunkIndex, decode_index, payload_crc

MAX_BYTES = 64 << 20
"""The limit for one side file or wrapper. A recording with a larger one still converts, and verify lists the file."""
MAX_FILES = 200
"""The limit for one episode's side files."""
WRAPPER = ".wrapper"

_SHARED = "shared."
_TRIMMED = b"epireel: without the entries of other episodes"
_PATH = re.compile(rf"{layout.SIDE_FILES}/(\w+-|shared\.)([0-9a-f]{{8}})[0-9a-f]{{8}}\.([0-9a-f]{{64}})\.zip", re.ASCII)


def get_kept(storage: Storage, path: str, stop: int | None = None) -> bytes:
    """A file that may have been replaced, and so moved into the history."""
    if not path.startswith((f"{layout.RECORDS}/", f"{layout.TABLES}/")):
        return storage.get(path, 0, stop)
    for place in (path, layout.in_history(path)):
        with suppress(MissingFileError):
            return storage.get(place, 0, stop)
    return storage.get(path, 0, stop)  # a call that is taken back returns it


def read_file(storage: Storage, record: Record, path: str) -> bytes:
    data, expected = get_kept(storage, path), record.files[path]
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
    # Read to the end of the file and one byte more, to notice a file that is too short or too long.
    rest = record.files[path].size - place.offset
    tail = storage.get(path, place.offset, place.offset + rest + 1)
    try:
        if len(tail) != rest:
            raise DamageError("it has the wrong size")
        index = decode_index(tail[: place.size])
        rows = min(stored.chunk_rows, record.frames - number * stored.chunk_rows)
        expected = (place.crc32, rows, record.keys[stream].shape)
        if (payload_crc(tail[: place.size]), len(index.rows), index.coding.shape) != expected:
            raise DamageError("it is not the chunk that the record describes")
    except DamageError as error:
        raise DamageError(f"{storage.where(path)}: {error}") from None
    return index


def file_problems(storage: Storage, record: Record) -> list[str]:
    """What is wrong with each file that does not match the record."""
    problems = []
    for path in record.files:
        try:
            read_file(storage, record, path)
        except StoreError as error:
            problems.append(str(error))
    return problems


class Archive(NamedTuple):
    """What an archive's name says."""

    owner: str | None
    """The slug of its episode, or None if any may use it."""
    run: str
    sha256: str


def new_path(episode_id: str | None, run: str, sha256: str) -> str:
    revision = layout.new_revision(episode_id or "", run)
    name = revision if episode_id else _SHARED + revision.partition("-")[2]
    return f"{layout.SIDE_FILES}/{name}.{sha256}.zip"


def archive_at(path: str) -> Archive | None:
    match = _PATH.fullmatch(path)
    return Archive(None if match[1] == _SHARED else match[1][:-1], match[2], match[3]) if match else None


def is_shared(path: str) -> bool:
    return (archive := archive_at(path)) is not None and archive.owner is None


def pack(files: Mapping[str, bytes], is_trimmed: bool = False) -> bytes:
    """An archive without file times, so that the same files give the same archive."""
    with zipfile.ZipFile(out := io.BytesIO(), "w") as archive:
        archive.comment = _TRIMMED if is_trimmed else b""
        for name in sorted(files):
            archive.writestr(zipfile.ZipInfo(name), files[name], zipfile.ZIP_DEFLATED, compresslevel=1)
    return out.getvalue()


def is_trimmed(data: bytes) -> bool:
    """A ZIP file ends in its comment."""
    return data.endswith(_TRIMMED)


def read_archive(storage: Storage, path: str) -> bytes:
    if (archive := archive_at(path)) is None:
        raise DamageError(f"{path!r} is not the name of an archive of side files")
    if layout.checksum(data := storage.get(path)) != archive.sha256:
        raise DamageError(f"{storage.where(path)} does not match its checksum")
    return data


def unpack(data: bytes, name: str, where: str) -> bytes:
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive, archive.open(name) as file:
            if archive.getinfo(name).file_size > MAX_BYTES:
                raise ValueError(f"it is over the limit of {MAX_BYTES >> 20} MiB")
            return file.read(MAX_BYTES + 1)
    except (zipfile.BadZipFile, zlib.error, KeyError, ValueError, EOFError, RuntimeError) as error:
        raise DamageError(f"{where} has no readable {name}: {error}") from None


def unpack_all(data: bytes, where: str) -> dict[str, bytes]:
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            return {name: unpack(data, name, where) for name in archive.namelist()}
    except zipfile.BadZipFile as error:
        raise DamageError(f"{where} is not a ZIP archive: {error}") from None
