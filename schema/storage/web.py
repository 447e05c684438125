"""A folder behind http:// or https://."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NoReturn
from urllib.parse import quote, unquote, urlsplit

import fsspec.asyn
from yarl import URL

from epireel.schema.errors import StoreError, UsageError
from epireel.schema.storage.base import Entry, Storage
from epireel.schema.storage.remote import FSSPEC_OPTIONS, SESSION_OPTIONS, RemoteStorage

# MERGED from read_only.py: What a web folder and the Hub share: files come by plain HTTP, and nothing can be written.


class ReadOnly(Storage):
    what: str

    def require_writable(self) -> NoReturn:
        raise UsageError(f"{self.name} is {self.what}. Write to a folder, s3:// or gs://.")

    def create(self, path: str, data: bytes, replace: bool = False) -> None:
        self.require_writable()

    def delete(self, path: str) -> None:
        self.require_writable()

    def lock(self, on_wait: Callable[[], None]) -> AbstractContextManager[Callable[[], None]]:
        self.require_writable()


def range_headers(start: int, stop: int | None) -> dict[str, str]:
    """A range of a compressed reply would be one of other bytes."""
    wanted = {"Range": f"bytes={start}-{'' if stop is None else stop - 1}"} if start or stop is not None else {}
    return {"Accept-Encoding": "identity", **wanted}


def asked_part(status: int, body: bytes, start: int, stop: int | None) -> bytes:
    """A simple server ignores the range, and sends the whole file."""
    return body if status == 206 else body[start:stop]


# MERGED from web.py: A folder behind http:// or https://.


class WebStorage(ReadOnly, RemoteStorage):
    what = "a web folder, which is read-only"

    def __init__(self, url: str) -> None:
        self._parts = parts = urlsplit(url)
        self._root = f"{parts.scheme}://{parts.netloc}/{parts.path.lstrip('/')}".rstrip("/")
        super().__init__(self._root.replace(parts.netloc, parts.netloc.rpartition("@")[2], 1))

    def connect(self) -> Any:
        return fsspec.filesystem("http", **FSSPEC_OPTIONS, client_kwargs=dict(SESSION_OPTIONS))

    def secrets(self) -> list[str | None]:
        return [self._parts.query, self._parts.password, unquote(self._parts.password or "")]

    def read_once(self, path: str, start: int, stop: int | None) -> bytes:
        files, query = self.client, self._parts.query and f"?{self._parts.query}"
        url = URL(f"{URL(f'{self._root}/{quote(path)}')}{query}", encoded=True)

        # Not fsspec's `cat_file`, which does not tell whether the range was honoured.
        async def read() -> bytes:
            async with (await files.set_session()).get(url, headers=range_headers(start, stop)) as response:
                body = await response.read()
                if response.status == 404:
                    raise FileNotFoundError
                response.raise_for_status()
                return asked_part(response.status, body, start, stop)

        return bytes(fsspec.asyn.sync(files.loop, read))

    def entries(self, folder: str = "") -> list[Entry]:
        raise StoreError(f"{self.name} is a web folder, which cannot be listed")
