"""A folder on disk. It uses the OS directly, since commits need fsync and a lock that dies with its holder.

It needs a POSIX system. On a network file system, the lock is only as reliable as its `flock`.
"""

import errno
import fcntl
import os
import shutil
from collections.abc import Callable, Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

from epireel.schema import layout
from epireel.schema.errors import FileTakenError, FullError, MissingFileError, StoreError
from epireel.schema.storage.base import Entry, Storage

_UNSUPPORTED = (errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOTTY, errno.EINVAL)
_MAX_READ_BYTES = 1 << 28
_SYNCING_THREADS, _SYNCS_A_THREAD = 16, 8
_EARLY_WRITE_BYTES = 1 << 19


class LocalStorage(Storage):
    remote = False

    def __init__(self, root: str) -> None:
        self.name = os.path.abspath(os.path.expanduser(root))
        self._synced_by: tuple[str, int] | None = None
        """The machine and the process that will sync what is created here."""

    def unsynced(self) -> Storage:
        storage = LocalStorage(self.name)
        storage._synced_by = os.uname().nodename, os.getpid()
        return storage

    @property
    def _syncs_at_once(self) -> bool:
        """A node of a cluster does, since no other machine can sync its cache."""
        return self._synced_by not in [(os.uname().nodename, process) for process in (os.getpid(), os.getppid())]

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
        self.create_all({path: data}, lambda: None, replace)

    def create_all(self, files: Mapping[str, bytes], check: Callable[[], None], replace: bool = False) -> None:
        # Names are unique or created under the lock, so checking first is enough, and needs no hard links.
        for path in files:
            if not replace and os.path.lexists(self.where(path)):
                raise FileTakenError(f"{self.where(path)} already exists")
        syncs, unfinished = self._syncs_at_once, {path: path + layout.UNFINISHED_SUFFIX for path in files}
        try:
            for path, data in files.items():
                with self._writing(path):
                    self._make_folder_of(path, syncs)
                    _write(self.where(unfinished[path]), data)
            if syncs:
                self._sync_each(unfinished.values())
            check()
            for path in files:
                with self._writing(path):
                    os.replace(self.where(unfinished[path]), self.where(path))
        except StoreError:
            for path in unfinished.values():
                with suppress(OSError):
                    os.unlink(self.where(path))
            raise
        if syncs:
            self._sync_each({os.path.dirname(path) for path in files})

    def sync(self, paths: Collection[str]) -> None:
        folders = {path[:end] for path in paths for end, character in enumerate(path) if character == "/"}
        self._sync_each([*paths, *folders, ""] if paths else [])

    def _sync_each(self, paths: Collection[str]) -> None:
        """In threads, since a file system serves the syncs that wait together with one flush of the drive."""

        def sync_some(some: list[str]) -> None:
            for path in some:
                with self._writing(path.removesuffix(layout.UNFINISHED_SUFFIX)):
                    sync_path(self.where(path))

        listed, shares = list(paths), []
        threads = max(1, min(_SYNCING_THREADS, len(listed) // _SYNCS_A_THREAD))
        with ThreadPoolExecutor(threads, "epireel-sync") as pool:
            for first in range(1, threads):
                try:
                    shares.append(pool.submit(sync_some, listed[first::threads]))
                except RuntimeError:  # no thread starts once the interpreter is exiting
                    sync_some(listed[first::threads])
            sync_some(listed[::threads])
        for share in shares:
            share.result()

    def link(self, path: str, file: str) -> bool:
        try:
            self._make_folder_of(path, self._syncs_at_once)
            os.link(os.path.realpath(file), self.where(path))
        except OSError:  # as across file systems
            return False
        if self._syncs_at_once:
            self._sync_each([os.path.dirname(path)])
        return True

    def _make_folder_of(self, path: str, syncs: bool) -> None:
        if os.path.isdir(folder := os.path.dirname(self.where(path))):
            return
        # A later write that finds a top folder takes it for durable. The others belong to one episode.
        _make_folder(folder if syncs else self.where(os.path.dirname(path).partition("/")[0]))
        os.makedirs(folder, exist_ok=True)

    @contextmanager
    def _writing(self, path: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise self._error("write", path, error) from error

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


def _write(path: str, data: bytes) -> None:
    with open(path, "wb") as file:
        file.write(data)
        file.flush()
        if len(data) >= _EARLY_WRITE_BYTES and hasattr(os, "posix_fadvise"):
            with suppress(OSError):  # on Linux this starts the drive's work now, so that the sync waits less
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _make_folder(folder: str) -> None:
    if not os.path.isdir(folder):
        _make_folder(os.path.dirname(folder))
        os.makedirs(folder, exist_ok=True)
        sync_path(os.path.dirname(folder))


def sync_path(path: str) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        sync(descriptor)
    finally:
        os.close(descriptor)
