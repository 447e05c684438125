"""hf://datasets/owner/name[@revision]/path, read-only. The Hub's own library finds the endpoint and the token."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NoReturn, TypeVar
from urllib.parse import unquote

from ..errors import MissingFileError, StoreError, UsageError, import_extra
from .base import Entry, Storage
from .retries import retried, status_of

T = TypeVar("T")
_ROOT = "hf://datasets"
_TIMEOUT_S = 60


class HubStorage(Storage):
    remote = True

    def __init__(self, url: str) -> None:
        self.name = "hf://" + url[len("hf://") :].rstrip("/")
        if not f"{self.name}/".startswith(f"{_ROOT}/"):
            raise UsageError(
                f"A dataset on the Hub is {_ROOT}/OWNER/NAME, with @REVISION if you like. A token goes in HF_TOKEN."
            )
        self._commits: dict[tuple[str, str], str] = {}

    def get(self, path: str, start: int = 0, stop: int | None = None) -> bytes:
        def read(hub: Any, repository: str, commit: str, inside: str) -> bytes:
            if not inside:
                raise FileNotFoundError
            headers = hub.utils.build_hf_headers() | {"Accept-Encoding": "identity"}
            if start or stop is not None:
                headers["Range"] = f"bytes={start}-{'' if stop is None else stop - 1}"
            url = hub.hf_hub_url(repository, inside, repo_type="dataset", revision=commit)
            response = hub.get_session().get(url, headers=headers, timeout=_TIMEOUT_S)
            if response.status_code == 416:
                return b""
            hub.utils.hf_raise_for_status(response)
            return bytes(response.content if response.status_code == 206 else response.content[start:stop])

        return b"" if stop is not None and stop <= start else self._ask("read", path, read)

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
        owner, name, inside = [*where.removeprefix(f"{_ROOT}/").split("/", 2), "", ""][:3]
        if not name or where == _ROOT:
            raise MissingFileError(f"{where} is missing")
        name, _, revision = name.partition("@")
        key = (f"{owner}/{name}", unquote(revision) or "main")

        def call() -> T:
            try:
                # One commit for the whole run, so that a push meanwhile cannot mix two versions.
                if key not in self._commits:
                    self._commits[key] = (
                        hub.HfApi().dataset_info(key[0], revision=key[1], expand=["sha"], timeout=_TIMEOUT_S).sha
                    )
                return request(hub, key[0], self._commits[key], inside)
            except Exception as error:
                if (status := status_of(error)) in (401, 403) or (status == 404 and key not in self._commits):
                    raise StoreError(
                        f"Cannot {action} {where} (HTTP {status}): the dataset or revision does not exist, or is "
                        "private or gated. A token with access goes in HF_TOKEN."
                    ) from None
                if status == 404:
                    raise FileNotFoundError from None
                raise

        return retried(action, where, call, [hub.get_token()])

    def create(self, path: str, data: bytes, replace: bool = False) -> None:
        self._refuse()

    def delete(self, path: str) -> None:
        self._refuse()

    def lock(self, on_wait: Callable[[], None]) -> AbstractContextManager[Callable[[], None]]:
        self._refuse()

    def _refuse(self) -> NoReturn:
        raise UsageError(f"{self.name} is on the Hub, which epireel only reads. Write to a folder, s3:// or gs://.")
