"""hf://datasets/owner/name[@revision]/path, read-only.

The Hub's own library gives the endpoint, the token and the connection. The requests are ours, since its listings have
no timeout.
"""

import inspect
import re
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple, TypeVar
from urllib.parse import quote, unquote, urljoin, urlsplit

from epireel.schema.errors import MissingFileError, StoreError, UsageError, import_extra
from epireel.schema.storage.base import Entry, Revision
from epireel.schema.storage.remote import CONNECT_TIMEOUT_S, READ_TIMEOUT_S, Retries, status_of
from epireel.schema.storage.web import ReadOnly, asked_part, range_headers

T = TypeVar("T")
_ROOT = "hf://datasets"
# As in the Hub's own URLs, a revision's slashes are written %2F, but for the two kinds that the Hub itself makes.
_PLACE = re.compile(rf"{_ROOT}/([^/]+/[^/@]+)(?:@(refs/(?:pr|convert)/[^/]+|[^/]*))?(?:/(.*))?", re.DOTALL)
_MOST_ADDRESSES, _MOST_REDIRECTS = 4096, 10
_EXPIRED = (400, 401, 403, 404, 410)
_ADDRESSES: dict[str, str] = {}
"""Where the Hub sent us for a file of a commit. It limits how often it may be asked, so a worker's jobs share these."""


class _Place(NamedTuple):
    repository: str
    revision: str
    """Empty where the URL names none."""
    inside: str


class HubStorage(ReadOnly):
    remote = True
    what = "on the Hub, which epireel only reads"

    def __init__(self, url: str) -> None:
        self.name = "hf://" + url[len("hf://") :].rstrip("/")
        if not f"{self.name}/".startswith(f"{_ROOT}/"):
            raise UsageError(
                f"A dataset on the Hub is {_ROOT}/OWNER/NAME, with @REVISION if you like. A token goes in HF_TOKEN."
            )
        self._retries = Retries()
        self._commits: dict[tuple[str, str], str] = {}

    def get(self, path: str, start: int = 0, stop: int | None = None) -> bytes:
        if stop is not None and stop <= start:
            return b""
        place = self._place(path)
        if not place.inside:
            raise MissingFileError(f"{self.where(path)} is missing")
        commit = self._required_commit("read", path)
        url = _library().hf_hub_url(place.repository, place.inside, repo_type="dataset", revision=commit)
        return self._retried("read", path, partial(_read, url, start, stop))

    def entries(self, folder: str = "") -> list[Entry]:
        entries = []
        try:
            place, commit = self._place(folder), self._required_commit("list", folder)
            url = _api(place.repository, "tree", commit, place.inside)
            while url:
                items, url = self._retried("list", folder, partial(_page, url))
                for item in items:
                    path = f"{folder}/{item['path'].rpartition('/')[2]}".lstrip("/")
                    is_file = item["type"] == "file"
                    entries.append(
                        Entry(path, False, item["size"], version=item["oid"]) if is_file else Entry(path, True)
                    )
        except MissingFileError:
            if entries:
                raise  # half a listing must not pass for the whole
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
                commit = self._retried(action, path, lambda: _checked(_request("GET", url)).json()["sha"])
            except MissingFileError:
                return None
            self._commits.setdefault((repository, revision), commit)
        return self._commits[repository, revision]

    def _required_commit(self, action: str, path: str) -> str:
        if commit := self._commit(action, path, self._place(path).revision or "main"):
            return commit
        raise self._no_access(action, path, 404)

    def _retried(self, action: str, path: str, request: Callable[[], T]) -> T:
        def call() -> T:
            try:
                return request()
            except Exception as error:
                if (status := status_of(error)) in (401, 403):
                    raise self._no_access(action, path, status) from None
                if status == 404:
                    raise FileNotFoundError from None
                raise

        return self._retries.call(action, self.where(path).rstrip("/"), call, lambda: [_library().get_token()])

    def _no_access(self, action: str, path: str, status: int) -> StoreError:
        return StoreError(
            f"Cannot {action} {self.where(path).rstrip('/')} (HTTP {status}): the dataset or revision does not exist, "
            "or is private or gated. A token with access goes in HF_TOKEN."
        )


def _library() -> Any:
    return import_extra("huggingface_hub", "hub")


def _api(repository: str, *parts: str) -> str:
    rest = "/".join(quote(part, safe="") for part in parts if part)
    return f"{_library().HfApi().endpoint}/api/datasets/{quote(repository)}/{rest}"


def _is_on_hub(url: str) -> bool:
    ours, theirs = urlsplit(_library().HfApi().endpoint), urlsplit(url)
    return theirs.netloc.lower() == ours.netloc.lower() and theirs.scheme in (ours.scheme, "https")


def _request(method: str, url: str, headers: dict[str, str] | None = None) -> Any:
    """The token goes to the Hub alone. A GET follows redirects, and a HEAD does not."""
    hub = _library()
    send, sent = hub.get_session().request, hub.utils.build_hf_headers(token=None if _is_on_hub(url) else False)
    # The session is that of requests before huggingface_hub 1.0, and that of httpx since.
    follows = "follow_redirects" if "follow_redirects" in inspect.signature(send).parameters else "allow_redirects"
    options = {"timeout": (CONNECT_TIMEOUT_S, READ_TIMEOUT_S), follows: method == "GET"}
    return send(method, url, headers=sent | (headers or {}), **options)


def _checked(response: Any) -> Any:
    _library().utils.hf_raise_for_status(response)
    if response.status_code >= 300:  # the Hub's own check passes a redirect that leads nowhere
        raise ConnectionError(f"a redirect (HTTP {response.status_code}) leads nowhere")
    return response


def _page(url: str) -> tuple[list[dict[str, Any]], str]:
    """A part of a listing, and the address of the next."""
    response = _checked(_request("GET", url))
    return response.json(), response.links.get("next", {}).get("url", "")


def _read(url: str, start: int, stop: int | None) -> bytes:
    headers, address = range_headers(start, stop), _ADDRESSES.get(url)
    response = _request("GET", address, headers) if address else None
    if response is None or response.status_code in _EXPIRED:
        if len(_ADDRESSES) >= _MOST_ADDRESSES:
            _ADDRESSES.clear()
        address = _ADDRESSES[url] = _resolve(url)
        response = _request("GET", address, headers)
    if response.status_code == 416:
        return b""
    return asked_part(_checked(response).status_code, response.content, start, stop)


def _resolve(url: str) -> str:
    """Without a range: an address that is signed for one serves no other."""
    for _ in range(_MOST_REDIRECTS):
        response = _request("HEAD", url, range_headers(0, None))
        if not (300 <= response.status_code < 400 and "Location" in response.headers):
            _checked(response)
            break
        if not _is_on_hub(url := urljoin(url, response.headers["Location"])):
            break
    return url
