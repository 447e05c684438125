"""The store as it is now. It is opened again when a writer has been there."""

import threading
import time
from functools import cached_property

from epireel.display.listing import listing_script, page_name
from epireel.readers.episode import Episode
from epireel.readers.store import Store, open_store
from epireel.schema.errors import UnknownKeyError
from epireel.schema.snapshot import read_marker
from epireel.schema.storage import Location, open_storage

_REOPEN_S = 3
"""While a run writes, opening reads all its new records, so that is not done for every request."""


class Opened:
    """The store at one moment."""

    def __init__(self, selection: Store) -> None:
        self.selection = selection
        self._numbers = {page_name(path): n for n, path in enumerate(selection.catalog["record"].to_pylist())}

    def episode(self, page: str) -> Episode:
        """A name from a request is only ever looked up here, and is never part of a path."""
        if page not in self._numbers:
            raise UnknownKeyError("The store has no such episode. It may have been removed.")
        return self.selection.episode(self._numbers[page])

    @cached_property
    def listing(self) -> bytes:
        return listing_script(self.selection.catalog, {}, ())

    @cached_property
    def outcomes(self) -> list[str]:
        """Those to offer. The usual two come first, so that their keys are the same in every store."""
        own = self.selection.catalog["outcome"].drop_null().unique().to_pylist()
        return list(dict.fromkeys(["success", "failure", *sorted(own)]))


class LiveStore:
    def __init__(self, location: Location) -> None:
        self._location, self._storage = location, open_storage(location)
        self._guard = threading.Lock()
        self._open(self._catalog_checksum())

    def current(self, surely: bool = False) -> Opened:
        """`surely` looks even while another run writes."""
        with self._guard:
            checksum = self._catalog_checksum()
            is_due = surely or time.monotonic() - self._since > _REOPEN_S
            if checksum != self._checksum or (checksum is None and is_due):
                self._open(checksum)
            return self.last

    def _catalog_checksum(self) -> str | None:
        """None while a run writes."""
        return marker.catalog if (marker := read_marker(self._storage)) else None

    def _open(self, checksum: str | None) -> None:
        self.last = Opened(open_store(self._location))
        self._checksum, self._since = checksum, time.monotonic()
