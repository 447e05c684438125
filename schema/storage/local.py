"""A folder on disk. It uses the OS directly, since commits need fsync and a lock that dies with its holder."""

import errno
import fcntl
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from epireel.schema import layout
from epireel.schema.errors import FileTakenError, MissingFileError, StoreError
from epireel.schema.storage.base import Entry, Storage

# MERGED from durable.py: Writes that outlive a power cut.


_UNSUPPORTED = (errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOTTY, errno.EINVAL)


def sync(descriptor: int) -> None:
    """On macOS, fsync leaves the data in the drive's own cache."""
    if (full_sync := getattr(fcntl, "F_FULLFSYNC", None)) is not None:
        try:
            fcntl.fcntl(descriptor, full_sync)
            return
        except OSError as error:
            if error.errno not in _UNSUPPORTED:  # as on a network share
                raise
    os.fsync(descriptor)


# MERGED from local.py: A folder on disk. It uses the OS directly, since commits need fsync and a lock that dies with
# its holder.


_MOST_AT_ONCE = 1 << 28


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
                while start < stop and (piece := os.pread(descriptor, min(stop - start, _MOST_AT_ONCE), start)):
                    pieces.append(piece)
                    start += len(piece)
                return b"".join(pieces)
            finally:
                os.close(descriptor)
        except (FileNotFoundError, NotADirectoryError):
            raise MissingFileError(f"{self.where(path)} is missing") from None
        except OSError as error:
            raise self._fault("read", path, error) from error

    def create(self, path: str, data: bytes, replace: bool = False) -> None:
        target = self.where(path)
        unfinished = target + layout.UNFINISHED_SUFFIX
        # Names are fresh or made under the lock, so looking first is enough, and needs no hard links.
        if not replace and os.path.lexists(target):
            raise FileTakenError(f"{target} exists already")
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
            raise self._fault("write", path, error) from error

    def names(self, folder: str) -> list[str]:
        try:
            return [f"{folder}/{name}" if folder else name for name in os.listdir(self.where(folder))]
        except FileNotFoundError:
            return []
        except OSError as error:
            raise self._fault("list", folder, error) from error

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
            raise self._fault("delete", path, error) from error

    @contextmanager
    def lock(self, on_wait: Callable[[], None]) -> Iterator[Callable[[], None]]:
        try:
            _make_folder(self.name)
            descriptor = os.open(self.where(layout.LOCK), os.O_RDWR | os.O_CREAT, 0o666)
        except OSError as error:
            raise self._fault("write", layout.LOCK, error) from error
        try:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                on_wait()
                fcntl.flock(descriptor, fcntl.LOCK_EX)
            except OSError as error:
                raise self._fault("lock", layout.LOCK, error) from error
            try:
                yield lambda: None
            finally:
                # Closing is not enough: a child forked meanwhile shares the lock.
                fcntl.flock(descriptor, fcntl.LOCK_UN)
        finally:
            os.close(descriptor)

    def _fault(self, action: str, path: str, error: OSError) -> StoreError:
        return StoreError(f"Cannot {action} {self.where(path)}: {error.strerror or error}")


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
