"""s3://, gs:// and read-only http(s):// through fsspec, which unlike obstore works in a forked DataLoader worker."""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from datetime import datetime
from typing import Any, TypeVar
from urllib.parse import quote, unquote, urlsplit

import fsspec
import fsspec.asyn

from ..errors import FileTakenError, MissingFileError, StoreError, UsageError, import_extra
from .base import Entry, Storage
from .lease import hold_lease
from .retries import retried, status_of

T = TypeVar("T")

_TIMEOUT_S = 60
_SECRET_VARIABLES = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")

# fsspec 2025.3.0, which openpi pins, leaves a forked child waiting for its parent's I/O thread.
os.register_at_fork(after_in_child=fsspec.asyn.reset_lock)


class RemoteStorage(Storage):
    remote = True

    def __init__(self, url: str) -> None:
        scheme, _, rest = url.partition("://")
        self._scheme = scheme.lower()
        self._is_web = self._scheme in ("http", "https")
        if not self._is_web and self._scheme not in ("s3", "gs"):
            raise UsageError(f"{scheme}:// is not supported. Use a folder, s3://, gs://, hf://, http:// or https://.")
        self._query = ""
        self._secrets: list[str] = []
        self._clients: dict[int, Any] = {}
        host, slash, key = rest.partition("/")
        if self._is_web:
            parts = urlsplit(url)
            host, key, self._query = parts.netloc, parts.path.lstrip("/"), parts.query and f"?{parts.query}"
            self._secrets = [parts.query, parts.password or "", unquote(parts.password or "")]
        elif "@" in rest.partition("/")[0] or ":" in host:
            raise UsageError(f"Credentials do not go in a {scheme}:// URL. Set them in the environment.")
        self._root = f"{self._scheme}://{host}{slash}{key}".rstrip("/")
        self.name = f"{self._scheme}://{host.rpartition('@')[2]}{slash}{key}".rstrip("/")

    @property
    def _files(self) -> Any:
        # One client for each process, since its connections do not survive a fork.
        return self._clients.get(os.getpid()) or self._clients.setdefault(os.getpid(), self._connect())

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_clients": {}}

    def _connect(self) -> Any:
        options = {"use_listings_cache": False, "skip_instance_cache": True}
        if self._is_web:
            import aiohttp

            timeout = aiohttp.ClientTimeout(sock_connect=_TIMEOUT_S, sock_read=_TIMEOUT_S)
            return fsspec.filesystem("http", **options, client_kwargs={"timeout": timeout})
        if self._scheme == "gs":
            import_extra("gcsfs", "gcs")
            token = "anon" if os.environ.get("STORAGE_EMULATOR_HOST") else None
            return fsspec.filesystem("gs", **options, token=token)
        import_extra("s3fs", "s3")
        settings = {"retries": {"total_max_attempts": 1}, "max_pool_connections": 32, "read_timeout": _TIMEOUT_S}
        # With more concurrency, s3fs asks for an object's size before each whole read.
        files = fsspec.filesystem("s3", **options, config_kwargs=settings, max_concurrency=1)
        files.retries = 1  # _retried does it, the same way for every kind of storage
        return files

    def _url(self, path: str) -> str:
        return f"{self._root}/{quote(path)}{self._query}" if self._is_web else f"{self._root}/{path}".rstrip("/")

    def get(self, path: str, start: int = 0, stop: int | None = None) -> bytes:
        if stop is not None and stop <= start:
            return b""

        def read() -> bytes:
            try:
                first = start if start or stop is not None else None
                return bytes(self._files.cat_file(self._url(path), start=first, end=stop))
            except Exception as error:
                if status_of(error) == 416 or "not satisfiable" in str(error).lower():
                    return b""
                raise

        data = self._retried("read", path, read)
        # A simple web server ignores the range, and sends the whole file.
        return data[start:stop] if stop is not None and len(data) > stop - start else data

    def create(self, path: str, data: bytes, replace: bool = False) -> None:
        self._require_writable()
        mode = "overwrite" if replace else "create"
        try:
            self._retried("write", path, lambda: self._files.pipe_file(self._url(path), data, mode=mode))
        except FileTakenError:
            # A put whose answer was lost meets its own object when it is tried again.
            with suppress(MissingFileError):
                if self.get(path) == data:
                    return
            raise

    def entries(self, folder: str = "") -> list[Entry]:
        if self._is_web:
            raise StoreError(f"{self.name} is a web folder, which cannot be listed")
        try:
            listed = self._retried("list", folder, lambda: self._files.ls(self._url(folder), detail=True))
        except MissingFileError:
            return []
        inside = self._url(folder).partition("://")[2] + "/"
        return [
            Entry(f"{folder}/{name}".lstrip("/"), item["type"] == "directory", item["size"] or 0, *_age_and_tag(item))
            for item in listed
            if item["name"].startswith(inside) and (name := item["name"][len(inside) :].strip("/"))
        ]

    def delete(self, path: str) -> None:
        self._require_writable()
        for entry in self.entries(path):
            self.delete(entry.path) if entry.is_folder else self._delete_object(entry.path)
        self._delete_object(path)

    def _delete_object(self, path: str) -> None:
        with suppress(MissingFileError):
            self._retried("delete", path, lambda: self._files.rm_file(self._url(path)))

    def lock(self, on_wait: Callable[[], None]) -> AbstractContextManager[Callable[[], None]]:
        self._require_writable()
        return hold_lease(self, on_wait)

    def _require_writable(self) -> None:
        if self._is_web:
            raise UsageError(f"{self.name} is a web folder, which is read-only. Write to a folder, s3:// or gs://.")

    def _retried(self, action: str, path: str, call: Callable[[], T]) -> T:
        return retried(action, self.where(path), call, [*self._secrets, *map(os.environ.get, _SECRET_VARIABLES)])


def _age_and_tag(item: dict[str, Any]) -> tuple[float, str]:
    moment = item.get("LastModified") or item.get("mtime")
    return moment.timestamp() if isinstance(moment, datetime) else 0.0, str(item.get("ETag") or item.get("etag") or "")
