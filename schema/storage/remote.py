"""What all storage behind a server shares: ranges, retries, and a client for each process."""

import logging
import os
import re
import string
import time
import urllib.request
from abc import abstractmethod
from collections.abc import Callable, Iterable
from datetime import UTC
from email.utils import parsedate_to_datetime
from typing import Any, TypeVar
from urllib.parse import quote

import aiohttp
import fsspec.asyn
import tenacity
from yarl import URL

from epireel.common.text import printable
from epireel.schema.errors import EpireelError, FileTakenError, MissingFileError, StoreError
from epireel.schema.storage.base import Storage

T = TypeVar("T")

# MERGED from retries.py: Requests to a server: tried again where that may help, and with every fault as one of our
# errors.


CONNECT_TIMEOUT_S, READ_TIMEOUT_S = 10, 60
_PATIENCE_S, _BRIEFLY_S = 60, 2
_MOST_ASKED_WAIT_S = 15 * 60  # the Hub's limit starts afresh every five minutes
_FEWEST_TRIES = 3  # one that stalls can use up all the time
_FIRST_WAIT_S, _LONGEST_WAIT_S = 0.2, 10
_HALF_WAIT = {"multiplier": _FIRST_WAIT_S / 2, "max": _LONGEST_WAIT_S / 2}
_BACKOFF = tenacity.wait_exponential(**_HALF_WAIT) + tenacity.wait_random_exponential(**_HALF_WAIT)
_LOG = logging.getLogger("epireel")
_LASTING = re.compile(r"Credentials|Invalid(URL|Url)|ParamValidation|Certificate|Redirects|Offline")


class Retries:
    """For one server. It gets a minute if it says that it is busy, or if it has answered before and now does not.

    The time that it asks us to wait comes on top of that.
    """

    def __init__(self) -> None:
        self._has_answered = False
        self._gave_up = 0.0
        self._announced_until = 0.0

    def call(
        self,
        action: str,
        where: str,
        request: Callable[[], T],
        secrets: Callable[[], Iterable[str | None]],
        before_another: Callable[[], None] | None = None,
    ) -> T:
        asked_waits: list[float] = []

        def before_sleep(state: tenacity.RetryCallState) -> None:
            if _asked_wait_s(_error_of(state)):
                asked_waits.append(state.upcoming_sleep)
                self._announce(f"{action} {where}", state)

        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(_may_pass),
            stop=lambda state: self._is_enough(state, sum(asked_waits)),
            wait=lambda state: _asked_wait_s(_error_of(state)) + _BACKOFF(state),
            before=lambda state: before_another() if before_another and state.attempt_number > 1 else None,
            before_sleep=before_sleep,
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
            cause = _cause(error, secrets())
            if _may_pass(error) and (asked := _asked_wait_s(error)):
                cause = (
                    f"the server asks us to wait {asked:,.0f} s, and epireel waits at most "
                    f"{_MOST_ASKED_WAIT_S // 60} minutes for a request. Run it again later. {cause}"
                )
            # Not chained: the library's own message may quote a key.
            raise StoreError(f"Cannot {action} {where}{tries}: {cause}") from None
        self._has_answered, self._gave_up = True, 0.0
        return result

    def _is_enough(self, state: tenacity.RetryCallState, waited_as_asked: float) -> bool:
        error = _error_of(state)
        if status_of(error):
            self._has_answered = True
        # A run that has given up still tidies up, and must not wait as long again for each of those requests.
        is_patient = self._has_answered and time.time() - self._gave_up > _PATIENCE_S
        if asked := _asked_wait_s(error):
            goes_on = waited_as_asked + asked <= (_MOST_ASKED_WAIT_S if is_patient else _BRIEFLY_S)
        else:
            spent = max(state.idle_for, state.seconds_since_start or 0) - waited_as_asked
            goes_on = state.attempt_number < _FEWEST_TRIES or spent < (_PATIENCE_S if is_patient else _BRIEFLY_S)
        if not goes_on and self._has_answered:
            self._gave_up = time.time()
        return not goes_on

    def _announce(self, request: str, state: tenacity.RetryCallState) -> None:
        """Once for all the threads that wait together."""
        if time.time() >= self._announced_until:
            error = _error_of(state)
            self._announced_until = time.time() + _asked_wait_s(error)
            why = "it limits the rate of requests" if status_of(error) == 429 else "it is busy"
            _LOG.warning("Waiting %.0f s to %s, as the server asks: %s.", state.upcoming_sleep, printable(request), why)


def _error_of(state: tenacity.RetryCallState) -> BaseException:
    error = state.outcome.exception() if state.outcome else None
    assert error is not None
    return error


def _asked_wait_s(error: BaseException) -> float:
    """What the reply asks for in `Retry-After`, or in `RateLimit` as the Hub does. Zero if it does not say."""
    response = _response_of(error)
    if isinstance(response, dict):
        found = response.get("ResponseMetadata", {}).get("HTTPHeaders")
    else:
        found = getattr(error, "headers", None) or getattr(response, "headers", None)
    headers, waits = {name.lower(): value.strip() for name, value in (found or {}).items()}, [0.0]
    if re.fullmatch(r"[0-9]+(\.[0-9]+)?", after := headers.get("retry-after", "")):
        waits.append(float(after))
    elif until := _moment(after):
        waits.append(until - (_moment(headers.get("date", "")) or time.time()))  # our clock may differ from its own
    # Every reply has this header. It names the cause only where no request remains.
    for limit in headers.get("ratelimit", "").split(",") if status_of(error) == 429 else []:
        values = dict(re.findall(r";\s*(\w+)\s*=\s*([0-9]+)", limit))
        if values.get("r") == "0" and "t" in values:
            waits.append(float(values["t"]) + 1)  # its seconds are rounded
    return max(waits)


def _moment(http_date: str) -> float | None:
    try:
        moment = parsedate_to_datetime(http_date)
    except (ValueError, OverflowError):
        return None
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


def _cause(error: Exception, secrets: Iterable[str | None]) -> str:
    text = re.sub(r"(?<=://)[^/\s]*@|\?[^\s'\"]*", "", f"{type(error).__name__}: {error}")
    for secret in filter(None, secrets):
        text = text.replace(secret, "***") if len(secret) > 3 else text
    return text[:500]


def _response_of(error: BaseException) -> Any:
    response = getattr(error, "response", None)  # that of requests is false if it is an error's
    return getattr(error.__cause__, "response", None) if response is None else response


def status_of(error: BaseException) -> int | None:
    """The HTTP status behind an error of aiohttp, gcsfs, botocore, requests or httpx."""
    response = _response_of(error)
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


# MERGED from remote.py: What all storage behind a server shares: ranges, retries, and a client for each process.


FSSPEC_OPTIONS = {"use_listings_cache": False, "skip_instance_cache": True}

# fsspec 2025.3.0, which openpi pins, leaves a forked child waiting for its parent's I/O thread.
os.register_at_fork(after_in_child=fsspec.asyn.reset_lock)


class RemoteStorage(Storage):
    """The clients are fsspec's, which unlike obstore's work in a forked DataLoader worker."""

    remote = True

    def __init__(self, name: str) -> None:
        self.name = name
        self._retries = Retries()
        self._clients: dict[int, Any] = {}

    @abstractmethod
    def connect(self) -> Any: ...

    @abstractmethod
    def read_once(self, path: str, start: int, stop: int | None) -> bytes:
        """One try. It may raise what its library does."""

    def secrets(self) -> list[str | None]:
        """What no message may show."""
        return []

    @property
    def client(self) -> Any:
        # Connections do not survive a fork. The parent's client is kept, since its finalizer would close them.
        return self._clients.get(os.getpid()) or self._clients.setdefault(os.getpid(), self.connect())

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_clients": {}}

    def get(self, path: str, start: int = 0, stop: int | None = None) -> bytes:
        def read() -> bytes:
            try:
                return self.read_once(path, start, stop)
            except Exception as error:
                if status_of(error) == 416 or "not satisfiable" in str(error).lower():
                    return b""
                raise

        return b"" if stop is not None and stop <= start else self.retried("read", path, read)

    def retried(
        self, action: str, path: str, request: Callable[[], T], before_another: Callable[[], None] | None = None
    ) -> T:
        return self._retries.call(action, self.where(path), request, self.secrets, before_another)


# MERGED from http_session.py: How aiohttp is to behave: it sends an address as it was given, and through the
# environment's proxy.


class _Request(aiohttp.ClientRequest):
    def __init__(self, method: str, url: URL, **options: Any) -> None:
        # Only what cannot be sent is quoted, such as a space. Any other change would break a signature.
        url = URL(quote(str(url), safe=string.punctuation, errors="surrogateescape"), encoded=True)
        options["proxy"] = _proxy_for(url)
        super().__init__(method, url, **options)


def _proxy_for(url: URL) -> URL | None:
    """aiohttp's `trust_env` would also send the passwords of ~/.netrc, and fail where there is a token as well."""
    proxy = urllib.request.getproxies_environment().get(url.scheme)
    if not proxy or urllib.request.proxy_bypass(f"{url.host}:{url.port}"):
        return None
    return URL(proxy if "://" in proxy else f"http://{proxy}")


SESSION_OPTIONS = {
    "request_class": _Request,
    "requote_redirect_url": False,
    "timeout": aiohttp.ClientTimeout(sock_connect=CONNECT_TIMEOUT_S, sock_read=READ_TIMEOUT_S),
}
