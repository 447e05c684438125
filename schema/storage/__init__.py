"""Access to a store's files, in a folder or on a server. Every read and write of a store goes through a `Storage`."""

import os
import re

from epireel.schema.errors import UsageError
from epireel.schema.storage.base import Entry, Revision, Storage
from epireel.schema.storage.local import LocalStorage

__all__ = ["Entry", "Location", "Revision", "Storage", "is_url", "open_storage"]

Location = str | os.PathLike[str]


def open_storage(location: Location) -> Storage:
    """The storage for a folder or a URL. This sends no request.

    - `s3://bucket/prefix` uses the AWS variables and files: `AWS_ACCESS_KEY_ID`, `AWS_PROFILE`, `AWS_ENDPOINT_URL`, ...
    - `gs://bucket/prefix` uses Google's default credentials, or `STORAGE_EMULATOR_HOST`.
    - `hf://datasets/owner/name[@revision][/folder]` is read-only. It uses `HF_TOKEN` or the saved login, and
      `HF_ENDPOINT`.
    - `http://` and `https://` are read-only. If the server ignores `Range`, every read fetches a whole file.

    All of them work in a forked DataLoader worker, and follow `http_proxy`, `https_proxy` and `no_proxy`.
    Credentials never appear in a record, a log or an error, and are not passed on to another host in a redirect.
    """
    url = os.fspath(location)
    if not is_url(url):
        return LocalStorage(url)
    # Each is imported only when it is needed, since their libraries are slow to load.
    match (scheme := url.partition("://")[0]).lower():
        case "s3":
            from epireel.schema.storage.s3 import S3Storage

            return S3Storage(url)
        case "gs":
            from epireel.schema.storage.gcs import GcsStorage

            return GcsStorage(url)
        case "hf":
            from epireel.schema.storage.web import HubStorage

            return HubStorage(url)
        case "http" | "https":
            from epireel.schema.storage.web import WebStorage

            return WebStorage(url)
    raise UsageError(f"{scheme}:// is not supported. Use a folder, s3://, gs://, hf://, http:// or https://.")


def is_url(location: Location) -> bool:
    return re.match(r"[A-Za-z][A-Za-z0-9+]*://", os.fspath(location)) is not None
