"""gs:// through gcsfs.

This uses gcsfs's plain class. Its default class asks about each bucket over gRPC, which hangs in a forked DataLoader
worker. Zonal buckets need that class: set `GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT=true`, and start workers with `spawn`.

gcsfs retries a request for half a minute, and has no setting to turn that off. Those retries would not check the
lease, and its errors drop the status and the headers. So two hooks of the aiohttp session raise each failure in a
type that gcsfs does not catch.
"""

import os
from datetime import datetime
from typing import Any

import aiohttp

from epireel.schema.errors import import_extra
from epireel.schema.storage.base import Entry
from epireel.schema.storage.bucket import Bucket
from epireel.schema.storage.remote import FSSPEC_OPTIONS, Failure, session_options

_LEFT_TO_GCSFS = (404, 499)
"""A missing object, and the normal answer to a cancelled upload."""


class GcsStorage(Bucket):
    def connect(self) -> Any:
        gcsfs = import_extra("gcsfs", "gcs")
        kind = gcsfs.GCSFileSystem if "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT" in os.environ else gcsfs.core.GCSFileSystem
        hooks = aiohttp.TraceConfig()
        hooks.on_request_exception.append(_wrap_client_error)
        options = session_options() | {"raise_for_status": _check_reply, "trace_configs": [hooks]}
        return kind(
            **FSSPEC_OPTIONS,
            token="anon" if os.environ.get("STORAGE_EMULATOR_HOST") else None,
            session_kwargs=options,
            requests_timeout=options["timeout"],
        )

    def call(self, method: str, *arguments: Any, **options: Any) -> Any:
        self.client.credentials.maybe_refresh()  # within a request, gcsfs would retry this too
        try:
            return getattr(self.client, method)(*arguments, **options)
        except _WrappedError as wrapped:
            raise wrapped.error from None

    def classify(self, error: Exception) -> Failure:
        is_unauthorized = isinstance(error, aiohttp.ClientResponseError) and error.status == 401
        if is_unauthorized and self.client.credentials.credentials is not None:
            return Failure(is_transient=True)  # a token can expire on its way, and the next try has a new one
        return super().classify(error)

    def list_page(self, bucket: str, prefix: str, token: str | None) -> tuple[list[Entry], str | None]:
        page = self.call("call", "GET", "b/{}/o", bucket, prefix=prefix, delimiter="/", pageToken=token, json_out=True)
        entries = [Entry(name, True) for name in page.get("prefixes", [])]
        for item in page.get("items", []):
            modified = datetime.fromisoformat(item["updated"]).timestamp() if "updated" in item else 0.0
            entries.append(Entry(item["name"], False, int(item.get("size", 0)), modified, item.get("etag", "")))
        return entries, page.get("nextPageToken")


class _WrappedError(Exception):
    def __init__(self, error: aiohttp.ClientError) -> None:
        self.error = error


async def _check_reply(response: aiohttp.ClientResponse) -> None:
    body = await response.read()  # here, so that a reply that breaks off reaches the hook below
    if response.status >= 400 and response.status not in _LEFT_TO_GCSFS:
        message = " ".join(body.decode(errors="replace").split())
        raise aiohttp.ClientResponseError(
            response.request_info, response.history, status=response.status, message=message, headers=response.headers
        )


async def _wrap_client_error(session: object, context: object, event: aiohttp.TraceRequestExceptionParams) -> None:
    if isinstance(event.exception, aiohttp.ClientError):
        raise _WrappedError(event.exception)
