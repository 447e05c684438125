"""The store that the viewer shows, which others may write to meanwhile."""

import threading
import time
from collections.abc import Collection, Sequence

import numpy as np

from epireel.pages.listing import LiveListing
from epireel.pages.overview import page_name
from epireel.readers.episode import Episode
from epireel.readers.store import Store, open_store
from epireel.schema.errors import EpireelError, UnknownKeyError
from epireel.schema.snapshot import read_marker
from epireel.schema.storage import Location, open_storage

_REOPEN_S = 3
"""While a run writes, opening reads all its new records, so that is not done for every request."""
_USUAL_OUTCOMES = ("success", "failure")
"""They come first, so that their keys are the same in every store."""


class StoreSnapshot:
    """The store at one moment."""

    def __init__(self, selection: Store, earlier_outcomes: Sequence[str]) -> None:
        self.selection = selection
        self.outcomes = list(dict.fromkeys([*earlier_outcomes, *self.used("outcome")]))
        """In the order of their keys. None moves or leaves while the viewer runs, so a key keeps its outcome."""
        self._numbers = {page_name(path): n for n, path in enumerate(selection.catalog["record"].to_pylist())}

    def episode(self, page: str) -> Episode:
        """A name from a request is only ever looked up here, and is never part of a path."""
        if page not in self._numbers:
            raise UnknownKeyError("The store has no such episode. It may have been removed.")
        return self.selection.episode(self._numbers[page])

    def with_pages(self, pages: Collection[str]) -> Store:
        return self.selection.where(np.array([page in pages for page in self._numbers], bool))

    def used(self, column: str) -> list[str]:
        return sorted(self.selection.catalog[column].drop_null().unique().to_pylist())


class LiveStore:
    """The store as it is now, or `at` a tag. It is opened again after something has written to it."""

    def __init__(self, location: Location, at: str | None = None) -> None:
        self._location, self._at, self._storage = location, at, open_storage(location)
        self._lock, self._listing = threading.Lock(), LiveListing()
        self._open(self._catalog_checksum(), _USUAL_OUTCOMES)

    def current(self, force: bool = False) -> StoreSnapshot:
        """With `force`, it is opened again even if another run is writing and it was opened just before."""
        with self._lock:
            checksum = self._catalog_checksum()
            should_look = force or time.monotonic() - self._opened_at > _REOPEN_S
            if checksum != self._checksum or (checksum is None and should_look):
                self._open(checksum, self.last.outcomes)
            return self.last

    def listing(self) -> bytes:
        return self._listing.script(self.current().selection)

    def _catalog_checksum(self) -> str | None:
        """None while a conversion runs."""
        return marker.catalog if (marker := read_marker(self._storage)) else None

    def _open(self, checksum: str | None, outcomes: Sequence[str]) -> None:
        self.last = StoreSnapshot(open_store(self._location, self._at), outcomes)
        self._checksum, self._opened_at = checksum, time.monotonic()


class ConflictError(EpireelError):
    """The episode is no longer as the page shows it."""
