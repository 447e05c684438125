"""Read-only storage over HTTP: a web folder, and a dataset on the Hugging Face Hub.

For the Hub, huggingface_hub gives the endpoint, the token and the connection. The requests are ours, since its listings
have no timeout. The Hub limits how often it may be asked where a file is. So each process asks once for a file, and
reads all its ranges from the signed URL that it gets, until that expires.
"""

import inspect
import re
import sys
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, NamedTuple, NoReturn, TypeVar
from urllib.parse import quote, unquote, urljoin, urlsplit

import fsspec.asyn
from yarl import URL

from epireel.schema.errors import MissingFileError, StoreError, UsageError, import_extra
from epireel.schema.storage.base import Entry, Revision
from epireel.schema.storage.remote import (
    CONNECT_TIMEOUT_S,
    FSSPEC_OPTIONS,
    READ_TIMEOUT_S,
    Failure,
    RemoteStorage,
    session_options,
)

T = TypeVar("T")

_ROOT = "hf://datasets"
# As in the Hub's own URLs, a slash in a revision is written %2F, except in refs/pr/ and refs/convert/.
_PLACE = re.compile(rf"{_ROOT}/([^/]+/[^/@]+)(?:@(refs/(?:pr|convert)/[^/]+|[^/]*))?(?:/(.*))?", re.DOTALL)
_MAX_SIGNED_URLS, _MAX_REDIRECTS = 4096, 10
_EXPIRED = (400, 401, 403, 404, 410)
_HTTP_LIBRARIES = ("requests.exceptions", "httpx", "httpx2")
"""huggingface_hub uses one of these, depending on its version."""
_SIGNED_URLS: dict[str, str] = {}
"""Where the Hub redirected us for each file of a commit. All the jobs of a worker process share these."""


class _ReadOnly(RemoteStorage):
    description: str
    """Completes the sentence "... is" in the error."""

    def require_writable(self) -> NoReturn:
        raise UsageError(f"{self.name} is {self.description}. Write to a folder, s3:// or gs://.")

    def create(self, path: str, data: bytes, replace: bool = False) -> None:
        self.require_writable()

    def delete(self, path: str) -> None:
        self.require_writable()

    def lock(self, on_wait: Callable[[], None]) -> AbstractContextManager[Callable[[], None]]:
        self.require_writable()


class WebStorage(_ReadOnly):
    can_list = False

    description = "a web folder, which is read-only"

    def __init__(self, url: str) -> None:
        self._parts = parts = urlsplit(url)
        self._root = f"{parts.scheme}://{parts.netloc}/{parts.path.lstrip('/')}".rstrip("/")
        super().__init__(self._root.replace(parts.netloc, parts.netloc.rpartition("@")[2], 1))

    def connect(self) -> Any:
        return fsspec.filesystem("http", **FSSPEC_OPTIONS, client_kwargs=session_options())

    def secrets(self) -> list[str | None]:
        return [self._parts.query, self._parts.password, unquote(self._parts.password or "")]

    def read_once(self, path: str, start: int, stop: int | None) -> bytes:
        files, query = self.client, self._parts.query and f"?{self._parts.query}"
        url = URL(f"{URL(f'{self._root}/{quote(path)}')}{query}", encoded=True)

        # Not fsspec's `cat_file`, which does not tell whether the range was honoured.
        async def read() -> bytes:
            async with (await files.set_session()).get(url, headers=_range_headers(start, stop)) as response:
                body = await response.read()
                if response.status == 404:
                    raise FileNotFoundError
                response.raise_for_status()
                return _requested_part(response.status, body, start, stop)

        return bytes(fsspec.asyn.sync(files.loop, read))

    def entries(self, folder: str = "") -> list[Entry]:
        raise StoreError(f"{self.name} is a web folder, which cannot be listed")


class _Place(NamedTuple):
    repository: str
    revision: str
    """Empty where the URL names none."""
    inside: str


class HubStorage(_ReadOnly):
    """hf://datasets/owner/name[@revision][/folder]."""

    description = "on the Hub, which epireel only reads"

    def __init__(self, url: str) -> None:
        super().__init__("hf://" + url[len("hf://") :].rstrip("/"))
        if not f"{self.name}/".startswith(f"{_ROOT}/"):
            raise UsageError(
                f"Give a dataset on the Hub as {_ROOT}/OWNER/NAME, with an optional @REVISION. "
                "If it needs a token, set HF_TOKEN."
            )
        self._commits: dict[tuple[str, str], str] = {}

    def connect(self) -> Any:
        return _library()

    def secrets(self) -> list[str | None]:
        return [self.client.get_token()]

    def classify(self, error: Exception) -> Failure:
        permanent = [_utils().OfflineModeIsEnabled]
        for library in filter(None, map(sys.modules.get, _HTTP_LIBRARIES)):
            permanent += [library.InvalidURL, library.TooManyRedirects]
        if isinstance(error, tuple(permanent)):
            return Failure(is_transient=False)
        if isinstance(error, _utils().HfHubHTTPError) and error.response is not None:
            return Failure.of_reply(error.response.status_code, error.response.headers)
        return super().classify(error)

    def get(self, path: str, start: int = 0, stop: int | None = None) -> bytes:
        if not self._place(path).inside:
            raise MissingFileError(f"{self.where(path)} is missing")
        self._required_commit("read", path)  # first, so that its retries do not use up the time of the read
        return super().get(path, start, stop)

    def read_once(self, path: str, start: int, stop: int | None) -> bytes:
        place, commit = self._place(path), self._required_commit("read", path)
        url = self.client.hf_hub_url(place.repository, place.inside, repo_type="dataset", revision=commit)
        return _read(url, start, stop)

    def with_retries(
        self, action: str, path: str, request: Callable[[], T], before_retry: Callable[[], None] | None = None
    ) -> T:
        http_error = _utils().HfHubHTTPError

        def explained() -> T:
            try:
                return request()
            except http_error as error:
                if (status := self.classify(error).status) in (401, 403):
                    raise self._no_access(action, path, status) from None
                if status == 404:
                    raise FileNotFoundError from None
                raise

        return super().with_retries(action, path, explained, before_retry)

    def entries(self, folder: str = "") -> list[Entry]:
        entries = []
        try:
            place, commit = self._place(folder), self._required_commit("list", folder)
            url = _api(place.repository, "tree", commit, place.inside)
            while url:
                items, url = self.with_retries("list", folder, partial(_page, url))
                for item in items:
                    path = f"{folder}/{item['path'].rpartition('/')[2]}".lstrip("/")
                    is_file = item["type"] == "file"
                    entries.append(
                        Entry(path, False, item["size"], version=item["oid"]) if is_file else Entry(path, True)
                    )
        except MissingFileError:
            if entries:
                raise  # part of a listing must not look like the whole
        return entries

    def revisions(self, names: Iterable[str]) -> list[Revision]:
        if not (place := _PLACE.fullmatch(self.name)) or place[2]:
            return []
        return [
            Revision(name, commit, f"{_ROOT}/{place[1]}@{quote(name, safe='')}/{place[3] or ''}".rstrip("/"))
            for name in names
            if (commit := self._commit("list", "", name))
        ]

    def _place(self, path: str) -> _Place:
        if not (place := _PLACE.fullmatch(where := self.where(path).rstrip("/"))):
            raise MissingFileError(f"{where} is missing")
        return _Place(place[1], unquote(place[2] or ""), place[3] or "")

    def _commit(self, action: str, path: str, revision: str) -> str | None:
        """One commit for the whole run, so that a push meanwhile cannot mix two versions."""
        repository = self._place(path).repository
        if (repository, revision) not in self._commits:
            url = _api(repository, "revision", revision) + "?expand=sha"
            try:
                commit = self.with_retries(action, path, lambda: _checked(_request("GET", url)).json()["sha"])
            except MissingFileError:
                return None
            self._commits.setdefault((repository, revision), commit)
        return self._commits[repository, revision]

    def _required_commit(self, action: str, path: str) -> str:
        if commit := self._commit(action, path, self._place(path).revision or "main"):
            return commit
        raise self._no_access(action, path, 404)

    def _no_access(self, action: str, path: str, status: int) -> StoreError:
        return StoreError(
            f"Cannot {action} {self.where(path).rstrip('/')} (HTTP {status}): the dataset or revision does not exist, "
            "or is private or gated. Set HF_TOKEN to a token that has access."
        )


def _library() -> Any:
    return import_extra("huggingface_hub", "hub")


def _utils() -> Any:
    return import_extra("huggingface_hub.utils", "hub")


def _api(repository: str, *parts: str) -> str:
    rest = "/".join(quote(part, safe="") for part in parts if part)
    return f"{_library().HfApi().endpoint}/api/datasets/{quote(repository)}/{rest}"


def _is_on_hub(url: str) -> bool:
    ours, theirs = urlsplit(_library().HfApi().endpoint), urlsplit(url)
    return theirs.netloc.lower() == ours.netloc.lower() and theirs.scheme in (ours.scheme, "https")


def _request(method: str, url: str, headers: dict[str, str] | None = None) -> Any:
    """The token is sent only to the Hub. A GET follows redirects, and a HEAD does not."""
    send, sent = _library().get_session().request, _utils().build_hf_headers(token=None if _is_on_hub(url) else False)
    # The session is that of requests before huggingface_hub 1.0, and that of httpx since.
    follows = "follow_redirects" if "follow_redirects" in inspect.signature(send).parameters else "allow_redirects"
    options = {"timeout": (CONNECT_TIMEOUT_S, READ_TIMEOUT_S), follows: method == "GET"}
    return send(method, url, headers=sent | (headers or {}), **options)


def _checked(response: Any) -> Any:
    _utils().hf_raise_for_status(response)
    if response.status_code >= 300:  # the Hub's own check accepts a redirect that has no target
        raise ConnectionError(f"a redirect (HTTP {response.status_code}) has no target")
    return response


def _page(url: str) -> tuple[list[dict[str, Any]], str]:
    """One page of a listing, and the URL of the next."""
    response = _checked(_request("GET", url))
    return response.json(), response.links.get("next", {}).get("url", "")


def _read(url: str, start: int, stop: int | None) -> bytes:
    headers, signed = _range_headers(start, stop), _SIGNED_URLS.get(url)
    response = _request("GET", signed, headers) if signed else None
    if response is None or response.status_code in _EXPIRED:
        if len(_SIGNED_URLS) >= _MAX_SIGNED_URLS:
            _SIGNED_URLS.clear()
        signed = _SIGNED_URLS[url] = _resolve(url)
        response = _request("GET", signed, headers)
    if response.status_code == 416:
        return b""
    return _requested_part(_checked(response).status_code, response.content, start, stop)


def _resolve(url: str) -> str:
    """Follow the Hub's redirects. This sends no range, since a URL that is signed for one range serves no other."""
    for _ in range(_MAX_REDIRECTS):
        response = _request("HEAD", url, _range_headers(0, None))
        if not (300 <= response.status_code < 400 and "Location" in response.headers):
            _checked(response)
            break
        if not _is_on_hub(url := urljoin(url, response.headers["Location"])):
            break
    return url


def _range_headers(start: int, stop: int | None) -> dict[str, str]:
    """Compression is off, since a range would then refer to the compressed bytes."""
    wanted = {"Range": f"bytes={start}-{'' if stop is None else stop - 1}"} if start or stop is not None else {}
    return {"Accept-Encoding": "identity", **wanted}


def _requested_part(status: int, body: bytes, start: int, stop: int | None) -> bytes:
    """A simple server ignores the range, and sends the whole file."""
    return body if status == 206 else body[start:stop]
