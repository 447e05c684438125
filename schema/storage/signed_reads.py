"""Ranges of S3 objects, read through an address that is signed once for many of them.

A whole call through botocore holds the interpreter's lock for milliseconds, while the decoding threads wait.
"""

import os
import threading
from typing import Any

from cachetools import TTLCache

from epireel.schema.errors import import_extra
from epireel.schema.storage.retries import CONNECT_TIMEOUT_S, READ_TIMEOUT_S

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
