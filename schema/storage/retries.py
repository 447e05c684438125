"""Requests to a server: tried again where that may help, and with every fault as one of our errors."""

import re
from collections.abc import Callable, Iterable
from typing import TypeVar

import tenacity

from ..errors import EpireelError, FileTakenError, MissingFileError, StoreError

T = TypeVar("T")
_ATTEMPTS = 5
_FIRST_BACKOFF_S = 0.2
_LASTING = re.compile(r"Credentials|InvalidURL|ParamValidation|Certificate")


def retried(action: str, where: str, call: Callable[[], T], secrets: Iterable[str | None]) -> T:
    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception(_may_pass),
        stop=tenacity.stop_after_attempt(_ATTEMPTS),
        wait=tenacity.wait_exponential(_FIRST_BACKOFF_S / 2) + tenacity.wait_random_exponential(_FIRST_BACKOFF_S / 2),
        reraise=True,
    )
    try:
        return retrying(call)
    except EpireelError:
        raise
    except Exception as error:
        if isinstance(error, FileExistsError) or status_of(error) == 412:
            raise FileTakenError(f"{where} exists already") from None
        if isinstance(error, FileNotFoundError) and action != "write":
            raise MissingFileError(f"{where} is missing") from None
        tries = f" after {count} tries" if (count := retrying.statistics["attempt_number"]) > 1 else ""
        # Not chained: the library's own message may quote a key.
        raise StoreError(f"Cannot {action} {where}{tries}: {_cause(error, secrets)}") from None


def _cause(error: Exception, secrets: Iterable[str | None]) -> str:
    text = re.sub(r"(?<=://)[^/\s]*@|\?[^\s'\"]*", "", f"{type(error).__name__}: {error}")
    for secret in filter(None, secrets):
        text = text.replace(secret, "***") if len(secret) > 3 else text
    return text[:500]


def status_of(error: BaseException) -> int | None:
    """The HTTP status behind an error of aiohttp, gcsfs, botocore or httpx."""
    response = getattr(error.__cause__, "response", None) or getattr(error, "response", None)
    if isinstance(response, dict):
        return int(response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)) or None
    status = getattr(error, "status", None) or getattr(error, "code", None) or getattr(response, "status_code", None)
    return status if isinstance(status, int) else None


def _may_pass(error: BaseException) -> bool:
    if not isinstance(error, Exception) or isinstance(error, FileNotFoundError | FileExistsError | EpireelError):
        return False
    if (status := status_of(error)) is not None:
        return not 400 <= status < 500 or status in (408, 409, 429)
    return not isinstance(error, PermissionError) and not _LASTING.search(type(error).__name__)
