"""The files and folders of recordings, on disk or on an object store, and the checks that every such file must pass."""

import errno
import io
import os
import posixpath
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from epireel.common.text import normal_name
from epireel.schema import limits
from epireel.schema.errors import EpireelError, MissingFileError, SourceError, UsageError
from epireel.schema.storage import Entry, Location, Storage, is_url, open_storage

LFS_POINTER = b"version https://git-lfs"

_LEAST_FETCH, _MOST_FETCH = 1 << 16, 32 << 20


@dataclass(frozen=True)
class SourcePath:
    """A file or folder under SRC, on disk, on an object store or on the Hub. `str()` gives its path or URL.

        info = (folder.path / "meta" / "info.json").read()

    It has `name`, `parent`, `/`, `listing()`, `read()`, `open()`, `in_any_case()` and `version`.
    Files to convert must come from a listing.
    """

    key: str
    """Absolute on disk; otherwise the key in `bucket`."""
    bucket: Storage | None = field(default=None, compare=False)
    listed: Entry | None = field(default=None, compare=False)

    def __str__(self) -> str:
        return self.bucket.where(self.key) if self.bucket else self.key

    def __truediv__(self, name: str) -> "SourcePath":
        return SourcePath(posixpath.join(self.key, name), self.bucket)

    @property
    def name(self) -> str:
        return normal_name(posixpath.basename(self.key))

    @property
    def name_without_revision(self) -> str:
        dataset = re.fullmatch(r"hf://datasets/[^/]+/([^/@]+)@(refs/(pr|convert)/)?[^/]*", str(self))
        return dataset[1] if dataset else self.name

    @property
    def parent(self) -> "SourcePath":
        return SourcePath(posixpath.dirname(self.key), self.bucket)

    def resolved(self) -> "SourcePath":
        return self if self.bucket else SourcePath(os.path.realpath(self.key))

    def listing(self) -> "Folder":
        """Empty where there is no such folder. Hidden names, such as `._*` and `.DS_Store`, are left out."""
        if self.bucket:
            entries = self.bucket.entries(self.key)
            found = [(SourcePath(entry.path, self.bucket, entry), entry.is_folder) for entry in entries]
        else:
            try:
                found = [(SourcePath(entry.path), _is_folder(entry)) for entry in os.scandir(self.key)]
            except (FileNotFoundError, NotADirectoryError):
                found = []
            except OSError as error:
                raise SourceError(f"Cannot list {self}: {error.strerror}") from error
        folder = Folder(self, {}, {})
        for location, is_folder in sorted(found, key=lambda pair: pair[0].key):
            if not (name := location.name).startswith("."):
                first = (folder.folders if is_folder else folder.files).setdefault(name, location)
                if first is not location:
                    raise SourceError(
                        f"{self} holds two names that differ only in how their accents are encoded: {name}"
                    )
        return folder

    def read(self) -> bytes | None:
        """The whole file, or None if there is none."""
        try:
            return self.bucket.get(self.key) if self.bucket else Path(self.key).read_bytes()
        except (FileNotFoundError, NotADirectoryError, MissingFileError):
            return None
        except OSError as error:
            raise SourceError(f"Cannot read {self}: {error.strerror}") from error

    def in_any_case(self) -> "SourcePath":
        """This file, or where there is none, the one beside it whose name differs only in letter case."""
        try:
            files = self.parent.listing().files
        except EpireelError:  # we may have no access to a folder above SRC
            return self
        similar = (file for name, file in files.items() if name.lower() == self.name.lower())
        return files.get(self.name) or next(similar, self)

    def open(self) -> Any:
        """A binary file that can seek, and fetches only what is read of it."""
        return RemoteFile(self.bucket, self.key, self.status().size) if self.bucket else open(self.key, "rb")

    @property
    def version(self) -> tuple[str, int, str]:
        """Changes when the file does."""
        status = self.status()
        return str(self), status.size, status.version

    def status(self) -> Entry:
        if self.listed:
            return self.listed
        if self.bucket:
            for entry in self.bucket.entries(self.parent.key):
                if entry.path == self.key:
                    return entry
            raise SourceError(f"{self} is missing.")
        try:
            status = os.stat(self.key)
        except OSError as error:
            raise SourceError(f"Cannot read {self}: {error.strerror}") from error
        # Unlike mtime, ctime cannot be set back by a tool that rewrites the file.
        return Entry(self.key, False, status.st_size, status.st_mtime, f"{status.st_mtime_ns}/{status.st_ctime_ns}")


@dataclass
class Folder:
    """A listing: the folder's `path`, and its `folders` and `files` by name.

        videos = [file for name, file in folder.files.items() if name.endswith(".mp4")]

    `partial` is true where SRC named one file, and only that file is listed.
    """

    path: SourcePath
    folders: dict[str, SourcePath]
    files: dict[str, SourcePath]
    partial: bool = False


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError as error:
        if error.errno != errno.ELOOP:
            raise
        return False  # a link to itself


def locate(source: Location) -> Folder:
    """List a SRC. Links to folders are followed. A file keeps its link's name, which Hugging Face's cache needs."""
    text = os.fspath(source)
    if is_url(text):
        scheme, _, rest = text.partition("://")
        if scheme.lower() in ("http", "https"):
            raise UsageError(
                f"{open_storage(text).name} cannot be listed. Give recordings as s3://, gs:// or hf:// URLs."
            )
        bucket, _, key = rest.partition("/")
        location = SourcePath(key.strip("/"), storage := open_storage(f"{scheme}://{bucket}"))
        folder = location.listing()
        if folder.files or folder.folders:
            return folder
        file = location.parent.listing().files.get(location.name)
        if file is None and storage.entries(location.key):  # it holds only hidden files
            return folder
    else:
        text = os.path.expanduser(text)
        if os.path.isdir(text):
            return SourcePath(os.path.realpath(text)).listing()
        location = SourcePath(os.path.realpath(os.path.dirname(text) or ".")) / os.path.basename(text)
        file = location if os.path.isfile(text) else None
    if file is None:
        raise UsageError(f"{location} does not exist.")
    return Folder(file.parent, {}, {file.name: file}, partial=True)


class RemoteFile(io.RawIOBase):
    """A file on an object store, read by ranges."""

    def __init__(self, bucket: Storage, key: str, size: int) -> None:
        self._bucket, self._key, self._size = bucket, key, size
        self._position, self._start, self._buffer = 0, 0, memoryview(b"")
        self.wanted_until = 0
        """A caller that knows how far it will read sets this offset, so that fewer requests are made."""

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        out, done = memoryview(buffer).cast("B"), 0
        while done < len(out) and self._position < self._size:
            if not 0 <= self._position - self._start < len(self._buffer):
                length = max(len(out) - done, self.wanted_until - self._position, _LEAST_FETCH)
                stop = min(self._position + min(length, _MOST_FETCH), self._size)
                self._start, self._buffer = (
                    self._position,
                    memoryview(self._bucket.get(self._key, self._position, stop)),
                )
                if len(self._buffer) != stop - self._start:
                    raise SourceError(f"{self._bucket.where(self._key)} changed while it was read. Try again.")
            piece = self._buffer[self._position - self._start :][: len(out) - done]
            out[done : done + len(piece)] = piece
            done, self._position = done + len(piece), self._position + len(piece)
        return done


def require_content(head: bytes, where: object) -> None:
    if not head:
        raise SourceError(f"{where} is empty. Copy it again.")
    if head.startswith(LFS_POINTER):
        raise SourceError(f"{where} is a Git LFS pointer, not the data. Run `git lfs pull`.")


def require_file(path: Path | SourcePath) -> None:
    """Raise SourceError for a file that is missing, empty or a Git LFS pointer.

    require_file(paths["episode.hdf5"])
    """
    file = as_source_path(path)
    if not file.bucket and not Path(file.key).is_file():
        raise SourceError(f"{path} is missing, or not a regular file.")
    with file.open() as opened:
        require_content(opened.read(len(LFS_POINTER)), path)


def as_source_path(path: Path | SourcePath) -> SourcePath:
    return path if isinstance(path, SourcePath) else SourcePath(str(path))


def require_rows(count: int, where: object) -> None:
    if count == 0:
        raise SourceError(f"{where} holds no frames.")
    if count > limits.ROWS:
        raise SourceError(f"{where} has {count:,} rows, over the limit of {limits.ROWS:,}.")


def require_picture_size(height: int, width: int, where: object) -> None:
    if not 0 < min(height, width) <= max(height, width) <= limits.PICTURE_SIDE:
        raise SourceError(f"{where} has {height}x{width} pictures. The limit is {limits.PICTURE_SIDE} pixels a side.")
