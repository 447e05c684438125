"""s3:// through s3fs."""

import os
import threading
from functools import partial
from typing import Any, NamedTuple

from cachetools import TTLCache

from epireel.schema.errors import MissingFileError, import_extra
from epireel.schema.storage.base import Entry
from epireel.schema.storage.bucket import Bucket
from epireel.schema.storage.remote import CONNECT_TIMEOUT_S, FSSPEC_OPTIONS, READ_TIMEOUT_S

# MERGED from signed_reads.py: Ranges of S3 objects, read through an address that is signed once for many of them. A
# whole call through botocore holds the interpreter's lock for milliseconds, while the decoding threads wait.


CONNECTIONS = 48
_VALID_S = 600
_MOST_ADDRESSES = 1024
_MOST_FAILURES = 8


class SignedReads:
    """Only ever a short cut: a policy may forbid such addresses, so s3fs deals with whatever fails here."""

    def __init__(self, files: Any) -> None:
        self._files = files
        self._addresses: TTLCache[str, str] = TTLCache(_MOST_ADDRESSES, _VALID_S / 2)
        self._guard = threading.Lock()
        self._session: Any = None
        self._request = import_extra("botocore.awsrequest", "s3").AWSPreparedRequest
        self._failures, self._has_worked = 0, False

    def get(self, url: str, start: int, stop: int) -> bytes | None:
        if self._failures >= _MOST_FAILURES and not self._has_worked:
            return None
        try:
            data = self._read(self._address(url), start, stop)
        except Exception:
            data = None
        if data is None:
            self._failures += 1
            with self._guard:
                self._addresses.pop(url, None)  # its credentials may have run out
        else:
            self._has_worked = True
        return data

    def _address(self, url: str) -> str:
        with self._guard:
            if self._session is None:
                self._connect()
            address = self._addresses.get(url)
        if address is None:
            address = self._files.url(url, expires=_VALID_S)
            with self._guard:
                self._addresses[url] = address
        return address

    def _connect(self) -> None:
        client = self._files.s3
        client.meta.events.register_first("choose-signer.s3.GetObject", _keep_version_4)
        self._session = import_extra("botocore.httpsession", "s3").URLLib3Session(
            verify=self._files.session.get_config_variable("ca_bundle") or os.environ.get("REQUESTS_CA_BUNDLE") or True,
            proxies=import_extra("botocore.utils", "s3").get_environ_proxies(client.meta.endpoint_url),
            timeout=(CONNECT_TIMEOUT_S, READ_TIMEOUT_S),
            max_pool_connections=CONNECTIONS,
        )

    def _read(self, address: str, start: int, stop: int) -> bytes | None:
        headers = {"Range": f"bytes={start}-{stop - 1}"}
        response = self._session.send(self._request("GET", address, headers, None, stream_output=True))
        data: bytes = response.raw.read()
        is_whole = response.status_code == 206 and len(data) == int(response.headers["Content-Length"])
        return data if is_whole else None


def _keep_version_4(signature_version: object, **_: object) -> str | None:
    """Left alone, botocore signs addresses with version 2, which newer buckets refuse."""
    return "s3v4-query" if signature_version in ("v4-query", "s3v4-query") else None


# MERGED from s3.py: s3:// through s3fs.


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
