"""The folder of an episode that is not committed yet: its files, their bytes, and who owns it.

    epireel.recording/<record key>.<token>/
        episode.json    the Header. The episode exists while it does, and its recorder holds a lock on it
        values          rows, messages of signals, labels and the end, as they came. Who encodes or commits locks it
        <row>.frames    a segment: the frames from that row on, as they came
        <row>.chunks    the same segment once it is encoded

All but the header are series of blocks with a checksum, so a write that was cut off costs only its own block.
The locks are `flock`s, which end with their process, however it ends.
"""

import errno
import fcntl
import mmap
import os
import re
import secrets
import shutil
import struct
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Self

import msgspec
from msgspec import Struct

from epireel.schema import layout
from epireel.schema.errors import DamageError, FullError, StoreError, TooNewError, UsageError
from epireel.schema.storage import Storage
from epireel.schema.storage.local import sync

FRAMES, CHUNKS = ".frames", ".chunks"

_VERSION = 1
_HEADER, _VALUES = "episode.json", "values"
_NAME = re.compile(r"\w+-[0-9a-f]{16}\.[0-9a-f]{16}", re.ASCII)
_BLOCK = struct.Struct("<QI")
"""The size and the CRC-32 of what follows."""


class Header(Struct, frozen=True, kw_only=True):
    """What is known when an episode begins."""

    version: int = _VERSION
    id: str
    fps: float
    profile: str
    tactile: list[str]
    state_names: list[str] | None
    action_names: list[str] | None
    embodiment: str | None
    date: str = ""
    task: str | None = None
    metadata: dict[str, Any] = {}
    recording: str | None = None


class Value(Struct, frozen=True, array_like=True):
    """An array of numbers. Text is a plain string."""

    dtype: str
    shape: tuple[int, ...]
    data: bytes


class Row(Struct, frozen=True, array_like=True, tag=0):
    time: int
    is_time_given: bool
    vectors: dict[str, Value]
    columns: dict[str, Value | str]


class Message(Struct, frozen=True, array_like=True, tag=1):
    signal: str
    time: int
    values: dict[str, Value | str]


class Label(Struct, frozen=True, array_like=True, tag=2):
    name: str
    text: str | None


class End(Struct, frozen=True, array_like=True, tag=3):
    """The last entry. Without it, the recorder was killed."""

    exception: str | None
    """The type of the one that ended the episode's block."""


Entry = Row | Message | Label | End


class Frame(Struct, frozen=True, array_like=True):
    """A block of a `.frames` file has a size in 4 bytes, a list of these in MessagePack, and then their data."""

    stream: str
    shape: tuple[int, ...]
    """Empty for a JPEG or PNG."""
    size: int
    is_reversed: bool
    """Its channels are in the order BGR."""


def block(data: bytes | memoryview, suffix: str = "") -> list[bytes | memoryview]:
    """For a file with that suffix."""
    return [_BLOCK.pack(len(data), _checksum(data, suffix)), data]


def blocks(path: Path) -> Iterator[memoryview]:
    """Up to the first that is cut off or damaged."""
    with path.open("rb") as file:
        if not os.fstat(file.fileno()).st_size:
            return
        data, start = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)), 0
    while start + _BLOCK.size <= len(data):
        size, crc = _BLOCK.unpack_from(data, start)
        own = data[start + _BLOCK.size : (start := start + _BLOCK.size + size)]
        if not 0 < size == len(own) or _checksum(own, path.suffix) != crc:
            return
        yield own


def _checksum(data: bytes | memoryview, suffix: str) -> int:
    """Of frames, only a few bytes of each page. That finds what a power cut has left unwritten, and keeps the GIL."""
    step = min(len(data) // 4096 + 1, 1024) if suffix == FRAMES else 1
    return zlib.crc32(bytes(data[::step]))


@contextmanager
def explaining_errors(path: object) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        kind = FullError if error.errno in (errno.ENOSPC, errno.EDQUOT) else StoreError
        raise kind(f"Cannot use {error.filename or path}: {error.strerror or error}") from error


class Folder:
    def __init__(self, storage: Storage, name: str) -> None:
        self.storage, self.name = storage, name
        self.path = Path(storage.where(f"{layout.RECORDING}/{name}"))
        self.values, self.token = self.path / _VALUES, name.rpartition(".")[2]

    @classmethod
    def all_of(cls, storage: Storage) -> list[Self]:
        if storage.remote or not os.path.isdir(storage.where(layout.RECORDING)):
            return []
        names = [path.rpartition("/")[2] for path in storage.names(layout.RECORDING)]
        return [cls(storage, name) for name in sorted(names) if _NAME.fullmatch(name)]

    @classmethod
    def create(cls, storage: Storage, header: Header) -> Self:
        """A folder that this process owns until `release`. No other has its id."""
        key = layout.record_key(header.id)
        folder = cls(storage, f"{key}.{secrets.token_hex(8)}")
        try:
            with explaining_errors(folder.path), _guard(storage):
                if any(other.name.startswith(key) and other.exists() for other in cls.all_of(storage)):
                    raise UsageError(
                        f"The id {header.id} is taken by an episode that is being recorded, or waits to be committed."
                    )
                folder.path.mkdir(parents=True)
                folder.values.touch()
                folder.write(_HEADER, msgspec.json.encode(header, enc_hook=str))
                _owned[folder.path] = os.open(folder.path / _HEADER, os.O_RDWR)
                fcntl.flock(_owned[folder.path], fcntl.LOCK_EX)
        except BaseException:
            folder.delete()
            folder.release()
            raise
        return folder

    @classmethod
    def abandoned(cls, storage: Storage) -> list[Self]:
        if not cls.all_of(storage):
            return []
        with explaining_errors(storage.name), _guard(storage):
            return [folder for folder in cls.all_of(storage) if not folder.is_owned()]

    def release(self) -> None:
        if (descriptor := _owned.pop(self.path, None)) is not None:
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # a child that is just starting shares it
            os.close(descriptor)

    def is_owned(self) -> bool:
        """Whether its recorder is alive."""
        try:
            with (self.path / _HEADER).open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):  # what we cannot read is not ours to commit
            return True
        except (FileNotFoundError, NotADirectoryError):
            pass
        return False

    @contextmanager
    def working(self, alone: bool = False, on_wait: Callable[[], None] = lambda: None) -> Iterator[bool]:
        """Gives whether the episode still exists. A killed recorder's worker may be at work for another moment."""
        with explaining_errors(self.path):
            try:
                descriptor = os.open(self.values, os.O_RDWR)
            except (FileNotFoundError, NotADirectoryError):
                if self.exists():
                    raise
                yield False
                return
            with _locked(descriptor, fcntl.LOCK_EX if alone else fcntl.LOCK_SH, on_wait):
                sync(descriptor)
                yield self.exists()

    def exists(self) -> bool:
        return os.path.exists(self.path / _HEADER)

    def header(self) -> Header:
        path = self.path / _HEADER
        try:
            fields = msgspec.json.decode(path.read_bytes(), type=dict)
            if fields.get("version") != _VERSION:
                raise TooNewError(f"{path} is from a newer epireel")
            return msgspec.convert(fields, Header)
        except msgspec.DecodeError as error:
            raise DamageError(f"{path} is damaged: {error}") from None

    def entries(self) -> Iterator[Entry]:
        return map(msgspec.msgpack.Decoder(Entry).decode, blocks(self.values))

    def segment(self, first_row: int, suffix: str) -> Path:
        return self.path / f"{first_row}{suffix}"

    def segments(self, suffix: str) -> list[int]:
        return sorted(int(path.stem) for path in self.path.glob(f"[0-9]*{suffix}") if path.stem.isdigit())

    def write(self, name: str, data: bytes) -> None:
        self.storage.create(f"{layout.RECORDING}/{self.name}/{name}", data, replace=True)

    def discard(self) -> None:
        """In one step. What is left is only to be deleted, by anyone."""
        with explaining_errors(self.path), suppress(FileNotFoundError, NotADirectoryError):
            (self.path / _HEADER).unlink()

    def delete(self) -> None:
        self.discard()
        shutil.rmtree(self.path, ignore_errors=True)
        with suppress(OSError), _guard(self.storage):
            self.path.parent.rmdir()  # if it was the last


@contextmanager
def _guard(storage: Storage) -> Iterator[None]:
    """A lock on the store's folder, for a moment, so that no folder is seen between its creation and its lock."""
    with _locked(os.open(storage.name, os.O_RDONLY), fcntl.LOCK_EX, lambda: None):
        yield


@contextmanager
def _locked(descriptor: int, how: int, on_wait: Callable[[], None]) -> Iterator[None]:
    try:
        try:
            fcntl.flock(descriptor, how | fcntl.LOCK_NB)
        except BlockingIOError:
            on_wait()
            fcntl.flock(descriptor, how)
        yield
    finally:
        fcntl.flock(descriptor, fcntl.LOCK_UN)  # closing is not enough: a child forked meanwhile shares the lock
        os.close(descriptor)


def _disown() -> None:
    """A forked child that outlives a killed recorder must not make it look alive."""
    while _owned:
        os.close(_owned.popitem()[1])


_owned: dict[Path, int] = {}
os.register_at_fork(after_in_child=_disown)
