import os
import re

from epireel.schema.errors import UsageError
from epireel.schema.storage.base import Entry, Revision, Storage
from epireel.schema.storage.local import LocalStorage

__all__ = ["Entry", "Location", "Revision", "Storage", "is_url", "open_storage"]

Location = str | os.PathLike[str]


def is_url(location: Location) -> bool:
    return re.match(r"[A-Za-z][A-Za-z0-9+]*://", os.fspath(location)) is not None


def open_storage(location: Location) -> Storage:
    if not is_url(location):
        return LocalStorage(os.fspath(location))
    # Each is imported only when it is needed, since their libraries are slow to load.
    url = os.fspath(location)
    match (scheme := url.partition("://")[0]).lower():
        case "s3":
            from epireel.schema.storage.s3 import S3Storage

            return S3Storage(url)
        case "gs":
            from epireel.schema.storage.gcs import GcsStorage

            return GcsStorage(url)
        case "hf":
            from epireel.schema.storage.hub import HubStorage

            return HubStorage(url)
        case "http" | "https":
            from epireel.schema.storage.web import WebStorage

            return WebStorage(url)
    raise UsageError(f"{scheme}:// is not supported. Use a folder, s3://, gs://, hf://, http:// or https://.")
