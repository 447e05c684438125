"""What all storage behind a server shares: ranges, retries, and a client for each process."""

import os
from abc import abstractmethod
from collections.abc import Callable
from typing import Any, TypeVar

import fsspec.asyn

from epireel.schema.storage.base import Storage
from epireel.schema.storage.retries import Retries, status_of

T = TypeVar("T")

FSSPEC_OPTIONS = {"use_listings_cache": False, "skip_instance_cache": True}

# fsspec 2025.3.0, which openpi pins, leaves a forked child waiting for its parent's I/O thread.
os.register_at_fork(after_in_child=fsspec.asyn.reset_lock)


class RemoteStorage(Storage):
    """The clients are fsspec's, which unlike obstore's work in a forked DataLoader worker."""

    remote = True

    def __init__(self, name: str) -> None:
        self.name = name
        self._retries = Retries()
        self._clients: dict[int, Any] = {}

    @abstractmethod
    def connect(self) -> Any: ...

    @abstractmethod
    def read_once(self, path: str, start: int, stop: int | None) -> bytes:
        """One try. It may raise what its library does."""

    def secrets(self) -> list[str | None]:
        """What no message may show."""
        return []

    @property
    def client(self) -> Any:
        # Connections do not survive a fork. The parent's client is kept, since its finalizer would close them.
        return self._clients.get(os.getpid()) or self._clients.setdefault(os.getpid(), self.connect())

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_clients": {}}

    def get(self, path: str, start: int = 0, stop: int | None = None) -> bytes:
        def read() -> bytes:
            try:
                return self.read_once(path, start, stop)
            except Exception as error:
                if status_of(error) == 416 or "not satisfiable" in str(error).lower():
                    return b""
                raise

        return b"" if stop is not None and stop <= start else self.retried("read", path, read)

    def retried(
        self, action: str, path: str, request: Callable[[], T], before_another: Callable[[], None] | None = None
    ) -> T:
        return self._retries.call(action, self.where(path), request, self.secrets, before_another)
