"""What all storage on a server shares: a client for each process, retries, and errors that show no credentials.

The libraries' own retries are off, so that every kind of storage follows one policy:

- The server asks for a wait, in `Retry-After` or the Hub's `RateLimit`: we wait, up to 15 minutes in all.
- It answers 408, 409, 429, or 500 and above except 501: we retry for about a minute.
- It has answered before, and now drops the connection, stalls or cannot be reached: the same.
- It has never answered, as with a wrong address: we retry for a few seconds.
- It refuses the request or the credentials: we do not retry.

After one request has used up its time, later ones get a few seconds each, until one succeeds or a minute has passed.
With aiohttp 3.12 and earlier, a put to S3 whose connection drops can stall for most of a minute.
"""

import logging
import os
import re
import string
import time
import urllib.request
from abc import abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import UTC
from email.utils import parsedate_to_datetime
from typing import Any, Self, TypeVar
from urllib.parse import quote

import aiohttp
import fsspec.asyn
import tenacity
from yarl import URL

from epireel.common.text import printable
from epireel.schema.errors import EpireelError, FileTakenError, MissingFileError, StoreError
from epireel.schema.storage.base import Storage

T = TypeVar("T")

CONNECT_TIMEOUT_S, READ_TIMEOUT_S = 10, 60
FSSPEC_OPTIONS = {"use_listings_cache": False, "skip_instance_cache": True}
_LONG_RETRY_S, _SHORT_RETRY_S = 60, 2
_MAX_REQUESTED_WAIT_S = 15 * 60  # the Hub's rate limit resets every five minutes
_MIN_TRIES = 3  # one try that stalls can use up all the time
# Waits double from 0.2 s to 10 s. Half of each is random.
_BACKOFF = tenacity.wait_exponential(multiplier=0.1, max=5) + tenacity.wait_random_exponential(multiplier=0.1, max=5)
_PERMANENT = (
    PermissionError,
    aiohttp.InvalidURL,
    aiohttp.TooManyRedirects,
    aiohttp.ClientConnectorCertificateError,
)
_LOG = logging.getLogger("epireel")

# fsspec 2025.3.0, which openpi pins, leaves a forked child waiting for its parent's I/O thread.
os.register_at_fork(after_in_child=fsspec.asyn.reset_lock)


@dataclass(frozen=True)
class Failure:
    """What a library's exception says about a request."""

    is_transient: bool
    status: int | None = None
    """None if the server did not answer."""
    requested_wait_s: float = 0.0

    @classmethod
    def of_reply(cls, status: int, headers: Mapping[str, str]) -> Self:
        is_transient = status in (408, 409, 429) or not (300 <= status < 500 or status == 501)
        return cls(is_transient, status, _requested_wait_s(status, headers))


class RemoteStorage(Storage):
    """The clients are fsspec's. obstore's take less CPU time, but hang in a forked DataLoader worker."""

    remote = True

    def __init__(self, name: str) -> None:
        self.name = name
        self._clients: dict[int, Any] = {}
        self._has_answered = False
        self._gave_up_at = 0.0
        self._announced_until = 0.0

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_clients": {}}

    @abstractmethod
    def connect(self) -> Any:
        """A new client."""

    @abstractmethod
    def read_once(self, path: str, start: int, stop: int | None) -> bytes:
        """One try. It may raise its library's exceptions."""

    def classify(self, error: Exception) -> Failure:
        """A subclass adds the exception types of its library."""
        if isinstance(error, _PERMANENT):
            return Failure(is_transient=False)
        if isinstance(error, aiohttp.ClientResponseError) and error.status:
            return Failure.of_reply(error.status, error.headers or {})
        return Failure(is_transient=True)

    def secrets(self) -> list[str | None]:
        """Texts that no message may show."""
        return []

    @property
    def client(self) -> Any:
        # Connections do not survive a fork. The parent's client is kept, since its finalizer would close them.
        return self._clients.get(os.getpid()) or self._clients.setdefault(os.getpid(), self.connect())

    def get(self, path: str, start: int = 0, stop: int | None = None) -> bytes:
        def read() -> bytes:
            try:
                return self.read_once(path, start, stop)
            except Exception as error:
                if self._failure(error).status == 416:  # the range starts past the end
                    return b""
                raise

        return b"" if stop is not None and stop <= start else self.with_retries("read", path, read)

    def with_retries(
        self, action: str, path: str, request: Callable[[], T], before_retry: Callable[[], None] | None = None
    ) -> T:
        """The result of `request`, or a StoreError that names the action, the file and the cause."""
        where = self.where(path).rstrip("/")
        requested_waits: list[float] = []

        def failure(state: tenacity.RetryCallState) -> Failure:
            return self._failure(state.outcome.exception() if state.outcome else None)

        def before_sleep(state: tenacity.RetryCallState) -> None:
            if failure(state).requested_wait_s:
                requested_waits.append(state.upcoming_sleep)
                self._announce_wait(f"{action} {where}", failure(state), state.upcoming_sleep)

        retrying = tenacity.Retrying(
            retry=lambda state: failure(state).is_transient,
            stop=lambda state: self._should_stop(state, failure(state), sum(requested_waits)),
            wait=lambda state: failure(state).requested_wait_s + _BACKOFF(state),
            before=lambda state: before_retry() if before_retry and state.attempt_number > 1 else None,
            before_sleep=before_sleep,
            reraise=True,
        )
        try:
            result = retrying(request)
        except EpireelError:
            raise
        except Exception as error:
            # Not chained, since the library's own message may quote a key.
            raise self._store_error(error, action, where, retrying.statistics["attempt_number"]) from None
        self._has_answered, self._gave_up_at = True, 0.0
        return result

    def _failure(self, error: BaseException | None) -> Failure:
        if not isinstance(error, Exception) or isinstance(error, FileNotFoundError | FileExistsError | EpireelError):
            return Failure(is_transient=False)
        return self.classify(error)

    def _should_stop(self, state: tenacity.RetryCallState, failure: Failure, waited_as_requested: float) -> bool:
        if failure.status:
            self._has_answered = True
        # A run that has given up still cleans up, and must not wait as long again for each of those requests.
        is_patient = self._has_answered and time.time() - self._gave_up_at > _LONG_RETRY_S
        if failure.requested_wait_s:
            limit = _MAX_REQUESTED_WAIT_S if is_patient else _SHORT_RETRY_S
            stops = waited_as_requested + failure.requested_wait_s > limit
        else:
            spent = max(state.idle_for, state.seconds_since_start or 0) - waited_as_requested
            stops = state.attempt_number >= _MIN_TRIES and spent >= (_LONG_RETRY_S if is_patient else _SHORT_RETRY_S)
        if stops and self._has_answered:
            self._gave_up_at = time.time()
        return stops

    def _announce_wait(self, request: str, failure: Failure, seconds: float) -> None:
        """Once for all the threads that wait together."""
        if time.time() >= self._announced_until:
            self._announced_until = time.time() + failure.requested_wait_s
            why = "it limits the rate of requests" if failure.status == 429 else "it is busy"
            _LOG.warning("Waiting %.0f s to %s, as the server asks: %s.", seconds, printable(request), why)

    def _store_error(self, error: Exception, action: str, where: str, tries: int) -> StoreError:
        failure = self._failure(error)
        if isinstance(error, FileExistsError) or failure.status == 412:
            return FileTakenError(f"{where} already exists")
        if isinstance(error, FileNotFoundError) and action != "write":
            self._has_answered = True
            return MissingFileError(f"{where} is missing")
        cause = re.sub(r"(?<=://)[^/\s]*@|\?[^\s'\"]*", "", f"{type(error).__name__}: {error}")  # passwords and queries
        for secret in self.secrets():
            if secret and len(secret) > 3:
                cause = cause.replace(secret, "***")
        advice = ""
        if failure.is_transient and failure.requested_wait_s:
            advice = (
                f"the server asks us to wait {failure.requested_wait_s:,.0f} s, and epireel waits at most "
                f"{_MAX_REQUESTED_WAIT_S // 60} minutes for a request. Try again later. "
            )
        after = f" after {tries} tries" if tries > 1 else ""
        return StoreError(f"Cannot {action} {where}{after}: {advice}{cause[:500]}")


def session_options() -> dict[str, Any]:
    """For an aiohttp session that sends a URL as it was given, and through the environment's proxy."""
    timeout = aiohttp.ClientTimeout(sock_connect=CONNECT_TIMEOUT_S, sock_read=READ_TIMEOUT_S)
    return {"request_class": _Request, "requote_redirect_url": False, "timeout": timeout}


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


def _requested_wait_s(status: int, headers: Mapping[str, str]) -> float:
    """What a reply asks for in `Retry-After`, or in `RateLimit` as the Hub does. Zero if it does not say."""
    headers, waits = {name.lower(): value.strip() for name, value in headers.items()}, [0.0]
    if re.fullmatch(r"[0-9]+(\.[0-9]+)?", after := headers.get("retry-after", "")):
        waits.append(float(after))
    elif until := _timestamp(after):
        waits.append(until - (_timestamp(headers.get("date", "")) or time.time()))  # our clock may differ from its own
    # Every reply of the Hub has this header. It explains a failure only if no requests remain.
    for limit in headers.get("ratelimit", "").split(",") if status == 429 else []:
        values = dict(re.findall(r";\s*(\w+)\s*=\s*([0-9]+)", limit))
        if values.get("r") == "0" and "t" in values:
            waits.append(float(values["t"]) + 1)  # its seconds are rounded
    return max(waits)


def _timestamp(http_date: str) -> float | None:
    try:
        moment = parsedate_to_datetime(http_date)
    except (ValueError, OverflowError):
        return None
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
