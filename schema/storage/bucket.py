"""What object stores share: listing, conditional writes, deletion, and the writer's lock.

The lock is a lease, built on exclusive creates alone. It is the highest-numbered object in its folder. Its holder
renews it every 5 s by creating the next number, and checks it before each commit and deletion. A waiter that sees no
new number for a whole term also creates the next. Only one of them can succeed, and their clocks need not agree.
"""

import dataclasses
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
from epireel.schema.storage.base import Entry, Storage
from epireel.schema.storage.remote import RemoteStorage

TERM_S = 30.0

_Claim = tuple[int, bytes]
"""The number of a lease object, and the random token in it."""


class Bucket(RemoteStorage):
    def __init__(self, url: str) -> None:
        scheme, _, rest = url.partition("://")
        if {"@", ":"} & set(rest.partition("/")[0]):
            raise UsageError(f"Do not put credentials in a {scheme}:// URL. Set them in the environment.")
        super().__init__(f"{scheme.lower()}://{rest}".rstrip("/"))
        self._check_lease: Callable[[], None] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_check_lease": None}

    @abstractmethod
    def call(self, method: str, *arguments: Any, **options: Any) -> Any:
        """One try of a method of the fsspec file system."""

    @abstractmethod
    def list_page(self, bucket: str, prefix: str, token: str | None) -> tuple[list[Entry], str | None]:
        """One try: entries whose paths are whole keys, and the token of the next page if there is one."""

    def read_once(self, path: str, start: int, stop: int | None) -> bytes:
        first = start if start or stop is not None else None
        data = bytes(self.call("cat_file", self.where(path).rstrip("/"), start=first, end=stop))
        # A server that ignores the range sends the whole file.
        return data[start:stop] if stop is not None and len(data) > stop - start else data

    def create(self, path: str, data: bytes, replace: bool = False) -> None:
        put = partial(self.call, "pipe_file", self.where(path), data, mode="overwrite" if replace else "create")
        try:
            self.with_retries("write", path, put, None if _is_lease(path) else self._require_lease)
        except StoreError as error:
            # If only the reply was lost, the retry finds our own object, or an upload that is already complete.
            with suppress(MissingFileError if isinstance(error, FileTakenError) else StoreError):
                if self.get(path) == data:
                    return
            raise

    def entries(self, folder: str = "") -> list[Entry]:
        # Not fsspec's `ls`, which looks further if a folder is empty: s3fs then lists the whole parent.
        bucket, _, prefix = (self.where(folder).rstrip("/") + "/").partition("://")[2].partition("/")
        found, token = [], None
        while True:
            try:
                page, token = self.with_retries("list", folder, partial(self.list_page, bucket, prefix, token))
            except MissingFileError:
                return []
            for entry in page:
                # A web console marks a folder with an empty object of the folder's own name.
                if name := entry.path[len(prefix) :].strip("/"):
                    found.append(dataclasses.replace(entry, path=f"{folder}/{name}".lstrip("/")))
            if not token:
                return sorted(found, key=lambda entry: entry.path)

    def delete(self, path: str) -> None:
        if _is_lease(path):
            self._delete_lease(path)
            return
        for entry in self.entries(path):
            if entry.is_folder:
                self.delete(entry.path)
            else:
                self._delete_object(entry.path, self._require_lease)
        self._delete_object(path, self._require_lease)

    @contextmanager
    def lock(self, on_wait: Callable[[], None]) -> Iterator[Callable[[], None]]:
        lease, done = _Lease(self), threading.Event()

        def keep_renewing() -> None:
            while not done.wait(TERM_S / 6):
                with suppress(StoreError):  # check() reports it before the next commit
                    lease.renew()

        renewer = threading.Thread(target=keep_renewing, daemon=True)
        try:
            lease.acquire(on_wait)
            renewer.start()
            lease.require_exclusive_creates()
            self._check_lease = lease.check
            try:
                yield lease.check
            finally:
                self._check_lease = None
        finally:
            done.set()
            if renewer.is_alive():
                renewer.join()
            with suppress(StoreError):  # a lease that is not released expires
                lease.release()

    def _delete_lease(self, path: str) -> None:
        def require_same_token() -> None:
            # If only the reply was lost, the number may be the next writer's by now.
            if self.get(path) != token:
                raise MissingFileError(f"{self.where(path)} is missing")

        with suppress(MissingFileError):
            token = self.get(path)
            self._delete_object(path, require_same_token)

    def _delete_object(self, path: str, before_retry: Callable[[], None]) -> None:
        with suppress(MissingFileError):
            self.with_retries("delete", path, partial(self.call, "rm_file", self.where(path)), before_retry)

    def _require_lease(self) -> None:
        """Retries can outlast the lease, and must not then undo the next writer's work."""
        if self._check_lease:
            self._check_lease()


class _Lease:
    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._held: _Claim | None = None
        self._renewed_at = 0.0
        self._unconfirmed: tuple[_Claim, float] | None = None
        """A claim that we sent without getting a reply, and when we sent it."""
        self._mutex = threading.RLock()

    def acquire(self, on_wait: Callable[[], None]) -> None:
        watched, since, waited = None, 0.0, False
        while True:
            current = self._current()
            if current != watched:
                watched, since = current, time.monotonic()
            if (current is None or time.monotonic() - since > TERM_S) and self._claim_next(current):
                return
            if not waited:
                on_wait()
                waited = True
            time.sleep(TERM_S / 60 * secrets.SystemRandom().uniform(0.5, 1))

    def require_exclusive_creates(self) -> None:
        with self._mutex, suppress(FileTakenError):
            assert self._held is not None
            self._storage.create(_lease_path(self._held[0]), b"probe")
            self._held = (self._held[0], b"probe")
            raise StoreError(
                f"The server of {self._storage.name} does not enforce conditional puts, so two writers could damage "
                "the store. Upgrade it, or convert to a folder and copy that."
            )

    def renew(self) -> None:
        with self._mutex:
            if self._held is None or not self._claim_next(self._held):
                self._held = None
                raise StoreError(f"Another writer took over {self._storage.name}. Run the same command again.")

    def check(self) -> None:
        with self._mutex:
            for _ in range(2):  # a renewal that needed many retries is already old when it ends
                # The wall clock, unlike the monotonic one, counts the time that a laptop slept.
                if self._held is None or abs(time.time() - self._renewed_at) > TERM_S / 3:
                    self.renew()

    def release(self) -> None:
        for number, token in filter(None, (self._held, self._unconfirmed and self._unconfirmed[0])):
            if self._token(number) == token:
                self._storage.delete(_lease_path(number))

    def _numbers(self) -> list[int]:
        names = (path.rpartition("/")[2] for path in self._storage.names(layout.LEASES))
        return sorted(int(name) for name in names if name.isdigit())

    def _token(self, number: int) -> bytes | None:
        try:
            return self._storage.get(_lease_path(number))
        except MissingFileError:
            return None

    def _current(self) -> _Claim | None:
        while numbers := self._numbers():
            if (token := self._token(numbers[-1])) is not None:
                return numbers[-1], token
        return None

    def _claim_next(self, previous: _Claim | None) -> bool:
        # After a failure we send the same token again, so that we recognise a create that did arrive.
        fresh = (previous[0] + 1 if previous else 0, secrets.token_hex(16).encode()), time.time()
        (number, token), began = self._unconfirmed = self._unconfirmed or fresh
        try:
            self._storage.create(_lease_path(number), token)
        except FileTakenError:
            self._unconfirmed = None
            return False
        # The number may have been free only because other writers went past it and deleted it.
        numbers = self._numbers()
        if numbers[-1:] != [number] or (previous and self._token(previous[0]) != previous[1]):
            self._storage.delete(_lease_path(number))
            self._unconfirmed = None
            return False
        self._held, self._renewed_at, self._unconfirmed = (number, token), began, None
        for older in numbers[:-1]:
            self._storage.delete(_lease_path(older))
        return True


def _lease_path(number: int) -> str:
    return f"{layout.LEASES}/{number}"


def _is_lease(path: str) -> bool:
    return path.startswith(f"{layout.LEASES}/")
