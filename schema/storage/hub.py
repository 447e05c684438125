"""hf://datasets/owner/name[@revision]/path, read-only. The Hub's own library finds the endpoint and the token."""

import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar
from urllib.parse import unquote

from ..errors import MissingFileError, StoreError, UsageError, import_extra
from .base import Entry
from .read_only import ReadOnly, asked_part, range_headers
from .retries import READ_TIMEOUT_S, Retries, status_of

T = TypeVar("T")
_ROOT = "hf://datasets"
# As in the Hub's own URLs, a revision's slashes are written %2F, but for the two kinds that the Hub itself makes.
_PLACE = re.compile(rf"{_ROOT}/([^/]+/[^/@]+)(?:@(refs/(?:pr|convert)/[^/]+|[^/]*))?(?:/(.*))?", re.DOTALL)
_MOST_ADDRESSES = 4096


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
        self._addresses: dict[str, str] = {}
        """By path, the signed address that the Hub sent us on to. The Hub limits how often it may be asked for one."""

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_addresses": {}}

    def get(self, path: str, start: int = 0, stop: int | None = None) -> bytes:
        def read(hub: Any, repository: str, commit: str, inside: str) -> bytes:
            if not inside:
                raise FileNotFoundError
            session, headers, response = hub.get_session(), range_headers(start, stop), None
            if address := self._addresses.get(path):
                with suppress(Exception):
                    response = session.get(address, headers=headers, timeout=READ_TIMEOUT_S)
            if response is None or response.status_code not in (200, 206):  # a signature runs out
                self._addresses.pop(path, None)
                url = hub.hf_hub_url(repository, inside, repo_type="dataset", revision=commit)
                response = session.get(url, headers=hub.utils.build_hf_headers() | headers, timeout=READ_TIMEOUT_S)
                if response.status_code == 416:
                    return b""
                hub.utils.hf_raise_for_status(response)
                response.raise_for_status()  # the Hub's own check passes a redirect that leads nowhere
                self._remember(path, response)
            return asked_part(response.status_code, response.content, start, stop)

        return b"" if stop is not None and stop <= start else self._ask("read", path, read)

    def _remember(self, path: str, response: Any) -> None:
        if response.history and "authorization" not in response.request.headers:
            if len(self._addresses) >= _MOST_ADDRESSES:
                self._addresses.clear()
            self._addresses[path] = str(response.url)

    def entries(self, folder: str = "") -> list[Entry]:
        def listed(hub: Any, repository: str, commit: str, inside: str) -> list[Entry]:
            items = hub.HfApi().list_repo_tree(repository, inside or None, repo_type="dataset", revision=commit)
            paths = ((f"{folder}/{item.path.rpartition('/')[2]}".lstrip("/"), item) for item in items)
            return [
                Entry(path, False, item.size, version=item.blob_id) if hasattr(item, "blob_id") else Entry(path, True)
                for path, item in paths
            ]

        try:
            return self._ask("list", folder, listed)
        except MissingFileError:
            return []

    def _ask(self, action: str, path: str, request: Callable[[Any, str, str, str], T]) -> T:
        hub, where = import_extra("huggingface_hub", "hub"), self.where(path).rstrip("/")
        if not (place := _PLACE.fullmatch(where)):
            raise MissingFileError(f"{where} is missing")
        key = (place[1], unquote(place[2] or "main"))

        def call() -> T:
            try:
                # One commit for the whole run, so that a push meanwhile cannot mix two versions.
                if key not in self._commits:
                    info = hub.HfApi().dataset_info(key[0], revision=key[1], expand=["sha"], timeout=READ_TIMEOUT_S)
                    self._commits.setdefault(key, info.sha)
                return request(hub, key[0], self._commits[key], place[3] or "")
            except Exception as error:
                if (status := status_of(error)) in (401, 403) or (status == 404 and key not in self._commits):
                    raise StoreError(
                        f"Cannot {action} {where} (HTTP {status}): the dataset or revision does not exist, or is "
                        "private or gated. A token with access goes in HF_TOKEN."
                    ) from None
                if status == 404:
                    raise FileNotFoundError from None
                raise

        return self._retries.call(action, where, call, lambda: [hub.get_token()])
