"""A folder behind http:// or https://."""

from typing import Any
from urllib.parse import quote, unquote, urlsplit

import fsspec.asyn
from yarl import URL

from epireel.schema.errors import StoreError
from epireel.schema.storage.base import Entry
from epireel.schema.storage.http_session import SESSION_OPTIONS
from epireel.schema.storage.read_only import ReadOnly, asked_part, range_headers
from epireel.schema.storage.remote import FSSPEC_OPTIONS, RemoteStorage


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
