"""s3:// through s3fs.

Ranges are read through a presigned URL, which is signed once for many reads. A call through botocore holds the GIL for
milliseconds, while the decoding threads wait. Presigned URLs may be refused, by a bucket policy or because
`AWS_DEFAULT_REGION` is not the bucket's region. Then ordinary requests take over.
"""

import os
import threading
from typing import Any, NamedTuple

from cachetools import TTLCache

from epireel.schema.errors import import_extra
from epireel.schema.storage.base import Entry
from epireel.schema.storage.bucket import Bucket
from epireel.schema.storage.remote import CONNECT_TIMEOUT_S, FSSPEC_OPTIONS, READ_TIMEOUT_S, Failure

_CONNECTIONS = 48
_VALID_S = 600
_MAX_URLS = 1024
_MAX_FAILURES = 8
_SECRET_VARIABLES = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")


class S3Storage(Bucket):
    def connect(self) -> "_Client":
        settings = {
            "retries": {"total_max_attempts": 1},
            "max_pool_connections": _CONNECTIONS,
            "connect_timeout": CONNECT_TIMEOUT_S,
            "read_timeout": READ_TIMEOUT_S,
        }
        # With more concurrency, s3fs asks for an object's size before each whole read.
        files = import_extra("s3fs", "s3").S3FileSystem(**FSSPEC_OPTIONS, config_kwargs=settings, max_concurrency=1)
        files.retries = 1  # RemoteStorage does the retries
        return _Client(files, _PresignedReads(files))

    def secrets(self) -> list[str | None]:
        return [os.environ.get(name) for name in _SECRET_VARIABLES]

    def call(self, method: str, *arguments: Any, **options: Any) -> Any:
        return getattr(self.client.files, method)(*arguments, **options)

    def get(self, path: str, start: int = 0, stop: int | None = None) -> bytes:
        if stop is not None and start < stop and (data := self.client.presigned.get(self.where(path), start, stop)):
            return bytes(data)
        return super().get(path, start, stop)

    def classify(self, error: Exception) -> Failure:
        errors = import_extra("botocore.exceptions", "s3")
        permanent = (
            errors.NoCredentialsError,
            errors.PartialCredentialsError,
            errors.ProfileNotFound,
            errors.ParamValidationError,
        )
        if isinstance(error, (PermissionError, *permanent)):
            return Failure(is_transient=False)
        # s3fs raises a built-in exception, whose cause has the reply.
        cause = error if isinstance(error, errors.ClientError) else error.__cause__
        reply = cause.response.get("ResponseMetadata", {}) if isinstance(cause, errors.ClientError) else {}
        if not (status := reply.get("HTTPStatusCode")):
            return super().classify(error)
        if isinstance(error, TimeoutError):  # S3 answers 400 to an upload that stalled
            return Failure(is_transient=True, status=status)
        return Failure.of_reply(status, reply.get("HTTPHeaders", {}))

    def list_page(self, bucket: str, prefix: str, token: str | None) -> tuple[list[Entry], str | None]:
        position = {"ContinuationToken": token} if token else {}
        page = self.call("call_s3", "list_objects_v2", Bucket=bucket, Prefix=prefix, Delimiter="/", **position)
        entries = [Entry(item["Prefix"], True) for item in page.get("CommonPrefixes", [])]
        entries += [
            Entry(item["Key"], False, item["Size"], item["LastModified"].timestamp(), item.get("ETag", ""))
            for item in page.get("Contents", [])
        ]
        return entries, page["NextContinuationToken"] if page.get("IsTruncated") else None


class _Client(NamedTuple):
    files: Any
    presigned: "_PresignedReads"


class _PresignedReads:
    """Only a shortcut: after any failure `get` gives None, and s3fs repeats the read."""

    def __init__(self, files: Any) -> None:
        self._files = files
        self._presigned: TTLCache[str, str] = TTLCache(_MAX_URLS, _VALID_S / 2)
        self._mutex = threading.Lock()
        self._session: Any = None
        self._request = import_extra("botocore.awsrequest", "s3").AWSPreparedRequest
        self._failures, self._has_worked = 0, False

    def get(self, url: str, start: int, stop: int) -> bytes | None:
        if self._failures >= _MAX_FAILURES and not self._has_worked:
            return None
        try:
            data = self._read(self._presign(url), start, stop)
        except Exception:
            data = None
        if data is None:
            self._failures += 1
            with self._mutex:
                self._presigned.pop(url, None)  # its credentials may have expired
        else:
            self._has_worked = True
        return data

    def _presign(self, url: str) -> str:
        with self._mutex:
            if self._session is None:
                self._connect()
            presigned = self._presigned.get(url)
        if presigned is None:
            presigned = self._files.url(url, expires=_VALID_S)
            with self._mutex:
                self._presigned[url] = presigned
        return presigned

    def _connect(self) -> None:
        client = self._files.s3
        client.meta.events.register_first("choose-signer.s3.GetObject", _keep_version_4)
        self._session = import_extra("botocore.httpsession", "s3").URLLib3Session(
            verify=self._files.session.get_config_variable("ca_bundle") or os.environ.get("REQUESTS_CA_BUNDLE") or True,
            proxies=import_extra("botocore.utils", "s3").get_environ_proxies(client.meta.endpoint_url),
            timeout=(CONNECT_TIMEOUT_S, READ_TIMEOUT_S),
            max_pool_connections=_CONNECTIONS,
        )

    def _read(self, presigned: str, start: int, stop: int) -> bytes | None:
        headers = {"Range": f"bytes={start}-{stop - 1}"}
        response = self._session.send(self._request("GET", presigned, headers, None, stream_output=True))
        data: bytes = response.raw.read()
        is_whole = response.status_code == 206 and len(data) == int(response.headers["Content-Length"])
        return data if is_whole else None


def _keep_version_4(signature_version: object, **_: object) -> str | None:
    """By default, botocore presigns URLs with version 2, which newer buckets refuse."""
    return "s3v4-query" if signature_version in ("v4-query", "s3v4-query") else None
