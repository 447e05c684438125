"""The edits that a page can request. Each is one call of `epireel.label` or `epireel.shift`, made at once.

A request says what its page showed, so two tabs keep each other's edits. If both set the same thing, the later edit
wins, and its page says what it replaced. Rows and shifts are refused if the episode was shifted in the meantime, and an
undo if it was edited.
"""

import threading
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Annotated, Any, NamedTuple

from msgspec import Meta, Struct

from epireel.common.progress import Progress
from epireel.common.text import printable
from epireel.converters.writing import edit_log
from epireel.edits.labels import label
from epireel.edits.shifts import shift
from epireel.edits.undo import LaterCallError, last_change, take_back
from epireel.pages.listing import LiveListing
from epireel.pages.overview import page_name
from epireel.readers.episode import Episode
from epireel.readers.store import Store, open_store
from epireel.schema.errors import EpireelError, StoreError, UnknownKeyError
from epireel.schema.history import Kind
from epireel.schema.record import Edit
from epireel.schema.snapshot import read_marker
from epireel.schema.storage import Location, open_storage

_REOPEN_S = 3
"""While a run writes, opening reads all its new records, so that is not done for every request."""

Rows = tuple[int, int]


class StoreSnapshot:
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
    def outcomes(self) -> list[str]:
        """The outcomes to offer. The usual two come first, so that their keys are the same in every store."""
        used = self.selection.catalog["outcome"].drop_null().unique().to_pylist()
        return list(dict.fromkeys(["success", "failure", *sorted(used)]))


class LiveStore:
    """The store as it is now, or `at` a tag. It is opened again after something has written to it."""

    def __init__(self, location: Location, at: str | None = None) -> None:
        self._location, self._at, self._storage = location, at, open_storage(location)
        self._lock, self._listing = threading.Lock(), LiveListing()
        self._open(self._catalog_checksum())

    def current(self, force: bool = False) -> StoreSnapshot:
        """With `force`, it is opened again even if another run is writing and it was opened just before."""
        with self._lock:
            checksum = self._catalog_checksum()
            should_look = force or time.monotonic() - self._opened_at > _REOPEN_S
            if checksum != self._checksum or (checksum is None and should_look):
                self._open(checksum)
            return self.last

    def listing(self) -> bytes:
        return self._listing.script(self.current().selection)

    def _catalog_checksum(self) -> str | None:
        """None while a conversion runs."""
        return marker.catalog if (marker := read_marker(self._storage)) else None

    def _open(self, checksum: str | None) -> None:
        self.last = StoreSnapshot(open_store(self._location, self._at))
        self._checksum, self._opened_at = checksum, time.monotonic()


class ConflictError(EpireelError):
    """The episode is no longer as the page shows it."""


class Seen(Struct, frozen=True):
    """What the page showed of its episode."""

    record: str
    arrays: str
    outcome: str | None

    @classmethod
    def of(cls, episode: Episode) -> "Seen":
        return cls(episode.row["record"], episode.row["arrays"], episode.row["outcome"])


class Label(Struct, frozen=True, tag="label", forbid_unknown_fields=True):
    """Arguments of `epireel.label`. None of these names a file, or another episode."""

    seen: Seen
    outcome: str | None = None
    exclude: bool | None = None
    bad: Rows | None = None
    reason: str | None = None
    unmark: Rows | None = None
    span: Rows | None = None
    text: str | None = None
    unspan: Rows | None = None
    dismiss: list[str] = []


class Shift(Struct, frozen=True, tag="shift", forbid_unknown_fields=True):
    seen: Seen
    streams: list[str]
    frames: int


class Undo(Struct, frozen=True, tag="undo", forbid_unknown_fields=True):
    at: Annotated[str, Meta(pattern=r"^[0-9]{1,19}$")]
    """The time of the edit to undo."""


Request = Label | Shift | Undo


class Saved(Struct, frozen=True):
    said: str
    remarks: list[str]
    at: str | None = None
    """The time of the edit, which an undo must give."""


class LastEdit(NamedTuple):
    """The edit that an undo would revert."""

    at: str
    """Its time, as text, since JavaScript's numbers cannot hold nanoseconds."""
    description: str


def save(store: LiveStore, page: str, request: Request) -> Saved:
    """Call it for one edit at a time. It waits for the store's lock."""
    if not isinstance(request, Label):
        # These depend on the episode's state, so a running convert must end before it is read.
        with store.last.selection.storage.lock(lambda: None):
            pass
    episode = store.current(force=True).episode(page)
    if isinstance(request, Undo):
        return _undo(store, episode, request)
    with _warnings_of_this_thread() as remarks:
        has_changed = (
            _shift(episode, request, remarks) if isinstance(request, Shift) else _label(episode, request, remarks)
        )
    made: LastEdit | None = None
    with suppress(EpireelError):  # it is saved, whatever fails now
        made = last_edit(store.current(force=True).episode(page))
    if not has_changed:
        return Saved("Nothing changed.", remarks)
    return Saved(f"Saved: {made.description}.", remarks, made.at) if made else Saved("Saved.", remarks)


def last_edit(episode: Episode) -> LastEdit | None:
    labels = edit_log.labels_of(episode.record)
    if (at := last_change(labels)) is None:
        return None
    totals = [pair for shift in labels.shifts if shift.at == at for pair in shift.totals.items()]
    parts = [_describe(edit) for edit in labels.edits if edit.at == at and edit.kind not in edit_log.NOTE_KINDS]
    parts += [f"{key} shifted to {frames:+d}" for key, frames in totals]
    return LastEdit(str(at), printable(", ".join(dict.fromkeys(parts))))


def _describe(edit: Edit) -> str:
    rows = "rows {}:{}".format(*edit.rows) if edit.rows else ""
    sentences = {
        "mark": f"{rows} bad for {edit.name}",
        "unmark": f"{rows} no longer bad for {edit.name}",
        "span": f"{rows} without a text" if edit.value is None else f"{rows} labelled {edit.value}",
        "dismiss": f"{edit.name} dismissed in {rows}",
        "excluded": "excluded" if edit.value else "included",
        "column": f"the column {edit.name}",
    }
    return sentences.get(edit.kind, f"{edit.name or edit.kind} {'unset' if edit.value is None else edit.value}")


def _label(episode: Episode, request: Label, remarks: list[str]) -> bool:
    """The later edit wins, as everywhere, and a remark says what it replaced."""
    names_rows = request.bad or request.unmark or request.span or request.unspan or request.dismiss
    if names_rows and request.seen.arrays != episode.row["arrays"]:
        raise ConflictError("The episode was shifted or replaced since you chose these rows. Choose them again.")
    arguments: dict[str, Any] = {name: getattr(request, name) for name in Label.__struct_fields__ if name != "seen"}
    if request.outcome and episode.row["outcome"] not in (request.seen.outcome, request.outcome, None):
        remarks.append(printable(f"This replaced the outcome {episode.row['outcome']}, which was set elsewhere."))
    elif request.seen.record != episode.row["record"]:
        remarks.append("The episode was also changed elsewhere.")
    if rows := request.span:
        under = [span["reason"] for span in episode.row["spans"] if span["start"] < rows[1] and rows[0] < span["stop"]]
        if others := [text for text in dict.fromkeys(under) if text != request.text]:
            remarks.append(printable(f"In these rows, this replaced the text {', '.join(others)}."))
    return bool(label(episode, **arguments))


def _shift(episode: Episode, request: Shift, remarks: list[str]) -> bool:
    if request.seen.arrays != episode.row["arrays"]:
        raise ConflictError(
            "The episode was shifted or replaced elsewhere. Check the pictures, and try the shift again."
        )
    summary = shift(episode, request.streams, request.frames, reason="by eye, in the viewer", progress=False)
    if summary.marks_left:
        remarks.append("Your marks and spans stayed on their rows. The frames that you marked are still bad too.")
    if summary.derived_stale:
        names = printable(", ".join(summary.derived_stale))
        remarks.append(f"These derived columns are left out until you compute them again: {names}.")
    return bool(summary.totals)


def _undo(store: LiveStore, episode: Episode, request: Undo) -> Saved:
    if (last := last_edit(episode)) is None or int(last.at) < int(request.at):
        raise ConflictError("That edit was already undone.")
    if last.at != request.at:
        raise ConflictError(f"Nothing was undone, because there is a later edit from elsewhere: {last.description}.")
    try:
        take_back(episode, None, Kind.UNDO, Progress(False), int(last.at))
    except LaterCallError as error:
        raise ConflictError(error.args[0]) from None
    with suppress(StoreError):
        store.current(force=True)
    return Saved(f"Undone: {last.description}.", [])


@contextmanager
def _warnings_of_this_thread() -> Iterator[list[str]]:
    remarks, thread, show = list[str](), threading.current_thread(), warnings.showwarning

    def keep(message: Warning | str, *rest: Any, **more: Any) -> None:
        if threading.current_thread() is thread:
            remarks.append(printable(str(message)))
        else:
            show(message, *rest, **more)

    with warnings.catch_warnings():
        warnings.simplefilter("always", UserWarning)
        warnings.showwarning = keep
        yield remarks
