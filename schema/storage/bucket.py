"""What object stores share: conditional writes, deletion, and the lease."""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from epireel.schema import layout
from epireel.schema.errors import FileTakenError, MissingFileError, StoreError, UsageError
from epireel.schema.storage.lease import hold_lease
from epireel.schema.storage.remote import RemoteStorage


class Bucket(RemoteStorage):
    def __init__(self, url: str) -> None:
        scheme, _, rest = url.partition("://")
        if {"@", ":"} & set(rest.partition("/")[0]):
            raise UsageError(f"Credentials do not go in a {scheme}:// URL. Set them in the environment.")
        super().__init__(f"{scheme.lower()}://{rest}".rstrip("/"))
        self._check_lease: Callable[[], None] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_check_lease": None}

    @abstractmethod
    def call(self, method: str, path: str, *arguments: Any, **options: Any) -> Any:
        """One try of a method of the fsspec file system."""

    def read_once(self, path: str, start: int, stop: int | None) -> bytes:
        data = bytes(self.call("cat_file", path, start=start if start or stop is not None else None, end=stop))
        # A server that ignores the range sends the whole file.
        return data[start:stop] if stop is not None and len(data) > stop - start else data

    def create(self, path: str, data: bytes, replace: bool = False) -> None:
        put = partial(self.call, "pipe_file", path, data, mode="overwrite" if replace else "create")
        try:
            self.retried("write", path, put, None if _is_lease(path) else self._require_lease)
        except StoreError as error:
            # A put whose reply was lost meets its own object when it is tried again, or its upload is unknown by then.
            with suppress(MissingFileError if isinstance(error, FileTakenError) else StoreError):
                if self.get(path) == data:
                    return
            raise

    def delete(self, path: str) -> None:
        if _is_lease(path):
            self._delete_lease(path)
            return
        for entry in self.entries(path):
            self.delete(entry.path) if entry.is_folder else self._delete_object(entry.path, self._require_lease)
        self._delete_object(path, self._require_lease)

    def _delete_lease(self, path: str) -> None:
        def require_the_same() -> None:
            # If only the reply was lost, the number may be the next writer's by now.
            if self.get(path) != token:
                raise MissingFileError(f"{self.where(path)} is missing")

        with suppress(MissingFileError):
            token = self.get(path)
            self._delete_object(path, require_the_same)

    def _delete_object(self, path: str, before_another: Callable[[], None]) -> None:
        with suppress(MissingFileError):
            self.retried("delete", path, partial(self.call, "rm_file", path), before_another)

    def _require_lease(self) -> None:
        """The tries of a change can outlast the lease, and must not then undo the next writer's work."""
        if self._check_lease:
            self._check_lease()

    @contextmanager
    def lock(self, on_wait: Callable[[], None]) -> Iterator[Callable[[], None]]:
        with hold_lease(self, on_wait) as check:
            self._check_lease = check
            try:
                yield check
            finally:
                self._check_lease = None


def _is_lease(path: str) -> bool:
    return path.startswith(f"{layout.LEASES}/")
