"""What a web folder and the Hub share: files come by plain HTTP, and nothing can be written."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import NoReturn

from epireel.schema.errors import UsageError
from epireel.schema.storage.base import Storage


class ReadOnly(Storage):
    what: str

    def require_writable(self) -> NoReturn:
        raise UsageError(f"{self.name} is {self.what}. Write to a folder, s3:// or gs://.")

    def create(self, path: str, data: bytes, replace: bool = False) -> None:
        self.require_writable()

    def delete(self, path: str) -> None:
        self.require_writable()

    def lock(self, on_wait: Callable[[], None]) -> AbstractContextManager[Callable[[], None]]:
        self.require_writable()


def range_headers(start: int, stop: int | None) -> dict[str, str]:
    """A range of a compressed reply would be one of other bytes."""
    wanted = {"Range": f"bytes={start}-{'' if stop is None else stop - 1}"} if start or stop is not None else {}
    return {"Accept-Encoding": "identity", **wanted}


def asked_part(status: int, body: bytes, start: int, stop: int | None) -> bytes:
    """A simple server ignores the range, and sends the whole file."""
    return body if status == 206 else body[start:stop]
