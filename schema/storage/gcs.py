"""gs:// through gcsfs."""

import inspect
import os
from datetime import datetime
from functools import partial
from typing import Any

from epireel.schema.errors import MissingFileError, import_extra
from epireel.schema.storage.base import Entry
from epireel.schema.storage.bucket import Bucket
from epireel.schema.storage.remote import FSSPEC_OPTIONS, SESSION_OPTIONS


class GcsStorage(Bucket):
    def connect(self) -> Any:
        gcsfs = import_extra("gcsfs", "gcs")
        # gcsfs's default class asks about each bucket over gRPC, which hangs in a forked DataLoader worker.
        kind = gcsfs.GCSFileSystem if "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT" in os.environ else gcsfs.core.GCSFileSystem
        files = kind(
            **FSSPEC_OPTIONS,
            token="anon" if os.environ.get("STORAGE_EMULATOR_HOST") else None,
            session_kwargs=dict(SESSION_OPTIONS),
            requests_timeout=SESSION_OPTIONS["timeout"],
        )
        # No setting turns off its own half minute of tries, which would not check the lease, nor spare a wrong host.
        vars(files)["_request"] = partial(inspect.unwrap(inspect.getattr_static(kind, "_request")), files)
        return files

    def call(self, method: str, path: str, *arguments: Any, **options: Any) -> Any:
        files = self.client
        try:
            return getattr(files, method)(self.where(path).rstrip("/"), *arguments, **options)
        except Exception as error:
            raise _with_status(error) from None

    def entries(self, folder: str = "") -> list[Entry]:
        try:
            listed = self.retried("list", folder, lambda: self.call("ls", folder, detail=True))
        except MissingFileError:
            return []
        inside = self.where(folder).rstrip("/").removeprefix("gs://") + "/"
        return [
            Entry(f"{folder}/{name}".lstrip("/"), item["type"] == "directory", item["size"] or 0, *_age_and_tag(item))
            for item in listed
            if item["name"].startswith(inside) and (name := item["name"][len(inside) :].strip("/"))
        ]


def _with_status(error: Exception) -> Exception:
    """The error, with the status that says whether to try again. gcsfs drops that of three answers."""
    if type(error).__name__ == "ProxyError" and not error.args:
        vars(error)["status"] = 502
    for words, status in (("Forbidden", 403), ("Bad Request", 400)):
        if str(error).startswith(words):
            vars(error)["status"] = status
    if "Invalid Credentials" in str(error):
        vars(error)["code"] = None  # a token can run out on its way, and the next try has a new one
    return error


def _age_and_tag(item: dict[str, Any]) -> tuple[float, str]:
    moment = item.get("mtime")
    return moment.timestamp() if isinstance(moment, datetime) else 0.0, str(item.get("etag") or "")
