"""A folder on disk. It uses the OS directly, since commits need fsync and a lock that dies with its holder.

It needs a POSIX system. On a network file system, the lock is only as reliable as its `flock`.
"""

import errno
import fcntl
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from epireel.schema import layout
from epireel.schema.errors import FileTakenError, FullError, MissingFileError, StoreError
from epireel.schema.storage.base import Entry, Storage

_UNSUPPORTED = (errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOTTY, errno.EINVAL)
_MAX_READ_BYTES = 1 << 28


class LocalStorage(Storage):
    remote = False

    def __init__(self, root: str) -> None:
        self.name = os.path.abspath(os.path.expanduser(root))

    def get(self, path: str, start: int = 0, stop: int | None = None) -> bytes:
        try:
            descriptor = os.open(self.where(path), os.O_RDONLY)
            try:
                stop = os.fstat(descriptor).st_size if stop is None else stop
                pieces = []
                while start < stop and (piece := os.pread(descriptor, min(stop - start, _MAX_READ_BYTES), start)):
                    pieces.append(piece)
                    start += len(piece)
                return b"".join(pieces)
            finally:
                os.close(descriptor)
        except (FileNotFoundError, NotADirectoryError):
            raise MissingFileError(f"{self.where(path)} is missing") from None
        except OSError as error:
            raise self._error("read", path, error) from error

    def create(self, path: str, data: bytes, replace: bool = False) -> None:
        target = self.where(path)
        unfinished = target + layout.UNFINISHED_SUFFIX
        # Names are unique or created under the lock, so checking first is enough, and needs no hard links.
        if not replace and os.path.lexists(target):
            raise FileTakenError(f"{target} already exists")
        try:
            _make_folder(os.path.dirname(target))
            with open(unfinished, "wb") as file:
                file.write(data)
                file.flush()
                sync(file.fileno())
            os.replace(unfinished, target)
            _sync_folder(os.path.dirname(target))
        except OSError as error:
            with suppress(OSError):
                os.unlink(unfinished)
            raise self._error("write", path, error) from error

    def link(self, path: str, file: str) -> bool:
        folder = os.path.dirname(self.where(path))
        try:
            _make_folder(folder)
            os.link(os.path.realpath(file), self.where(path))
        except OSError:  # as across file systems
            return False
        try:
            _sync_folder(folder)
        except OSError as error:
            raise self._error("write", path, error) from error
        return True

    def names(self, folder: str) -> list[str]:
        try:
            return [f"{folder}/{name}" if folder else name for name in os.listdir(self.where(folder))]
        except FileNotFoundError:
            return []
        except OSError as error:
            raise self._error("list", folder, error) from error

    def entries(self, folder: str = "") -> list[Entry]:
        found = []
        for path in self.names(folder):
            with suppress(FileNotFoundError):
                status = os.stat(self.where(path))
                found.append(Entry(path, os.path.isdir(self.where(path)), status.st_size, status.st_mtime))
        return found

    def delete(self, path: str) -> None:
        target = self.where(path)
        try:
            if os.path.isdir(target) and not os.path.islink(target):
                shutil.rmtree(target)
            else:
                os.unlink(target)
        except FileNotFoundError:
            pass
        except OSError as error:
            raise self._error("delete", path, error) from error

    @contextmanager
    def lock(self, on_wait: Callable[[], None]) -> Iterator[Callable[[], None]]:
        try:
            _make_folder(self.name)
            descriptor = os.open(self.where(layout.LOCK), os.O_RDWR | os.O_CREAT, 0o666)
        except OSError as error:
            raise self._error("write", layout.LOCK, error) from error
        try:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                on_wait()
                fcntl.flock(descriptor, fcntl.LOCK_EX)
            except OSError as error:
                raise self._error("lock", layout.LOCK, error) from error
            try:
                yield lambda: None
            finally:
                # Closing is not enough: a child forked meanwhile shares the lock.
                fcntl.flock(descriptor, fcntl.LOCK_UN)
        finally:
            os.close(descriptor)

    def _error(self, action: str, path: str, error: OSError) -> StoreError:
        kind = FullError if error.errno in (errno.ENOSPC, errno.EDQUOT) else StoreError
        return kind(f"Cannot {action} {self.where(path)}: {error.strerror or error}")


def sync(descriptor: int) -> None:
    """Make writes survive a power cut. On macOS, fsync alone leaves them in the drive's cache."""
    if (full_sync := getattr(fcntl, "F_FULLFSYNC", None)) is not None:
        try:
            fcntl.fcntl(descriptor, full_sync)
            return
        except OSError as error:
            if error.errno not in _UNSUPPORTED:  # as on a network share
                raise
    os.fsync(descriptor)


def _make_folder(folder: str) -> None:
    if not os.path.isdir(folder):
        _make_folder(os.path.dirname(folder))
        os.makedirs(folder, exist_ok=True)
        _sync_folder(os.path.dirname(folder))


def _sync_folder(folder: str) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        sync(descriptor)
    finally:
        os.close(descriptor)
