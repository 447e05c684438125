"""What object stores share: conditional writes, deletion, and the lease."""

import secrets
import threading
import time
from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from epireel.schema import layout
from epireel.schema.errors import FileTakenError, MissingFileError, StoreError, UsageError
from epireel.schema.storage.base import Storage
from epireel.schema.storage.remote import RemoteStorage

# MERGED from lease.py: The writer's lock on an object store, built on exclusive creates alone. The lease is the
# highest-numbered object in its folder. Its holder renews it by creating the next number. So does a waiter that has
# watched one number stand still for the whole term, and only one of the two can succeed.


TERM_S = 30.0

_Held = tuple[int, bytes]


@contextmanager
def hold_lease(storage: Storage, on_wait: Callable[[], None]) -> Iterator[Callable[[], None]]:
    lease = _Lease(storage)
    done = threading.Event()

    def keep_renewing() -> None:
        while not done.wait(TERM_S / 6):
            with suppress(StoreError):  # check() reports it before the next commit
                lease.renew()

    renewer = threading.Thread(target=keep_renewing, daemon=True)
    try:
        lease.acquire(on_wait)
        renewer.start()
        lease.require_exclusive_creates()
        yield lease.check
    finally:
        done.set()
        if renewer.is_alive():
            renewer.join()
        with suppress(StoreError):  # an unreleased lease runs out by itself
            lease.release()


class _Lease:
    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._held: _Held | None = None
        self._renewed = 0.0
        self._in_doubt: tuple[_Held, float] | None = None
        """A number and token that we began to create, and when, without hearing how it went."""
        self._guard = threading.RLock()

    def acquire(self, on_wait: Callable[[], None]) -> None:
        watched, since, waited = None, 0.0, False
        while True:
            current = self._current()
            if current != watched:
                watched, since = current, time.monotonic()
            if (current is None or time.monotonic() - since > TERM_S) and self._succeed(current):
                return
            if not waited:
                on_wait()
                waited = True
            time.sleep(TERM_S / 60 * secrets.SystemRandom().uniform(0.5, 1))

    def require_exclusive_creates(self) -> None:
        with self._guard, suppress(FileTakenError):
            assert self._held is not None
            self._storage.create(_path(self._held[0]), b"probe")
            self._held = (self._held[0], b"probe")
            raise StoreError(
                f"The server of {self._storage.name} does not enforce conditional puts, so two writers could damage "
                "the store. Upgrade it, or convert to a folder and copy that."
            )

    def renew(self) -> None:
        with self._guard:
            if self._held is None or not self._succeed(self._held):
                self._held = None
                raise StoreError(f"Another writer took over {self._storage.name}. Run the same command again.")

    def check(self) -> None:
        with self._guard:
            for _ in range(2):  # a renewal that sat out a fault is old as it ends
                # The wall clock, unlike the monotonic one, counts the time that a laptop slept.
                if self._held is None or abs(time.time() - self._renewed) > TERM_S / 3:
                    self.renew()

    def release(self) -> None:
        for number, token in filter(None, (self._held, self._in_doubt and self._in_doubt[0])):
            if self._token(number) == token:
                self._storage.delete(_path(number))

    def _numbers(self) -> list[int]:
        names = (path.rpartition("/")[2] for path in self._storage.names(layout.LEASES))
        return sorted(int(name) for name in names if name.isdigit())

    def _token(self, number: int) -> bytes | None:
        try:
            return self._storage.get(_path(number))
        except MissingFileError:
            return None

    def _current(self) -> _Held | None:
        while numbers := self._numbers():
            if (token := self._token(numbers[-1])) is not None:
                return numbers[-1], token
        return None

    def _succeed(self, previous: _Held | None) -> bool:
        # After a fault the same token is sent again, so that a create that did arrive is known as ours.
        fresh = (previous[0] + 1 if previous else 0, secrets.token_hex(16).encode()), time.time()
        (number, token), began = self._in_doubt = self._in_doubt or fresh
        try:
            self._storage.create(_path(number), token)
        except FileTakenError:
            self._in_doubt = None
            return False
        # The number may have been free only because others came, went past it and tidied up.
        numbers = self._numbers()
        if numbers[-1:] != [number] or (previous and self._token(previous[0]) != previous[1]):
            self._storage.delete(_path(number))
            self._in_doubt = None
            return False
        self._held, self._renewed, self._in_doubt = (number, token), began, None
        for older in numbers[:-1]:
            self._storage.delete(_path(older))
        return True


def _path(number: int) -> str:
    return f"{layout.LEASES}/{number}"


# MERGED from bucket.py: What object stores share: conditional writes, deletion, and the lease.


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
