"""The interface to the files of a store."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TypeVar

from epireel.common import machine

A = TypeVar("A")
B = TypeVar("B")


@dataclass(frozen=True)
class Entry:
    """A file or a folder in a listing. `modified` is in Unix seconds, and `version` is a server's ETag or hash."""

    path: str
    is_folder: bool
    size: int = 0
    modified: float = 0.0
    version: str = ""


@dataclass(frozen=True)
class Revision:
    """A folder as it is at one tag or branch."""

    name: str
    commit: str
    location: str


class Storage(ABC):
    """Paths are relative, with `/`. Failures are StoreErrors that name the file. Instances can be pickled."""

    name: str
    """The location, safe to print: it never contains credentials."""
    remote: bool
    can_list = True

    @abstractmethod
    def get(self, path: str, start: int = 0, stop: int | None = None) -> bytes:
        """The file or a range of it, shorter if the file ends first. Raises MissingFileError."""

    @abstractmethod
    def create(self, path: str, data: bytes, replace: bool = False) -> None:
        """Make a file appear whole and durably, or not at all. Raises FileTakenError."""

    @abstractmethod
    def entries(self, folder: str = "") -> list[Entry]:
        """The direct children of a folder. Empty if it does not exist."""

    @abstractmethod
    def delete(self, path: str) -> None:
        """Remove a file, or a folder with everything in it. It need not exist."""

    @abstractmethod
    def lock(self, on_wait: Callable[[], None]) -> AbstractContextManager[Callable[[], None]]:
        """Be the only writer. The context gives a check that raises once the lock has been lost."""

    def create_all(self, files: Mapping[str, bytes], check: Callable[[], None], replace: bool = False) -> None:
        """`create` each, in any order and with fewer syncs. `check` is called before a file appears."""
        for path, data in files.items():
            check()
            self.create(path, data, replace=replace)

    def unsynced(self) -> "Storage":
        """The same files, but what this process or its workers create there is durable only after `sync`."""
        return self

    def sync(self, paths: Collection[str]) -> None:
        """Make these files durable, with their folders. If it fails they may be lost, whatever a second try says."""
        return

    def link(self, path: str, file: str) -> bool:
        """Like `create`, but share the bytes of a file on this machine. False if that cannot be done."""
        return False

    def require_writable(self) -> None:
        """Raise if this kind of storage is read-only. This sends no request."""
        return

    def revisions(self, names: Iterable[str]) -> list[Revision]:
        """Those of these tags and branches that exist. Only the Hub has any, and only for a URL that names none."""
        return []

    def names(self, folder: str) -> list[str]:
        return [entry.path for entry in self.entries(folder)]

    def map(self, read: Callable[[A], B], items: Iterable[A]) -> Iterator[B]:
        """Many small reads, which overlap if the storage is remote."""
        return machine.fetching.map(read, items) if self.remote else map(read, items)

    def where(self, path: str) -> str:
        return f"{self.name}/{path}"
