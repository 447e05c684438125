"""Requests to a server: tried again where that may help, and with every fault as one of our errors."""

import re
import time
from collections.abc import Callable, Iterable
from typing import TypeVar

import tenacity

from ..errors import EpireelError, FileTakenError, MissingFileError, StoreError

T = TypeVar("T")

CONNECT_TIMEOUT_S, READ_TIMEOUT_S = 10, 60
_PATIENCE_S, _BRIEFLY_S = 60, 2
_FEWEST_TRIES = 3  # one that stalls can use up all the time
_FIRST_WAIT_S, _LONGEST_WAIT_S = 0.2, 10
_HALF_WAIT = {"multiplier": _FIRST_WAIT_S / 2, "max": _LONGEST_WAIT_S / 2}
_LASTING = re.compile(r"Credentials|Invalid(URL|Url)|ParamValidation|Certificate|Redirects|Offline")


class Retries:
    """For one server. It gets a minute if it says that it is busy, or if it has answered before and now does not."""

    def __init__(self) -> None:
        self._has_answered = False
        self._gave_up = 0.0

    def call(
        self,
        action: str,
        where: str,
        request: Callable[[], T],
        secrets: Callable[[], Iterable[str | None]],
        before_another: Callable[[], None] | None = None,
    ) -> T:
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(_may_pass),
            stop=self._is_enough,
            wait=tenacity.wait_exponential(**_HALF_WAIT) + tenacity.wait_random_exponential(**_HALF_WAIT),
            before=lambda state: before_another() if before_another and state.attempt_number > 1 else None,
            reraise=True,
        )
        try:
            result = retrying(request)
        except EpireelError:
            raise
        except Exception as error:
            if isinstance(error, FileExistsError) or status_of(error) == 412:
                raise FileTakenError(f"{where} exists already") from None
            if isinstance(error, FileNotFoundError) and action != "write":
                self._has_answered = True
                raise MissingFileError(f"{where} is missing") from None
            tries = f" after {count} tries" if (count := retrying.statistics["attempt_number"]) > 1 else ""
            # Not chained: the library's own message may quote a key.
            raise StoreError(f"Cannot {action} {where}{tries}: {_cause(error, secrets())}") from None
        self._has_answered, self._gave_up = True, 0.0
        return result

    def _is_enough(self, state: tenacity.RetryCallState) -> bool:
        if state.outcome and (error := state.outcome.exception()) and status_of(error):
            self._has_answered = True
        # A run that has given up still tidies up, and must not wait as long again for each of those requests.
        is_patient = self._has_answered and time.time() - self._gave_up > _PATIENCE_S
        spent = max(state.idle_for, state.seconds_since_start or 0)
        if state.attempt_number < _FEWEST_TRIES or spent < (_PATIENCE_S if is_patient else _BRIEFLY_S):
            return False
        if self._has_answered:
            self._gave_up = time.time()
        return True


def _cause(error: Exception, secrets: Iterable[str | None]) -> str:
    text = re.sub(r"(?<=://)[^/\s]*@|\?[^\s'\"]*", "", f"{type(error).__name__}: {error}")
    for secret in filter(None, secrets):
        text = text.replace(secret, "***") if len(secret) > 3 else text
    return text[:500]


def status_of(error: BaseException) -> int | None:
    """The HTTP status behind an error of aiohttp, gcsfs, botocore, requests or httpx."""
    response = getattr(error, "response", None)
    if response is None:  # that of requests is false if it is an error's
        response = getattr(error.__cause__, "response", None)
    if isinstance(response, dict):
        return int(response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)) or None
    status = getattr(error, "status", None) or getattr(error, "code", None) or getattr(response, "status_code", None)
    return status if isinstance(status, int) else None


def _may_pass(error: BaseException) -> bool:
    if not isinstance(error, Exception) or isinstance(error, FileNotFoundError | FileExistsError | EpireelError):
        return False
    if isinstance(error, PermissionError) or _LASTING.search(type(error).__name__):
        return False
    if (status := status_of(error)) is None:
        return True
    # S3 says 400 to an upload that stalled, and s3fs makes that a TimeoutError.
    return isinstance(error, TimeoutError) or status in (408, 409, 429) or not (300 <= status < 500 or status == 501)
