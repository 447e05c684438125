import os
import re

from .base import Entry, Storage
from .local import LocalStorage

__all__ = ["Entry", "Location", "Storage", "is_url", "open_storage"]

Location = str | os.PathLike[str]


def is_url(location: Location) -> bool:
    return re.match(r"[A-Za-z][A-Za-z0-9+]*://", os.fspath(location)) is not None


def open_storage(location: Location) -> Storage:
    if not is_url(location):
        return LocalStorage(os.fspath(location))
    if os.fspath(location).lower().startswith("hf://"):
        from .hub import HubStorage

        return HubStorage(os.fspath(location))
    from .remote import RemoteStorage

    return RemoteStorage(os.fspath(location))
