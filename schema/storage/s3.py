"""s3:// through s3fs."""

import os
from functools import partial
from typing import Any, NamedTuple

from epireel.schema.errors import MissingFileError, import_extra
from epireel.schema.storage.base import Entry
from epireel.schema.storage.bucket import Bucket
from epireel.schema.storage.remote import FSSPEC_OPTIONS
from epireel.schema.storage.retries import CONNECT_TIMEOUT_S, READ_TIMEOUT_S
from epireel.schema.storage.signed_reads import CONNECTIONS, SignedReads

_SECRET_VARIABLES = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")


class _Client(NamedTuple):
    files: Any
    signed: SignedReads


class S3Storage(Bucket):
    def connect(self) -> _Client:
        settings = {
            "retries": {"total_max_attempts": 1},
            "max_pool_connections": CONNECTIONS,
            "connect_timeout": CONNECT_TIMEOUT_S,
            "read_timeout": READ_TIMEOUT_S,
        }
        # With more concurrency, s3fs asks for an object's size before each whole read.
        files = import_extra("s3fs", "s3").S3FileSystem(**FSSPEC_OPTIONS, config_kwargs=settings, max_concurrency=1)
        files.retries = 1  # we do it, the same way for every kind of storage
        return _Client(files, SignedReads(files))

    def secrets(self) -> list[str | None]:
        return [os.environ.get(name) for name in _SECRET_VARIABLES]

    def call(self, method: str, path: str, *arguments: Any, **options: Any) -> Any:
        return getattr(self.client.files, method)(self.where(path).rstrip("/"), *arguments, **options)

    def get(self, path: str, start: int = 0, stop: int | None = None) -> bytes:
        if stop is not None and start < stop and (data := self.client.signed.get(self.where(path), start, stop)):
            return bytes(data)
        return super().get(path, start, stop)

    def entries(self, folder: str = "") -> list[Entry]:
        # Not s3fs's `ls`, which lists the whole parent of a folder that is empty.
        bucket, _, prefix = (self.where(folder).rstrip("/") + "/").removeprefix("s3://").partition("/")
        asked, found = {"Bucket": bucket, "Prefix": prefix, "Delimiter": "/"}, []

        def path_of(key: str) -> str:
            return f"{folder}/{key[len(prefix) :].strip('/')}".lstrip("/")

        while True:
            try:
                page = self.retried("list", folder, partial(self._list, asked))
            except MissingFileError:
                return []
            found += [Entry(path_of(item["Prefix"]), True) for item in page.get("CommonPrefixes", [])]
            found += [
                Entry(path_of(item["Key"]), False, item["Size"], item["LastModified"].timestamp(), item.get("ETag", ""))
                for item in page.get("Contents", [])
            ]
            if not page.get("IsTruncated"):
                # A console marks a folder with an empty object of the folder's own name.
                return sorted((entry for entry in found if entry.path != path_of(prefix)), key=lambda entry: entry.path)
            asked["ContinuationToken"] = page["NextContinuationToken"]

    def _list(self, asked: dict[str, str]) -> Any:
        return self.client.files.call_s3("list_objects_v2", **asked)
