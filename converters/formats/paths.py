"""A file or folder of a recording, on disk or on an object store."""

import os
import posixpath
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from ...common.text import normal_name
from ...schema.errors import MissingFileError, SourceError, UsageError
from ...schema.storage import Entry, Location, Storage, is_url, open_storage

_DOWNLOAD_PIECE = 32 << 20


@dataclass(frozen=True)
class SourcePath:
    path: str
    """Absolute on disk; otherwise the key in `bucket`."""
    bucket: Storage | None = field(default=None, compare=False)
    listed: Entry | None = field(default=None, compare=False)

    def __str__(self) -> str:
        return self.bucket.where(self.path) if self.bucket else self.path

    def __truediv__(self, name: str) -> "SourcePath":
        return SourcePath(posixpath.join(self.path, name), self.bucket)

    @property
    def name(self) -> str:
        return normal_name(posixpath.basename(self.path))

    @property
    def parent(self) -> "SourcePath":
        return SourcePath(posixpath.dirname(self.path), self.bucket)

    def resolved(self) -> "SourcePath":
        return self if self.bucket else SourcePath(os.path.realpath(self.path))

    def listing(self) -> "Folder":
        """Empty where there is no such folder. Hidden names, such as `._*` and `.DS_Store`, are left out."""
        if self.bucket:
            entries = self.bucket.entries(self.path)
            found = [(SourcePath(entry.path, self.bucket, entry), entry.is_folder) for entry in entries]
        else:
            try:
                found = [(SourcePath(entry.path), entry.is_dir()) for entry in os.scandir(self.path)]
            except (FileNotFoundError, NotADirectoryError):
                found = []
            except OSError as error:
                raise SourceError(f"Cannot list {self}: {error.strerror}") from error
        folder = Folder(self, {}, {})
        for place, is_folder in sorted(found, key=lambda pair: pair[0].path):
            if not (name := place.name).startswith("."):
                twin = (folder.folders if is_folder else folder.files).setdefault(name, place)
                if twin is not place:
                    raise SourceError(f"{self} holds two names that differ only in their accents' encoding: {name}")
        return folder

    def read(self) -> bytes | None:
        """The whole file, or None if there is none."""
        try:
            return self.bucket.get(self.path) if self.bucket else Path(self.path).read_bytes()
        except (FileNotFoundError, NotADirectoryError, MissingFileError):
            return None
        except OSError as error:
            raise SourceError(f"Cannot read {self}: {error.strerror}") from error

    def status(self) -> Entry:
        if self.listed:
            return self.listed
        try:
            status = os.stat(self.path)
        except OSError as error:
            raise SourceError(f"Cannot read {self}: {error.strerror}") from error
        # Unlike mtime, ctime cannot be set back by a tool that rewrites the file.
        return Entry(self.path, False, status.st_size, status.st_mtime, f"{status.st_mtime_ns}/{status.st_ctime_ns}")


@dataclass
class Folder:
    place: SourcePath
    folders: dict[str, SourcePath]
    files: dict[str, SourcePath]
    partial: bool = False
    """SRC named one file, and that alone is listed."""


def locate(source: Location) -> Folder:
    """What a SRC holds. Links to folders are followed; a file keeps its link's name, as Hugging Face's cache needs."""
    text = os.fspath(source)
    if is_url(text):
        scheme, _, rest = text.partition("://")
        if scheme.lower() in ("http", "https"):
            raise UsageError(f"{open_storage(text).name} cannot be listed. Give recordings as s3:// or gs:// URLs.")
        bucket, _, key = rest.partition("/")
        place = SourcePath(key.strip("/"), open_storage(f"{scheme}://{bucket}"))
        folder = place.listing()
        if folder.files or folder.folders:
            return folder
        file = place.parent.listing().files.get(place.name)
    else:
        text = os.path.expanduser(text)
        if os.path.isdir(text):
            return SourcePath(os.path.realpath(text)).listing()
        place = SourcePath(os.path.realpath(os.path.dirname(text) or ".")) / os.path.basename(text)
        file = place if os.path.isfile(text) else None
    if file is None:
        raise UsageError(f"{place} does not exist.")
    return Folder(file.parent, {}, {file.name: file}, partial=True)


@contextmanager
def on_disk(files: dict[str, SourcePath]) -> Iterator[dict[str, Path]]:
    """Paths for the files. Remote ones are fetched, and dropped afterwards."""
    if not any(place.bucket for place in files.values()):
        yield {name: Path(place.path) for name, place in files.items()}
        return
    with tempfile.TemporaryDirectory(prefix="epireel-") as scratch:
        paths = {name: Path(scratch, f"{number}{Path(name).suffix}") for number, name in enumerate(files)}
        for name, place in files.items():
            assert place.bucket is not None
            with paths[name].open("wb") as file:
                for start in range(0, place.status().size, _DOWNLOAD_PIECE):
                    file.write(place.bucket.get(place.path, start, start + _DOWNLOAD_PIECE))
        try:
            yield paths
        except SourceError as error:
            message = error.args[0]
            for name, path in paths.items():
                message = message.replace(str(path), str(files[name]))
            raise SourceError(message) from None
